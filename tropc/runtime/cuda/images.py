"""The names under which a CUDA bundle keeps its code and weights."""

TARGET = "cuda"
KERNELS_FILE = "kernels.cu"
LAUNCHER_FILE = "launcher.c"


def capability(image: str) -> int:
    """90 for `sm_90` or `compute_90`."""
    return int(image.partition("_")[2])


def image_symbol(bundle_name: str, image: str) -> str:
    return f"{bundle_name}_image_{image}"


def weights_symbol(bundle_name: str) -> str:
    return f"{bundle_name}_weights"
