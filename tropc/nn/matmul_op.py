"""`tropc::matmul`: the ONNX TropicalMatMul node as a PyTorch operator. Callers check its arguments."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tropc.nn.contraction import Contraction


class _Product:
    """A product, laid out as a contraction. A min product is the max product of the negated operands.

    Both operands are viewed as [*batch, M, N, K], with 1 where they broadcast. An axis that both
    have becomes groups; an axis of only one becomes points or outputs. So no operand is ever expanded.
    """

    def __init__(self, a: Tensor, b: Tensor, reduce: str) -> None:
        self._a, self._b = a, b
        self._reduce = reduce
        left, right = _aligned(a, b)
        # Points are the vectorised axis, so the larger operand supplies them.
        self._swapped = b.numel() > a.numel()
        source, weight = (right, left) if self._swapped else (left, right)

        *axes, inner = range(source.ndim)
        groups = [axis for axis in axes if source.shape[axis] == weight.shape[axis]]
        outputs = [axis for axis in axes if axis not in groups and source.shape[axis] == 1]
        points = [axis for axis in axes if axis not in groups + outputs]
        self._shape = (*torch.broadcast_shapes(source.shape, weight.shape)[:-1], 1)
        self._result_axes = (groups, outputs, [*points, inner])
        self._source_axes = (groups, outputs, [inner, *points])
        self._weight_axes = (groups, outputs, points, [inner])

        count = math.prod(source.shape[axis] for axis in points)
        self._contraction = Contraction(
            source=self._signed(_merge(source, self._source_axes)),
            weight=self._signed(_merge(weight, self._weight_axes)),
            origins=torch.arange(count, device=a.device),
            offsets=torch.arange(a.shape[-1], device=a.device) * count,
            channel="sum",  # There is only one.
        )

    def evaluate(self) -> Tensor:
        y = self._a.new_empty(_result_shape(self._a, self._b))
        _split_into(y.view(self._shape), self._signed(self._contraction.evaluate()), self._result_axes)
        return y

    def gradients(self, upstream: Tensor) -> tuple[Tensor, Tensor]:
        # No sign appears here: negating the operands and negating the result cancel.
        merged = _merge(upstream.reshape(self._shape), self._result_axes)
        to_source, to_weight = self._contraction.gradients(merged)
        to_a, to_b = self._a.new_empty(self._a.shape), self._b.new_empty(self._b.shape)
        left, right = _aligned(to_a, to_b)
        source, weight = (right, left) if self._swapped else (left, right)
        _split_into(source, to_source, self._source_axes)
        _split_into(weight, to_weight, self._weight_axes)
        return to_a, to_b

    def _signed(self, values: Tensor) -> Tensor:
        return values if self._reduce == "max" else -values


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Views of one rank: [*batch, M, 1, K] and [*batch, 1, N, K]."""
    left, right = torch.atleast_2d(a).unsqueeze(-2), (b.mT if b.ndim > 1 else b[None]).unsqueeze(-3)
    rank = max(left.ndim, right.ndim)
    return left[(None,) * (rank - left.ndim)], right[(None,) * (rank - right.ndim)]


def _merge(values: Tensor, axes: Sequence[list[int]]) -> Tensor:
    """Make one axis of each list of axes."""
    shape = [math.prod(values.shape[axis] for axis in part) for part in axes]
    return values.permute([axis for part in axes for axis in part]).reshape(shape).contiguous()


def _split_into(target: Tensor, merged: Tensor, axes: Sequence[list[int]]) -> None:
    """Undo `_merge`."""
    permuted = target.permute([axis for part in axes for axis in part])
    permuted.copy_(merged.view(permuted.shape))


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
    return a.new_empty(a.shape), b.new_empty(b.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.reduce = inputs
    ctx.save_for_backward(a, b)


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *matmul_backward(upstream, *ctx.saved_tensors, ctx.reduce), None


matmul.register_autograd(_differentiate, setup_context=_remember)
