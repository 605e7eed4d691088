"""A graph's layers and ports as plain data, for `inspect` and the manifest."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tropc.ir.counts import count, multiplies
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Contraction, Operation
from tropc.runtime.manifest import Tensor


def describe_port(port: Port) -> Tensor:
    return Tensor(port.name, list(port.value.shape), str(port.value.dtype), port.batched)


def describe_near_misses(graph: Graph) -> list[dict[str, str]]:
    return list(map(asdict, graph.near_misses))


def _reductions(op: Contraction) -> str:
    return (
        op.arithmetic.channel
        if op.kind in ("TropicalMatMul", "CSPNN")
        else f"{op.arithmetic.window}/{op.arithmetic.channel}"
    )


def describe_layer(ops: Sequence[Operation]) -> dict[str, Any]:
    tropical = [op for op in ops if isinstance(op, Contraction) and op.arithmetic.combine == "add"]
    constants = {value for op in ops for value in op.inputs if value.data is not None}
    return {
        "name": ops[0].name,
        "op": ops[0].kind,
        "reductions": ", ".join(dict.fromkeys(map(_reductions, tropical))) or None,
        "fused": list(dict.fromkeys(kind for op in ops for kind in op.fused if kind != op.kind)),
        "shape": list(ops[-1].output.shape),
        "counts": count(ops),
        "weight_bytes": sum(value.nbytes for value in constants),
        "output_bytes": ops[-1].output.nbytes,
        "multiplication_free": not any(map(multiplies, ops)),
    }
