"""Bundles linked by arm-none-eabi-gcc, on QEMU's boards. Unaligned accesses trap there."""

import io
import subprocess
from pathlib import Path

import numpy as np
import pytest
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

import tropc
from tests import model_set
from tests.conftest import reference_file, require
from tests.model_set import MIXED, MIXED_INT8
from tools import firmware
from tropc.runtime import load
from tropc.runtime.manifest import read_manifest
from tropc.runtime.status import Status

MNIST = Path(__file__).parents[3] / "examples" / "mnist.onnx"
HARD = ("-mfloat-abi=hard",)


def bundle_for(case, cpu):
    """The default bundle is the one for Cortex-M0."""
    return case.bundle("cortex-m") if cpu == "cortex-m0" else case.bundle("cortex-m", cpu=cpu)


@pytest.mark.parametrize("core", ["cortex-m0", "cortex-m4", "cortex-m55"])
@pytest.mark.parametrize("case", model_set.CASES, ids=str)
def test_the_model_set_gives_the_reference_results(on_board, case, core):
    bundle = bundle_for(case, core)
    run = on_board(bundle, core, case.input)
    case.check(run.outputs[0])
    assert read_manifest(bundle).footprint["stack_bytes"] < 1.5 * run.stack_bytes


@pytest.mark.parametrize("core", list(firmware.BOARDS)[1:])
def test_the_default_bundle_runs_on_every_core(on_board, core):
    MIXED.check(on_board(MIXED.bundle("cortex-m"), core, MIXED.input, options=["-DLEAVE_FPU_OFF"]).outputs[0])


@pytest.mark.parametrize(
    ("cpu", "core", "instruction_set"),
    [
        ("cortex-m3", "cortex-m3", "armv7m"),
        ("cortex-m4+nofp", "cortex-m4", "armv7em"),
        ("cortex-m7", "cortex-m7", "armv7em_fpv5"),
        ("cortex-m33", "cortex-m33", "armv8m_dsp_fpv5"),
        ("cortex-m33+nodsp+nofp", "cortex-m3", "armv8m"),
        ("cortex-m35p+nodsp", "cortex-m33", "armv8m_fpv5"),
        ("cortex-m52", "cortex-m55", "helium"),
        ("cortex-m55+nomve", "cortex-m55", "armv8m_dsp_fpv5"),
        ("cortex-m55+nofp", "cortex-m55", "helium_int"),
        ("cortex-m85+nomve.fp", "cortex-m55", "helium_int_fpv5"),
    ],
)
def test_other_cores_and_their_options(on_board, cpu, core, instruction_set):
    bundle = bundle_for(MIXED_INT8, cpu)
    assert read_manifest(bundle).instruction_sets == [instruction_set]
    has_no_fpu = instruction_set in ("armv7m", "armv7em", "armv8m")
    run = on_board(bundle, core, MIXED_INT8.input, options=["-DLEAVE_FPU_OFF"] * has_no_fpu)
    MIXED_INT8.check(run.outputs[0])
    if "helium" not in instruction_set:
        MIXED_INT8.check(load(bundle)(MIXED_INT8.input))


@pytest.mark.parametrize(
    ("cpu", "core", "options"),
    [
        ("cortex-m0", "cortex-m4", HARD),
        ("cortex-m4", "cortex-m4", HARD),
        ("cortex-m4", "cortex-m7", ("-mfloat-abi=softfp", "-fno-short-enums", "-fshort-wchar")),
        ("cortex-m55", "cortex-m55", HARD),
    ],
)
def test_one_library_suits_every_abi(on_board, cpu, core, options):
    MIXED.check(on_board(bundle_for(MIXED, cpu), core, MIXED.input, options=options).outputs[0])


@pytest.mark.parametrize(
    ("cpu", "core", "options"),
    [
        ("cortex-m3", "cortex-m0", ()),
        ("cortex-m4+nofp", "cortex-m3", ()),
        ("cortex-m4", "cortex-m4", ("-DLEAVE_FPU_OFF",)),
        ("cortex-m7", "cortex-m4", ()),
        ("cortex-m55", "cortex-m33", ()),
    ],
)
def test_a_core_that_lacks_instructions_gets_a_status(on_board, cpu, core, options):
    bundle = bundle_for(MIXED_INT8, cpu)
    on_board(bundle, core, MIXED_INT8.input, options=options, status=Status.UNSUPPORTED_CPU)


def archived_object(bundle):
    return ELFFile(
        io.BytesIO(subprocess.check_output([require("arm-none-eabi-ar"), "p", bundle / "libnet.a"]))
    )


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m4", "cortex-m55"])
def test_the_library_needs_nothing_and_takes_only_its_own_names(cpu):
    elf = archived_object(bundle_for(MIXED, cpu))
    shared = [
        s for s in elf.get_section_by_name(".symtab").iter_symbols() if s["st_info"]["bind"] != "STB_LOCAL"
    ]
    assert all(symbol.name.startswith("net_") and symbol["st_shndx"] != "SHN_UNDEF" for symbol in shared)
    assert any(symbol.name == "net_soft_fmul" for symbol in shared) == (cpu == "cortex-m0")
    stored = [each for each in elf.iter_sections() if each["sh_flags"] & SH_FLAGS.SHF_ALLOC]
    assert all(each.name.startswith((".text", ".rodata")) for each in stored)
    assert not any(each["sh_flags"] & SH_FLAGS.SHF_WRITE for each in stored)


def test_the_example_links_within_the_stated_flash(tmp_path):
    bundle, image = bundle_for(MIXED, "cortex-m4"), tmp_path / "example.elf"
    options = "-mcpu=cortex-m4 -mthumb -Wall -Werror -ffreestanding -nostdlib -Wl,--gc-sections,-e,main"
    sources = bundle / "example.c", bundle / "libnet.a"
    subprocess.run([require(firmware.COMPILER), *options.split(), *sources, "-o", image], check=True)
    elf, manifest = ELFFile(io.BytesIO(image.read_bytes())), read_manifest(bundle)
    text, rodata, bss = (elf.get_section_by_name(name)["sh_size"] for name in (".text", ".rodata", ".bss"))
    assert manifest.weight_bytes <= rodata < text + rodata <= manifest.footprint["flash_bytes"]
    assert bss == manifest.footprint["ram_bytes"] - manifest.footprint["stack_bytes"]
    assert not elf.get_section_by_name(".symtab").get_symbol_by_name("net_invoke_layers")


def test_the_papers_network_fits_a_small_cortex_m4(on_board, tmp_path):
    with np.load(reference_file("data/mnist.npz")) as data:
        parts = data["x_train"][:256], data["x_test"][:500]
        samples, images = ((part[:, None] / 255).astype(np.float32) for part in parts)
        labels = data["y_test"][: len(images)]
    options = {"precision": "int8", "mul_free": True, "calibrate": samples}
    manifest = tropc.compile(MNIST, "cortex-m", cpu="cortex-m4", name="net", output=tmp_path, **options)
    assert manifest.multiplication_free
    assert manifest.footprint["flash_bytes"] <= 32 << 10
    assert manifest.footprint["ram_bytes"] <= 8 << 10
    (scores,) = on_board(tmp_path, "cortex-m4", images).outputs
    assert np.mean(scores.argmax(1) == labels) > 0.96
