"""Choose between the compiled kernels and plain PyTorch. Both give the same values and gradients."""

from torch import Tensor

from tropc.errors import TropcError
from tropc.ir.training import Convolution
from tropc.nn.compiled import Compiled
from tropc.nn.plain import Plain


def _check_operands(conv: Convolution, x: Tensor, weight: Tensor, *others: Tensor | None) -> None:
    """A traced model skips the layers' own checks, and a kernel would read past too small an operand."""
    operands = [weight, *(other for other in others if other is not None)]
    if not (
        x.ndim == weight.ndim
        and x.shape[1] == weight.shape[1] * conv.group
        and min(conv.output_shape(x.shape, weight.shape)[2:]) > 0
        and all(operand.dtype == x.dtype and len(operand) == len(weight) for operand in operands)
    ):
        described = ", ".join(f"{each.dtype} {list(each.shape)}" for each in (x, *operands))
        raise TropcError(f"the operands of a tropical layer do not fit each other: {described}")


def evaluate(
    conv: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None
) -> Tensor:
    if not weight.numel():
        return x.new_empty(conv.output_shape(x.shape, weight.shape))
    _check_operands(conv, x, weight, bias, scale)
    path = Compiled.suiting(conv, x, weight, scale, backward=False) or Plain(conv, x, weight, scale)
    return path.evaluate(bias)


def gradients(
    conv: Convolution, upstream: Tensor, x: Tensor, weight: Tensor, scale: Tensor | None, to_input: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, the weight and the scale. One that is not wanted is empty."""
    if not weight.numel():
        return x.new_zeros(x.shape), weight.new_zeros(weight.shape), x.new_empty(0)
    if kernels := Compiled.suiting(conv, x, weight, scale, backward=True, to_input=to_input):
        return kernels.gradients(upstream)
    to_x, to_weight, to_scale = Plain(conv, x, weight, scale).gradients(upstream)
    return to_x if to_input else x.new_empty(0), to_weight, x.new_empty(0) if scale is None else to_scale
