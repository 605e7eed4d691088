"""Kernels that only add and take maxima, in registers: the most that any tropical kernel could do."""

import json
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

from tools.gpu_check.limit_files import CUBIN, DESCRIPTIONS, THREADS, LimitKernel
from tropc.backends.cuda import nvrtc
from tropc.backends.cuda.kernel_statistics import KernelStatistics, kernel_statistics


class _Kind(NamedTuple):
    element: str
    step: str
    lanes: int = 1


_KINDS = {
    "fp32": _Kind("float", "fmaxf({} + {}, {})"),
    "int32": _Kind("int", "max({} + {}, {})"),
    "int16": _Kind("uint", "__viaddmax_s16x2({}, {}, {})", lanes=2),
}
# Every sum depends on an earlier maximum, so that none can leave the loop. The forms differ in which
# registers meet, and so in bank conflicts.
_FORMS = {"chain": ("a[j]", "w", "floor"), "relax": ("a[(j + 5) % VALUES]", "w", "a[j]")}
# (values in registers, steps in the loop)
_SIZES = ((8, 256), (16, 512), (32, 1024))
_LEAST_SHARE = 0.95

_SOURCE = """
extern "C" __global__ void __launch_bounds__({threads}) {symbol}({element} *values, int rounds) {{
  constexpr int VALUES = {values};
  {element} a[VALUES], w = values[threadIdx.x + VALUES], floor = values[threadIdx.x + VALUES + 1];
  #pragma unroll
  for (int j = 0; j < VALUES; ++j) a[j] = values[threadIdx.x + j];
  #pragma unroll 1
  for (int round = 0; round < rounds; ++round) {{
    #pragma unroll
    for (int step = 0; step < {steps}; ++step) {{
      int j = step % VALUES;
      a[j] = {step};
    }}
  }}
  #pragma unroll
  for (int j = 1; j < VALUES; ++j) a[0] += a[j];
  values[2 * {threads} + threadIdx.x] = a[0];
}}
"""


def _is_sound(kind: str, steps: int, found: KernelStatistics) -> bool:
    """Whether the loop does all of its steps and next to nothing else."""
    mix = found.hot_loop
    if kind == "fp32":
        done = min(mix["FADD"] + 2 * mix["FADD2"], mix["FMNMX"] + 2 * mix["FMNMX3"])
    else:
        done = mix["VIADDMNMX"]
    return done >= steps and found.tropical_share >= _LEAST_SHARE and not found.spills


def write_limit_kernels(folder: Path, architecture: str) -> list[str]:
    """Returns the kinds that can be measured. The integer ones need the fused instructions of sm_90."""
    source, steps_of = "", {}
    for (name, kind), (form, operands), (values, steps) in product(_KINDS.items(), _FORMS.items(), _SIZES):
        symbol, step = f"{name}_{form}_{values}", kind.step.format(*operands)
        steps_of[LimitKernel(symbol, name, steps * kind.lanes)] = steps
        source += _SOURCE.format(
            symbol=symbol, element=kind.element, threads=THREADS, values=values, steps=steps, step=step
        )
    cubin = nvrtc.compile_image(source, architecture)
    statistics = kernel_statistics(cubin)
    sound = [each for each, steps in steps_of.items() if _is_sound(each.kind, steps, statistics[each.symbol])]
    (folder / CUBIN).write_bytes(cubin)
    (folder / DESCRIPTIONS).write_text(json.dumps(list(map(asdict, sound))))
    return sorted({each.kind for each in sound})
