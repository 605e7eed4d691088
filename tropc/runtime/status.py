"""`tropc_status`, which a bundle's functions return."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 1
    UNSUPPORTED_CPU = 2
    ARENA_TOO_SMALL = 3
    INDEX_OUT_OF_RANGE = 4
    NO_DRIVER = 5
    NO_DEVICE = 6
    UNSUPPORTED_GPU = 7
    OUT_OF_MEMORY = 8
    DRIVER_ERROR = 9
    NAN_INPUT = 10


GPU_STATUSES = {
    Status.NO_DRIVER: "NVIDIA's driver, libcuda.so.1, is missing or older than CUDA 12",
    Status.NO_DEVICE: "the driver finds no such GPU",
    Status.UNSUPPORTED_GPU: "the bundle holds no code that this GPU and its driver can run",
    Status.OUT_OF_MEMORY: "the GPU is out of memory",
    Status.DRIVER_ERROR: "a call to the GPU's driver failed",
}
MESSAGES = {
    Status.OK: "success",
    Status.INVALID_ARGUMENT: "a pointer, batch, index or context is not one that the function takes",
    Status.UNSUPPORTED_CPU: "this CPU lacks instructions that the bundle was compiled for",
    Status.ARENA_TOO_SMALL: "the arena is too small for this batch and this many threads",
    Status.INDEX_OUT_OF_RANGE: "the inputs give a Gather node an index that is out of range",
    **GPU_STATUSES,
    Status.NAN_INPUT: "an input holds NaN, which an integer model cannot take",
}
