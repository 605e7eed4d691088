"""Load and run bundles. This package needs NumPy alone, and Unicorn for the emulator."""

from tropc.runtime.network import Network, load

__all__ = ["Network", "load"]
