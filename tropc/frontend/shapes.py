"""Settle the shapes of a model's inputs, from the file and from `--shape`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from tropc.errors import TropcError
from tropc.ir.operations import Shape

ShapeOption = Mapping[str, Sequence[int]] | Sequence[str] | str | None
Declared = list[int | str]


@dataclass(frozen=True)
class InputShapes:
    """`sample` has 1 for the leading size of the inputs in `batched`, which is chosen at run time."""

    sample: dict[str, Shape]
    batched: frozenset[str]

    def at_batch(self, batch: int) -> dict[str, Shape]:
        return {
            name: (batch, *shape[1:]) if name in self.batched else shape
            for name, shape in self.sample.items()
        }


def shape_flag(name: str, shape: Sequence[int | str]) -> str:
    return "--shape " + shlex.quote(f"{name}={','.join(map(str, shape))}")


def _parse(option: ShapeOption) -> dict[str, Shape]:
    if isinstance(option, Mapping):
        option = [f"{name}={','.join(map(str, np.ravel(shape)))}" for name, shape in option.items()]
    shapes = {}
    for text in map(str, option if isinstance(option, list | tuple) else filter(None, [option])):
        match = re.fullmatch(r"(.+)=\s*(\d+(?:\s*[,x]\s*\d+)*)\s*", text, re.DOTALL)
        if not match:
            raise TropcError(
                f"--shape: cannot read {text!r}. Write the input's name and sizes, as in x=1,3,32,32."
            )
        shapes[match[1]] = tuple(map(int, re.findall(r"\d+", match[2])))
    return shapes


def _declared(info: onnx.ValueInfoProto) -> Declared | None:
    tensor = info.type.tensor_type
    if not tensor.elem_type:
        raise TropcError(f"input {info.name!r} is not a tensor; export the model with tensors as inputs")
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    ]


def _check_given(name: str, given: Shape, declared: Declared | None) -> None:
    if declared is not None and (
        len(given) != len(declared)
        or any(isinstance(d, int) and d != g for d, g in zip(declared, given, strict=True))
    ):
        raise TropcError(f"--shape: input {name!r} is declared as {declared}, so it cannot be {list(given)}")
    if given.count(0) > (declared or []).count(0):
        raise TropcError(
            f"--shape: {list(given)} would leave input {name!r} empty. Give sizes of at least 1."
        )


def input_shapes(graph: onnx.GraphProto, option: ShapeOption) -> InputShapes:
    given = _parse(option)
    weights = {tensor.name for tensor in graph.initializer}
    declared = {info.name: _declared(info) for info in graph.input if info.name not in weights}
    for name, shape in given.items():
        if name not in declared:
            raise TropcError(f"--shape: there is no input {name!r}. The inputs are {list(declared)}.")
        _check_given(name, shape, declared[name])

    # A symbol that --shape fixes for one input is fixed for all.
    bound = {
        s: n for name in given for s, n in zip(declared[name] or (), given[name], strict=False) if s != "?"
    }
    sample, batch_symbols = {}, dict[str, str]()
    for name, sizes in declared.items():
        if name in given:
            sample[name] = given[name]
            continue
        sizes = ["SIZE", "..."] if sizes is None else [bound.get(size, size) for size in sizes]
        if any(isinstance(size, str) for size in sizes[1:]):
            raise TropcError(
                f"input {name!r} has sizes that are not fixed. Fill them in: {shape_flag(name, sizes)}"
            )
        if sizes and isinstance(sizes[0], str):
            batch_symbols[name] = sizes[0]
        sample[name] = tuple(size if isinstance(size, int) else 1 for size in sizes)
    if len(set(batch_symbols.values()) - {"?"}) > 1:
        flags = " ".join(shape_flag(name, sample[name]) for name in batch_symbols)
        raise TropcError(
            f"the inputs have different symbolic batches. Fix their sizes, for example with {flags}"
        )
    return InputShapes(sample, frozenset(batch_symbols))
