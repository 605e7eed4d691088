"""An ONNX node as its translator sees it, and the declarations of the supported operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import onnx

from tropc.errors import TropcError
from tropc.frontend.operators import DOMAIN, SIGNATURES
from tropc.ir.builder import Builder
from tropc.ir.operations import FLOAT32, Elementwise, Operation, Reshape, Restride, Transpose, Value

# Kernels index with 32 bits, and a padded or packed copy is larger than its tensor.
MAX_ELEMENTS = 2**28

Attribute = onnx.AttributeProto


def check_size(shape: Sequence[int], what: str) -> None:
    if not all(extent > 0 for extent in shape) or np.prod(shape, dtype=float) > MAX_ELEMENTS:
        raise TropcError(
            f"{what} has shape {list(shape)}, but a tensor must hold 1 to {MAX_ELEMENTS:,} elements"
        )


def describe(proto: onnx.NodeProto) -> str:
    return f"node {node_name(proto)!r} ({proto.op_type})"


def node_name(proto: onnx.NodeProto) -> str:
    return proto.name or next(iter(proto.output), proto.op_type)


class Node(Builder):
    def __init__(self, proto: onnx.NodeProto, opset: int, inputs: Sequence[Value | None]) -> None:
        super().__init__(node_name(proto), proto.op_type, proto.output[0])
        self.proto, self.opset, self.inputs = proto, opset, inputs

    def refuse(self, problem: str) -> NoReturn:
        raise TropcError(f"{describe(self.proto)}: {problem}")

    def attribute(self, name: str, default: Any = None) -> Any:
        found = next((attribute for attribute in self.proto.attribute if attribute.name == name), None)
        value = default if found is None else onnx.helper.get_attribute_value(found)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, choices: Sequence[Any], default: Any = None) -> Any:
        value = self.attribute(name, default)
        if value not in choices:
            self.refuse(f"attribute {name!r} is {value!r}; use one of {list(choices)}")
        return value

    def _input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def optional(self, index: int) -> Value | None:
        value = self._input(index)
        if value and value.dtype != FLOAT32:
            self.refuse(f"input {value.name!r} is {value.dtype}; export the model in float32")
        if value:
            check_size(value.shape, f"{describe(self.proto)}: input {value.name!r}")
        return value

    def tensor(self, index: int) -> Value:
        return self.optional(index) or self.refuse(f"input {index} is missing")

    def constant(self, index: int, attribute: str, default: Any = None) -> Any:
        """A setting that is an input in newer opsets and an attribute in older ones, as Python numbers."""
        value = self._input(index)
        if value is None:
            return self.attribute(attribute, default)
        if value.data is None:
            self.refuse(f"input {value.name!r} ({attribute}) must be a constant")
        return value.data.ravel().tolist()

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
            self.refuse(f"{list(axes)} are not distinct axes of a tensor of rank {rank}")
        return [axis % rank for axis in axes]

    def broadcast(self, *shapes: Sequence[int]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            self.refuse(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")

    def emit(
        self, cls: type[Operation], shape: Sequence[int], dtype: np.dtype = FLOAT32, **fields: Any
    ) -> Value:
        if cls not in (Restride, Reshape, Transpose, Elementwise):  # these may never be stored
            check_size(shape, f"{describe(self.proto)}: the output")
        return super().emit(cls, shape, dtype, **fields)


Translator = Callable[[Node], Value]
Declaration = Callable[[Translator], Translator]


@dataclass(frozen=True)
class Operator:
    """The source of both the refusals and the table in the docs. Any attribute not listed is refused."""

    translate: Translator
    attributes: Mapping[str, int]
    limits: str


OPERATORS: dict[tuple[str, str], Operator] = {}


def _declare(domain: str, names: Sequence[str], attributes: Mapping[str, int], limits: str) -> Declaration:
    def declare(translate: Translator) -> Translator:
        OPERATORS.update({(domain, name): Operator(translate, attributes, limits) for name in names})
        return translate

    return declare


def operator(*names: str, limits: str = "", **attributes: int) -> Declaration:
    return _declare("", names, attributes, limits)


def tropical_operator(name: str, limits: str = "") -> Declaration:
    return _declare(DOMAIN, [name], SIGNATURES[name].attribute_types, limits)
