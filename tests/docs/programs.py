"""Make a block into a program on the reader's bundle, run it, and compare its scores with Python's."""

import json
import platform
import re
import subprocess
import sys
from pathlib import Path
from string import Template

import numpy as np

from tests import model_set
from tests.backends.test_c_api import COMPILERS
from tests.conftest import require
from tests.runtime.cuda_bundles import with_stand_in
from tools import firmware
from tropc.backends.platforms.android import ABIS
from tropc.runtime import load
from tropc.runtime.manifest import read_manifest

# What a reader's start-up code and linker script would do.
FIRMWARE_OPTIONS = "-ffreestanding -nostdlib -Wl,--section-start=.vectors=0,--entry=vectors -lgcc"
# For the blocks that only define a function.
CALLS = {
    "classify": "if (!classify(image, scores)) return 1;",
    "with_openmp": """
        size_t bytes = net_arena_bytes(batch, 2);
        net_context context;
        net_init(&context, malloc(bytes), bytes, batch, 2);
        net_set_parallel_for(&context, with_openmp, NULL);
        net_invoke(&context, batch, inputs, outputs);""",
}
GPU_BATCH, BATCH_THAT_THREADS_SHARE = 64, 4096


def _printed(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def _sample_and_scores(bundle):
    network = load(bundle)
    sample = np.random.default_rng(0).uniform(-2, 2, network.inputs[0].shape).astype(np.float32)
    return sample.ravel().tolist(), network(sample).ravel().tolist()


def _check(printed, scores):
    np.testing.assert_allclose(json.loads(printed), scores, atol=1e-4, strict=True)


def _split(block, directive):
    """The lines that must come first in a file, and the others."""
    pattern = re.compile(rf"^{directive} .*\n", re.MULTILINE)
    return "".join(pattern.findall(block)), pattern.sub("", block)


def _write_app(block, target):
    includes, code = _split(block, "#include")
    defined = re.search(r"^\w+ (\w+)\(.*\) \{$", code, re.MULTILINE)
    definitions, statements = (code, CALLS[defined[1]]) if defined else ("", code)
    batch = GPU_BATCH if target == "cuda" else BATCH_THAT_THREADS_SHARE if "batch" in statements else 1
    sample, scores = (str(values).strip("[]") for values in _sample_and_scores("net"))
    Path("app.c").write_text(
        Template(Path(__file__).with_name("frame.c").read_text()).substitute(
            includes=includes,
            definitions=definitions,
            statements=statements,
            batch=batch,
            sample=sample,
            expected=scores,
        )
    )


def _run_app(program, target, environment=None):
    emulator = [require("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"] if target == "arm" else []
    _printed(*emulator, program, env=environment)


def c(block):
    """Leaves `app.c` for the page's own way of building it, which for firmware is the only one."""
    target = read_manifest(Path("net")).target
    _write_app(block, target)
    if target == "cortex-m":
        return
    if target == "cuda":
        Path("driver").mkdir()
        environment = with_stand_in("net", "driver")
        libraries = ["-DCUDA", "driver/libcuda.so.1", "-ldl"]
    else:
        environment, libraries = None, ["net/tropc_pool.c", "-pthread"] * ("tropc_pool" in block)
    flags = ["-Wall", "-Werror", "-Wno-unused", "-fopenmp", "-Inet"]
    _printed(require(COMPILERS.get(target, "cc")), *flags, "app.c", "net/libnet.a", *libraries, "-o", "c-app")
    _run_app("./c-app", target, environment)


def boot(image):
    require(firmware.EMULATOR)
    firmware.boot(Path(image), read_manifest(Path("net")).cpu)


def cmake(block):
    target = read_manifest(Path("net")).target
    Path("CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.16)\nproject(app C)\nadd_executable(app app.c)\n{block}"
    )
    _printed(require("cmake"), "-B", "app-build", f"-DCMAKE_C_COMPILER={require(COMPILERS[target])}")
    _printed("cmake", "--build", "app-build", "--target", "app")
    _run_app("app-build/app", target)


def javascript(block):
    sample, scores = _sample_and_scores("net")
    Path("app.mjs").write_text(
        f"const image = new Float32Array({sample});\n{block}console.log(JSON.stringify([...scores]));"
    )
    _check(_printed(require("node"), "app.mjs"), scores)


def kotlin(block):
    """On this JVM, whose own libnet.so would hide the bundle's. So the binding is linked to the archive."""
    bundle = Path("app/net")
    (sample, scores), (imports, code) = _sample_and_scores(bundle), _split(block, "import")
    image = ", ".join(f"{value}f" for value in sample)
    Path("App.kt").write_text(
        f"{imports}fun main() {{\nval image = floatArrayOf({image})\n{code}println(scores.toList())\n}}"
    )
    headers = Path(require("javac")).resolve().parents[1] / "include"
    archive = next(bundle.glob(f"{ABIS[platform.machine()]}/libnet.a"), bundle / "libnet.a")
    sources = bundle / "net_jni.c", bundle / "tropc_pool.c", archive
    _printed(
        require("cc"), "-shared", "-fPIC", f"-I{headers}", f"-I{headers}/linux", *sources, "-olibnet_jni.so"
    )
    quick = "-J-XX:TieredStopAtLevel=1"
    _printed(require("javac"), quick, "--release", "8", "-d", "classes", *bundle.glob("java/**/*.java"))
    _printed(require("kotlinc"), quick, "-cp", "classes", "App.kt", "-include-runtime", "-d", "app.jar")
    _check(_printed(require("java"), "-Djava.library.path=.", "-cp", "classes:app.jar", "AppKt"), scores)


def python_on_a_board(block):
    """In a Python that has NumPy, and no tropc but what the block finds."""
    board, case = Path("python-board"), model_set.MIXED
    board.mkdir()
    (board / "net").symlink_to(case.bundle("native"))
    (board / "numpy").symlink_to(Path(np.__file__).parent)
    script = f"import numpy\nimage = numpy.float32({case.input.tolist()})\n{block}print(scores.tolist())"
    printed = _printed(sys.executable, "-E", "-S", "-c", script, cwd=board)
    case.check(np.float32(json.loads(printed)))
