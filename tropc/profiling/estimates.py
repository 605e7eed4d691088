"""Estimated energy: each layer's work, at the prices of a table. Nothing here is measured."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tropc.profiling.fields import Report
from tropc.profiling.prices import INSTRUCTION, Prices

_PICO = 1e-12
_ACCESS_BYTES = 8
_VIEWS = ("written", "compiled", "ordinary")
_NO_WORK = {"operations": {}, "weight_bytes": 0, "moved_bytes": 0}
_METHOD = [
    "Arithmetic: every counted operation at its price. A divide is a multiply, a function such as exp is "
    "one 'other', unsigned integers cost what signed ones do, and bools what int8 does.",
    "Memory: a layer reads its inputs and weights once and writes its result once; reuse is free. Weights "
    "come from the smallest memory that holds all of the model's, and the rest from the smallest that "
    "holds it.",
    "Instruction overhead: the operations fill whole vectors, a multiply and an add share one instruction, "
    "each vector that is moved takes one, and loops, reloads and packing take none. That is a floor. "
    "Only 'as executed' has the emulator's count in place of it.",
    "Leakage, clocks and the rest of the device are left out, so a meter reads more.",
]


def summed(parts: Iterable[Any]) -> Any:
    """Numbers, or nested dictionaries of them, key by key."""
    parts = list(parts)
    if not parts or not isinstance(parts[0], Mapping):
        return sum(parts)
    keys = dict.fromkeys(key for part in parts for key in part)
    return {key: summed(part[key] for part in parts if key in part) for key in keys}


def modelled_instructions(work: Report, vector_bytes: int) -> float:
    operations, instructions = work["operations"], work["moved_bytes"] / vector_bytes
    fusable = sum(kinds["multiply"] for kinds in operations.values())
    # Products of narrow integers are summed in wide ones, by the same instruction.
    for dtype in sorted(operations, key=lambda dtype: -np.dtype(dtype).itemsize):
        fused = min(fusable, operations[dtype]["add"])
        fusable -= fused
        instructions += (sum(operations[dtype].values()) - fused) * np.dtype(dtype).itemsize / vector_bytes
    return instructions


def _joules(
    work: Report, instructions: float, all_weights: int, prices: Prices, name: str
) -> dict[str, float]:
    node, weights = prices.nodes[name], min(work["weight_bytes"], work["moved_bytes"])
    tensors = work["moved_bytes"] - weights
    picojoules = {
        "arithmetic": sum(
            times * prices.operation(name, kind, dtype)
            for dtype, kinds in work["operations"].items()
            for kind, times in kinds.items()
            if times
        ),
        "memory": (weights * node.access(all_weights) + tensors * node.access(tensors)) / _ACCESS_BYTES,
        "instruction": instructions * node.picojoules[INSTRUCTION],
    }
    parts = {f"{part}_joules": value * _PICO for part, value in picojoules.items()}
    return parts | {"joules": sum(parts.values())}


def with_estimates(layers: Sequence[Report], vector_bytes: int, prices: Prices) -> Report:
    """`layers` with their `estimated_energy`, by node and view, and the sums of that and of their `work`."""
    total = summed([dict.fromkeys(_VIEWS, _NO_WORK), *(layer["work"] or {} for layer in layers)])

    def estimate(layer: Report, node: str) -> Report:
        works = layer["work"] or dict.fromkeys(total, _NO_WORK)

        def priced(view: str, instructions: float) -> dict[str, float]:
            return _joules(works[view], instructions, total[view]["weight_bytes"], prices, node)

        views = {
            view: priced(view, modelled_instructions(work, vector_bytes)) for view, work in works.items()
        }
        if layer.get("instructions"):
            views["executed"] = priced("compiled", sum(layer["instructions"].values()))
        return views

    estimates = [{node: estimate(layer, node) for node in prices.nodes} for layer in layers]
    return {
        "layers": [layer | {"estimated_energy": each} for layer, each in zip(layers, estimates, strict=True)],
        "work": total,
        "estimated_energy": summed(estimates) or None,
        "estimated_vector_bytes": vector_bytes,
    }


def energy_model(prices: Prices) -> Report:
    """Everything that the estimates rest on."""
    return asdict(prices) | {"assumptions": [*_METHOD, *prices.assumptions]}
