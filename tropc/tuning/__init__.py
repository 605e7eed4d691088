"""Measure layouts and tiles on a real device, and keep the winners in a file."""
