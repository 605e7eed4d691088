"""MNIST (LeCun, Cortes and Burges) and CIFAR-10 (Krizhevsky), read from a folder or downloaded into it."""

import hashlib
import tarfile
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import Progress

from tropc import TropcError
from tropc.files import replacing

MNIST, CIFAR = "MNIST", "CIFAR-10"
_CIFAR_IMAGE = (3, 32, 32)
_TIMEOUT_SECONDS, _CHUNK_BYTES = 60, 1 << 20


@dataclass(frozen=True)
class Source:
    url: str
    sha256: str


SOURCES = {
    MNIST: Source(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz",
        "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1",
    ),
    CIFAR: Source(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
}


@dataclass(frozen=True)
class Split:
    images: np.ndarray  # float32 [N, C, H, W], from 0 to 1
    labels: np.ndarray

    @classmethod
    def of(cls, pixels: np.ndarray, labels: np.ndarray) -> "Split":
        return cls(np.ascontiguousarray(pixels, np.float32) / 255, labels.astype(np.int64))

    def hold_out(self) -> tuple["Split", "Split"]:
        """Nine tenths to train on, and always the same tenth to validate on."""
        held, kept = np.split(
            np.random.default_rng(0).permutation(len(self.labels)), [len(self.labels) // 10]
        )
        return Split(self.images[kept], self.labels[kept]), Split(self.images[held], self.labels[held])


def _download(source: Source, path: Path, progress: Progress) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            urllib.request.urlopen(source.url, timeout=_TIMEOUT_SECONDS) as response,
            replacing(path) as staged,
        ):
            size, digest = int(response.headers.get("Content-Length", 0)), hashlib.sha256()
            task = progress.add_task(f"Downloading {path.name}", total=size or None)
            with staged.open("wb") as file:
                while chunk := response.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    progress.advance(task, file.write(chunk))
            progress.remove_task(task)
            if digest.hexdigest() != source.sha256:
                raise TropcError(f"{source.url} arrived with the wrong checksum; try again")
    except OSError as error:
        raise TropcError(f"cannot download {source.url} ({error}); put that file in {path.parent}") from error


def _mnist(path: Path) -> list[Split]:
    with np.load(path) as arrays:
        return [Split.of(arrays[f"x_{part}"][:, None], arrays[f"y_{part}"]) for part in ("train", "test")]


def _cifar_archive(path: Path) -> list[Split]:
    """A record is a label and then the image's three planes."""
    with tarfile.open(path) as archive:
        files = {Path(m.name).stem: file.read() for m in archive if (file := archive.extractfile(m))}
    parts = [b"".join(files[f"data_batch_{i}"] for i in range(1, 6)), files["test_batch"]]
    records = [np.frombuffer(part, np.uint8).reshape(-1, 1 + np.prod(_CIFAR_IMAGE)) for part in parts]
    return [Split.of(rows[:, 1:].reshape(-1, *_CIFAR_IMAGE), rows[:, 0]) for rows in records]


def _cifar_pictures(path: Path) -> list[Split]:
    """As `train/CLASS/*.png` and `test/CLASS/*.png`. The official labels are in alphabetical order too."""

    def split(folder: Path) -> Split:
        files = sorted(folder.glob("*/*.png"))
        pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
        _, labels = np.unique([file.parent.name for file in files], return_inverse=True)
        return Split.of(pixels.transpose(0, 3, 1, 2), labels)

    return [split(path / part) for part in ("train", "test")]


def load(name: str, folder: Path, progress: Progress) -> list[Split]:
    """The training set and the test set."""
    path, read = folder / Path(SOURCES[name].url).name, _mnist if name == MNIST else _cifar_archive
    if name == CIFAR and not path.exists() and (pictures := sorted(folder.glob("**/test/airplane"))):
        path, read = pictures[0].parents[1], _cifar_pictures
    if not path.exists():
        _download(SOURCES[name], path, progress)
    try:
        return read(path)
    except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise TropcError(
            f"{path} does not hold {name} ({error}); give an empty folder to download the data"
        ) from error
