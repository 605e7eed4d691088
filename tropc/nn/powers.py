"""Train ordinary layers with weights that are sums of powers of two, which `--mul-free` keeps exact."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from tropc.errors import TropcError
from tropc.ir.powers import FINE
from tropc.nn.layers import ORDINARY_LAYERS

# Terms go this many octaves below a tensor's largest weight. Integer layers have room for about that many.
_OCTAVES = 10


def round_to_powers(weight: Tensor, terms: int = 2) -> Tensor:
    """Each weight as at most `terms` signed powers of two. The gradient passes straight through."""
    if type(terms) is not int or not 1 <= terms <= FINE.terms:
        raise TropcError(f"terms must be a whole number from 1 to {FINE.terms}, not {terms!r}")
    exact, rounded = weight.detach(), torch.zeros_like(weight)
    least = torch.exp2(exact.abs().max().log2().ceil() - _OCTAVES)
    for _ in range(terms):
        rest = exact - rounded
        # Halfway from 2^k to 2^(k+1) is 3/4 of the larger.
        power = torch.exp2((rest.abs() * (4 / 3)).log2().floor()).maximum(least)
        rounded += torch.where(2 * rest.abs() >= least, rest.sign() * power, 0)
    return rounded + (weight - exact)


class _Rounding(nn.Module):
    def __init__(self, terms: int) -> None:
        super().__init__()
        self.terms = terms

    def forward(self, weight: Tensor) -> Tensor:
        return round_to_powers(weight, self.terms)


@contextmanager
def power_of_two_weights(model: nn.Module, terms: int = 2) -> Iterator[None]:
    """Inside, linear and convolution layers compute with rounded weights, while full ones take the steps.

    Afterwards the layers hold the rounded weights, in the same parameters.
    """
    layers = [module for module in model.modules() if isinstance(module, ORDINARY_LAYERS)]
    if not layers:
        raise TropcError(f"{type(model).__name__} has no nn.Linear or nn.Conv layer whose weights to round")
    for layer in layers:
        parametrize.register_parametrization(layer, "weight", _Rounding(terms))
    try:
        yield
    finally:
        for layer in layers:
            parametrize.remove_parametrizations(layer, "weight")
