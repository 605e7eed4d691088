"""A tropical convolution and its gradients through compiled kernels, on PyTorch's own threads."""

import ctypes
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from tropc.backends.selection import native_target
from tropc.backends.targets import Target
from tropc.ir.training import Convolution, Operands, Variant
from tropc.nn import kernel_cache
from tropc.passes.strips import plan_strips

# Added to a finite weight, a smaller input cannot round to infinity.
_LARGEST_INPUT = 1e30

_Addresses = ctypes.c_int64 * len(Operands._fields)
_plan = functools.lru_cache(maxsize=256)(plan_strips)


@functools.cache
def target() -> Target | None:
    """What to compile for, if kernels can run here."""
    return native_target() if torch.backends.openmp.is_available() else None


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


def _summed(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)


class Compiled:
    """For float32 tensors on the CPU that are not empty."""

    def __init__(
        self, conv: Convolution, x: Tensor, weight: Tensor, scale: Tensor | None, target: Target
    ) -> None:
        self._conv, self._target = conv, target
        self._x, self._weight = x.contiguous(), weight.contiguous()
        self._scale = None if scale is None else scale.contiguous()
        self._plan = _plan(conv, x.shape, weight.shape, target.unit, torch.get_num_threads())

    def is_exact(self, *, backward: bool) -> bool:
        """The kernels' min and max drop NaN, and they take a sum at the window's identity for a skipped tap."""
        conv, (x_low, x_high), (w_low, w_high) = self._conv, _range(self._x), _range(self._weight)
        fill = conv.fill if any(conv.pads) else 0
        if any(map(math.isnan, (x_low + w_high, x_high + w_low, fill + w_low, fill + w_high))):
            return False
        # A factor of 0 makes NaN of an empty window, which only a sum would keep.
        if self._scale is not None and not (
            math.isfinite(sum(_range(self._scale))) and (conv.channel == "sum" or self._scale.all())
        ):
            return False
        if not (backward and conv.masks):
            return True
        unbeatable = w_high == math.inf if conv.window == "max" else w_low == -math.inf
        return max(-x_low, x_high, abs(conv.pad_value or 0)) < _LARGEST_INPUT and not unbeatable

    def evaluate(self, bias: Tensor | None) -> Tensor:
        y = self._x.new_empty(self._conv.output_shape(self._x.shape, self._weight.shape))
        self._run(y=y, bias=y.new_zeros(y.shape[1]) if bias is None else bias.contiguous())
        return y

    def gradients(self, upstream: Tensor, to_input: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Gradients that are not wanted, the input's or a missing scale's, are empty."""
        x, weight, tasks = self._x, self._weight, self._plan.tasks
        to_x = x.new_zeros((self._plan.input_copies, *x.shape) if to_input else (1, 0))
        to_weight = x.new_zeros(tasks, *weight.shape)
        to_scale = x.new_zeros((1, 0) if self._scale is None else (tasks, *self._scale.shape))
        self._run(y=upstream.contiguous(), to_x=to_x, to_weight=to_weight, to_scale=to_scale)
        return _summed(to_x), _summed(to_weight), _summed(to_scale)

    def _run(self, **tensors: Tensor) -> None:
        conv, plan, backward = self._conv, self._plan, "to_x" in tensors
        variant = Variant(
            *(conv.window, conv.channel, conv.masks, self._scale is not None),
            *(math.prod(self._weight.shape[2:]) == 1, *plan.tile),
            backward=backward,
            to_input=backward and tensors["to_x"].numel() > 0,
        )
        tensors |= {"scratch": self._x.new_empty(plan.scratch), "x": self._x, "weight": self._weight}
        operands = Operands(
            plan=plan.record.ctypes.data,
            scale=0 if self._scale is None else self._scale.data_ptr(),
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
        )
        # A team of another size than PyTorch's would make OpenMP stop and start threads.
        threads = 1 if plan.tasks == 1 else torch.get_num_threads()
        _parallel_region()(kernel_cache.load(variant, self._target), _Addresses(*operands), threads, 0)
