"""The stages that need no back end: from an ONNX file to the optimised graph."""

from dataclasses import replace
from os import PathLike
from typing import Any

from tropc.errors import naming
from tropc.frontend.batching import import_batched
from tropc.frontend.fingerprint import fingerprint
from tropc.frontend.importer import import_graph
from tropc.frontend.limits import Allowance
from tropc.frontend.loading import read_model, stored_bytes
from tropc.frontend.operators import inline_other_functions
from tropc.frontend.shapes import ShapeOption, input_shapes
from tropc.ir.graph import Graph
from tropc.passes.cspnn import choose_cspnn_forms
from tropc.passes.distribute_reductions import distribute_reductions
from tropc.passes.fold_affine import fold_affine
from tropc.passes.fuse import fuse
from tropc.passes.gather_layers import gather_layers
from tropc.passes.lifting import lift
from tropc.passes.sink_broadcasts import sink_broadcasts
from tropc.precision.choice import approximate
from tropc.precision.options import Numerics


def _lifted(graph: Graph) -> Graph:
    """Whole layers first, since distributing a reduction could take one apart."""
    graph = lift(graph)
    distributed = distribute_reductions(graph)
    return graph if distributed is graph else lift(replace(distributed, near_misses=()))


def load_unfused(path: str | PathLike[str], shape: ShapeOption = None) -> Graph:
    model = read_model(path)
    stored = stored_bytes(model)  # before inlining multiplies it
    with naming(path):
        model = inline_other_functions(model) if model.functions else model
        shapes = input_shapes(model.graph, shape)
        if shapes.batched:
            graph = import_batched(model, shapes, stored)
        else:
            graph = import_graph(model, shapes.sample, stored)
    graph = replace(graph, source_weights=fingerprint(model))
    written, collapsed = _lifted(graph), choose_cspnn_forms(graph)
    graph = sink_broadcasts(written if collapsed is graph else _lifted(collapsed))
    with naming(path):
        values = [*(v for op in graph.operations for v in op.inputs), *(p.value for p in graph.outputs)]
        Allowance(stored).check_constants(values)
    return replace(graph, written=written)


def load_graph(path: str | PathLike[str], shape: ShapeOption = None) -> Graph:
    return gather_layers(fuse(fold_affine(load_unfused(path, shape))))


def load_approximated(
    path: str | PathLike[str], shape: ShapeOption, numerics: Numerics
) -> tuple[Graph, dict[str, Any] | None]:
    """The graph under `--precision` and `--mul-free`, and the manifest's account of what they changed."""
    if numerics.is_exact:
        return load_graph(path, shape), None
    graph = fold_affine(load_unfused(path, shape), keep_powers=numerics.mul_free)
    with naming(path):
        graph, accuracy = approximate(graph, numerics)
    return gather_layers(fuse(graph)), accuracy
