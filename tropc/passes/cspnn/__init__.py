"""Give each CSPNN its cheapest form for the output points that the model reads."""

from tropc.passes.cspnn.rewrite import choose_cspnn_forms

__all__ = ["choose_cspnn_forms"]
