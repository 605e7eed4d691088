"""The sweep: random shapes, each rated against the lower of its compute limit and its memory limit."""
