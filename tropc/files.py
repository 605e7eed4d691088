"""Write a file whole or not at all, and one writer at a time."""

import errno
import fcntl
import os
import shutil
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


def real_place(path: Path) -> Path:
    """Where its links lead. Unlike `Path.resolve`, it leaves a loop for the next system call to name."""
    return Path(os.path.realpath(path))


@contextmanager
def replacing(path: Path, *, inherit: bool = True) -> Iterator[Path]:
    """Gives a place to write, which becomes `path` only if the block ends without an exception.

    With `inherit`, it acts like writing in place: a link is followed, and permissions stay.
    """
    place = real_place(path) if inherit else path
    if place.exists() and not place.is_file():
        raise OSError(errno.EINVAL, "it is a folder or a device", str(path))
    with tempfile.TemporaryDirectory(prefix=".tropc-", dir=place.parent) as folder:
        staged = Path(folder, "staged")
        yield staged
        if inherit and place.exists():
            shutil.copymode(place, staged)
        staged.replace(place)
