"""The order of instructions for in-order ARM cores, as it is in the linked library."""

import re

import pytest

from tests.conftest import require
from tests.models import normal, parse
from tools.benchmark.arm_model import inner_loops


@pytest.mark.parametrize(
    ("target", "cpu", "distance"), [("arm", "cortex-a53", 4), ("arm", "cortex-a55", 4), ("armv7", None, 2)]
)
def test_a_tile_keeps_to_registers_and_compares_no_sum_that_is_just_made(build, target, cpu, distance):
    require("llvm-objdump-19")
    text = """m (float[1,64,6,14] x) => (y) {
        y = ai.tropc.TropicalConv <window="max", channel="max"> (x, w)
    }"""
    loops = list(inner_loops(build(parse(text, w=normal(64, 64, 3, 3)), target, cpu=cpu) / "libnet.so"))
    assert loops
    for loop in loops:
        assert not [line for line in loop if re.search(r"\bsp\b", line)]
        registers = [re.findall(r"\b[vq]\d+", line) for line in loop]
        maxima = [place for place, line in enumerate(loop) if "max" in line]
        stalled = [
            place
            for place in maxima
            if any(
                set(before[:1]) & set(registers[place][1:])
                for before in registers[place - distance + 1 : place]
            )
        ]
        assert len(stalled) <= len(maxima) / 4
