"""Replace every multiply and divide of a split graph with shifts, adds and table look-ups."""

from tropc.passes.mul_free.rewrite import without_multiplies

__all__ = ["without_multiplies"]
