"""Support a batch whose size is chosen at run time.

A bundle runs such a batch sample by sample. That is right only if no sample affects another, so the model is
imported at two batch sizes and compared: every tensor must either grow along its leading axis alone, or not
change at all. None of the IR's operations can mix samples while keeping to that.
"""

from dataclasses import replace
from itertools import zip_longest

import numpy as np
import onnx

from tropc.errors import TropcError
from tropc.frontend.importer import import_graph
from tropc.frontend.shapes import InputShapes, shape_flag
from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Elementwise, Operation, Pad, Value

_PROBE_BATCH = 3


def _grows(one: Value, many: Value) -> bool:
    return bool(one.shape) and many.shape == (one.shape[0] * _PROBE_BATCH, *one.shape[1:])


def _is_separable(one: Value, many: Value) -> bool:
    if one.data is not None and many.data is not None:
        return np.array_equal(one.data, many.data, equal_nan=True)
    return one.shape == many.shape or _grows(one, many)


def _treats_samples_alike(one: Operation, many: Operation) -> bool:
    if type(one) is not type(many) or len(one.inputs) != len(many.inputs):
        return False
    # Shape arithmetic can carry the batch size into a literal or a setting.
    if (
        isinstance(one, Elementwise)
        and isinstance(many, Elementwise)
        and repr(one.expression) != repr(many.expression)
    ):
        return False
    if (
        isinstance(one, Pad)
        and isinstance(many, Pad)
        and (one.pads != many.pads or repr(one.value) != repr(many.value))
    ):
        return False
    inputs = list(zip(one.inputs, many.inputs, strict=True))
    reads_batch = any(_grows(*pair) for pair in inputs)
    writes_batch = _grows(one.output, many.output) if reads_batch else one.output.shape == many.output.shape
    return writes_batch and all(_is_separable(*pair) for pair in inputs)


def import_batched(model: onnx.ModelProto, shapes: InputShapes) -> Graph:
    """The graph for one sample, with the ports that carry the batch marked."""
    flags = " ".join(shape_flag(name, shapes.sample[name]) for name in sorted(shapes.batched))
    remedy = f"Fix the batch size, for example with {flags}"
    one = import_graph(model, shapes.sample)
    try:
        many = import_graph(model, shapes.at_batch(_PROBE_BATCH))
    except TropcError as error:
        raise TropcError(f"it does not take every batch size: {error}. {remedy}") from error

    for small, large in zip_longest(one.operations, many.operations):
        if not _treats_samples_alike(small, large):
            raise TropcError(
                f"node {(large or small).name!r} does not keep the samples of a batch apart. {remedy}"
            )

    def marked(ports: tuple[Port, ...], probes: tuple[Port, ...]) -> tuple[Port, ...]:
        for port, probe in zip(ports, probes, strict=True):
            if not _is_separable(port.value, probe.value):
                raise TropcError(f"output {port.name!r} is computed from the batch size. {remedy}")
        return tuple(
            replace(p, batched=_grows(p.value, probe.value)) for p, probe in zip(ports, probes, strict=True)
        )

    return replace(one, inputs=marked(one.inputs, many.inputs), outputs=marked(one.outputs, many.outputs))
