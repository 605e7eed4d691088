"""A tropical convolution and its gradients through compiled kernels, on PyTorch's own threads."""

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tropc.backends.selection import native_target
from tropc.backends.targets import Target
from tropc.ir.training import ENTRY_POINT, Convolution, Operands, Variant
from tropc.nn import kernel_cache
from tropc.passes.strips import Plan, plan_strips
from tropc.runtime.library import Library

# Added to a finite weight, a smaller input cannot round to infinity.
_LARGEST_INPUT = 1e30

_Addresses = ctypes.c_int64 * len(Operands._fields)
_plan = functools.lru_cache(maxsize=256)(plan_strips)


@functools.cache
def target() -> Target | None:
    """What to compile for, if kernels can run here."""
    native = native_target()
    return native if native and hasattr(ctypes.CDLL(None), "GOMP_parallel") else None


@functools.cache
def _parallel_region() -> Callable[..., None]:
    """The OpenMP that PyTorch has loaded. A pool of our own would compete with its spinning workers."""
    start = ctypes.CDLL(None).GOMP_parallel
    start.argtypes, start.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return start


def _range(values: Tensor) -> tuple[float, float]:
    """Both ends are NaN if any value is."""
    low, high = torch.aminmax(values)
    return low.item(), high.item()


def _is_exact(conv: Convolution, x: Tensor, weight: Tensor, scale: Tensor | None, *, backward: bool) -> bool:
    """The kernels' min and max drop NaN, and they take a sum at the window's identity for a skipped tap."""
    (x_low, x_high), (w_low, w_high) = _range(x), _range(weight)
    fill = conv.fill if any(conv.pads) else 0
    if any(map(math.isnan, (x_low + w_high, x_high + w_low, fill + w_low, fill + w_high))):
        return False
    # A factor of 0 makes NaN of an empty window, which only a sum would keep.
    if scale is not None and not (
        math.isfinite(sum(_range(scale))) and (conv.channel == "sum" or scale.all())
    ):
        return False
    if not (backward and conv.masks):
        return True
    unbeatable = w_high == math.inf if conv.window == "max" else w_low == -math.inf
    return max(-x_low, x_high, abs(conv.pad_value or 0)) < _LARGEST_INPUT and not unbeatable


def _summed(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)


@dataclass(frozen=True)
class Compiled:
    conv: Convolution
    x: Tensor
    weight: Tensor
    scale: Tensor | None
    plan: Plan
    to_input: bool
    library: Library

    @classmethod
    def suiting(
        cls,
        conv: Convolution,
        x: Tensor,
        weight: Tensor,
        scale: Tensor | None,
        *,
        backward: bool,
        to_input: bool = False,
    ) -> "Compiled | None":
        """None where plain PyTorch must do the work."""
        if not (x.is_cpu and x.dtype == torch.float32 and x.numel() and (machine := target())):
            return None
        x, weight, scale = x.contiguous(), weight.contiguous(), None if scale is None else scale.contiguous()
        plan = _plan(conv, x.shape, weight.shape, machine.unit, torch.get_num_threads())
        if plan is None or not _is_exact(conv, x, weight, scale, backward=backward):
            return None
        variant = Variant(
            window=conv.window,
            channel=conv.channel,
            masks=conv.masks and backward,
            scaled=scale is not None,
            single_tap=math.prod(weight.shape[2:]) == 1,
            points=plan.tile[0],
            outputs=plan.tile[1],
            backward=backward,
            to_input=to_input,
        )
        library = kernel_cache.load(variant, machine)
        return cls(conv, x, weight, scale, plan, to_input, library) if library else None

    def evaluate(self, bias: Tensor | None) -> Tensor:
        y = self.x.new_empty(self.conv.output_shape(self.x.shape, self.weight.shape))
        self._run(y=y, bias=y.new_zeros(y.shape[1]) if bias is None else bias.contiguous())
        return y

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Gradients that are not wanted, the input's or a missing scale's, are empty."""
        x, weight, tasks = self.x, self.weight, self.plan.tasks
        to_x = x.new_zeros((self.plan.input_copies, *x.shape) if self.to_input else (1, 0))
        to_weight = x.new_zeros(tasks, *weight.shape)
        to_scale = x.new_zeros((1, 0) if self.scale is None else (tasks, *self.scale.shape))
        self._run(y=upstream.contiguous(), to_x=to_x, to_weight=to_weight, to_scale=to_scale)
        return _summed(to_x), _summed(to_weight), _summed(to_scale)

    def _run(self, **tensors: Tensor) -> None:
        plan = self.plan
        tensors |= {"scratch": self.x.new_empty(plan.scratch), "x": self.x, "weight": self.weight}
        operands = Operands(
            plan=plan.record.ctypes.data,
            scale=0 if self.scale is None else self.scale.data_ptr(),
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        )
        # A team of another size than PyTorch's would make OpenMP stop and start threads.
        threads = 1 if plan.tasks == 1 else torch.get_num_threads()
        _parallel_region()(getattr(self.library.loaded, ENTRY_POINT), _Addresses(*operands), threads, 0)
