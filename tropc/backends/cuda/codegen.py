"""From a program to CUDA source and the launches that run it."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import tvm
from tvm import tirx
from tvm.ir import TupleType

from tropc.backends import tir
from tropc.backends.cuda.module import STATUS_WORD, Grid, Launch, Module
from tropc.backends.cuda.scalars import Code, quotient, remainder
from tropc.backends.cuda.staged import staged
from tropc.backends.cuda.streamed import streamed
from tropc.backends.cuda.thread import Thread
from tropc.ir.fold import Fold
from tropc.ir.machine import Gpu
from tropc.ir.program import Program, kernels_of
from tropc.ir.view import Buffer, Storage
from tropc.passes.gpu.planning import Variant, launched_together, most_samples, variants
from tropc.passes.gpu.plans import Plan, Staged, Streamed

_DEVICE_KERNEL = 2  # TVM's calling convention
_FIRST_KERNEL = 'extern "C" __global__'

# Where there is a driver, TVM would otherwise go on to compile the source with its own options.
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"


def buffers_of(folds: Sequence[Fold]) -> list[Buffer]:
    buffers = dict.fromkeys(view.buffer for fold in folds for view in fold.views)
    return [buffer for buffer in buffers if buffer.storage is not Storage.NOWHERE]


def grid_of(plans: Sequence[Plan]) -> Grid:
    plan, tile = plans[0], plans[0].tile
    if isinstance(plan, Streamed):
        items = max(each.tile.count(each.tile.fold.parallel[1:]) for each in plans)
        return Grid(tile.extents[0], items, plan.items, len(plans))
    ((axes, per_block), *others) = plan.block_order
    repeats = math.prod(-(-tile.count(axes) // per_block) for axes, per_block in others)
    return Grid(tile.extents[0], tile.count(axes[1:]), per_block, repeats)


def kernel_function(
    symbol: str, plans: Sequence[Plan], *, batched: bool, checks_indices: bool = False
) -> Any:
    code, batch = Code(), tirx.Var("batch", "int32")
    buffers = buffers_of([plan.tile.fold for plan in plans]) + [STATUS_WORD] * checks_indices
    pointers = [tirx.Var("buffer", tir.pointer_type(tir.stored_type(buffer.dtype))) for buffer in buffers]
    memory = dict(zip(buffers, map(code.memory_at, pointers), strict=True))
    block, number = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
    for place, plan in enumerate(plans):
        with code.when(True if len(plans) == 1 else tirx.EQ(remainder(block, len(plans)), place)):
            thread = Thread(code, plan.tile, memory, batch if batched else 1)
            if isinstance(plan, Staged):
                staged(thread, plan, block, number)
            else:
                streamed(thread, plan, quotient(block, len(plans)), number, memory.get(STATUS_WORD))
    body = code.finish()
    for index, tag, extent in ((number, "threadIdx.x", plans[0].threads), (block, "blockIdx.x", 2**31 - 1)):
        body = tirx.AttrStmt(
            tirx.IterVar(tvm.ir.Range(0, extent), index, 1, tag), "thread_extent", extent, body
        )
    attributes = {"global_symbol": symbol, "calling_conv": _DEVICE_KERNEL, "tirx.noalias": True}
    return tirx.PrimFunc([*pointers, batch], body, ret_type=TupleType([])).with_attr(attributes)


def source_of(function: Any) -> str:
    module = tvm.IRModule({str(function.attrs["global_symbol"]): function})
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"})
    source = tvm.get_global_func("target.build.cuda")(module, target).inspect_source("cuda")
    return source[source.rindex(_FIRST_KERNEL) :]


def _signature(folds: Sequence[Fold], per_sample: Collection[Buffer], checks_indices: bool) -> str:
    """Equal for kernels that differ only in where their buffers are. Text, since NaN is unequal to itself."""
    buffers = {buffer: number for number, buffer in enumerate(buffers_of(folds))}
    return repr(
        (
            checks_indices,
            folds,
            [(buffers.get(v.buffer), v.buffer in per_sample) for f in folds for v in f.views],
        )
    )


def generate(name: str, program: Program, batched_ports: Collection[Buffer], gpu: Gpu) -> Module:
    batched, sources, launches = bool(batched_ports), list[str](), list[Launch]()
    temporaries = (
        b for kernel in kernels_of(program.steps) for b in kernel.buffers if b.storage is Storage.ARENA
    )
    per_sample = {*batched_ports, *temporaries} if batched else set()
    most = min(most_samples(program), 2**30 if batched else 1)
    known: dict[str, list[Launch]] = {}

    def launch_of(variant: Variant, checks_indices: bool) -> Launch:
        symbol, plan = f"{name}_kernel{len(sources)}", variant.plans[0]
        sources.append(
            source_of(kernel_function(symbol, variant.plans, batched=batched, checks_indices=checks_indices))
        )
        return Launch(
            symbol,
            0,
            grid_of(variant.plans),
            plan.threads,
            (),
            variant.batches,
            plan.tile.fold.multiplies,
            type(plan).__name__.lower(),
        )

    for number, layer in enumerate(program.all_layers):
        for kernel in kernels_of(layer.steps):
            for folds in launched_together(kernel):
                signature = _signature(folds, per_sample, kernel.checks_indices)
                if signature not in known:
                    known[signature] = [
                        launch_of(v, kernel.checks_indices) for v in variants(folds, per_sample, most, gpu)
                    ]
                buffers = (*buffers_of(folds), *[STATUS_WORD] * kernel.checks_indices)
                launches += [replace(launch, layer=number, buffers=buffers) for launch in known[signature]]
    return Module("".join(sources), tuple(launches), most)
