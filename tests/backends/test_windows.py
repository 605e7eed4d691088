"""Windows bundles: in the emulator, and under Wine in programs that MinGW builds."""

import os
import platform
import shutil
import subprocess
import tempfile

import numpy as np
import pytest

import tropc
from tests import model_set
from tests.conftest import require
from tests.embedding.programs import fine_grained
from tests.models import parse
from tropc.runtime import load
from tropc.runtime.toolchain import C_SOURCES

MINGW = "x86_64-w64-mingw32-gcc"
PIPE_THROUGH = """
#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <stdlib.h>
#include "net.h"
#include "tropc_pool.h"

static tropc_pool pool;
static float x[3 * NET_INPUT0_ELEMENTS], y[3 * NET_OUTPUT0_ELEMENTS];

int main(void) {
  _setmode(0, _O_BINARY);
  _setmode(1, _O_BINARY);
  net_context context;
  size_t bytes = net_arena_bytes(3, 2);
  if (!fread(x, sizeof x, 1, stdin) || tropc_pool_init(&pool, 2) != 2) return 1;
  if (net_init(&context, malloc(bytes), bytes, 3, 2)) return 2;
  if (net_set_parallel_for(&context, tropc_pool_run, &pool)) return 3;
  if (net_invoke(&context, 3, (const void *[]){x}, (void *[]){y})) return 4;
  tropc_pool_destroy(&pool);
  return !fwrite(y, sizeof y, 1, stdout);
}
"""
DEEP_FRAME = """
int main(int count, char **words) {
  volatile char frame[300000];
  frame[0] = count;
  return frame[0] - count;
}
"""


@pytest.fixture(scope="module")
def wine():
    if platform.machine() != "x86_64":
        pytest.skip("Wine runs only this machine's own instructions")
    with tempfile.TemporaryDirectory() as prefix:
        environment = os.environ | {"WINEPREFIX": prefix, "WINEDEBUG": "-all"}

        def run(folder, source, others, given=b""):
            (folder / "main.c").write_text(source)
            compiler = require(MINGW)
            subprocess.run([compiler, "-Wall", "-Werror", "main.c", *others], cwd=folder, check=True)
            # Wine's server would inherit a pipe, and hold it open for seconds.
            with (folder / "out").open("wb") as out:
                command = [require("wine"), "a.exe"]
                subprocess.run(command, cwd=folder, env=environment, input=given, stdout=out, check=True)
            return (folder / "out").read_bytes()

        yield run
        if shutil.which("wineserver"):
            subprocess.run(["wineserver", "--kill"], env=environment, check=False)
            subprocess.run(["wineserver", "--wait"], env=environment, check=False)


def test_the_model_set_gives_the_reference_results_under_wine(wine, tmp_path):
    """One test, since Wine takes seconds to start. The cases take the two libraries in turn."""
    pool = tmp_path / "tropc_pool.o"
    subprocess.run(
        [require(MINGW), "-Wall", "-Werror", "-c", C_SOURCES / "tropc_pool.c", "-o", pool], check=True
    )
    for number, case in enumerate(model_set.CASES):
        with fine_grained():
            tropc.compile(case.file, "windows", output=tmp_path / str(case), name="net", **case.options)
        others = [pool, ["net.lib", "libnet.a"][number % 2]]
        case.check(wine(tmp_path / str(case), PIPE_THROUGH, others, case.input.tobytes()))
    assert wine(tmp_path, DEEP_FRAME, [C_SOURCES / "stack-probe.c"]) == b""


def test_the_emulator_follows_the_windows_calling_convention(build):
    text = """m (float[3] a, float[3] b, float[3] c) => (float[3] y, float[3] z) {
        y = Max (a, b)
        z = Sub (b, c)
    }"""
    a, b, c = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    net = load(build(parse(text), "windows"))
    assert net.device == "emulator"
    np.testing.assert_array_equal(net(a, b, c), [np.maximum(a, b), b - c])


def test_the_dll_exports_the_headers_functions_and_imports_nothing():
    bundle = model_set.MIXED.bundle("windows")
    listing = subprocess.check_output(
        [require("llvm-readobj-19"), "--coff-exports", "--coff-imports", bundle / "net.dll"], text=True
    )
    exports = {line.split()[1] for line in listing.splitlines() if line.startswith("  Name:")}
    assert {"net_run", "net_invoke"} <= exports
    assert all(f"{name}(" in (bundle / "net.h").read_text() for name in exports)
    assert "Import" not in listing


def test_a_windows_bundle_is_not_loaded_into_this_process():
    with pytest.raises(tropc.TropcError, match="needs x86_64 windows"):
        load(model_set.MIXED.bundle("windows"), device="local")
