"""Lowering for GPUs: every part of a program becomes a fold, and every fold gets a plan."""
