"""What a register tile costs on a microcontroller, which issues about one instruction a cycle."""

from dataclasses import dataclass

from tropc.ir.expression import calls
from tropc.ir.machine import VectorUnit
from tropc.ir.operations import INT8
from tropc.ir.program import Nest

# Copies and streamed layouts are estimated in the cycles of a large core, each of which does about this many.
_INSTRUCTIONS_PER_CYCLE = 3
_UNROLLED_INSTRUCTIONS = 120  # in a loop's body. More would buy a few percent with much flash
_LOOP_INSTRUCTIONS = 4
_SOFT_FLOAT_CALL = 50
# Registers for data, beside two pointers and a counter: with Thumb-1, with Thumb-2, and in the FPU.
_LOW_REGISTERS, _CORE_REGISTERS, _FLOAT_REGISTERS = 6, 11, 26
_KEPT_ACROSS_CALLS = 4


@dataclass(frozen=True)
class CoreCosts:
    """Instructions, and the registers that an operand takes."""

    registers: int
    term: float
    broadcast: float  # beside the load
    far_load: float  # to reach beyond the offset that a load can hold
    x_decoding: float
    w_decoding: float
    x_registers: int
    w_registers: int
    finish: float

    @classmethod
    def of(cls, nest: Nest, unit: VectorUnit) -> "CoreCosts":
        core, arithmetic = unit.core, nest.arithmetic
        assert core
        is_vector, is_product, powers = unit.lanes > 1, arithmetic.combine == "multiply", arithmetic.powers
        registers = unit.registers if is_vector else _CORE_REGISTERS if core.thumb2 else _LOW_REGISTERS
        has_floats = nest.result_type.kind == "f"
        if has_floats and not core.fpu:
            registers, term = _KEPT_ACROSS_CALLS, _SOFT_FLOAT_CALL * (powers.terms if powers else 1.0)
        elif powers:
            term = powers.terms * (4 if has_floats else 2)
        elif has_floats:
            registers = registers if is_vector else _FLOAT_REGISTERS // (1 + nest.has_two_stages)
            term = 1 if is_product else 2 if core.has_maxnum else 5
        elif is_product:
            term = 2 if arithmetic.packed == INT8 or not core.thumb2 else 1
        else:
            term = 2 if is_vector else 3 if arithmetic.packed else 4
        unpacks = is_product and arithmetic.packed == INT8
        store = 2 if nest.target.is_contiguous_along(nest.vector_axis) else 2 * unit.lanes
        return cls(
            registers - (not is_product or bool(powers)),  # one holds the term
            term,
            broadcast=is_vector and bool(arithmetic.packed or powers),
            far_load=0.1 if core.thumb2 else 2,
            x_decoding=2 if unpacks else not core.thumb2 and nest.x.buffer.dtype.itemsize < 4,
            w_decoding=powers.fields if powers else 2 * unpacks,
            x_registers=1 + unpacks,
            # What does not fit of a decoded weight comes from the stack sooner than it is decoded again.
            w_registers=min(powers.fields, 4) if powers and core.thumb2 else 1 + unpacks,
            finish=len(calls(nest.epilogue)) + 4 * bool(arithmetic.packed) + store,
        )

    def fits(self, rows: int, vectors: int, x_varies: bool, w_varies: bool, lanes: int) -> bool:
        """An operand that changes along a row is kept for the next row. Others are used up at once."""

        def held(registers: int, varies: bool) -> int:
            stays_scalar = lanes > 1 and not varies and not self.broadcast
            return 0 if stays_scalar else registers * (vectors if varies and rows > 1 else 1)

        operands = held(self.x_registers, x_varies) + held(self.w_registers, w_varies)
        return rows * vectors + operands <= self.registers or rows * vectors == 1

    def unrolled_steps(self, cells: int, extent: int) -> int:
        """The most, or else fewer that leave no steps over."""
        most = max(1, min(extent, int(_UNROLLED_INSTRUCTIONS / (cells * (self.term + 1) + self.w_decoding))))
        return next((steps for steps in range(most, most // 2, -1) if extent % steps == 0), most)

    def cycles(
        self, cells: int, steps: int, x_loads: int, w_loads: int, broadcasts: int, far_loads: int
    ) -> float:
        """The loads of one step include its broadcasts, and those of weights that lie in another panel."""
        step = cells * self.term + x_loads * (1 + self.x_decoding) + w_loads * (1 + self.w_decoding)
        step += broadcasts * self.broadcast + _LOOP_INSTRUCTIONS / 2
        step += far_loads * self.far_load
        return (step * steps + cells * self.finish + 2 * _LOOP_INSTRUCTIONS) / _INSTRUCTIONS_PER_CYCLE
