"""Arm's microcontrollers: their cores, their kernels, and how these become an object for any firmware."""
