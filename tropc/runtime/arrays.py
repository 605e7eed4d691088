"""The `.npy` and `.npz` files that commands read and write."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

import numpy as np

from tropc.errors import TropcError
from tropc.files import replacing
from tropc.runtime.manifest import Tensor

_SIGNATURE = b"written by tropc"


def as_input(array: np.ndarray, tensor: Tensor, path: str | Path) -> np.ndarray:
    """NumPy saves 64-bit numbers unless told otherwise. Floats may round, but nothing else may change."""
    unfit = TropcError(f"{path}: the values for input {tensor.name!r} do not fit {tensor.dtype}")
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
        raise unfit
    if array.dtype == tensor.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(tensor.dtype)
    kept = np.isinf(converted) == np.isinf(array) if converted.dtype.kind == "f" else converted == array
    if not kept.all():
        raise unfit
    return converted


def read_inputs(path: str | PathLike[str], inputs: Sequence[Tensor]) -> list[np.ndarray]:
    """One array for each input, in order."""
    path, names = Path(path), [tensor.name for tensor in inputs]
    try:
        with path.open("rb") as file:
            loaded = np.load(file)
            is_one = isinstance(loaded, np.ndarray)
            # Only the inputs are read: the file may hold labels or objects too.
            arrays = (
                dict.fromkeys(names[:1], loaded) if is_one else {n: loaded[n] for n in names if n in loaded}
            )
    except OSError as error:
        raise TropcError(f"cannot read {path}: {error.strerror}. Give a .npy or .npz file.") from error
    except Exception as error:  # NumPy passes on whatever its parsers and zipfile raise
        raise TropcError(
            f"{path} is not a whole .npy or .npz file of numbers. Save it with numpy.save."
        ) from error
    if not set(names) <= set(arrays):
        held = "one array" if is_one else loaded.files
        raise TropcError(
            f"{path} holds {held}, but the model's inputs are {names}. Save an .npz with those keys."
        )
    return [as_input(arrays[tensor.name], tensor, path) for tensor in inputs]


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TropcError(f"-o: cannot write {path}: {error.strerror}") from error


def _may_be_replaced(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as archive:
        return archive.comment == _SIGNATURE
    return not path.stat().st_size


def check_output_path(path: Path) -> None:
    if path.suffix == ".npy":
        raise TropcError(f"-o: outputs are saved by name, in an .npz file. Use {path.with_suffix('.npz')}.")
    with _writing(path):
        if not path.parent.is_dir():
            raise TropcError(f"-o: cannot write {path}: there is no folder {path.parent}")
        if not _may_be_replaced(path):
            raise TropcError(
                f"-o: {path} exists, and tropc did not write it. Move it away, or choose another file."
            )


def write_outputs(path: Path, outputs: Mapping[str, np.ndarray]) -> None:
    """An `.npz` keyed by output name. `numpy.savez` would take a tensor named "file" for its own argument."""
    check_output_path(path)
    with _writing(path), replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
        archive.comment = _SIGNATURE
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
