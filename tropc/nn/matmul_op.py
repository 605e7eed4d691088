"""`tropc::matmul`: the ONNX TropicalMatMul node as a PyTorch operator. Callers check its arguments."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tropc.ir.operations import Reducer
from tropc.ir.training import Convolution
from tropc.nn import dispatch

Axes = Sequence[list[int]]


class _Product:
    """A product, laid out as a convolution of one tap, whose channels are the inner axis.

    Both operands are viewed as [*batch, M, N, K], with 1 where they broadcast. An axis that both
    have becomes groups; an axis of only one becomes samples or outputs. So no operand is ever expanded.
    """

    def __init__(self, a: Tensor, b: Tensor, reduce: str) -> None:
        self._a, self._b = a, b
        left, right = _aligned(a, b)
        # Samples are the vectorised axis, so the larger operand supplies them.
        self._swapped = b.numel() > a.numel()
        source, weight = (right, left) if self._swapped else (left, right)

        *axes, inner = range(source.ndim)
        groups = [axis for axis in axes if source.shape[axis] == weight.shape[axis]]
        outputs = [axis for axis in axes if axis not in groups and source.shape[axis] == 1]
        samples = [axis for axis in axes if axis not in groups + outputs]
        self._shape = (*torch.broadcast_shapes(source.shape, weight.shape)[:-1], 1)
        self._result_axes = (samples, groups + outputs, [inner])
        self._source_axes: Axes = (samples, [*groups, *outputs, inner], [])
        self._weight_axes: Axes = (groups + outputs, [*samples, inner], [])

        count, reducer = math.prod(source.shape[axis] for axis in groups), cast(Reducer, reduce)
        self._conv = Convolution(reducer, reducer, (1,), (1,), (0, 0), count, pad_value=None, masks=False)
        self._operands = _merge(source, self._source_axes), _merge(weight, self._weight_axes)

    def evaluate(self) -> Tensor:
        y = dispatch.evaluate(self._conv, *self._operands, None, None)
        result = y.new_empty(_result_shape(self._a, self._b))
        result.view(self._shape).copy_(_split(y, self._shape, self._result_axes))
        return result

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        merged = _merge(upstream.reshape(self._shape), self._result_axes)
        to_source, to_weight, _ = dispatch.gradients(self._conv, merged, *self._operands, None, True)
        both = [(to_source, self._source_axes), (to_weight, self._weight_axes)]
        (to_left, left_axes), (to_right, right_axes) = both[::-1] if self._swapped else both
        left, right = _aligned(self._a, self._b)
        to_a = _split(to_left, left.shape, left_axes).reshape(self._a.shape)
        to_b = _split(to_right, right.shape, right_axes).mT.reshape(self._b.shape)
        return _laid_out_like(self._a, to_a), _laid_out_like(self._b, to_b)


def _laid_out_like(operand: Tensor, gradient: Tensor) -> Tensor:
    """A linear layer's weight arrives transposed, and its gradient then needs no copy."""
    result = torch.empty_like(operand)
    return gradient if gradient.stride() == result.stride() else result.copy_(gradient)


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Views of one rank: [*batch, M, 1, K] and [*batch, 1, N, K]."""
    left, right = torch.atleast_2d(a).unsqueeze(-2), (b.mT if b.ndim > 1 else b[None]).unsqueeze(-3)
    rank = max(left.ndim, right.ndim)
    return left[(None,) * (rank - left.ndim)], right[(None,) * (rank - right.ndim)]


def _merge(values: Tensor, axes: Axes) -> Tensor:
    """Make one axis of each list of axes."""
    shape = [math.prod(values.shape[axis] for axis in part) for part in axes]
    return values.permute([axis for part in axes for axis in part]).reshape(shape).contiguous()


def _split(merged: Tensor, shape: Sequence[int], axes: Axes) -> Tensor:
    """Undo `_merge`, as a view."""
    order = [axis for part in axes for axis in part]
    return merged.view([shape[axis] for axis in order]).movedim(list(range(len(order))), order)


def _result_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


@torch.library.custom_op("tropc::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, reduce: str) -> Tensor:
    return _Product(a, b, reduce).evaluate()


@torch.library.custom_op("tropc::matmul_backward", mutates_args=())
def matmul_backward(upstream: Tensor, a: Tensor, b: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    return _Product(a, b, reduce).gradients(upstream)


@matmul.register_fake
def _matmul_shape(a: Tensor, b: Tensor, reduce: str) -> Tensor:
    return a.new_empty(_result_shape(a, b))


@matmul_backward.register_fake
def _gradient_shapes(upstream: Tensor, a: Tensor, b: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    return torch.empty_like(a), torch.empty_like(b)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.reduce = inputs
    ctx.save_for_backward(a, b)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *matmul_backward(upstream, *ctx.saved_tensors, ctx.reduce), None


matmul.register_autograd(_differentiate, setup_context=_remember)
