"""Check the CUDA target on a real GPU: `build` on any machine, then `run` where the GPU is."""
