"""The model rewritten as one shifted slice per tap, which torch.compile fuses into one loop nest."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
import torch._inductor
from torch.fx.experimental.proxy_tensor import make_fx

from tools.benchmark.peers.calls import Call
from tools.benchmark.workloads import Dense, MaxPlusProduct, Step, TropicalConv, Workload

INDUCTOR_OPTIONS: dict[str, Any] = {
    # With the default thresholds, Inductor stores the partial maxima of a window to memory.
    "realize_reads_threshold": 10_000,
    "realize_acc_reads_threshold": 10_000,
    "realize_opcount_threshold": 10_000,
    "size_asserts": False,
    "compile_threads": 1,
    "cpp.threads": 1,
}
# Terms of a product combined before each step of the reduction, which shortens its dependency chain.
PRODUCT_UNROLL = 8
# torch.where would skip the NaN handling, but it runs slower and its compile time explodes with the taps.
WINDOWS = {"min": torch.minimum, "max": torch.maximum}
CHANNELS: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.sum, "min": torch.amin, "max": torch.amax}


def prepare(workload: Workload) -> Call:
    steps = workload.steps()

    def model(value: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor]:
        for step, weight in zip(steps, weights, strict=True):
            value = _apply(step, value, weight)
        return (value,)

    arguments: list[Any] = [torch.from_numpy(workload.inputs()[0]).clone(), *map(_arranged_weight, steps)]
    return compiled_call(model, arguments)


def compiled_call(model: Callable[..., tuple[torch.Tensor]], arguments: list[Any]) -> Call:
    torch.set_num_threads(1)
    # Calling torch.compile's backend directly spares each call the guards, and the run the recompile limit.
    graph = make_fx(model, tracing_mode="fake")(*arguments)
    compiled: Any = torch._inductor.compile(graph, arguments, INDUCTOR_OPTIONS)
    return lambda: compiled(*arguments)[0].numpy()


def _arranged_weight(step: Step) -> torch.Tensor:
    weight = torch.from_numpy(step.weight)
    if isinstance(step.layer, TropicalConv):
        # [tap, group, input channel, output channel]
        weight = weight.flatten(2).unflatten(0, (step.layer.groups, -1)).permute(3, 0, 2, 1)
    return weight.clone(memory_format=torch.contiguous_format)


def _apply(step: Step, value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    match step.layer:
        case TropicalConv() as layer:
            return _convolution(step, layer, value, weight)
        case MaxPlusProduct():
            count = math.gcd(len(weight), PRODUCT_UNROLL)
            terms = (value[:, start::count, None] + weight[start::count] for start in range(count))
            return reduce(torch.maximum, terms).amax(1)
        case Dense():
            return torch.nn.functional.linear(value.flatten(1), weight)


def _convolution(step: Step, layer: TropicalConv, value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Computes with the output channels innermost, where Inductor vectorises best, then transposes."""
    if layer.padding:
        widths = [layer.padding] * 2 * len(layer.kernel)
        value = stored(torch.nn.functional.pad(value, widths, value=layer.pad_value))
    terms = (
        value[:, :, *slices].movedim(1, -1).unflatten(-1, (layer.groups, -1, 1)) + weight[tap]
        for tap, slices in enumerate(layer.tap_slices(step.input_shape))
    )
    result = CHANNELS[layer.channel](reduce(WINDOWS[layer.window], terms), -2)
    return stored(result.contiguous()).flatten(-2).movedim(-1, 1).contiguous()


def stored(value: torch.Tensor) -> torch.Tensor:
    """Makes Inductor write `value` to memory, which keeps padding tests and transposes out of hot loops."""
    return value.as_strided(value.shape, value.stride())
