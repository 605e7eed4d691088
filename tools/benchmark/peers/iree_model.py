"""A workload as an MLIR function for IREE, rewritten as one shifted slice per tap."""

import math
from enum import Enum, auto

from tools.benchmark.peers.linalg import FunctionBody, Tensor
from tools.benchmark.workloads import Dense, MaxPlusProduct, Step, TropicalConv, Workload

ENTRY_POINT = "main"


class Formulation(Enum):
    """Equivalent ways to write a convolution."""

    # Leaves the loop order to IREE.
    FUSED = auto()
    # Computes with the output channels innermost, then transposes.
    CHANNELS_LAST = auto()
    # Copies each tap's slice first, as im2col does, which makes strided reads contiguous.
    UNFOLDED = auto()


def module_text(workload: Workload, formulation: Formulation, propagate_nan: bool) -> str:
    body = FunctionBody(propagate_nan)
    value = Tensor("%input", workload.input_shape)
    arguments = [value]
    for step in workload.steps():
        match step.layer:
            case TropicalConv() as layer:
                value = _convolution(body, value, step, layer, formulation)
            case MaxPlusProduct() if step.weight_is_input:
                arguments.append(Tensor(f"%operand{len(arguments)}", step.weight.shape))
                value = _product(body, value, arguments[-1])
            case MaxPlusProduct():
                value = _product(body, value, body.constant(step.weight))
            case Dense():
                flat = body.reshape(value, (value.shape[0], step.weight.shape[1]))
                value = body.contract([(flat, body.constant(step.weight))], "nk,ok->no", "sum", "product")
    signature = ", ".join(f"{argument.name}: {argument.type}" for argument in arguments)
    header = f"func.func @{ENTRY_POINT}({signature}) -> {value.type} {{"
    return "\n".join([header, *body.lines, f"return {value.name} : {value.type}", "}"])


def _convolution(
    body: FunctionBody, value: Tensor, step: Step, layer: TropicalConv, formulation: Formulation
) -> Tensor:
    if layer.padding:
        value = body.pad(value, [0, 0] + [layer.padding] * len(layer.kernel), layer.pad_value)
    batch, channels, *sizes = value.shape
    value = body.reshape(value, (batch, layer.groups, channels // layer.groups, *sizes))
    whole_axes = tuple(slice(size) for size in value.shape[:3])
    weights = step.weight.reshape(layer.groups, -1, channels // layer.groups, math.prod(layer.kernel))
    slices = [body.slice(value, whole_axes + tap) for tap in layer.tap_slices(step.input_shape)]
    space = "xyz"[: len(sizes)]
    if formulation is Formulation.UNFOLDED:
        flat_shape = (*value.shape[:3], math.prod(step.output_shape[2:]))
        slices = [body.stored(body.reshape(part, flat_shape)) for part in slices]
        space = "x"
    taps = list(zip(slices, map(body.constant, weights.transpose(3, 0, 2, 1)), strict=True))
    axes = f"n{space}go" if formulation is Formulation.CHANNELS_LAST else f"ngo{space}"
    result = body.contract(taps, f"ngc{space},gco->{axes}", layer.channel, window=layer.window)
    if formulation is Formulation.CHANNELS_LAST:
        result = body.transpose(body.stored(result), [axes.index(axis) for axis in f"ngo{space}"])
    return body.reshape(result, step.output_shape)


def _product(body: FunctionBody, left: Tensor, right: Tensor) -> Tensor:
    # Unless the reduced axis is outermost in both operands, IREE's code is many times slower.
    transposed = body.stored(body.transpose(left, [1, 0]))
    return body.contract([(transposed, right)], "ki,kj->ij", "max")
