"""What 32-bit ARM does differently from the 64-bit targets."""

import numpy as np
import pytest

from tests.models import parse
from tropc.ir.expression import FUNCTIONS
from tropc.runtime import load

COUNT = 203


def integers(dtype, seed):
    """Of every length, with the ends of the type, and those that lie halfway between two floats."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    values >>= random.integers(0, limits.bits, COUNT).astype(dtype)
    ties = [
        (2**24 + odd << limits.bits - 26) + nudge
        for odd in (1, 3)
        for nudge in (-1, 0, 1)
        if limits.bits > 26
    ]
    ends = [limits.min, limits.max, 0, 1, limits.max // 2 + 1, *ties]
    values[random.choice(COUNT, 8 * len(ends), replace=False)] = np.array(ends * 8, dtype)
    return values


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_integers_divide_without_a_divide_instruction(build, dtype):
    text = f"m ({dtype}[{COUNT}] a, {dtype}[{COUNT}] b) => (y, z) {{ y = Div (a, b)  z = Div (a, seven) }}"
    network = load(build(parse(text, seven=np.array(7, dtype)), "armv7"))
    a, b = integers(dtype, 0), integers(dtype, 1)
    with np.errstate(all="ignore"):
        for got, divisor in zip(network(a, b), (b, np.array(7, dtype)), strict=True):
            np.testing.assert_array_equal(got, FUNCTIONS["divide"].reference(a, divisor), strict=True)


@pytest.mark.parametrize(("dtype", "code"), [("int64", 7), ("uint64", 13)])
def test_long_integers_convert_to_and_from_floats(build, dtype, code):
    text = f"m ({dtype}[{COUNT}] a, float[{COUNT}] b) => (y, z) {{ y = Cast <to=1> (a)  z = Cast <to={code}> (b) }}"
    network = load(build(parse(text), "armv7"))
    a, b = integers(dtype, 0), integers(dtype, 1).astype(np.float32) * np.float32(0.75)
    floats, longs = network(a, b)
    np.testing.assert_array_equal(floats, a.astype(np.float32), strict=True)
    np.testing.assert_array_equal(longs, b.astype(dtype), strict=True)
    assert network.manifest.multiplication_free
