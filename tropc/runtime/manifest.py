"""`manifest.json`: what a bundle holds, and how to call it."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tropc.errors import TropcError

FILE_NAME = "manifest.json"
FORMAT = "tropc-bundle"
FORMAT_VERSION = 1


class DamagedFileError(TropcError):
    """A file of the bundle is not the one that the compiler wrote."""


@dataclass(frozen=True)
class Tensor:
    """If `batched`, `shape` is one sample's, and the leading size is multiplied by the batch."""

    name: str
    shape: list[int]
    dtype: str
    batched: bool

    def shape_at(self, batch: int) -> tuple[int, ...]:
        return (self.shape[0] * batch, *self.shape[1:]) if self.batched else tuple(self.shape)

    def bytes_at(self, batch: int) -> int:
        return math.prod(self.shape_at(batch)) * np.dtype(self.dtype).itemsize

    def describe_shape(self) -> str:
        sizes = list(map(str, self.shape))
        if self.batched:
            sizes[0] = "batch" if sizes[0] == "1" else f"batch*{sizes[0]}"
        return f"[{', '.join(sizes)}]"


@dataclass(frozen=True)
class Manifest:
    name: str
    compiler: str
    target: str
    cpu: str | None
    architecture: str
    instruction_sets: list[str]
    precision: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    arena_bytes: int
    weight_bytes: int
    layers: list[dict[str, Any]]
    near_misses: list[dict[str, str]]
    totals: dict[str, int]
    multiplication_free: bool
    # The functions that may hold multiplies. The audit fails on one anywhere else.
    multiplying_kernels: list[str]
    source_weights: dict[str, str]
    files: dict[str, str]
    # What --precision or --mul-free changed, if either was given. docs/precision.md lists the keys.
    accuracy: dict[str, Any] | None = None
    system: str = "linux"
    # The linked files, which the audit reads. The first is the one to load.
    libraries: list[str] = field(default_factory=list)
    vector_bytes: list[int] = field(default_factory=list)  # of each instruction set
    copies_outputs: bool = False  # after the last layer, because no layer writes one of them in place
    # For a microcontroller: its flash, RAM and stack. docs/microcontrollers.md lists the keys.
    footprint: dict[str, int] | None = None
    # What a tuning file changed, if one was read. docs/tuning.md lists the keys.
    tuning: dict[str, Any] | None = None

    @property
    def library(self) -> str:
        return self.libraries[0]

    @property
    def archives(self) -> list[str]:
        """The static libraries, which hold the same objects as the linked ones."""
        return [file for file in self.files if file.endswith((".a", ".lib"))]

    def as_json(self) -> dict[str, Any]:
        fields = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        for name in ("accuracy", "tuning"):
            if fields[name] is None:
                del fields[name]
        return fields


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(fields: dict[str, Any]) -> str:
    return digest(json.dumps(fields, sort_keys=True).encode())


def write_manifest(manifest: Manifest, folder: Path) -> None:
    fields = manifest.as_json()
    (folder / FILE_NAME).write_text(json.dumps({**fields, "checksum": _checksum(fields)}, indent=1) + "\n")


def read_manifest_fields(folder: str | PathLike[str]) -> dict[str, Any]:
    """The manifest as written by any version of tropc, unchecked."""
    path = Path(folder) / FILE_NAME
    try:
        fields = json.loads(path.read_bytes())
    except OSError as error:
        raise TropcError(
            f"{folder} is not a bundle: cannot read {FILE_NAME} ({error.strerror}). "
            "Give the folder that `tropc compile` wrote."
        ) from error
    except (ValueError, RecursionError) as error:
        raise DamagedFileError(f"{path} is not valid JSON ({error}). Compile into a new folder.") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise TropcError(f"{path} was not written by tropc. Give the folder that `tropc compile` wrote.")
    return fields


def read_manifest(folder: str | PathLike[str]) -> Manifest:
    path, fields = Path(folder) / FILE_NAME, read_manifest_fields(folder)
    if fields.get("format_version") != FORMAT_VERSION:
        version = fields.get("format_version")
        raise TropcError(
            f"{path} has format version {version!r}, and this tropc reads {FORMAT_VERSION}. Upgrade tropc."
        )
    # The sizes here decide how much memory the library is handed, so they must be the compiler's own.
    if fields.pop("checksum", None) != _checksum(fields):
        raise DamagedFileError(f"{path} was edited or damaged. Compile the model again.")
    for side in ("inputs", "outputs"):
        fields[side] = [Tensor(**tensor) for tensor in fields[side]]
    fields.setdefault("libraries", [f"lib{fields['name']}.so"])
    # A later compiler may add fields without changing the version.
    return Manifest(**{key: value for key, value in fields.items() if key in Manifest.__dataclass_fields__})


def read_file(folder: str | PathLike[str], name: str) -> bytes:
    try:
        return (Path(folder) / name).read_bytes()
    except OSError as error:
        raise TropcError(
            f"cannot read {error.filename}: {error.strerror}. Compile the model again."
        ) from error


def read_intact_file(folder: str | PathLike[str], manifest: Manifest, name: str) -> bytes:
    content = read_file(folder, name)
    if digest(content) != manifest.files[name]:
        raise DamagedFileError(
            f"{Path(folder) / name} has changed since it was compiled. Delete it, and compile again."
        )
    return content
