"""Write a file whole or not at all, and one writer at a time."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keeps two compiles from interleaving their files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write, which becomes `path` only if the block ends without an exception."""
    with tempfile.TemporaryDirectory(prefix=".tropc-", dir=path.parent) as folder:
        staged = Path(folder, "staged")
        yield staged
        staged.replace(path)
