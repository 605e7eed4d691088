"""A graph's layers and ports as plain data, for `inspect` and the manifest."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tropc.ir.counts import count, multiplies
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import FLOAT16, Contraction, Operation
from tropc.ir.work import Shortcuts, pairs_of_layers, work_of_layers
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


def _arithmetic(ops: Sequence[Operation]) -> dict[str, Any]:
    """Of a layer whose contractions are on integers or halves, or are shifts and adds."""
    contractions = [op for op in ops if isinstance(op, Contraction)]
    bits = [8 * op.x.dtype.itemsize for op in contractions if op.x.dtype.kind == "i"]
    terms = [op.arithmetic.powers.terms for op in contractions if op.arithmetic.powers]
    halves = any(op.x.dtype == FLOAT16 for op in contractions)
    precision = f"int{max(bits)}" if bits else "fp16" if halves else None
    return ({"precision": precision} if precision else {}) | ({"terms": max(terms)} if terms else {})


def _describe_layer(ops: Sequence[Operation]) -> dict[str, Any]:
    tropical = [op for op in ops if isinstance(op, Contraction) and op.arithmetic.combine == "add"]
    constants = {value for op in ops for value in op.inputs if value.data is not None}
    return {
        "name": ops[0].name,
        "op": ops[0].kind,
        "reductions": ", ".join(dict.fromkeys(map(_reductions, tropical))) or None,
        "fused": list(dict.fromkeys(kind for op in ops for kind in op.fused if kind != op.kind)),
        **_arithmetic(ops),
        "shape": list(ops[-1].output.shape),
        "counts": count(ops),
        "weight_bytes": sum(value.nbytes for value in constants),
        "output_bytes": ops[-1].output.nbytes,
        "multiplication_free": not any(map(multiplies, ops)),
    }


def describe_layers(graph: Graph, encoded: Graph, shortcuts: Shortcuts | None = None) -> list[dict[str, Any]]:
    """`encoded` is the graph with its operands as the kernels take them."""
    forms = graph, encoded, shortcuts or {}
    layers = zip(graph.layers(), work_of_layers(*forms), pairs_of_layers(*forms), strict=True)
    return [_describe_layer(ops) | {"work": work, "pairs": dict(pairs)} for ops, work, pairs in layers]
