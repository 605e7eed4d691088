"""A graph's layers and ports as plain data, for `inspect` and the manifest."""

from typing import Any

from tropc.ir.counts import count, multiplies
from tropc.ir.graph import Port
from tropc.ir.operations import Contraction, Operation
from tropc.runtime.manifest import Tensor


def describe_port(port: Port) -> Tensor:
    return Tensor(port.name, list(port.value.shape), str(port.value.dtype), port.batched)


def _reductions(op: Operation) -> str | None:
    if not isinstance(op, Contraction) or op.arithmetic.combine != "add":
        return None
    return f"{op.arithmetic.window}/{op.arithmetic.channel}" if op.arithmetic.masks else op.arithmetic.channel


def describe_layer(op: Operation) -> dict[str, Any]:
    return {
        "name": op.name,
        "op": op.kind,
        "reductions": _reductions(op),
        "fused": list(op.fused),
        "shape": list(op.output.shape),
        "counts": count([op]),
        "weight_bytes": sum(value.nbytes for value in set(op.inputs) if value.data is not None),
        "output_bytes": op.output.nbytes,
        "multiplication_free": not multiplies(op),
    }
