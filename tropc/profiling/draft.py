"""One bundle's profile while its figures are gathered. docs/profiling.md lists the fields."""

from collections.abc import Callable
from dataclasses import asdict
from os import PathLike

import numpy as np

from tropc.formatting import scaled
from tropc.ir.counts import KINDS
from tropc.profiling.estimates import summed, with_estimates
from tropc.profiling.fields import Report
from tropc.profiling.prices import Prices
from tropc.runtime.cuda import images
from tropc.runtime.energy import Energy, NoMeterError
from tropc.runtime.manifest import Manifest
from tropc.runtime.timing import summary

_OF_LAYERS = ("work", "pairs", "instructions", "lanes", "seconds", "time", "limit_share", "estimated_energy")
_OF_BUNDLES = (
    *("machine", "instruction_set", "gpu", "image"),
    *("work", "instructions", "lanes", "time", "time_from_host"),
    *("limit_pairs_per_second", "limit_share", "energy", "estimated_energy", "estimated_vector_bytes"),
)
_CLOSING_LAYER = {"name": "(outputs)", "op": "copy", "counts": dict.fromkeys(KINDS, 0), "weight_bytes": 0}
# Between the model's time and the sum of its layers', on a quiet device.
_TOLERATED_GAP, _SECONDS_TO_ENTER = 0.1, 2e-7


class Draft:
    """`layers` are the manifest's, and last the copies to outputs. A figure that is not known is None."""

    def __init__(
        self, bundle: str | PathLike[str], manifest: Manifest, batch: int, threads: int, prices: Prices
    ) -> None:
        self.manifest, self.is_cuda, self._lacking = manifest, manifest.target == images.TARGET, list[str]()
        self.layers: list[Report] = [
            {key: layer.get(key) for key in ("name", "op", "counts", "weight_bytes", *_OF_LAYERS)}
            for layer in (*manifest.layers, _CLOSING_LAYER)
        ]
        self.profile: Report = {
            "bundle": str(bundle),
            **{key: getattr(manifest, key) for key in ("name", "target", "cpu", "precision", "compiler")},
            "device": None,
            "batch": batch,
            "threads": threads,
            **{key: getattr(manifest, key) for key in ("multiplication_free", "weight_bytes", "arena_bytes")},
            "counts": manifest.totals,
            **dict.fromkeys(_OF_BUNDLES),
            "kernels": [],
            "notes": [],
        }
        self._prices = prices
        if manifest.vector_bytes:  # a missing price is refused before anything is measured
            with_estimates(self.layers, manifest.vector_bytes[0], prices)

    def note(self, text: str) -> None:
        self.profile["notes"].append(text)

    def lacks(self, figure: str) -> None:
        """Because of the bundle's age."""
        self._lacking.append(figure)

    def ran_on(self, threads: int) -> None:
        if threads < self.profile["threads"]:
            self.note(f"It ran on {threads} of the {self.profile['threads']} threads asked for.")
        self.profile["threads"] = threads

    def add_layer_times(self, seconds: np.ndarray) -> None:
        """A row for each run, and a column for each of `layers`."""
        for layer, runs in zip(self.layers, seconds.T, strict=True):
            timing = summary(runs.tolist())
            layer.update(seconds=timing.median_seconds, time=asdict(timing))
        whole, parts = self.profile["time"]["median_seconds"], sum(each["seconds"] for each in self.layers)
        allowed = max(_TOLERATED_GAP * whole, _SECONDS_TO_ENTER * len(self.layers))
        if self.profile["batch"] == 1 and abs(parts - whole) > allowed:
            self.note(
                f"The layers' times add up to {scaled(parts, 's')}, and the whole model's is "
                f"{scaled(whole, 's')}. Stop other programs on the device, or raise --seconds."
            )

    def add_energy(self, measure: Callable[[], Energy]) -> None:
        try:
            self.profile["energy"] = asdict(measure())
        except NoMeterError as error:
            self.note(f"No measured energy: {str(error).rstrip('.')}.")

    def add_instructions(self, counted: list[Report]) -> None:
        """Of each of `layers`, or else of the whole model."""
        if len(counted) == len(self.layers):
            for layer, each in zip(self.layers, counted, strict=True):
                layer.update(each)
            counted = [{key: layer[key] for key in counted[0]} for layer in self._running_layers()]
        else:
            self.lacks("instructions per layer")
        self.profile.update(summed(counted) or {})

    def _running_layers(self) -> list[Report]:
        """Without those that only give a tensor another shape."""
        *layers, closing = self.layers
        running = [
            layer
            for layer, compiled in zip(layers, self.manifest.layers, strict=True)
            if compiled["kernels"] or any(view["operations"] for view in (layer["work"] or {}).values())
        ]
        copies = self.manifest.copies_outputs or (self.is_cuda and closing["seconds"] is not None)
        return running + [closing] * copies

    def finished(self) -> Report:
        manifest, profile = self.manifest, self.profile
        profile["layers"] = self._running_layers()
        if manifest.vector_bytes:
            widths = dict(zip(manifest.instruction_sets, manifest.vector_bytes, strict=True))
            width = widths.get(profile["instruction_set"], manifest.vector_bytes[0])
            profile |= with_estimates(profile["layers"], width, self._prices)
        else:
            self._lacking += ["counts by type", "the ordinary network's counts", "estimated energy"]
            self._lacking += ["the share of the add+max limit"] * bool(profile["machine"])
        if self._lacking:
            self.note(
                f"Missing, because an earlier tropc compiled this bundle: {', '.join(self._lacking)}. "
                "Compile the model again."
            )
        return profile
