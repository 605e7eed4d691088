"""What identifies a layer in a tuning file: facts of the model, and nothing of how tropc lowers it.

Files are matched by these very fields. A release that changes them must translate the old ones.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from tropc.ir.graph import Graph
from tropc.ir.operations import Contraction, Convolution, MatMul

Key = str  # canonical JSON


def as_key(fields: dict[str, Any]) -> Key:
    return json.dumps(fields, sort_keys=True)


def model_mark(keys: Iterable[Key]) -> str:
    """Names a model by its layers, so that neither renaming nor retraining changes it."""
    return hashlib.sha256("\n".join(sorted(keys)).encode()).hexdigest()[:12]


def _geometry(op: Convolution) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "strides": list(map(int, op.strides)),
        "dilations": list(map(int, op.dilations)),
        "pads": [int(pads[side]) for side in (0, 1) for pads in op.pads],
        "groups": int(op.groups),
    }
    if op.scale:
        fields["scaled"] = True
    if op.w.data is not None and op.arithmetic.combine == "add":
        live = np.isfinite(op.w.data)
        if not live.all():
            fields["masked_weights"] = int((~live).sum())
        if live.any() and op.w.data[live].min() == op.w.data[live].max():
            fields["flat"] = True
    return fields


def _fields(op: Contraction, graph: Graph) -> dict[str, Any]:
    arithmetic = op.arithmetic
    kind = "convolution" if isinstance(op, Convolution) else "matmul" if isinstance(op, MatMul) else "stage"
    fields = {
        "kind": kind,
        "arithmetic": f"{arithmetic.combine}/{arithmetic.window}/{arithmetic.channel}",
        "type": op.x.dtype.name,
        "input": list(map(int, op.x.shape)),
        "weights": list(map(int, op.w.shape)),
        "output": list(map(int, op.output.shape)),
        "constant_weights": op.w.data is not None,
        # The caller's tensors have a fixed layout, so such a layer pays for other copies.
        "reads_model_input": any(port.value is op.x for port in graph.inputs),
        "writes_model_output": any(port.value is op.output for port in graph.outputs),
    }
    if arithmetic.powers:
        fields["shift_terms"] = int(arithmetic.powers.terms)
    return fields | (_geometry(op) if isinstance(op, Convolution) else {})


def keys_of(graph: Graph) -> dict[Contraction, Key]:
    return {op: as_key(_fields(op, graph)) for op in graph.operations if isinstance(op, Contraction)}
