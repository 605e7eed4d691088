"""The tropical operations as differentiable functions of tensors."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tropc.errors import TropcError
from tropc.nn import arguments
from tropc.nn.arguments import Sizes
from tropc.nn.conv_op import conv
from tropc.nn.matmul_op import matmul

__all__ = ["tropical_conv", "tropical_matmul"]


def tropical_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    window: str = "min",
    channel: str = "sum",
    padding_mode: str = "ignore",
    scale: Tensor | None = None,
) -> Tensor:
    """Add `weight` to each window of `input`, reduce the window, then reduce the channels.

    The positional arguments are those of `torch.nn.functional.conv2d`; `weight` decides whether there
    are one, two or three spatial axes. A weight of +inf in a min window, or -inf in a max window,
    masks its tap. `scale`, `[outputs, channels/groups]`, multiplies each window's result.
    """
    optional = {name: value for name, value in (("bias", bias), ("scale", scale)) if value is not None}
    dtype = _common_dtype(input=input, weight=weight, **optional)
    arguments.choice("window", window, arguments.EXTREMES)
    arguments.choice("channel", channel, arguments.CHANNEL_REDUCTIONS)
    arguments.choice("padding_mode", padding_mode, arguments.PADDING_MODES)
    groups = arguments.count("groups", groups)
    _check_conv_shapes(input, weight, bias, scale, groups)

    rank = weight.ndim - 2
    strides = arguments.per_axis("stride", stride, rank)
    dilations = arguments.per_axis("dilation", dilation, rank)
    reaches = [(k - 1) * step + 1 for k, step in zip(weight.shape[2:], dilations, strict=True)]
    margins = _margins(arguments.padding(padding, strides), reaches)
    _check_conv_fits(input.shape[-rank:], reaches, margins, padding_mode)

    batched = input.ndim == weight.ndim
    x = (input if batched else input.unsqueeze(0)).to(dtype)
    if padding_mode not in ("ignore", "zeros") and any(map(any, margins)):
        x = torch.nn.functional.pad(x, [side for margin in margins[::-1] for side in margin], padding_mode)
        margins = [(0, 0)] * rank
    pads = [margin[side] for side in (0, 1) for margin in margins]
    pad_value = 0.0 if padding_mode == "zeros" else None
    bias, scale = (None if operand is None else operand.to(dtype) for operand in (bias, scale))
    y = conv(x, weight.to(dtype), bias, window, channel, strides, dilations, pads, groups, pad_value, scale)
    return y if batched else y.squeeze(0)


def tropical_matmul(a: Tensor, b: Tensor, reduce: str = "max") -> Tensor:
    """The max (or min) over k of `a[..., i, k] + b[..., k, j]`, with the shape rules of `torch.matmul`."""
    dtype = _common_dtype(a=a, b=b)
    arguments.choice("reduce", reduce, arguments.EXTREMES)
    if problem := _matmul_mismatch(a.shape, b.shape):
        raise TropcError(f"no tropical product of shapes {list(a.shape)} and {list(b.shape)}: {problem}")
    return matmul(a.to(dtype), b.to(dtype), reduce)


def _common_dtype(**operands: Tensor) -> torch.dtype:
    """The type that `+` would give, so that float32 weights accept autocast's narrower activations."""
    for name, operand in operands.items():
        if not isinstance(operand, Tensor) or not operand.is_floating_point():
            kind = operand.dtype if isinstance(operand, Tensor) else type(operand).__name__
            raise TropcError(f"{name} must be a floating-point tensor, not {kind}")
        # PyTorch would silently give a custom operator's result a tangent of zero.
        if forward_ad.unpack_dual(operand).tangent is not None:
            raise TropcError(f"{name} has a tangent, but tropical layers have no forward-mode derivative")
    if len({operand.device for operand in operands.values()}) > 1:
        places = ", ".join(f"{name} is on {operand.device}" for name, operand in operands.items())
        raise TropcError(f"the operands must be on one device, but {places}")
    return functools.reduce(torch.promote_types, [operand.dtype for operand in operands.values()])


def _margins(padding: Sequence[int] | str, reaches: Sequence[int]) -> list[tuple[int, int]]:
    """The padding before and after each axis. As in nn.Conv, "same" puts an odd element after."""
    if isinstance(padding, str):
        return [((reach - 1) // 2, reach // 2) if padding == "same" else (0, 0) for reach in reaches]
    return [(amount, amount) for amount in padding]


def _check_conv_shapes(
    input: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None, groups: int
) -> None:
    if not 3 <= weight.ndim <= 5 or weight.numel() == 0:
        raise TropcError(
            "weight must be [outputs, channels/groups, *kernel], not empty, with 1 to 3 kernel axes; "
            f"it is {list(weight.shape)}"
        )
    outputs, channels, *kernel = weight.shape
    if outputs % groups:
        raise TropcError(f"groups={groups} must divide the {outputs} output channels")
    if bias is not None and bias.shape != (outputs,):
        raise TropcError(f"bias must have shape [{outputs}], not {list(bias.shape)}")
    if scale is not None and scale.shape != (outputs, channels):
        raise TropcError(f"scale must have shape [{outputs}, {channels}], not {list(scale.shape)}")
    if input.ndim not in (weight.ndim, weight.ndim - 1):
        raise TropcError(
            f"input must have {weight.ndim} axes, or {weight.ndim - 1} without a batch; "
            f"it is {list(input.shape)}"
        )
    if (found := input.shape[-len(kernel) - 1]) != channels * groups:
        raise TropcError(f"expected {channels * groups} input channels, but {list(input.shape)} has {found}")


def _check_conv_fits(
    size: Sequence[int], reaches: Sequence[int], margins: Sequence[tuple[int, int]], padding_mode: str
) -> None:
    for axis, (length, reach, margin) in enumerate(zip(size, reaches, margins, strict=True)):
        if length + sum(margin) < reach:
            raise TropcError(
                f"the kernel spans {reach} along spatial axis {axis}, but the padded input has only "
                f"{length + sum(margin)}; use more padding or a smaller kernel"
            )
        most = {"reflect": length - 1, "circular": length}.get(padding_mode)
        if most is not None and max(margin) > most:
            raise TropcError(
                f"padding_mode={padding_mode!r} can pad an axis of {length} by at most {most}, "
                f"not {max(margin)}"
            )


def _matmul_mismatch(a: Sequence[int], b: Sequence[int]) -> str | None:
    if not a or not b:
        return "each needs at least one axis"
    depth = b[-2] if len(b) > 1 else b[0]
    if a[-1] != depth:
        return f"the inner sizes {a[-1]} and {depth} differ"
    if depth == 0:
        return "the inner axis is empty"
    if any(m != n and m != 1 and n != 1 for m, n in zip(a[-3::-1], b[-3::-1], strict=False)):
        return "the batch axes do not broadcast"
    return None
