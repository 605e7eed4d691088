"""Encode the operands of integer and shift-add contractions for the kernels, which work on 32-bit words.

Before:  y = Contraction(x: int8[C], w: int8[C])
After:   y = Contraction(x: int32[C/4], w: int32[C/4]), with four channels packed into each word

So a CPU's layouts and tiles are those of float32, and a load alone broadcasts x. Word j holds channels j,
j + C/4 and so on, which makes packing a few shifts in any layout. Where 4 does not divide C, the last part
steps back; for a sum, the channels that it repeats are zeroed. A GPU pairs up int16 as it loads them.

Halves stay as they are, with twice the lanes; only their epilogue is made to take a total of either width.
A microcontroller packs only what it has instructions for, and leaves the rest narrow.
For shifts and adds, each weight becomes its code. The result is for `lower` alone: `reference` cannot run it.
"""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tropc.ir.builder import Builder
from tropc.ir.expression import IDENTITY, Expression, Operand, call, substitute
from tropc.ir.graph import Graph
from tropc.ir.machine import Core, Gpu, VectorUnit
from tropc.ir.operations import (
    FLOAT16,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    Contraction,
    Convolution,
    Elementwise,
    MatMul,
    Operation,
    Value,
)
from tropc.ir.powers import Powers
from tropc.passes.taps_as_channels import taps_as_channels

_X, _W = Operand(0), Operand(1)


class _Encoder:
    def __init__(self, op: Contraction, producers: dict[Value, Operation], emitted: list[Operation]) -> None:
        self.op, self.builder, self._producers = op, Builder.for_layer_of(op, emitted), producers

    def _source(self, value: Value) -> tuple[Expression, Value]:
        """What this layer converts from a model's input is converted while it is encoded."""
        match self._producers.get(value):
            case Elementwise(name=self.op.name, operands=(source,)) as op if source.shape == value.shape:
                return op.expression, source
        return IDENTITY, value

    def _cast(self, value: Value, dtype: np.dtype, shift: int = 0) -> Value:
        if value.dtype == dtype and not shift:
            return value
        expression, source = self._source(value)
        cast = call(f"to_{dtype}", expression)
        return self.builder.elementwise(call("shift_left", cast, shift) if shift else cast, source)

    def _narrowing(self, total: Expression = _X) -> Expression:
        return self.op.epilogue_after(call(f"to_{self.op.arithmetic.total_type(self.op.x.dtype)}", total))

    def widened(self, dtype: np.dtype) -> Contraction:
        op = self.op
        if op.x.dtype == dtype:
            return op
        return replace(op, x=self._cast(op.x, dtype), w=self._cast(op.w, dtype), epilogue=self._narrowing())

    def coded(self, powers: Powers, weights: np.ndarray, *, stays_narrow: bool) -> Contraction:
        op = self.op
        if op.x.dtype == FLOAT32:
            w = self.builder.array(powers.codes(np.ldexp(weights, powers.reach).astype(np.int64)), INT32)
            return replace(op, w=w, arithmetic=replace(op.arithmetic, product=powers.float_product(_X, _W)))
        codes = powers.codes(weights)
        excess = op.per_output(powers.excess(codes).sum(op.reduced_axes, keepdims=True))
        if stays_narrow:
            x, w = op.x, self.builder.array(powers.narrowed(codes), powers.narrowest_code)
            shifted = call("shift_left", call("to_int32", _X), powers.reach)
            product = powers.integer_product(shifted, call("to_int32", _W), 8 * w.dtype.itemsize)
        else:
            x, w = self._cast(op.x, INT32, powers.reach), self.builder.array(codes, INT32)
            product = powers.integer_product(_X, _W)
        return replace(
            op,
            x=x,
            w=w,
            arithmetic=replace(op.arithmetic, product=product),
            epilogue=op.epilogue_after(call("subtract", _X, Operand(len(op.extras) + 1))),
            extras=(*op.extras, self.builder.array(excess, INT32)),
        )

    def _words(self, value: Value, axis: int, groups: int, dtype: np.dtype) -> Value:
        builder, channels, bits = self.builder, self.op.channels, 8 * dtype.itemsize
        expression, source = self._source(value)
        before, after, places = value.shape[:axis], value.shape[axis + 1 :], range(32 // bits)
        if groups > 1:
            source, axis = builder.reshape(source, [*before, groups, channels, *after]), axis + 1
        count = math.ceil(channels / len(places))
        starts = [min(place * count, channels - count) for place in places]
        parts = [builder.slice(source, {axis: range(start, start + count)}) for start in starts]

        def field(place: int) -> Expression:
            integer = call("to_int32", substitute(expression, [Operand(place)]))
            return call("shift_left", call("bitwise_and", integer, 2**bits - 1), place * bits)

        word = reduce(partial(call, "bitwise_or"), map(field, places))
        if self.op.arithmetic.channel == "sum" and channels % len(places):
            is_new = np.add.outer(np.arange(count), starts) >= np.multiply(places, count)
            kept = np.negative(is_new, dtype=dtype).view(INT32).reshape(count, *[1] * len(after))
            word, parts = call("bitwise_and", word, Operand(len(parts))), [*parts, builder.array(kept, INT32)]
        words = builder.elementwise(word, *parts)
        return builder.reshape(words, [*before, groups * count, *after]) if groups > 1 else words

    def packed(self, dtype: np.dtype) -> Contraction:
        op = replace(
            self.op, arithmetic=replace(self.op.arithmetic, packed=dtype), epilogue=self._narrowing()
        )
        w = self._words(op.w, op.reduced_axes[0], 1, dtype)
        if not isinstance(op, Convolution):
            return replace(op, x=self._words(op.x, len(op.x.shape) - 1, 1, dtype), w=w)
        # A zeroed channel stays 0 beside this padding, which is 0 or loses to every input, 0 included.
        padding = np.full(4 // dtype.itemsize, op.pad_value, dtype).view(INT32).item()
        return replace(op, x=self._words(op.x, 1, op.groups, dtype), w=w, pad_value=padding)

    def _offset(self) -> Contraction:
        """Thumb-1 loads an unsigned number in one instruction, and a signed one in two."""
        op, offset = self.op, -int(np.iinfo(self.op.w.dtype).min)
        summed = op.channels if op.arithmetic.channel == "sum" else 1
        w = self.builder.apply(f"to_u{op.w.dtype}", self.builder.apply("bitwise_xor", op.w, -offset))
        return replace(op, w=w, epilogue=self._narrowing(call("subtract", _X, offset * summed)))

    def _for_core(self, unit: VectorUnit, core: Core) -> Contraction:
        op, is_tropical = self.op, self.op.arithmetic.combine == "add"
        if not isinstance(op, Convolution | MatMul):
            term = call(op.arithmetic.combine, call("to_int32", _X), call("to_int32", _W))
            return replace(op, arithmetic=replace(op.arithmetic, product=term), epilogue=self._narrowing())
        # Helium multiplies a widened vector by a scalar in one instruction, which packing cannot better.
        packs = core.dsp and (is_tropical or unit.lanes == 1)
        if packs and isinstance(op, Convolution):
            self.op = op = taps_as_channels(op, self.builder)
        if packs and op.channels > 1:
            return self.packed(op.x.dtype if op.channels > 2 else INT16)
        if is_tropical and not core.thumb2 and op.w.data is not None:
            return self._offset()
        return replace(op, epilogue=self._narrowing())

    def for_machine(self, machine: VectorUnit | Gpu) -> Contraction:
        op, is_tropical = self.op, self.op.arithmetic.combine == "add"
        if op.arithmetic.powers and op.w.data is not None:
            is_small = isinstance(machine, VectorUnit) and machine.core is not None
            return self.coded(op.arithmetic.powers, op.w.data, stays_narrow=is_small)
        if op.x.dtype in (FLOAT32, INT32):
            return op
        if op.x.dtype == FLOAT16:
            return replace(op, epilogue=op.epilogue_after(call("to_float32", _X)))
        if isinstance(machine, Gpu):
            return self.widened(INT16 if is_tropical else INT32)
        if machine.core:
            return self._for_core(machine, machine.core)
        if op.channels == 1 or not isinstance(op, Convolution | MatMul):
            return self.widened(INT32)
        return self.packed(INT8 if is_tropical and op.x.dtype == INT8 and op.channels > 2 else INT16)


def in_words(graph: Graph, machine: VectorUnit | Gpu) -> Graph:
    producers, operations = graph.producers(), list[Operation]()
    for op in graph.operations:
        encoded = (
            _Encoder(op, producers, operations).for_machine(machine) if isinstance(op, Contraction) else op
        )
        operations.append(encoded)
    return replace(graph, operations=tuple(operations)).pruned()
