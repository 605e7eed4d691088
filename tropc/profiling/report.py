"""Gather the figures of some bundles, and write the report's files."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from tropc.errors import TropcError
from tropc.profiling.cpu import measure_on_device
from tropc.profiling.draft import Draft
from tropc.profiling.estimates import energy_model
from tropc.profiling.fields import Report
from tropc.profiling.files import destinations
from tropc.profiling.gpu import measure_on_gpu
from tropc.profiling.prices import Prices, read_prices
from tropc.runtime import CudaNetwork, host, load
from tropc.runtime.loading import check_device
from tropc.runtime.manifest import Manifest, read_intact_file, read_manifest
from tropc.runtime.timing import time_calls
from tropc.samples import random_samples
from tropc.version import __version__

if TYPE_CHECKING:
    from tropc.runtime.bench import Bench

Path = str | PathLike[str]

# The emulator takes about a minute over so many.
_MOST_EMULATED_OPERATIONS = 5 * 10**9
_LONGEST_SECONDS = 3600


@dataclass(frozen=True)
class _Options:
    device: str | None
    batch: int
    threads: int
    core: int | None
    seconds: float
    instructions: bool | None

    def __post_init__(self) -> None:
        check_device(self.device, self.threads)
        if not isinstance(self.batch, int) or self.batch < 1:
            raise TropcError(f"--batch must be 1 or more, not {self.batch!r}")
        if not isinstance(self.seconds, int | float) or not 0 < self.seconds <= _LONGEST_SECONDS:
            raise TropcError(
                f"--seconds must be above 0 and at most {_LONGEST_SECONDS}, not {self.seconds!r}"
            )


def _inputs(manifest: Manifest, batch: int) -> list[np.ndarray]:
    if batch > 1 and not any(tensor.batched for tensor in manifest.inputs):
        raise TropcError(f"--batch: bundle {manifest.name!r} has a fixed batch. Leave the option out.")
    sample = next(random_samples(manifest.inputs, non_finite=False))
    try:
        return [
            np.tile(array, (batch,) + (1,) * (array.ndim - 1)) if tensor.batched else array
            for array, tensor in zip(sample, manifest.inputs, strict=True)
        ]
    except (MemoryError, OverflowError, ValueError):
        raise TropcError(f"--batch: the inputs for {batch} samples do not fit in memory") from None


def _has_classifier(manifest: Manifest) -> bool:
    from tropc.profiling.classes import CLASSIFIERS  # brings Capstone

    return manifest.architecture in CLASSIFIERS


class _Subject:
    """A bundle on its device, where it has run once. So every refusal comes before the first measurement."""

    def __init__(self, bundle: Path, options: _Options, prices: Prices) -> None:
        self._options, manifest = options, read_manifest(bundle)
        self._draft = Draft(bundle, manifest, options.batch, options.threads, prices)
        self._library = read_intact_file(bundle, manifest, manifest.library)
        self._inputs = _inputs(manifest, options.batch)
        self._bench: Bench | None = None
        runs_here = host.runs_bundle(manifest.system, manifest.architecture, manifest.instruction_sets[-1])
        device = options.device or ("local" if runs_here else "emulator")
        self._network = None
        if device == "local":
            self._network = load(bundle, options.threads, options.device)
            device = self._network.device
        in_process = self._network and (self._draft.is_cuda or manifest.system == "web")
        if device != "emulator" and not in_process:
            from tropc.runtime import bench  # a local GPU needs none of its packages

            self._bench = bench.Bench(
                bundle, self._inputs, options.batch, device, options.threads, options.core
            )
        self._draft.profile["device"] = device

    def _add_time(self) -> None:
        draft, network = self._draft, self._network
        if draft.profile["device"] == "emulator":
            draft.note(
                "No time or energy was measured: an emulator's say nothing of a device's. "
                "Profile the bundle on one that runs it."
            )
            return
        if self._bench:
            measure_on_device(draft, self._bench, self._options.seconds)
        elif isinstance(network, CudaNetwork):
            measure_on_gpu(draft, network, self._inputs, self._options.seconds)
        else:
            from tropc.profiling.web import measure_in_wasmtime

            measure_in_wasmtime(draft, self._library, _inputs(draft.manifest, 1), self._options.seconds)
        if self._options.core is not None and not self._bench:
            draft.note("--core had no effect: only a CPU's machine code is pinned.")
        if network:
            timing = time_calls(lambda: network.run(self._inputs), self._options.seconds)
            draft.profile["time_from_host"] = asdict(timing)

    def _add_instructions(self) -> None:
        draft, manifest, wanted = self._draft, self._draft.manifest, self._options.instructions
        if draft.is_cuda or not _has_classifier(manifest):
            if wanted:
                draft.note("No executed instructions: they are counted for ARM code that Unicorn runs.")
        elif wanted is None and sum(manifest.totals.values()) > _MOST_EMULATED_OPERATIONS:
            draft.note(
                "No executed instructions: emulating this model takes minutes. --instructions does it."
            )
        elif wanted is not False:
            from tropc.profiling.instructions import count_instructions  # brings Unicorn

            try:
                draft.add_instructions(count_instructions(manifest, self._library, _inputs(manifest, 1)))
            except TropcError as error:  # the other figures need no emulator
                draft.note(f"No executed instructions: {error}")

    def profile(self) -> Report:
        self._add_time()
        self._add_instructions()
        return self._draft.finished()


def profile(
    *bundles: Path | Sequence[Path],
    device: str | None = None,
    batch: int = 1,
    threads: int = 1,
    core: int | None = None,
    seconds: float = 0.5,
    instructions: bool | None = None,
    energy_table: Path | None = None,
    html: Path | None = None,
    csv: Path | None = None,
) -> Report:
    """What `tropc profile --json` prints, for the folders of one or more bundles. See docs/profiling.md."""
    folders: list[Any] = [
        each for given in bundles for each in (given if isinstance(given, list | tuple) else [given])
    ]
    if not folders or not all(isinstance(folder, str | PathLike) for folder in folders):
        raise TropcError("profile takes the folders of one or more bundles, as `tropc.compile` wrote them")
    for option, path in (("--energy-table", energy_table), ("--html", html), ("--csv", csv)):
        if path is not None and (not isinstance(path, str | PathLike) or "\0" in str(path)):
            raise TropcError(f"{option} takes the path of a file, not {path!r}")
    options, prices = _Options(device, batch, threads, core, seconds, instructions), read_prices(energy_table)
    files = destinations(html=html, csv=csv)
    subjects = [_Subject(folder, options, prices) for folder in folders]
    report = {
        "profiler": f"tropc {__version__}",
        "bundles": [subject.profile() for subject in subjects],
        "energy_model": energy_model(prices),
    }
    for file in files:
        file.write(report)
    return report
