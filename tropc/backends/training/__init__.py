"""The forward and backward kernels of `tropc.nn`. `tropc.ir.training` describes their layout."""
