"""An ONNX node as its translator sees it, and the declarations of the supported operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import onnx

from tropc.errors import TropcError
from tropc.frontend.evaluator import Evaluator
from tropc.frontend.limits import LONGEST_SETTING, TURN_STEPS, Allowance, check_size
from tropc.frontend.operators import DOMAIN, SIGNATURES
from tropc.ir.builder import Builder
from tropc.ir.expression import DTYPES, calls
from tropc.ir.operations import (
    FLOAT32,
    Contraction,
    Convolution,
    Elementwise,
    Operation,
    Reduce,
    Reducer,
    Reshape,
    Restride,
    Transpose,
    Value,
    identity_of,
)

INDEX_BYTES = 8  # of an element of a table, while it is made
_ERF_PASSES = 32  # NumPy has no erf, so it goes through Python's floats
_WORKING_ROOM = 4  # times the allowance: the evaluator holds its inputs, temporaries and results at once
FLOATS = ("float32",)
INTEGERS = tuple(name for name in DTYPES if "int" in name)

Attribute = onnx.AttributeProto


class UnsupportedError(TropcError):
    """The node is valid ONNX, so it can still be evaluated if its inputs are constants."""


def describe(proto: onnx.NodeProto) -> str:
    return f"node {node_name(proto)!r} ({proto.op_type})"


def node_name(proto: onnx.NodeProto) -> str:
    return proto.name or next(filter(None, proto.output), proto.op_type)


class Folding:
    """What the nodes of one import share for computing on constants."""

    def __init__(self, allowance: Allowance) -> None:
        self.allowance = allowance
        self.evaluator = Evaluator(allowance.seconds, _WORKING_ROOM * allowance.bytes)
        self.contiguous: dict[Value, Value] = {}


class Node(Builder):
    def __init__(
        self, proto: onnx.NodeProto, name: str, opset: int, inputs: Sequence[Value | None], folding: Folding
    ) -> None:
        super().__init__(name, proto.op_type, next(filter(None, proto.output)))
        self.proto, self.opset, self.inputs = proto, opset, inputs
        self.folding, self.allowance = folding, folding.allowance

    @cached_property
    def schema(self) -> onnx.defs.OpSchema:
        """Standard operators only."""
        return onnx.defs.get_schema(self.kind, self.opset)

    def refuse(self, problem: str, error: type[TropcError] = TropcError) -> NoReturn:
        raise error(f"{describe(self.proto)}: {problem}")

    def check_size(self, shape: Sequence[int], what: str = "the output") -> None:
        check_size(shape, f"{describe(self.proto)}: {what}", self.allowance.elements)

    def spend(self, *, memory: int = 0, steps: int = 0, scratch: int = 0) -> None:
        """Call it before making a table, or computing on constants. `scratch` bytes are freed again."""
        self.allowance.check_bytes(scratch, describe(self.proto))
        self.allowance.spend(describe(self.proto), memory=memory, steps=steps)

    def attribute(self, name: str, default: Any = None) -> Any:
        """If the node does not set it: the default of its opset, or else `default`."""
        found = next((attribute for attribute in self.proto.attribute if attribute.name == name), None)
        if found is None and not self.proto.domain and name in self.schema.attributes:
            found = self.schema.attributes[name].default_value
        value = onnx.helper.get_attribute_value(found) if found is not None and found.type else default
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, choices: Sequence[Any], default: Any = None) -> Any:
        value = self.attribute(name, default)
        if value not in choices:
            self.refuse(f"attribute {name!r} is {value!r}; use one of {list(choices)}")
        return value

    def positive(self, name: str) -> Any:
        value = self.attribute(name)
        return value if value > 0 else self.refuse(f"attribute {name!r} is {value}, but must be positive")

    def optional(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def tensor(self, index: int, least_rank: int = 0) -> Value:
        value = self.optional(index) or self.refuse(f"input {index} is missing")
        if len(value.shape) < least_rank:
            self.refuse(f"input {value.name!r} has shape {list(value.shape)}, but needs {least_rank} axes")
        return value

    def tensors(self) -> list[Value]:
        return list(map(self.tensor, range(len(self.inputs))))

    def named(self, name: str) -> Value | None:
        """The input that the node's opset calls `name`, if it has one."""
        return dict(zip((formal.name for formal in self.schema.inputs), self.inputs, strict=False)).get(name)

    def constant(self, name: str, default: Any = None) -> Any:
        """A setting that is an input in newer opsets and an attribute in older ones, as Python numbers."""
        value = self.named(name)
        if value is None:
            return self.attribute(name, default)
        if value.data is None:
            self.refuse(f"input {value.name!r} ({name}) must be a constant")
        if value.size > max(LONGEST_SETTING, len(self.proto.output)):
            self.refuse(f"input {value.name!r} ({name}) has {value.size:,} values, which is too many")
        return value.data.ravel().tolist()

    def has_output(self, index: int) -> bool:
        return any(self.proto.output[index : index + 1])

    def axes(self, axes: Sequence[int], rank: int) -> list[int]:
        if not all(-rank <= axis < rank for axis in axes) or len({axis % rank for axis in axes}) < len(axes):
            self.refuse(f"{list(axes)} are not distinct axes of a tensor of rank {rank}")
        return [axis % rank for axis in axes]

    def axis(self, x: Value) -> int:
        """The axis of `x` that the attribute 'axis' names."""
        return self.axes([self.attribute("axis")], len(x.shape))[0]

    def broadcast(self, *shapes: Sequence[int]) -> tuple[int, ...]:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            self.refuse(f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")

    def check_broadcast(self, value: Value, shape: Sequence[int]) -> None:
        """For an input that may be broadcast, but may not make the result larger."""
        if self.broadcast(value.shape, shape) != tuple(shape):
            self.refuse(f"input {value.name!r} has shape {list(value.shape)}, which exceeds {list(shape)}")

    def emit(
        self, cls: type[Operation], shape: Sequence[int], dtype: np.dtype = FLOAT32, **fields: Any
    ) -> Value:
        op = cls(name=self.name, kind=self.kind, output=Value("", tuple(map(int, shape)), dtype), **fields)
        is_constant = 0 in shape or all(value.data is not None for value in op.inputs)
        # Views and broadcasts may never be stored, since lifting and fusion remove them.
        if is_constant or cls not in (Restride, Reshape, Transpose, Elementwise):
            self.check_size(shape)
        if is_constant and op.output.size:
            self._spend_on_folding(op)
        return super().emit(cls, shape, dtype, **fields)

    def _spend_on_folding(self, op: Operation) -> None:
        size, memory = op.output.size, op.output.nbytes
        match op:
            case Restride() | Transpose():
                self.spend(scratch=memory)
            case Reshape():
                assert op.x.data is not None
                self.spend(memory=0 if op.x.data.flags.c_contiguous else memory)
            case Convolution():
                steps = size * op.channels * op.taps
                # The reference loops over the taps, and holds every window, or else two taps' terms.
                is_linear = op.arithmetic.combine == "multiply"
                held = steps * op.groups // op.output.shape[1] if is_linear else 2 * size * op.channels
                steps += op.taps * TURN_STEPS
                self.spend(memory=memory, steps=steps, scratch=held * op.x.dtype.itemsize)
            case Contraction():
                self.spend(memory=memory, steps=size * op.channels)
            case Reduce():
                self.spend(memory=memory, steps=math.prod(op.domain))
            case Elementwise():
                passes = sum(_ERF_PASSES if c.function == "erf" else 1 for c in set(calls(op.expression)))
                self.spend(memory=memory, steps=size * passes, scratch=memory * passes)
            case _:
                self.spend(memory=memory, steps=size)

    def restride(
        self, x: Value, shape: Sequence[int], starts: Sequence[int], steps: Sequence[tuple[int, int]]
    ) -> Value:
        """A view of a constant needs it contiguous. Its many slices share one such copy."""
        if x.data is not None and not x.data.flags.c_contiguous:
            if x not in self.folding.contiguous:
                self.spend(memory=x.nbytes)
                self.folding.contiguous[x] = replace(x, data=x.data.copy())
            x = self.folding.contiguous[x]
        return super().restride(x, shape, starts, steps)

    def full(self, shape: Sequence[int], number: float, dtype: np.dtype) -> Value:
        return self.expand(self.array(number, dtype), shape)

    def positions(self, x: Value, axis: int) -> Value:
        """0, 1, 2... along an axis of `x`, as int32 that broadcasts against it."""
        self.check_size(x.shape[axis : axis + 1], "one axis")
        self.spend(memory=INDEX_BYTES * x.shape[axis])
        return self.array(np.arange(x.shape[axis]).reshape(-1, *[1] * (len(x.shape) - axis - 1)), np.int32)

    def reduce(self, x: Value, reducer: Reducer, axes: Sequence[int], *, keep_axes: bool = False) -> Value:
        """Also over no axes, or over no elements."""
        if not axes:
            return x
        if not x.size:
            shape = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
            x = self.full(shape, identity_of(reducer, x.dtype), x.dtype)
        return super().reduce(x, reducer, axes, keep_axes=keep_axes)

    def slice(self, x: Value, ranges: dict[int, range]) -> Value:
        """Emits nothing if that is all of `x`."""
        cuts = {axis: part for axis, part in ranges.items() if part != range(x.shape[axis])}
        return super().slice(x, cuts) if cuts else x


Translator = Callable[[Node], Value | Sequence[Value]]
Declaration = Callable[[Translator], Translator]


@dataclass(frozen=True)
class Operator:
    """The source of both the refusals and the table in the docs. Any attribute not listed is refused."""

    translate: Translator
    attributes: Mapping[str, int]
    limits: str
    types: tuple[str, ...]  # of the data, within what the operator's schema allows
    constants: tuple[str, ...] = ()  # the inputs that must be known at compile time, by their schema names


OPERATORS: dict[tuple[str, str], Operator] = {}


def _declare(domain: str, names: Sequence[str], *fields: Any) -> Declaration:
    def declare(translate: Translator) -> Translator:
        OPERATORS.update({(domain, name): Operator(translate, *fields) for name in names})
        return translate

    return declare


def operator(
    *names: str,
    limits: str = "",
    types: tuple[str, ...] = DTYPES,
    constants: tuple[str, ...] = (),
    attributes: Mapping[str, int] | None = None,
    **more_attributes: int,
) -> Declaration:
    """`attributes` is for a set that several operators share."""
    return _declare("", names, {**(attributes or {}), **more_attributes}, limits, types, constants)


def tropical_operator(name: str, limits: str = "") -> Declaration:
    return _declare(DOMAIN, [name], SIGNATURES[name].attribute_types, limits, FLOATS)
