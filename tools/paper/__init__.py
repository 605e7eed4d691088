"""Reproduce the tables and the figure of the tropical convolution paper."""
