"""Put a finished bundle in its place, without harming what is there."""

import os
import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tropc.errors import TropcError
from tropc.files import exclusive
from tropc.runtime.manifest import FILE_NAME, digest, read_manifest_fields


def _stays_inside(folder: Path, name: str) -> bool:
    """Whether the way to `name` leads through plain subfolders alone, or ones that are not there yet."""
    way = Path(name)
    subfolders = [folder / parent for parent in way.parents[:-1]]
    return not (
        way.is_absolute()
        or ".." in way.parts
        or any(each.is_symlink() or (each.exists() and not each.is_dir()) for each in subfolders)
    )


def _own_files(folder: Path) -> set[str]:
    """The files in `folder` that an earlier compile wrote. One that has changed since is no longer ours."""
    try:
        written = dict(read_manifest_fields(folder)["files"])
    except (TropcError, KeyError, TypeError, ValueError):
        return set()
    return {FILE_NAME} | {
        name
        for name, expected in written.items()
        if _stays_inside(folder, name)
        and (folder / name).is_file()
        and digest((folder / name).read_bytes()) == expected
    }


def check_destination(folder: Path, names: Collection[str]) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise TropcError(f"-o: {folder} exists and is not a folder. Choose another place for the bundle.")
    own = _own_files(folder)
    foreign = {name for name in names if os.path.lexists(folder / name) and name not in own}
    foreign |= {Path(name).parts[0] for name in names if not _stays_inside(folder, name)}
    if foreign:
        raise TropcError(
            f"-o: {folder} holds {', '.join(sorted(foreign))}, which tropc did not write, or which changed "
            "since. Move that away, or choose another folder."
        )


def _move(name: str, source: Path, destination: Path) -> None:
    (destination / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(destination / name)


def _remove_emptied_subfolders(folder: Path, names: Collection[str]) -> None:
    for subfolder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (folder / subfolder).rmdir()


def _swap(staged: Path, folder: Path, names: Collection[str]) -> None:
    """Replace the old files with the new. Any exception, Ctrl-C included, puts the old ones back."""
    previous = staged / "previous"
    old = _own_files(folder)
    try:
        for name in old:
            _move(name, folder, previous)
        for name in names:
            _move(name, staged, folder)
    except BaseException:
        for name in set(names) - old:
            (folder / name).unlink(missing_ok=True)
        for name in old:
            if os.path.lexists(previous / name):
                _move(name, previous, folder)
        raise
    finally:
        _remove_emptied_subfolders(folder, old | set(names))


def publish(built: Path, names: Collection[str], folder: Path) -> None:
    """Copy `names` from `built` into `folder`. Everything slow is done before the first old file moves."""
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder), tempfile.TemporaryDirectory(prefix=".tropc-", dir=folder) as staged:
        for name in names:
            Path(staged, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(built / name, Path(staged, name))
        check_destination(folder, names)
        _swap(Path(staged), folder, names)
