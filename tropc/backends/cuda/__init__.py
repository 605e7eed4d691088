"""The CUDA back end: TVM writes the kernels, NVRTC compiles them, and a C launcher drives libcuda."""
