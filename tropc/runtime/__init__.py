"""Load and run bundles. This package needs NumPy alone, and Unicorn or zig for the emulators."""

from tropc.runtime.cuda.network import CudaNetwork
from tropc.runtime.loading import load
from tropc.runtime.network import Network

__all__ = ["CudaNetwork", "Network", "load"]
