"""Compile kernels to an object file with a plain C ABI, and nothing of TVM's runtime in it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import TupleType

from tropc.backends import llvm_text, tir
from tropc.backends.cortex_m.listing import write_listing
from tropc.backends.map_schedule import assignment_loops
from tropc.backends.pointer_walk import walk_pointers
from tropc.backends.reduce_schedule import reduction_loops
from tropc.backends.shared_loops import stretch, whole
from tropc.backends.stencil.tile import stencil_loops
from tropc.backends.targets import InstructionSet
from tropc.backends.tile_schedule import contraction_loops
from tropc.ir.machine import VectorUnit
from tropc.ir.program import Assignment, Kernel, Nest, Part, Reduction
from tropc.ir.stencil import Stencil
from tropc.runtime.library import memory_file

# No simplifier runs here: TVM's rewrites assume that floats are finite.
_TO_VECTORS = tvm.transform.Sequential(
    [
        tirx.transform.VectorizeLoop(),
        tirx.transform.UnrollLoop(),
        tirx.transform.ConvertSSA(),
        tirx.transform.LowerIntrin(),
    ]
)


def _function(symbol: str, kernel: Kernel, unit: VectorUnit) -> Any:
    pointers = {
        buffer: tirx.Var("buffer", tir.pointer_type(tir.stored_type(buffer.dtype)))
        for buffer in kernel.buffers
    }
    report = tirx.Var("report", tir.pointer_type("int32")) if kernel.reports_to else None

    def loops(part: Part) -> tir.Stmt:
        if isinstance(part, Nest):
            return contraction_loops(part, pointers, unit)
        if isinstance(part, Reduction):
            return reduction_loops(part, pointers, unit, report)
        if isinstance(part, Stencil):
            return stencil_loops(part, pointers, unit, report)
        assert isinstance(part, Assignment)
        return assignment_loops(part, pointers, unit, report)

    bounds = [tirx.Var(name, "int32") for name in ("first", "stop") if kernel.tasks > 1]
    parts = (
        stretch(part, kernel.tasks, *bounds) if bounds else whole(part) for part in map(loops, kernel.parts)
    )
    body = walk_pointers(tirx.stmt_seq(*parts))
    parameters = [*pointers.values(), *([] if report is None else [report]), *bounds]
    return tirx.PrimFunc(parameters, body, ret_type=TupleType([])).with_attr("global_symbol", symbol)


def write_object(
    kernels: Mapping[str, Kernel], triple: str, instruction_set: InstructionSet, path: Path
) -> None:
    functions = {
        symbol: _function(symbol, kernel, instruction_set.unit) for symbol, kernel in kernels.items()
    }
    write_functions(functions, triple, instruction_set, path)


def write_functions(
    functions: Mapping[str, Any], triple: str, instruction_set: InstructionSet, path: Path
) -> None:
    target = tvm.target.Target(
        {
            "kind": "llvm",
            "mtriple": triple,
            "mcpu": instruction_set.llvm_cpu,
            "mattr": list(instruction_set.llvm_features),
            "opt-level": 0 if instruction_set.unit.core else 2,
            **({"mfloat-abi": "soft"} if "androideabi" in triple else {}),  # floats pass in integer registers
            # Or TVM warns that it guesses so.
            **({"vector-width": 128} if triple.startswith(("wasm", "thumb")) else {}),
        }
    )
    module = tvm.IRModule(functions)
    with target:
        module = _TO_VECTORS(tirx.transform.BindTarget(target)(module))
        built = tvm.get_global_func("target.build.llvm")(module, target)
    if instruction_set.unit.core:
        write_listing(built.inspect_source("ll"), triple, instruction_set, path.with_suffix(".s"))
    elif llvm_text.needs_tidying(triple, instruction_set):
        llvm_text.write_tidy_object(built.inspect_source("ll"), triple, instruction_set, path)
    else:
        # LLVM ends the process if a write fails, as on a full disk.
        with os.fdopen(memory_file(path.name), "rb") as file:
            built.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
            path.write_bytes(file.read())
