"""A compiler and deployment pipeline for multiplication-free neural networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tropc.errors import TropcError
from tropc.version import __version__

if TYPE_CHECKING:
    from tropc.compiler import compile
    from tropc.frontend.export import export
    from tropc.profiling.report import profile
    from tropc.verification import verify

__all__ = ["TropcError", "__version__", "compile", "export", "profile", "verify"]

# Imported on first use, so that running a bundle loads neither TVM, ONNX nor PyTorch.
_HOMES = {
    "compile": "tropc.compiler",
    "export": "tropc.frontend.export",
    "profile": "tropc.profiling.report",
    "verify": "tropc.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tropc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
