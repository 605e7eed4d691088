"""Run CUDA bundles: on a GPU through its driver, or in the emulator."""
