"""A whole training kernel: the body of an OpenMP parallel region, linked as a shared library."""

import itertools
import tempfile
from pathlib import Path
from typing import Any

from tvm import tirx
from tvm.ir import TupleType

from tropc.backends import tir
from tropc.backends.codegen import write_functions
from tropc.backends.targets import Target
from tropc.backends.tir import Expr, TirBuffer
from tropc.backends.training.backward import differentiate
from tropc.backends.training.code import Code
from tropc.backends.training.forward import evaluate
from tropc.backends.training.packing import Strips
from tropc.backends.training.tile import Frame
from tropc.ir.machine import VectorUnit
from tropc.ir.training import ENTRY_POINT, Operands, Packing, Sizes, Task, Variant
from tropc.runtime.toolchain import zig

_FLOAT_BYTES = 4


def _record(code: Code, kind: Any, memory: TirBuffer, start: Expr = 0) -> Any:
    return kind(*(code.bind(tir.load(memory, start + i)) for i in range(len(kind._fields))))


def _run_task(frame: Frame, task: Task) -> None:
    code, variant, sizes, memory = frame.code, frame.variant, frame.sizes, frame.memory
    zero = code.constant(0)
    fill = code.splat(tirx.reinterpret("float32", tirx.Cast("int32", sizes.fill)))
    # Packing writes only real elements, so padding is filled once.
    code.fill(frame.x, frame.x_packing.size, fill)
    code.fill(frame.y, frame.y_packing.size, zero)
    with code.loop(task.first_strip, task.end_strip, code.lanes) as first:
        inputs, outputs = (
            Strips(code, memory.plan, sizes, packing, first, task.end_strip)
            for packing in (frame.x_packing, frame.y_packing)
        )
        with code.loop(task.first_group, task.end_group) as group:
            inputs.pack(memory.x, group, frame.x, fill)
            if not variant.backward:
                evaluate(frame, group)
                outputs.unpack(frame.y, memory.y, group)
            else:
                outputs.pack(memory.y, group, frame.y, zero)
                if variant.to_input:
                    code.fill(frame.to_x, frame.x_packing.size, zero)
                differentiate(frame, group)
                if variant.to_input:
                    inputs.unpack(frame.to_x, memory.to_x, group, adding=True)


def _function(variant: Variant, unit: VectorUnit) -> Any:
    code, argument = Code(unit.lanes), tirx.Var("operands", tir.pointer_type("int64"))
    addresses = _record(code, Operands, code.memory_at(argument))
    plan = code.memory(addresses.plan, "int64")
    sizes = _record(code, Sizes, plan)
    x_packing, y_packing = (
        _record(code, Packing, plan, len(Sizes._fields + i * Packing._fields)) for i in (0, 1)
    )

    # OpenMP may grant fewer threads than there are tasks.
    thread, threads = (
        code.bind(tirx.Cast("int64", tirx.call_extern("int32", name)))
        for name in ("omp_get_thread_num", "omp_get_num_threads")
    )
    with code.loop(thread, sizes.tasks, threads) as number:
        task = _record(code, Task, plan, sizes.task_table + number * len(Task._fields))
        factors = number * sizes.groups * sizes.outputs * sizes.channels
        offsets = {"to_x": task.to_x_offset, "to_weight": factors * sizes.taps, "to_scale": factors}
        tensors = {
            name: code.memory(address + offsets.get(name, 0) * _FLOAT_BYTES)
            for name, address in addresses._asdict().items()
        }
        starts = itertools.accumulate(
            (number * sizes.scratch, x_packing.size, x_packing.size, y_packing.size)
        )
        x, to_x, y, lane_sums = (code.memory(addresses.scratch + start * _FLOAT_BYTES) for start in starts)
        memory = Operands(**tensors | {"plan": plan})
        _run_task(
            Frame(code, variant, sizes, memory, x_packing, y_packing, x, to_x, y, lane_sums, unit), task
        )
    function = tirx.PrimFunc([argument], code.finish(), ret_type=TupleType([]))
    return function.with_attr("global_symbol", ENTRY_POINT)


def build(variant: Variant, target: Target) -> bytes:
    """The library leaves OpenMP and `memset` undefined, to take those of the process that loads it."""
    with tempfile.TemporaryDirectory() as name:
        folder, (instruction_set,) = Path(name), target.instruction_sets
        functions = {ENTRY_POINT: _function(variant, target.unit)}
        write_functions(functions, target.triple, instruction_set, folder / "kernel.o")
        options = ["-shared", "--strip-debug", "-znoexecstack", f"-zmax-page-size={target.page_size}"]
        zig("ld.lld", *options, "kernel.o", "-o", "kernel.so", folder=folder)
        return (folder / "kernel.so").read_bytes()
