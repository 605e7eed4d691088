"""Build and run `contracts.c`, on models that reach every way of sharing work."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests.backends.test_c_api import COMPILERS, STRICT
from tests.conftest import require
from tests.models import normal, parse
from tropc.passes import partition, slicing
from tropc.runtime.toolchain import C_SOURCES

CONTRACTS = Path(__file__).with_name("contracts.c")


def share_finely(patch):
    """Threads then share even the smallest kernels."""
    patch.setattr(partition, "TASK_CYCLES", 2)
    patch.setattr(partition, "WAKING_CYCLES", 1)


@contextmanager
def fine_grained():
    with pytest.MonkeyPatch.context() as patch:
        share_finely(patch)
        patch.setattr(slicing, "_slice_bytes", lambda op: max(1, op.output.nbytes // 4))
        patch.setattr(slicing, "_WORTH_FOR_MEMORY", np.inf)
        yield


def varied_model():
    """Slices with a NaN guard, borders that read each other, both kinds of reduction, and a checked index."""
    return parse(
        """
        varied (float[N,3,13,9] x, int64[2] picks) => (float[N,5,6,4] pooled, float[N,2] picked) {
            a = ai.tropc.TropicalConv <window="max", channel="sum", pads=[1,1,1,1]> (x, w)
            b = Pad <mode="reflect"> (a, pads)
            pooled = MaxPool <kernel_shape=[4,4], strides=[2,2]> (b)
            c = ReduceMax <keepdims=0> (a, axes)
            picked = Gather <axis=1> (c, picks)
        }""",
        w=normal(5, 3, 3, 3),
        pads=np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
        axes=np.int64([2, 3]),
    )


def varied_inputs(batch=7, picks=(4, -5)):
    x = normal(batch, 3, 13, 9)
    x[-1, 1, 11, 5] = np.nan
    return [x, np.int64(picks)]


def compile_program(bundle, target, program, *sources, flags=("-static",)):
    """`sources` are linked with `contracts.c`; by default, the pool and the bundle's static library."""
    sources = sources or (C_SOURCES / "tropc_pool.c", bundle / "libnet.a")
    command = [
        require(COMPILERS[target]),
        "-std=c99",
        *STRICT,
        "-pthread",
        *flags,
        "-I",
        bundle,
        "-I",
        C_SOURCES,
    ]
    subprocess.run([*command, CONTRACTS, *sources, "-o", program], check=True)
    return program


def sanitized(program):
    """The sanitizers of GCC 12 cannot map their memory where a newer kernel randomizes addresses widely."""
    return [require("setarch"), "--addr-no-randomize", program]


def run_contracts(command, inputs, status=0):
    """The outputs' bytes, and how often the library called the parallel-for."""
    given = b"".join(array.tobytes() for array in inputs)
    result = subprocess.run([*command, str(len(inputs[0]))], input=given, capture_output=True)
    assert result.returncode == status, result.stderr.decode()
    return result.stdout, int(re.search(rb"shared (\d+) times", result.stderr)[1])
