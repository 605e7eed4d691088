"""One function per ONNX operator, from a node to IR. Importing a module declares its operators."""

from tropc.frontend.translate import convolutions, elementwise, moves, products

__all__ = ["convolutions", "elementwise", "moves", "products"]
