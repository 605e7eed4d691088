"""Multiplicative decomposition: an image as one factor for each scale, found by fractal filtering."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tropc.errors import TropcError
from tropc.ir.stages import Radices, size_of
from tropc.nn import arguments
from tropc.nn.cspnn import checks

# From blocks, [..., height, width], to one value for each, [...].
Filter = Callable[[Tensor], Tensor]

_TOLERANCE = 1e-6  # of the image's largest magnitude


def _median(blocks: Tensor) -> Tensor:
    values = blocks.flatten(-2)
    return (values.median(-1).values - (-values).median(-1).values) / 2  # of the lower and the upper one


def _root_mean_square(blocks: Tensor) -> Tensor:
    """Zero only for a block of zeros: scaling first keeps the squares from underflowing."""
    largest = blocks.abs().amax((-2, -1), keepdim=True)
    scaled = blocks / largest.where(largest > 0, 1)
    return scaled.square().mean((-2, -1)).sqrt() * largest[..., 0, 0]


def unit_norm(images: Tensor) -> Tensor:
    """For [count, height, width]. Refuses a blank image."""
    norms = _root_mean_square(images) * math.sqrt(math.prod(images.shape[1:]))
    if not norms.all():
        raise TropcError(
            f"image {int(norms.argmin())} is all zeros, so it could never score highest; leave it out"
        )
    return images / norms[:, None, None]


FILTERS: dict[str, Filter] = {
    "rms": _root_mean_square,
    "mean": lambda blocks: blocks.mean((-2, -1)),
    "median": _median,
}


def _blocks(images: Tensor, radices: tuple[int, int]) -> Tensor:
    """[..., jy, jx, uy, ux]"""
    (height, width), (py, px) = images.shape[-2:], radices
    return images.unflatten(-1, (width // px, px)).unflatten(-3, (height // py, py)).transpose(-3, -2)


def _refined(coarse: Tensor, factor: Tensor, semiring: str) -> Tensor:
    coarse = coarse[..., None, None]
    blocks = factor * coarse if semiring == "linear" else factor + coarse
    return blocks.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def compose(factors: Sequence[Tensor], semiring: str = "linear") -> Tensor:
    """The images that have these factors: their product, or in a tropical semiring their sum."""
    *finer, top = factors
    images = top[..., 0, 0, :, :]
    for factor in reversed(finer):
        images = _refined(images, factor, checks.semiring(semiring))
    return images


def _filtered(blocks: Tensor, filter: str | Filter) -> Tensor:
    function = filter if callable(filter) else FILTERS[arguments.choice("filter", filter, tuple(FILTERS))]
    values = torch.as_tensor(function(blocks.clone()), dtype=blocks.dtype, device=blocks.device)
    if values.shape != blocks.shape[:-2]:
        raise TropcError(
            f"the filter must reduce the last two axes of {list(blocks.shape)}, "
            f"but it returned {list(values.shape)}"
        )
    return values


def as_power_of_two(filter: str | Filter) -> Filter:
    """The filter, rounded so that dividing by it only changes exponents."""
    return lambda blocks: _filtered(blocks, filter).abs().log2().round().exp2()


def decompose(
    images: Any,
    radices: Radices,
    filter: str | Filter = "rms",
    semiring: str = "linear",
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """One factor of [..., jy, jx, uy, ux] for each (y, x) pair of `radices`, finest first.

    They are float64 if the images are, and otherwise float32. Refuses if `compose` would not give the
    images back.
    """
    radices, linear = checks.radices("radices", radices), checks.semiring(semiring) == "linear"
    images = checks.images(images, size_of(radices))
    dtype = arguments.dtype(dtype) or torch.promote_types(images.dtype, torch.float32)
    pyramid = [images.double()]
    for pair in radices[:-1]:
        blocks = _blocks(pyramid[-1], pair)
        pyramid.append(_filtered(blocks, filter))
        if linear and (lost := int(((pyramid[-1] == 0) & blocks.any(-1).any(-1)).sum())):
            raise TropcError(
                f"the filter is 0 on {lost} blocks that hold data, and would lose them; use filter='rms'"
            )

    # Each factor is taken against what the rounded coarser ones give, so that errors do not add up.
    factors = [_blocks(pyramid[-1], radices[-1]).to(dtype)]
    rebuilt = compose(factors).double()
    for level, pair in zip(pyramid[-2::-1], radices[-2::-1], strict=True):
        blocks, coarse = _blocks(level, pair), rebuilt[..., None, None]
        factors.insert(
            0, (blocks / coarse.where(coarse != 0, torch.inf) if linear else blocks - coarse).to(dtype)
        )
        rebuilt = _refined(rebuilt, factors[0].double(), semiring)

    errors, scales = (each.abs().amax((-2, -1)) for each in (rebuilt - pyramid[0], pyramid[0]))
    if not (errors <= scales * max(_TOLERANCE, 4 * torch.finfo(dtype).eps)).all():
        remedy = "rescale the images" if filter == "rms" else "use filter='rms'"
        raise TropcError(
            f"the factors that the filter gives do not fit {dtype}, and would lose data; {remedy}"
        )
    return factors
