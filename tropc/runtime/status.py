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


GPU_STATUSES = {
    Status.NO_DRIVER: "NVIDIA's driver, libcuda.so.1, is missing or older than CUDA 12",
    Status.NO_DEVICE: "the driver finds no such GPU",
    Status.UNSUPPORTED_GPU: "the bundle holds no code that this GPU and its driver can run",
    Status.OUT_OF_MEMORY: "the GPU is out of memory",
    Status.DRIVER_ERROR: "a call to the GPU's driver failed",
}
