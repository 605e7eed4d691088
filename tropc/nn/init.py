"""An initialisation under which deep stacks of tropical layers train.

With random weights every layer acts like a pooling layer, and a few of those blur an image away. So each
window starts with a favourite tap that nearly always wins, as does one channel where channels compete.

Added weights cannot undo the growth that summing channels causes. But scaling a layer's input and weights
alike only scales its output, so a layer learns the same at any scale if its weights and its steps follow it.
"""

import math
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tropc.errors import TropcError
from tropc.nn.branched import ParallelConv
from tropc.nn.layers import INITIAL_SPREAD, ORDINARY_LAYERS, TropicalConv, TropicalLayer, TropicalLinear

# How far a favourite leads, in standard deviations of the layer's input.
_LEAD = 2.0
_ADAM_EPSILON = 1e-8
# Adam squares gradients, which shrink as activations grow, and float32 ends near 1e-38.
_LARGEST_SPREAD = 1e15


def _reductions(layer: TropicalLayer) -> list[tuple[str | None, str]]:
    """For each weight, the window and channel reductions that it serves. No tap can lead both min and max."""
    if isinstance(layer, TropicalConv):
        return [(layer.window, layer.channel)]
    if isinstance(layer, TropicalLinear):
        return [(layer.reduce, layer.reduce)]
    return [("max", "sum"), ("min", "sum")] if isinstance(layer, ParallelConv) else [(None, "sum")]


def _favouring(weight: Tensor, window: str | None, channel: str) -> Tensor:
    """New weights, for an input of standard deviation 1."""
    values = torch.empty_like(weight).uniform_(-INITIAL_SPREAD, INITIAL_SPREAD)
    if window is None:
        return values
    lead = _LEAD if window == "max" else -_LEAD
    outputs, channels, *kernel = weight.shape
    centres = values
    for size in kernel:
        centres = centres.select(2, size // 2)
    each = torch.arange(outputs, device=weight.device)
    favourites = (each, each % channels)
    centres[favourites if channel == window else ...] = lead + math.copysign(INITIAL_SPREAD, lead)
    if channel not in (window, "sum"):
        values[favourites] -= lead
    return values


def _spread(name: str, values: Tensor) -> float:
    spread = values[values.isfinite()].double().std(correction=0).item()
    if not spread > 0:
        raise TropcError(f"the input of layer {name!r} does not vary; calibrate on a batch of real samples")
    if spread > _LARGEST_SPREAD:
        raise TropcError(
            f"activations reach {spread:.0e} at layer {name!r}, too large to train; put a batch norm or "
            "a layer with channel='min' or 'max' in place of some of the sums before it"
        )
    return spread


@torch.no_grad()
def calibrate_(model: nn.Module, *samples: Tensor, lr: float) -> list[dict[str, Any]]:
    """Initialise `model` in place while it runs once on `samples`, and return parameter groups for Adam.

    Tropical weights are drawn again at the scale of their input, masks apart, and biases centre the outputs.
    Ordinary linear and convolution weights are divided by that scale. `lr` is the step at a scale of 1.
    A layer with a frozen parameter is left as it is.
    """
    names = {
        module: name
        for name, module in model.named_modules()
        if isinstance(module, (TropicalLayer, *ORDINARY_LAYERS))
        and all(parameter.requires_grad for parameter in module.parameters())
    }
    scales: dict[Tensor, float] = {}

    def before(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if layer not in names:
            return
        spread = _spread(names[layer], args[0] if args else kwargs["input"])
        if isinstance(layer, TropicalLayer):
            for weight, reductions in zip(layer.weights, _reductions(layer), strict=True):
                weight.copy_(weight.where(weight.isinf(), spread * _favouring(weight, *reductions)))
            scales.update(
                dict.fromkeys([*layer.weights, *([] if layer.bias is None else [layer.bias])], spread)
            )
        else:
            scales[layer.weight.div_(spread)] = 1 / spread

    def after(layer: Any, _: Any, output: Tensor) -> None:
        # A layer that runs twice is set by its first call.
        if names.pop(layer, None) is None or not isinstance(layer, TropicalLayer) or layer.bias is None:
            return
        by_feature = output.movedim(output.ndim + 1 - layer.weights[0].ndim, -1)
        rows = by_feature.reshape(-1, len(layer.bias))
        mean = rows.where(rows.isfinite(), math.nan).nanmean(0).nan_to_num()
        layer.bias.sub_(mean)
        by_feature -= mean

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after))
        model(*samples)

    groups = defaultdict(list)
    for parameter in model.parameters():
        groups[scales.get(parameter, 1.0)].append(parameter)
    return [
        {"params": group, "lr": lr * scale, "eps": _ADAM_EPSILON / scale} for scale, group in groups.items()
    ]
