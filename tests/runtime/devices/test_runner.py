"""The runner on other shells, folders and architectures, and what it measures."""

import gc
import io
import os
import platform
import subprocess
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from tests.conftest import require
from tests.model_set import MIXED_INT8, TROPICAL
from tests.runtime import cuda_bundles
from tests.runtime.devices.boards import eventually
from tropc import TropcError
from tropc.backends.targets import TARGETS
from tropc.runtime import load
from tropc.runtime.bench import Bench
from tropc.runtime.cuda.emulator import write_stand_in
from tropc.runtime.devices import connection, machine, program
from tropc.runtime.devices.address import parse_address
from tropc.runtime.devices.opening import local_runner, open_runner
from tropc.runtime.devices.runner import Runner
from tropc.runtime.manifest import read_manifest
from tropc.runtime.meters import trials

FORMAT_1 = Path(__file__).parents[1] / "stored/bundle-format-1"
PHONE = "adb://"
A53, A7, OLD_X86 = (
    ("aarch64", "qemu-aarch64", "cortex-a53"),
    ("armv7l", "qemu-arm", "cortex-a7"),
    ("x86_64", "qemu-x86_64", "qemu64"),
)


def bench_of(**options):
    return Bench(TROPICAL.bundle("native"), [TROPICAL.input], len(TROPICAL.input), **options)


def shared_library(path, source):
    command = [require("cc"), "-shared", "-fPIC", "-nostdlib", "-O1", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path.read_bytes()


@pytest.mark.parametrize(("shell", "tools"), [("busybox", "busybox"), ("mksh", "toybox"), ("bash", "toybox")])
def test_a_small_systems_shell_is_enough(adb, board, shell, tools):
    board.use_only(shell, tools)
    TROPICAL.check(load(TROPICAL.bundle("native"), device=PHONE)(TROPICAL.input))
    board.assert_clean()


@pytest.mark.parametrize(("target", "cpu"), [("arm", A53), ("armv7", A7), ("x86", OLD_X86)])
def test_each_architecture_runs_with_threads_and_is_timed(adb, board, target, cpu):
    board.emulate(*cpu)
    bundle = MIXED_INT8.bundle(target)
    network = load(bundle, threads=3, device=PHONE)
    MIXED_INT8.check(network(MIXED_INT8.input))
    bench = Bench(bundle, [MIXED_INT8.input], 3, PHONE, threads=2)
    assert (bench.machine.architecture, bench.threads) == (cpu[0], 2)
    assert bench.time_model(0.01).min() > 0
    assert bench.machine.system == f"Linux {platform.release()}"


@pytest.mark.parametrize("cpu", [A53, A7, ("x86_64", "qemu-x86_64", "max")])
def test_a_phone_gets_the_library_of_its_own_abi(adb, board, cpu):
    board.emulate(*cpu)
    bundle = TROPICAL.bundle("android")
    network = load(bundle, threads=2, device=PHONE)
    TROPICAL.check(network(TROPICAL.input))
    (abi,) = (each for each in TARGETS["android"].slices if cpu[0].startswith(each.architecture))
    sets = [each.name for each in abi.instruction_sets]
    assert Bench(bundle, [TROPICAL.input], 3, PHONE).instruction_set in sets
    (architecture,) = (each for each in program.ARCHITECTURES.values() if each.kernels[0] == cpu[0])
    assert list(architecture.companion_sets) == sets


def test_a_bundle_for_another_system_is_refused_before_connecting(adb):
    manifest = replace(read_manifest(FORMAT_1), system="ios", target="ios")
    with pytest.raises(TropcError, match="only bundles for Linux and Android"):
        open_runner(PHONE, FORMAT_1, manifest)
    assert not adb.sessions


@pytest.mark.parametrize("name", program.ARCHITECTURES)
def test_the_runner_needs_no_loader_and_suits_androids_pages(name):
    elf = ELFFile(io.BytesIO(program.build_runner(program.ARCHITECTURES[name], False)))
    assert (elf["e_machine"], elf["e_type"]) == (name, "ET_EXEC")
    assert not {"PT_INTERP", "PT_DYNAMIC"} & {segment["p_type"] for segment in elf.iter_segments()}
    assert min(segment["p_align"] for segment in elf.iter_segments("PT_LOAD")) >= 16384


def test_a_watch_keeps_each_sources_readings_apart_and_in_time(board):
    (board.folder / "odd").write_text("seven b")
    runner, marks = local_runner(), board.folder / "marks"
    sources = [f"{board.folder}/absent", f"{board.folder}/odd", f"!echo >>{marks}; echo printed"]
    started = runner.now()
    with runner.watch(sources, 0.001, machine.usable_cores(runner)) as readings:
        eventually(lambda: marks.exists() and len(marks.read_text()) > 2)
    assert [{reading.text for reading in each} for each in readings] == [set(), {"seven b"}, {"printed\n"}]
    assert started < readings[1][0].seconds < readings[2][0].seconds < readings[1][1].seconds < runner.now()


def test_a_bundle_of_format_1_runs_and_is_timed_as_a_whole(adb, board):
    board.emulate(*A53)
    x = np.float32([[5, 2], [-30, 0]])
    assert load(FORMAT_1, threads=2, device=PHONE)(x).tolist() == [[5, 15], [1, -10]]
    bench = Bench(FORMAT_1, [x], 2, PHONE, threads=2)
    assert (bench.threads, bench.time_layers()) == (1, None)
    assert len(bench.time_model(0.01)) >= 10


@pytest.mark.parametrize(
    ("kernel", "system", "message"),
    [
        ("x86_64", "Linux", "holds code for aarch64, but adb:// is x86_64. Compile it with --target x86"),
        ("armv7l", "Linux", "--target armv7"),
        ("riscv64", "Linux", "is riscv64"),
        ("arm64", "Darwin", "runs Darwin"),
    ],
)
def test_the_architecture_is_checked_before_anything_is_pushed(adb, board, kernel, system, message):
    board.call_itself(kernel, system)
    board.program("chmod", f"touch {board.folder}/pushed")
    with pytest.raises(TropcError, match=message):
        load(FORMAT_1, device=PHONE)
    assert not (board.folder / "pushed").exists()


@pytest.fixture
def folders(board, monkeypatch):
    """Two besides the board's own, which comes last."""
    (board.folder / "noexec").mkdir()
    monkeypatch.setattr(program, "FOLDERS", (f"{board.folder}/absent", f"{board.folder}/noexec", '"$TMPDIR"'))
    yield
    assert not list((board.folder / "noexec").iterdir())


def test_a_noexec_folder_is_passed_over(board, folders):
    board.forbid_programs_in("*/noexec/*")
    runner = local_runner()
    assert runner.fetch("/proc/self/cmdline").startswith(str(board.tmp))


def test_no_folder_for_programs_is_explained(board, folders):
    board.forbid_programs_in("*")
    with pytest.raises(TropcError, match=r"noexec.*Set TMPDIR"):
        local_runner()
    board.assert_clean()


def test_a_hangup_during_the_push_leaves_no_file(board):
    board.program("chmod", f"touch {board.folder}/reached; kill -HUP $(cat {board.folder}/shell)")
    board.program("sh", f"echo $$ >{board.folder}/shell; exec /bin/sh")
    with pytest.raises(TropcError, match="connection was lost"):
        local_runner()
    assert (board.folder / "reached").exists()
    board.assert_clean()


def test_memory_and_threads_are_given_back(adb, board):
    def usage():
        gc.collect()
        kept(TROPICAL.input)
        status = dict(line.split(":") for line in Path(f"/proc/{runner}/status").read_text().splitlines())
        return status["VmSize"], status["Threads"]

    kept = load(TROPICAL.bundle("native"), device=PHONE)
    (runner,) = board.runners()
    before = usage()
    passing = load(TROPICAL.bundle("native"), threads=4, device=PHONE)
    passing(np.tile(TROPICAL.input, (100, 1, 1, 1)))
    assert int(usage()[1]) == int(before[1]) + 3
    del passing
    eventually(lambda: usage() == before)


def test_statuses_come_back_and_the_connection_lives_on(adb):
    network = load(MIXED_INT8.bundle("x86" if platform.machine() == "x86_64" else "arm"), device=PHONE)
    with pytest.raises(TropcError, match="holds NaN"):
        network(MIXED_INT8.input * np.nan)
    MIXED_INT8.check(network(MIXED_INT8.input))


def test_a_stuck_command_times_out(board, monkeypatch):
    runner = local_runner()
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.2)
    with pytest.raises(TropcError, match="no answer"):
        runner.fetch("!exec sleep 600")
    board.assert_clean()


def test_signs_of_life_put_the_time_out_off(board, monkeypatch):
    link = connection.Connection(parse_address("local"))
    link.ask(f"echo {link.mark} ready")
    clock = count()  # a second passes with each look at it
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    link.send(b"for i in $(seq 60); do printf '\\0' >&2; sleep 0.005; done; echo done\n")
    assert link.receive(4) == b"done"


def test_times_add_up_to_the_time_that_passed(board, tmp_path):
    # The pointer needs a relocation.
    source = "static volatile long n, *volatile p = &n; void spin(long to) { for (*p = 0; *p < to; ++*p); }"
    library, bench = shared_library(tmp_path / "spin.so", source), bench_of()
    started = time.perf_counter()
    times = bench.time_function(library, "spin", 100_000, seconds=0.05)
    assert 0.04 < times.sum() < time.perf_counter() - started
    assert len(bench.time_function(library, "spin", 100_000, seconds=0)) == 10


def test_each_layer_has_a_column(board):
    bench = bench_of()
    times = bench.time_layers(0.01)
    assert times.shape[1] == len(bench.manifest.layers) + 1
    assert (times.mean(axis=0) > 0).sum() >= 3


def test_every_thread_is_pinned_for_a_measurement_only(board, monkeypatch):
    def affinities():
        return [os.sched_getaffinity(int(task.name)) for task in Path(f"/proc/{runner}/task").iterdir()]

    allowed, seen = os.sched_getaffinity(0), []
    bench = bench_of(core=min(allowed))
    (runner,) = board.runners()
    monkeypatch.setattr(Runner, "repeat", lambda *_: seen.extend(affinities()))
    bench.time_model(0)
    assert bench.machine.pinned == [min(allowed)]
    assert (seen, affinities()) == ([{min(allowed)}] * 2, [allowed] * 2)
    with pytest.raises(TropcError, match="no usable core 4096"):
        bench_of(core=4096)


class Files(dict):
    name, kernel = "phone", "aarch64"

    def peek(self, source):
        return next((text for ending, text in self.items() if source.endswith(ending)), "")


def test_a_phone_is_described_by_its_fastest_core():
    parts = "0xd05", "0xd05", "0xd41", "0xd44"
    phone = Files(
        {f"cpu{n}/cpu_capacity": capacity for n, capacity in enumerate(("160", "160", "1024", "700"))}
        | {"cpu2/cpufreq/cpuinfo_max_freq": "2802000", "cpu2/cpufreq/scaling_governor": "schedutil"}
        | {"/status": "Cpus_allowed_list:\t0-7", "/online": "0,1-3", "-r": "5.10", "null": "14\nPixel 6"}
    )
    phone["/cpuinfo"] = "\n\n".join(
        f"processor\t: {n}\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: {part}"
        for n, part in enumerate(parts)
    )
    usable = machine.usable_cores(phone)
    assert machine.describe(phone, usable, machine.choose_cores(phone, usable, 3, None)) == machine.Machine(
        "Pixel 6",
        "Android 14, Linux 5.10",
        "aarch64",
        "Cortex-A78",
        4,
        [2, 3, 1],
        "schedutil",
        2.802e9,
        ["fp", "asimd"],
    )


def test_threads_take_separate_cores_before_a_cores_second_thread():
    computer = Files({f"cpu{n}/topology/thread_siblings_list": ("0-1", "2-3")[n // 2] for n in range(4)})
    assert machine.choose_cores(computer, [0, 1, 2, 3], 9, None) == [3, 1, 2, 0]


NVML = """
static unsigned long long millijoules;
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, long *gpu) { return *gpu = 7, *bus != 'f'; }
int nvmlDeviceGetTotalEnergyConsumption(long gpu, unsigned long long *total) {
  return *total = millijoules += 1500, gpu != 7;
}"""


def test_a_cuda_bundle_runs_on_the_devices_driver(adb, board, chain, monkeypatch):
    monkeypatch.setattr(trials, "SYSFS", str(board.folder))
    board.environment["LD_LIBRARY_PATH"] = str(board.bin)
    write_stand_in(chain, board.bin)
    network, x = load(chain, device=PHONE), cuda_bundles.samples(5)
    for samples in (1, 5, 2):
        np.testing.assert_array_equal(network(x[:samples]), cuda_bundles.chain_result(x[:samples]))
    bench = Bench(chain, [x], 5, PHONE)
    assert (bench.instruction_set, bench.time_layers()) == ("sm_100", None)
    assert "emulat" in bench.gpu.lower()
    shared_library(board.bin / "libnvidia-ml.so.1", NVML)
    monkeypatch.setattr("tropc.runtime.bench.measure_energy", lambda counter, _: [counter(), counter()])
    assert bench.measure_energy() == [1.5, 3.0]


def test_a_device_without_a_driver_says_so(adb, board, chain):
    board.environment["LD_LIBRARY_PATH"] = str(board.bin)
    shared_library(board.bin / "libcuda.so.1", "int nothing;")
    with pytest.raises(TropcError, match=r"on adb://: NVIDIA's driver"):
        load(chain, device=PHONE)
