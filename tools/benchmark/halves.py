"""fp16 beside fp32 on ARM: inner loops as llvm-mca models them. Nothing here runs on an ARM processor."""

import re
import tempfile
from pathlib import Path

from tools.benchmark.arm_model import Core, inner_loops
from tools.benchmark.compiled import compile_workload
from tools.benchmark.workloads import STANDARD, TropicalConv, Workload
from tools.markdown import print_table

_CORES = ("neoverse-n1", "cortex-a55")
_ARITHMETIC = re.compile(r"f(?:add|max|min)\s+v\d+\.(\d)[hs]")


def _operations(loop: list[str]) -> int:
    """Adds, mins and maxes, lane by lane. A layer has as many at either precision."""
    return sum(int(match[1]) for match in map(_ARITHMETIC.match, loop) if match)


def _speedup(workload: Workload, core: str) -> str:
    """Edges have loops of their own, so the slowest loops are compared, and so are the fastest."""

    def per_cycle(precision: str) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            bundle = compile_workload(workload, Path(folder), "arm", core, precision=precision)
            return [_operations(loop) / Core(core).cycles(loop) for loop in inner_loops(bundle / "libnet.so")]

    halves, floats = per_cycle("fp16"), per_cycle("fp32")
    ratios = sorted(end(halves) / end(floats) for end in (min, max))
    return "-".join(dict.fromkeys(f"{ratio:.2f}" for ratio in ratios))


def _kind(workload: Workload) -> str:
    (layer,) = workload.layers
    if not isinstance(layer, TropicalConv):
        return "max-plus product"
    return f"{layer.window}/{layer.channel}, {'x'.join(map(str, layer.kernel))}"


def halves_section(_: object) -> None:
    rows = (
        [f"{workload.name}: {_kind(workload)}", *(_speedup(workload, core) for core in _CORES)]
        for workload in STANDARD
        if len(workload.layers) == 1
    )
    print_table("fp16 inner loops, as a multiple of fp32's speed, modelled", ["", *_CORES], rows)
