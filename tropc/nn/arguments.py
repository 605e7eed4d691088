"""Checks on the arguments that the layers and the functions share."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch

from tropc.errors import TropcError

Sizes = int | Sequence[int]

EXTREMES = ("min", "max")
CHANNEL_REDUCTIONS = ("sum", *EXTREMES)
PADDING_MODES = ("ignore", "zeros", "reflect", "replicate", "circular")


def choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise TropcError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise TropcError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def dtype(value: torch.dtype | None) -> torch.dtype | None:
    if value is not None and not value.is_floating_point:
        raise TropcError(f"dtype must be a floating-point type, not {value}")
    return value


def per_axis(name: str, value: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    values = value if isinstance(value, Sequence) else [value] * rank
    if len(values) != rank:
        raise TropcError(f"{name} must be one integer, or one for each of the {rank} axes, not {value!r}")
    return tuple(count(name, each, least) for each in values)


def padding(value: Sizes | str, strides: Sequence[int]) -> tuple[int, ...] | str:
    if not isinstance(value, str):
        return per_axis("padding", value, len(strides), least=0)
    if choice("padding", value, ("same", "valid")) == "same" and max(strides) > 1:
        raise TropcError(f"padding='same' needs stride 1, not {strides}; give the padding in numbers")
    return value
