"""Put a finished bundle in its place, without harming what is there."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tropc.errors import TropcError
from tropc.runtime.manifest import FILE_NAME, digest, read_manifest_fields


def _own_files(folder: Path) -> set[str]:
    """The files in `folder` that an earlier compile wrote. One that has changed since is no longer ours."""
    try:
        written = dict(read_manifest_fields(folder)["files"])
    except (TropcError, KeyError, TypeError, ValueError):
        return set()
    return {FILE_NAME} | {
        path.name
        for path in folder.iterdir()
        if path.name in written and path.is_file() and digest(path.read_bytes()) == written[path.name]
    }


def check_destination(folder: Path, names: Collection[str]) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise TropcError(f"-o: {folder} exists and is not a folder. Choose another place for the bundle.")
    own = _own_files(folder)
    if foreign := sorted(name for name in names if os.path.lexists(folder / name) and name not in own):
        raise TropcError(
            f"-o: {folder} holds {', '.join(foreign)}, which tropc did not write, or which changed since. "
            "Move that away, or choose another folder."
        )


def _swap(staged: Path, folder: Path, names: Collection[str]) -> None:
    """Replace the old files with the new. Any exception, Ctrl-C included, puts the old ones back."""
    previous = staged / "previous"
    previous.mkdir()
    old = _own_files(folder)
    try:
        for name in old:
            (folder / name).rename(previous / name)
        for name in names:
            (staged / name).rename(folder / name)
    except BaseException:
        for name in set(names) - old:
            (folder / name).unlink(missing_ok=True)
        for path in previous.iterdir():
            path.replace(folder / path.name)
        raise


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Keeps two compiles from interleaving their files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def publish(built: Path, names: Collection[str], folder: Path) -> None:
    """Copy `names` from `built` into `folder`. Everything slow is done before the first old file moves."""
    folder.mkdir(parents=True, exist_ok=True)
    with _exclusive(folder), tempfile.TemporaryDirectory(prefix=".tropc-", dir=folder) as staged:
        for name in names:
            shutil.copy(built / name, staged)
        check_destination(folder, names)
        _swap(Path(staged), folder, names)
