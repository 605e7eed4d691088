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
from tropc.ir.view import Buffer, Storage, View
from tropc.passes.gpu.planning import Batch, Variant, launched_together, variants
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


def _without_storage(view: View) -> View:
    return replace(view, buffer=replace(view.buffer, storage=Storage.NOWHERE))


class _Kernels:
    """Writes each kernel once, however many launches differ only in where their buffers are."""

    def __init__(self, name: str, batch: Batch, gpu: Gpu) -> None:
        self._name, self._batch, self._gpu = name, batch, gpu
        self._known: dict[str, list[Launch]] = {}
        self.sources: list[str] = []

    def _write(self, variant: Variant, checks_indices: bool) -> Launch:
        symbol, plans = f"{self._name}_kernel{len(self.sources)}", variant.plans
        function = kernel_function(symbol, plans, batched=self._batch.varies, checks_indices=checks_indices)
        self.sources.append(source_of(function))
        multiplies, schedule = plans[0].tile.fold.multiplies, type(plans[0]).__name__.lower()
        return Launch(
            symbol, None, grid_of(plans), plans[0].threads, (), variant.batches, multiplies, schedule
        )

    def launches(self, folds: tuple[Fold, ...], layer: int | None, checks_indices: bool) -> list[Launch]:
        buffers = buffers_of(folds)
        views = (view for fold in folds for view in fold.views if view.buffer in buffers)
        roles = [(buffers.index(view.buffer), view.buffer in self._batch.per_sample) for view in views]
        shapes = [fold.with_views(list(map(_without_storage, fold.views))) for fold in folds]
        signature = repr((shapes, roles, checks_indices))  # text, since NaN is unequal to itself
        if signature not in self._known:
            planned = variants(folds, self._batch, self._gpu)
            self._known[signature] = [self._write(variant, checks_indices) for variant in planned]
        arguments = (*buffers, *[STATUS_WORD] * checks_indices)
        return [replace(launch, layer=layer, buffers=arguments) for launch in self._known[signature]]


def generate(
    name: str, program: Program, layers: Sequence[int], batched_ports: Collection[Buffer], gpu: Gpu
) -> Module:
    """`layers` holds each operation's place among the manifest's layers."""
    batch = Batch.of(program, batched_ports)
    kernels = _Kernels(name, batch, gpu)
    launches = tuple(
        launch
        for layer, lowered in zip([*layers, None], program.all_layers, strict=True)
        for kernel in kernels_of(lowered.steps)
        for folds in launched_together(kernel)
        for launch in kernels.launches(folds, layer, kernel.checks_indices)
    )
    return Module("".join(kernels.sources), launches, batch.most)
