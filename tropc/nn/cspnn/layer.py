"""The CSPNN layer: a fast transform that is trained by gradients, or attuned to images in one pass."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tropc.errors import TropcError
from tropc.ir.stages import Radices, size_of, weight_shapes
from tropc.nn import arguments
from tropc.nn.arguments import Sizes
from tropc.nn.cspnn import checks
from tropc.nn.cspnn.decomposition import Filter, as_power_of_two, decompose, unit_norm
from tropc.nn.cspnn.factorisation import factorise
from tropc.nn.cspnn.ordering import ORDERINGS, ordered_points
from tropc.nn.cspnn.transform import basis_images, factor_index, opaque_transform, transform
from tropc.nn.powers import round_to_powers

_MOST_WEIGHTS = 2**29  # an ONNX file holds 2 GB
_SHARED_DIGITS = "use planes=True, choose a point with other lowest digits"
_TROPICAL_SPREAD = 0.5  # of a whole path's weight, as in the other tropical layers


def _given_radices(
    in_size: Sequence[int], out_size: Sequence[int], in_radices: Any, out_radices: Any
) -> tuple[Radices, Radices]:
    inputs, outputs = checks.radices("in_radices", in_radices), checks.radices("out_radices", out_radices)
    if len(inputs) != len(outputs):
        raise TropcError(
            f"in_radices has {len(inputs)} layers and out_radices {len(outputs)}; fill up with (1, 1)"
        )
    for side, radices, size in (("in", inputs, in_size), ("out", outputs, out_size)):
        if size_of(radices) != size:
            raise TropcError(f"{side}_radices multiply to {size_of(radices)}, but {side}_size is {size}")
    return inputs, outputs


class CSPNN(nn.Module):
    """A two-dimensional fast tunable transform from [..., *in_size] to [..., *out_size].

    Radices are one (y, x) pair for each layer. Unless they are given, they are those with the fewest
    operations that hold `capacity` images without planes. With `planes`, every output point can hold one.
    """

    occupied: Tensor

    def __init__(
        self,
        in_size: Sizes,
        out_size: Sizes,
        *,
        planes: bool = False,
        semiring: str = "linear",
        ordering: str = "columns",
        capacity: int = 1,
        in_radices: Sequence[Sizes] | None = None,
        out_radices: Sequence[Sizes] | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_size = arguments.per_axis("in_size", in_size, 2)
        self.out_size = arguments.per_axis("out_size", out_size, 2)
        self.planes = bool(planes)
        self.semiring = checks.semiring(semiring)
        self.ordering = arguments.choice("ordering", ordering, ORDERINGS)
        dtype = arguments.dtype(dtype)
        if in_radices is None and out_radices is None:
            radices = factorise(self.in_size, self.out_size, 1 if planes else capacity)
        else:
            radices = _given_radices(self.in_size, self.out_size, in_radices, out_radices)
        self.in_radices, self.out_radices = radices
        if self.capacity < arguments.count("capacity", capacity):
            raise TropcError(f"capacity={capacity} was asked for, but {self._capacity_and_remedy(capacity)}")

        shapes = weight_shapes(*radices, self.planes)
        if (count := sum(map(math.prod, shapes))) > _MOST_WEIGHTS:
            raise TropcError(
                f"this CSPNN would have {count:,} weights, and the limit is {_MOST_WEIGHTS:,}; "
                f"make out_size smaller{', or leave out the planes' if planes else ''}"
            )
        self.weights = nn.ParameterList(torch.empty(shape, device=device, dtype=dtype) for shape in shapes)
        self.register_buffer("occupied", torch.empty(self.out_size, dtype=torch.bool, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Random weights, to be trained by gradients, and no attuned point."""
        for weight, (py, px) in zip(self.weights, self.in_radices, strict=True):
            linear = self.semiring == "linear"
            bound = math.sqrt(3 / (py * px)) if linear else _TROPICAL_SPREAD / math.sqrt(len(self.weights))
            nn.init.uniform_(weight, -bound, bound)
        self.occupied.fill_(False)
        self._start = self._checksum()

    @property
    def _own_radices(self) -> Radices:
        """Of the digits that tell attuned points apart."""
        return self.out_radices if self.planes else self.out_radices[:1]

    @property
    def capacity(self) -> int:
        """How many images the layer can be attuned to."""
        return math.prod(size_of(self._own_radices))

    def places(self) -> Tensor:
        """[capacity, 2]: the (y, x) output point of each image number, in the layer's ordering."""
        return ordered_points(self._own_radices, self.ordering).to(self.occupied.device)

    def basis(self, points: Tensor | None = None) -> Tensor:
        """The image that each output point, or each of `points`, compares the input with."""
        self._check_points(points)
        return basis_images(list(self.weights), self.semiring, points)

    def forward(self, input: Tensor, points: Tensor | None = None) -> Tensor:
        """Every output point; or, as [..., *points.shape], those with the numbers `y * width + x`."""
        return self._transform(input, self.semiring, points)

    def scores(self, input: Tensor, points: Tensor | None = None) -> Tensor:
        """Like `forward`, but how well the input matches each point's image, with -inf for an empty point."""
        if self.semiring == "linear":
            matches = self._transform(input, "linear", points)
        else:
            matches = self._transform(input, "min", points) - self._transform(input, "max", points)
        return matches.where(self._picked(self.occupied, points), -torch.inf)

    def _transform(self, input: Tensor, semiring: str, points: Tensor | None) -> Tensor:
        if not isinstance(input, Tensor):
            raise TropcError(f"the input must be a tensor, not a {type(input).__name__}; use torch.as_tensor")
        if input.shape[-2:] != self.in_size:
            raise TropcError(
                f"expected an input of [..., {', '.join(map(str, self.in_size))}], not {list(input.shape)}"
            )
        dtype = torch.promote_types(input.dtype, self.weights[0].dtype)
        images = input if input.ndim == 3 else input.reshape(-1, *self.in_size)
        function = opaque_transform if torch.compiler.is_exporting() else transform
        y = function(images.to(dtype), [weight.to(dtype) for weight in self.weights], semiring)
        return self._picked(y if input.ndim == 3 else y.reshape(*input.shape[:-2], *self.out_size), points)

    def _check_points(self, points: Tensor | None) -> None:
        if points is None:
            return
        expected = f"points must be a tensor of int32 or int64, each y * width + x in {self.out_size}"
        if not isinstance(points, Tensor) or points.dtype not in (torch.int32, torch.int64):
            raise TropcError(expected)
        if not torch.compiler.is_compiling():
            checks.indices(points, points.shape, self.occupied.numel(), expected)

    def _picked(self, planes: Tensor, points: Tensor | None) -> Tensor:
        self._check_points(points)
        if points is None:
            return planes
        picked = planes.flatten(-2).index_select(-1, points.flatten())
        return picked.reshape((*planes.shape[:-2], *points.shape))

    @torch.no_grad()
    def clear(self) -> None:
        """Empty every point."""
        for tensor in (*self.weights, self.occupied):
            tensor.zero_()

    def _checksum(self) -> Tensor:
        """Of squared bit patterns: training under a softmax keeps the plain sum of tropical weights."""
        bits = (weight.detach().float().view(torch.int32).long() for weight in self.weights)
        return torch.stack([each.square_().sum() for each in bits])

    def _drop_random_start(self) -> None:
        now = self._checksum().to(self._start.device)
        is_untouched = not now.is_meta and torch.equal(now, self._start)
        if not is_untouched and any(weight.any() for weight in self.weights):
            raise TropcError("attuning would erase weights that were trained or loaded; call clear() first")
        self.clear()

    @torch.no_grad()
    def attune(
        self, images: Any, points: Any = None, *, filter: str | Filter = "rms", terms: int | None = None
    ) -> Tensor:
        """Make each image score highest at its (y, x) point, by default the next free one. Returns those.

        Points that are already attuned keep their scores. The first call clears the random initial weights.
        With `terms`, every weight, staged or collapsed, is a sum of that many signed powers of two.
        """
        given = checks.images(images, self.in_size).to(self.occupied.device, torch.float64)
        templates = given.reshape(-1, *self.in_size)
        self._check_room(len(templates))
        if points is None:
            chosen = self._free_places()[: len(templates)]
        else:
            expected = f"points must be a (y, x) pair of integers below {self.out_size} for each image"
            chosen = checks.indices(points, (*given.shape[:-2], 2), self.out_size, expected)
            chosen = chosen.reshape(-1, 2).to(given.device)
            self._check_unshared(chosen)
        templates = unit_norm(templates) if self.semiring == "linear" else -templates
        if terms is not None:
            if self.semiring != "linear":
                raise TropcError("terms is for the linear semiring; a tropical CSPNN never multiplies")
            templates = torch.vmap(partial(round_to_powers, terms=terms))(templates)
            filter = as_power_of_two(filter)
        factors = decompose(templates, self.in_radices, filter, self.semiring, self.weights[0].dtype)
        if len(templates) and not self.occupied.any():
            self._drop_random_start()
        for weight, factor in zip(self.weights, factors, strict=True):
            weight[factor_index(weight.shape, chosen)] = factor
        self.occupied[chosen[:, 0], chosen[:, 1]] = True
        return chosen.reshape(*given.shape[:-2], 2)

    def _slots(self, points: Tensor) -> Tensor:
        """Points that have the same slot would overwrite each other's weights."""
        height, width = size_of(self._own_radices)
        return points[:, 0] % height * width + points[:, 1] % width

    def _capacity_and_remedy(self, wanted: int) -> str:
        if wanted > math.prod(self.out_size):
            remedy = "a larger out_size" + ("" if self.planes else " and planes=True")
        else:
            remedy = f"planes=True, or capacity={wanted} with no radices"
        return f"this layer's capacity is {self.capacity}; build it with {remedy}"

    def _check_room(self, count: int) -> None:
        if (wanted := count + int(self.occupied.sum())) > self.capacity:
            raise TropcError(
                f"that would make {wanted} attuned images, but {self._capacity_and_remedy(wanted)}"
            )

    def _free_places(self) -> Tensor:
        places = self.places()
        return places[~torch.isin(self._slots(places), self._slots(self.occupied.nonzero()))]

    def _check_unshared(self, chosen: Tensor) -> None:
        both, holders = torch.cat([self.occupied.nonzero(), chosen]), dict[int, list[int]]()
        for point, slot in zip(both.tolist(), self._slots(both).tolist(), strict=True):
            if slot in holders:
                remedy = "choose a free point" if holders[slot] == point else _SHARED_DIGITS
                raise TropcError(
                    f"attuning point {tuple(point)} would overwrite the image at {tuple(holders[slot])}; "
                    f"{remedy}, or leave out `points`"
                )
            holders[slot] = point

    def extra_repr(self) -> str:
        names = ("planes", "semiring", "ordering", "in_radices", "out_radices")
        return ", ".join(
            [str(self.in_size), str(self.out_size), *(f"{n}={getattr(self, n)!r}" for n in names)]
        )
