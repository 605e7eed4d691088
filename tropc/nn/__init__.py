"""Trainable tropical layers for PyTorch."""

from tropc.errors import TropcError


class MissingTorchError(TropcError, ImportError):
    """PyTorch is optional, and is not installed."""


try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise MissingTorchError(
        f"tropc.nn needs the `torch` extra ({error}); in tropc's checkout, pip install '.[torch]'"
    ) from error
else:
    from tropc.nn import functional, init, models
    from tropc.nn.branched import (
        CompoundConv1d,
        CompoundConv2d,
        CompoundConv3d,
        ParallelConv1d,
        ParallelConv2d,
        ParallelConv3d,
    )
    from tropc.nn.cspnn import CSPNN, CSPNNClassifier
    from tropc.nn.layers import TropicalConv1d, TropicalConv2d, TropicalConv3d, TropicalLinear

__all__ = [
    "CSPNN",
    "CSPNNClassifier",
    "CompoundConv1d",
    "CompoundConv2d",
    "CompoundConv3d",
    "ParallelConv1d",
    "ParallelConv2d",
    "ParallelConv3d",
    "TropicalConv1d",
    "TropicalConv2d",
    "TropicalConv3d",
    "TropicalLinear",
    "functional",
    "init",
    "models",
]
