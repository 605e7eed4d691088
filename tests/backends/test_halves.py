"""fp16 code against NumPy's float16, and on ARM cores and kernels with and without what it needs."""

import io
import re
import subprocess

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

import tropc
from tests import model_set, models
from tests.backends.conftest import SEEDS
from tests.backends.test_audit import MULTIPLIES, mnemonics, plant
from tests.backends.test_c_api import UNSUPPORTED_CPU, link_caller
from tests.backends.test_properties import check_cases
from tests.conftest import require
from tests.embedding import programs
from tests.half_layers import HalfCase, random_half_layer
from tests.random_layers import random_stencil, side_by_side
from tropc.backends.audit import audit_library
from tropc.backends.cuda import nvrtc, sass
from tropc.backends.cuda.audit import audit_images, images_in
from tropc.backends.targets import TARGETS
from tropc.inspection import audit_bundle
from tropc.passes.layouts import direct
from tropc.runtime import host, load

ARM, CUDA = {"target": "arm", "cpu": "cortex-a76"}, {"target": "cuda", "cpu": "sm_90"}
ON_BOTH = pytest.mark.parametrize("options", [ARM, CUDA], ids=["arm", "cuda"])
CASES = [
    *(model_set.Case(model, "fp16") for model in model_set.MODELS),
    model_set.Case("mixed", "fp16", True),
]
TROPICAL = CASES[0]


@ON_BOTH
@pytest.mark.parametrize("random", SEEDS[::3], indirect=True)
def test_random_layers_match_numpy(build, options, any_plan, random):
    cases = [random_half_layer(random) for _ in range(5)]
    network = load(build(side_by_side(cases), precision="fp16", **options))
    assert {layer["precision"] for layer in network.manifest.layers} == {"fp16"}
    check_cases(network, cases, random)


@pytest.mark.parametrize("random", SEEDS[::3], indirect=True)
def test_random_stencils_match_numpy(build, random, force):
    force(lambda layout: layout.stencils, random, sliced=False)
    cases = [HalfCase(**vars(random_stencil(random))) for _ in range(5)]
    box = {"x": models.normal(1, 2, 20, 37), "w": np.full((2, 1, 9, 11), 0.3, "f"), "b": None}
    attributes = {"window": "max", "channel": "max", "pads": [4, 5, 4, 5], "group": 2}
    cases.append(HalfCase("TropicalConv", box, ["x"], attributes))
    network = load(build(side_by_side(cases), precision="fp16", **ARM))
    assert network.manifest.layers[-1]["schedule"] == direct.SCHEDULE
    check_cases(network, cases, random)


EDGES = """
edges (float[1,64,5,6] x, float[1,65536] every)
   => (float[1,2,3,4] sums, float[1,3,2,2] pooled, float[1,1,65536] same) {
    sums = ai.tropc.TropicalConv <window="min", channel="sum"> (x, w1)
    a = ai.tropc.TropicalConv <window="max", channel="max"> (x, w1)
    b = MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[1,0,0,0]> (a)
    pooled = ai.tropc.TropicalConv <window="max", channel="min"> (b, w2)
    row = Reshape (every, shape)
    same = ai.tropc.TropicalConv <window="max", channel="max"> (row, zero)
}"""


@ON_BOTH
@np.errstate(over="ignore", invalid="ignore")
def test_sums_pass_the_largest_half_and_every_half_survives(build, options):
    w1, w2 = np.zeros((2, 64, 3, 3), "f"), np.float32([1, 2, 3]).repeat(2).reshape(3, 2, 1, 1) * 32
    model = models.parse(EDGES, w1=w1, w2=w2, shape=[1, 1, -1], zero=np.zeros((1, 1, 1), "f"))
    network, x = load(build(model, precision="fp16", **options)), np.full((1, 64, 5, 6), 60000, "f")
    halves = np.arange(65536, dtype=np.uint16).view(np.float16).astype("f")[None]
    # Each of the ties lies midway between two halves, and the last between 65,504 and infinity.
    for every in (halves, halves + np.append(np.diff(halves), 0).astype("f") / 2, halves + 16):
        sums, pooled, same = network(x, every)
        np.testing.assert_array_equal(same[0], every.astype(np.float16))
    np.testing.assert_array_equal(sums, 64 * 60000)
    np.testing.assert_array_equal(pooled[0, :, 0, 0], [60032, 60064, 60096])


def under_qemu(program, case, *options):
    return subprocess.run(
        [require("qemu-aarch64"), *options, program], input=case.input.tobytes(), capture_output=True
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_model_set_gives_the_reference_results(case, tmp_path):
    result = under_qemu(link_caller(case.bundle(**ARM), "arm", tmp_path), case, "-cpu", "cortex-a76")
    assert result.returncode == 0
    for got in np.frombuffer(result.stdout, np.float32).reshape(2, *case.expected.shape):
        case.check(got)
    case.check(load(case.bundle(**ARM), device="emulator")(case.input))


def test_threads_give_the_results_of_one(build, tmp_path):
    with programs.fine_grained():
        bundle = build(programs.varied_model(), precision="fp16", **ARM)
    command = [
        require("qemu-aarch64"),
        "-cpu",
        "cortex-a76",
        programs.compile_program(bundle, "arm", tmp_path / "run"),
    ]
    got, shared = programs.run_contracts(command, inputs := programs.varied_inputs())
    assert shared
    assert got == b"".join(array.tobytes() for array in load(bundle)(*inputs))


@pytest.mark.parametrize("case", [CASES[0], CASES[2]], ids=str)
def test_the_model_set_gives_them_on_cuda(case):
    case.check(load(case.bundle(**CUDA))(case.input))


@pytest.mark.parametrize("target", [name for name, each in TARGETS.items() if each.architecture == "aarch64"])
def test_the_model_set_gives_them_on_every_system(target):
    network = load(TROPICAL.bundle(target, cpu="apple-a14"), device="emulator")
    assert network.manifest.instruction_sets == [host.HALF_SET]
    TROPICAL.check(network(TROPICAL.input))


@pytest.mark.parametrize(
    ("release", "reads_registers"),
    [
        ("3.18.140", False),
        ("4.9.337", False),
        ("4.10.0", False),
        ("4.11.0", True),
        ("4.20", True),
        ("10.0", True),
    ],
)
def test_an_older_core_gets_a_status_on_any_kernel(tmp_path, release, reads_registers):
    program = link_caller(TROPICAL.bundle(**ARM), "arm", tmp_path)
    for cpu, runs in (("cortex-a53", False), ("neoverse-n1", True)):
        result = under_qemu(program, TROPICAL, "-cpu", cpu, "-r", release, "-strace")
        assert result.returncode == (0 if runs else UNSUPPORTED_CPU)
        # QEMU would answer on any release, so the other way being taken is what shows that it was not asked.
        assert (b"/proc/self/auxv" in result.stderr) != reads_registers


@pytest.mark.parametrize(("features", "runs"), [("fp asimd fphp asimdhp", True), ("fp asimd crc32", False)])
def test_an_arm_host_runs_halves_only_if_it_lists_them(monkeypatch, tmp_path, features, runs):
    monkeypatch.setattr(host.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(host, "_cpu_info", lambda field: features if re.fullmatch(field, "Features") else "")
    assert host.runs("aarch64", host.HALF_SET) == runs
    if runs:
        assert tropc.compile(TROPICAL.file, output=tmp_path / "net", precision="fp16").precision == "fp16"
        return
    with pytest.raises(tropc.TropcError, match="this machine has no half arithmetic"):
        tropc.compile(TROPICAL.file, output=tmp_path / "net", precision="fp16")
    assert load(TROPICAL.bundle(**ARM)).device == "emulator"


def test_llvm_finds_eight_halves_to_a_register_and_no_multiply():
    library = TROPICAL.bundle(**ARM) / "libnet.so"
    listing = subprocess.check_output([require("llvm-objdump-19"), "-d", library], text=True)
    assert set(re.findall(r"(fadd|fmin|fmax)\s+v\d+\.8h", listing)) == {"fadd", "fmin", "fmax"}
    found, audit = mnemonics(library), audit_library(library.read_bytes())
    assert not list(filter(MULTIPLIES.search, found))
    assert sum(function.instructions for function in audit.functions.values()) == len(found)
    assert audit_bundle(library.parent)["multiplication_free"]


@pytest.mark.parametrize(
    ("instruction", "multiplies"),
    [
        ("fmul v0.8h, v0.8h, v1.8h", True),
        ("fmul h0, h0, h1", True),
        ("fmla v0.8h, v1.8h, v2.h[3]", True),
        ("fmlal v0.4s, v1.4h, v2.4h", True),
        ("fmadd h0, h1, h2, h3", True),
        ("fdiv v0.8h, v0.8h, v1.8h", True),
        ("svc #0", False),
    ],
)
def test_the_audit_catches_what_is_planted_in_a_kernel(tmp_path, instruction, multiplies):
    command = [require("llvm-mc-19"), "-triple=aarch64", "-mattr=+fp16fml", "-filetype=obj"]
    code = ELFFile(
        io.BytesIO(subprocess.check_output(command, input=instruction.encode()))
    ).get_section_by_name(".text")
    library = tmp_path / "libnet.so"
    library.write_bytes((TROPICAL.bundle(**ARM) / "libnet.so").read_bytes())
    plant(tmp_path, kernel := "net_kernel1_neon_fp16", code.data())
    audit = audit_library(library.read_bytes())
    assert not audit.is_multiplication_free(kernel)
    assert audit.functions[kernel].multiplies.total() == multiplies


def test_cuda_adds_and_compares_two_halves_at_once(build):
    text = """g (float[1,32,16,16] x) => (float[?,?,?,?] y) {
        y = ai.tropc.TropicalConv <window="max", channel="sum"> (x, w) }"""
    bundle = build(
        models.parse(text, w=models.normal(32, 32, 3, 3)), "cuda", cpu="sm_75,sm_87", precision="fp16"
    )
    listings = sass.parse(sass.disassemble(images_in((bundle / "libnet.so").read_bytes())["sm_87"]))
    found = {each.opcode for listing in listings.values() for each in listing.instructions}
    assert {"HADD2", "HFMA2", "HMNMX2", "FADD"} <= found
    assert audit_bundle(bundle)["multiplication_free"]


PLANTED = """
extern "C" __global__ void planted(int *p) {{
  int a = p[threadIdx.x], b = p[threadIdx.x + 32];
  asm("{}" : "+r"(a) : "r"(b), "r"(0x3c003c00), "r"(0x3c004000));
  p[threadIdx.x] = a;
}}"""


@pytest.mark.parametrize(
    ("ptx", "multiplies"),
    [
        ("add.f16x2 %0, %0, %1;", False),
        ("mul.f16x2 %0, %0, %1;", True),
        ("fma.rn.f16x2 %0, %0, %1, %2;", True),  # the ones are its addend
        ("fma.rn.f16x2 %0, %0, %3, %1;", True),  # only one half of the factor is one
    ],
)
def test_the_cuda_audit_tells_a_half_multiply_from_an_add(ptx, multiplies):
    images = {name: nvrtc.compile_image(PLANTED.format(ptx), name) for name in ("sm_90", "compute_90")}
    assert [bool(found.multiplies) for found in audit_images(images).functions.values()] == [multiplies] * 2
