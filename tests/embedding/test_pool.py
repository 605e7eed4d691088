import subprocess
from pathlib import Path

import pytest

from tests.backends.test_c_api import STRICT
from tests.conftest import require
from tests.embedding.programs import sanitized
from tropc.runtime.toolchain import C_SOURCES, compile_c

POOL = C_SOURCES / "tropc_pool.c"


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_pool_keeps_its_contracts(tmp_path, sanitizers):
    flags = ["-std=c99", *STRICT, "-O2", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    sources = POOL, Path(__file__).with_name("pool_user.c")
    subprocess.run([require("cc"), *flags, "-I", C_SOURCES, *sources, "-o", tmp_path / "user"], check=True)
    result = subprocess.run(sanitized(tmp_path / "user"), capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("triple", ["x86_64-windows-gnu", "aarch64-macos", "arm-linux-musleabihf"])
def test_the_pool_compiles_for_other_systems(tmp_path, triple):
    compile_c(tmp_path, str(POOL), "pool.o", triple, freestanding=False)
    assert b"tropc_pool_run" in (tmp_path / "pool.o").read_bytes()
