"""The transform in PyTorch operations, which autograd differentiates. Callers check the arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tropc.ir.stages import STAGE_ORDER, size_of, stage_shape
from tropc.nn.cspnn.decomposition import compose
from tropc.nn.functional import tropical_matmul


def _out_size(weights: Sequence[Tensor]) -> tuple[int, int]:
    return size_of([(w.shape[8], w.shape[9]) for w in weights])


def staged(x: Tensor, weights: Sequence[Tensor], semiring: str) -> Tensor:
    """Layer by layer, with the axes that `ir/stages.py` describes."""
    for w in weights:
        (batch, height, width), (ay, ry, ax, rx, uy, ux) = x.shape, stage_shape(w.shape)
        kernels = w.permute(STAGE_ORDER).reshape(ay, ry, ax, rx, uy * ux)
        digits = x.reshape(batch, height // (ry * uy), ry, uy, width // (rx * ux), rx, ux)
        blocks = digits.permute(0, 1, 2, 4, 5, 3, 6).flatten(-2)
        if semiring == "linear":
            y = torch.einsum("narbsu,arbsu->narbs", blocks, kernels)
        else:
            y, _ = (torch.max if semiring == "max" else torch.min)(blocks + kernels, -1)
        x = y.reshape(batch, ay * ry, ax * rx)
    return x


def factor_index(shape: Sequence[int], points: Tensor) -> tuple[Tensor | slice, ...]:
    """Picks [count, jy, jx, uy, ux] from a layer's weights: the factor that each (y, x) point switches in."""
    qy, qx, _, _, ly, lx, _, _, vy, vx = shape
    (y, x), every = points.T, slice(None)
    planes = y // (ly * vy) % qy, x // (lx * vx) % qx
    return (*planes, every, every, y % ly, x % lx, every, every, y // ly % vy, x // lx % vx)


def basis_images(weights: Sequence[Tensor], semiring: str, numbers: Tensor | None = None) -> Tensor:
    """[*numbers.shape, Ny, Nx]: the weight of the one path from each input point to those output points."""
    height, width = _out_size(weights)
    if numbers is None:
        numbers = torch.arange(height * width, device=weights[0].device).view(height, width)
    points = torch.stack([numbers // width, numbers % width], -1).reshape(-1, 2)
    images = compose([w[factor_index(w.shape, points)] for w in weights], semiring)
    return images.reshape(*numbers.shape, *images.shape[1:])


def transform(x: Tensor, weights: Sequence[Tensor], semiring: str) -> Tensor:
    """From [N, Ny, Nx] to [N, My, Mx]."""
    # Stages with planes hold nearly a dense matrix's worth of values for every sample.
    if weights[0].shape[:2] == (1, 1) or not all(w.isfinite().all() for w in weights):
        return staged(x, weights, semiring)
    rows, matrix = x.flatten(1), basis_images(weights, semiring).flatten(2).flatten(0, 1).T
    y = rows @ matrix if semiring == "linear" else tropical_matmul(rows, matrix, semiring)
    return y.unflatten(1, _out_size(weights))


@torch.library.custom_op("tropc::cspnn", mutates_args=())
def opaque_transform(x: Tensor, weights: list[Tensor], semiring: str) -> Tensor:
    """The same, as one operator that an exporter does not look into."""
    return transform(x, weights, semiring).contiguous()


@opaque_transform.register_fake
def _transform_shape(x: Tensor, weights: list[Tensor], semiring: str) -> Tensor:
    return x.new_empty(x.shape[0], *_out_size(weights))
