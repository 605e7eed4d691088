"""What a platform is given to link."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tropc.backends.targets import Target
from tropc.runtime.manifest import Tensor


@dataclass(frozen=True)
class Slice:
    """The code for one architecture. `folder` holds the C of the entry points, and the kernels' objects."""

    target: Target
    folder: Path
    source: str
    objects: Sequence[str]


@dataclass(frozen=True)
class Linking:
    name: str
    target: Target
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    arena_bytes: int
    folder: Path
    slices: Sequence[Slice]
    block: int  # the most samples that the kernels take at once
