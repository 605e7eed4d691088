"""Checks on the arguments that the parts of a CSPNN share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tropc.errors import TropcError
from tropc.ir.stages import SEMIRINGS, Radices
from tropc.nn import arguments


def semiring(value: str) -> str:
    return arguments.choice("semiring", value, tuple(SEMIRINGS))


def radices(name: str, value: Any) -> Radices:
    if not isinstance(value, Sequence) or not value:
        raise TropcError(f"{name} must list a (y, x) pair, or one number, for each layer, not {value!r}")
    return tuple((y, x) for y, x in (arguments.per_axis(f"each of {name}", pair, 2) for pair in value))


def _tensor(value: Any, expected: str) -> Tensor:
    try:
        if isinstance(value, Tensor):
            return value.detach()
        if isinstance(value, Sequence) and value and all(isinstance(each, Tensor) for each in value):
            return torch.stack(list(value)).detach()
        array = np.asarray(value)
        # PyTorch takes no array that is flipped or byte-swapped, and warns of one that is read-only.
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise TropcError(f"{expected}: {error}") from error


def indices(value: Any, shape: Sequence[int], ends: int | Sequence[int], expected: str) -> Tensor:
    """Integers from 0 up to `ends`, which broadcasts against `shape`."""
    tensor = _tensor(value, expected)
    if tensor.shape != tuple(shape) or tensor.is_floating_point() or tensor.is_complex():
        raise TropcError(f"{expected}, of shape {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
    tensor = tensor.long()
    if ((tensor < 0) | (tensor >= tensor.new_tensor(ends))).any():
        raise TropcError(expected)
    return tensor


def images(value: Any, size: Sequence[int]) -> Tensor:
    """A tensor, array or list of [..., height, width], of any real type, that holds no NaN or infinity."""
    expected = f"images must be real numbers, [..., {size[0]}, {size[1]}]"
    tensor = _tensor(value, expected)
    if tensor.shape[-2:] != tuple(size) or tensor.is_complex():
        raise TropcError(f"{expected}, not {tensor.dtype} {list(tensor.shape)}")
    if not tensor.isfinite().all():
        raise TropcError("the images hold NaN or infinity; replace those, for example with torch.nan_to_num")
    return tensor
