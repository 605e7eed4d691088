"""Compute a graph's floats in integers with power-of-two scales. docs/precision.md has the rules."""
