"""Give each kernel of a program its plans: one for each range of batch sizes that wants its own."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tropc.ir.fold import Fold
from tropc.ir.machine import Gpu
from tropc.ir.program import Kernel, Program, kernels_of
from tropc.ir.view import MAX_BUFFER_ELEMENTS, Buffer, Storage
from tropc.passes.gpu.candidates import candidates
from tropc.passes.gpu.cost import cycles
from tropc.passes.gpu.operands import as_fold
from tropc.passes.gpu.plans import Plan, Streamed
from tropc.passes.gpu.tiles import Tile

# The least batch of each range, and the one that it is tuned for.
_BATCHES = ((1, 1), (4, 8), (24, 64))
# A range gets its own kernel if that saves this share of the time, launch included.
_WORTH_A_KERNEL, _LAUNCH_CYCLES = 0.03, 3000
_THREADS_PER_MULTIPROCESSOR = 1024
_FILL_THREADS = 128


@dataclass(frozen=True)
class Variant:
    """One launch, for some batches. Several plans are fills, which run side by side."""

    plans: tuple[Plan, ...]
    batches: range


def launched_together(kernel: Kernel) -> list[tuple[Fold, ...]]:
    """Fills are independent. Any other part may read what an earlier one wrote."""
    folds = tuple(as_fold(part) for part in kernel.parts if part.views[0].size)
    if folds and not any(fold.sources for fold in folds):
        return [folds]
    return [(fold,) for fold in folds]


@dataclass(frozen=True)
class Batch:
    """The buffers that hold one sample after another, and the most samples that one pass can index."""

    per_sample: frozenset[Buffer]
    most: int

    @classmethod
    def of(cls, program: Program, batched_ports: Collection[Buffer]) -> "Batch":
        if not batched_ports:
            return cls(frozenset(), 1)
        buffers = {buffer for kernel in kernels_of(program.steps) for buffer in kernel.buffers}
        largest = max(
            (buffer.size for buffer in buffers if buffer.storage is not Storage.CONSTANT), default=1
        )
        temporaries = (buffer for buffer in buffers if buffer.storage is Storage.ARENA)
        return cls(frozenset((*batched_ports, *temporaries)), MAX_BUFFER_ELEMENTS // max(1, largest))

    @property
    def varies(self) -> bool:
        return bool(self.per_sample)

    def applied(self, fold: Fold, samples: int) -> Fold:
        """With the batch as its first axis."""
        views = [
            view.with_axes(0, 0, [samples], [view.buffer.size * (view.buffer in self.per_sample)])
            for view in fold.views
        ]
        return replace(fold.with_views(views), parallel_axes=fold.parallel_axes + 1)


def plans_for(fold: Fold, least_batch: int, gpu: Gpu) -> Iterator[Plan]:
    plans = candidates(fold, gpu.multiprocessors * _THREADS_PER_MULTIPROCESSOR)
    return (plan for plan in plans if plan.tile.extents[0] <= least_batch)


def best_plan(fold: Fold, least_batch: int, gpu: Gpu) -> Plan:
    return min(plans_for(fold, least_batch, gpu), key=lambda plan: cycles(plan, gpu))


def _is_worth_a_kernel(plan: Plan, earlier: Plan, gpu: Gpu) -> bool:
    """Beside the plan of the smaller batches, run on this one."""
    reused = replace(earlier, tile=Tile(plan.tile.fold, earlier.tile.extents))
    new, old = (cycles(each, gpu) + _LAUNCH_CYCLES for each in (plan, reused))
    return new < old * (1 - _WORTH_A_KERNEL)


def variants(folds: tuple[Fold, ...], batch: Batch, gpu: Gpu) -> list[Variant]:
    if len(folds) > 1:
        batched = (batch.applied(fold, 1) for fold in folds)
        plans = (Streamed(Tile(fold, (1,) * len(fold.shape)), _FILL_THREADS) for fold in batched)
        return [Variant(tuple(plans), range(1, batch.most + 1))]
    chosen: dict[int, Plan] = {}
    for least, typical in _BATCHES:
        if least <= batch.most:
            fold = batch.applied(folds[0], min(typical, batch.most))
            plan = best_plan(fold, least, gpu)
            if not chosen or _is_worth_a_kernel(plan, chosen[max(chosen)], gpu):
                chosen[least] = plan
    stops = [*list(chosen)[1:], batch.most + 1]
    return [Variant((chosen[least],), range(least, stop)) for least, stop in zip(chosen, stops, strict=True)]
