"""The options that may change a model's values, checked against each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tropc.errors import TropcError
from tropc.samples import Samples

PRECISIONS = ("fp32", "fp16", "int16", "int8")
InputRange = str | Sequence[float]
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


def _parsed(given: InputRange) -> tuple[float, float]:
    try:
        low, high = map(float, given.split(":") if isinstance(given, str) else given)
    except (TypeError, ValueError, OverflowError):
        low = high = math.nan
    if not -_LARGEST_FLOAT <= low < high <= _LARGEST_FLOAT:
        raise TropcError(
            f"--input-range: {given!r} is not two finite numbers, the lesser first, such as 0:1."
        )
    return low, high


@dataclass(frozen=True)
class Numerics:
    precision: str
    samples: Samples | None
    input_range: tuple[float, float] | None
    mul_free: bool

    @classmethod
    def of(
        cls, precision: str, samples: Samples | None, input_range: InputRange | None, mul_free: bool
    ) -> "Numerics":
        if precision not in PRECISIONS:
            raise TropcError(
                f"--precision: {precision!r} is not available. The precisions are {', '.join(PRECISIONS)}."
            )
        if samples is not None and input_range is not None:
            raise TropcError("--calibrate and --input-range both say what the inputs are. Leave one out.")
        numerics = cls(precision, samples, None if input_range is None else _parsed(input_range), mul_free)
        if numerics.is_exact and (samples is not None or input_range is not None):
            option = "--input-range" if samples is None else "--calibrate"
            raise TropcError(f"{option} has no effect at fp32. Add another --precision, or --mul-free.")
        return numerics

    @property
    def is_integer(self) -> bool:
        return self.precision.startswith("int")

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32" and not self.mul_free
