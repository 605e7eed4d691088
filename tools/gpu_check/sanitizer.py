"""Run cases under compute-sanitizer, one process for each of its tools.

Run as a module, this is the program under test. It leaves out PyTorch, whose kernels would be checked too.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tools.gpu_check.benchmarks import BENCHMARKS
from tools.gpu_check.calls import judge, load_case, on_device_arrays
from tools.gpu_check.cases import stored_trials

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
_MOST_PAIRS, _LARGEST_BATCH = 2_000_000_000, 13
# The other stored cases repeat these ones' kinds of kernel.
_STORED = (
    "gather",
    "convs0",
    "batched-convs0",
    "products0",
    "graph0",
    "ordinary-layers",
    "reductions",
    "moves",
    "ptx-only",
)
_SHOWN_LINES = 40


def _batches(case: Path) -> list[int]:
    benchmark = BENCHMARKS[case.name]
    return [batch for batch in benchmark.verified if benchmark.at(batch).pairs <= _MOST_PAIRS]


def _exercise(case: Path, device: str) -> list[str]:
    network = load_case(case, device)
    if case.name not in BENCHMARKS:
        return judge(network, stored_trials(case, _LARGEST_BATCH), {"device arrays": on_device_arrays})
    for batch in _batches(case):
        on_device_arrays(network, BENCHMARKS[case.name].inputs(batch))
    return []


def suitable(cases: Sequence[Path]) -> list[Path]:
    """The quickest first, so that running out of time loses the least."""
    benchmarks = [case for case in cases if case.name in BENCHMARKS and _batches(case)]
    benchmarks.sort(key=lambda case: BENCHMARKS[case.name].at(max(_batches(case))).pairs)
    return [case for case in cases if case.name in _STORED] + benchmarks


def sanitize(tool: str, cases: Sequence[Path], device: str, seconds: float) -> list[str]:
    """What was wrong, with the lines that say which case was running."""
    # The launcher checks every driver call itself, and may try an image that the driver refuses.
    settings = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "5", "--report-api-errors", "no"]
    command = ["compute-sanitizer", *settings, sys.executable, "-m", __name__, device, *map(str, cases)]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            output, ending = process.communicate(timeout=seconds)[0], f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, ending = process.communicate()[0], f"did not finish in {seconds:.0f} s"
    # Races that racecheck is unsure of are warnings, which leave the exit status alone.
    if process.returncode == 0 and (" 0 errors\n" in output or "(0 errors, 0 warnings)" in output):
        return []
    lines = [line for line in output.splitlines() if "Host Frame" not in line and line.strip("= ")]
    return ["\n".join([ending, *lines[: 2 * _SHOWN_LINES], *lines[2 * _SHOWN_LINES :][-_SHOWN_LINES:]])]


def _main(device: str, *cases: str) -> int:
    failed = False
    for case in map(Path, cases):
        print(f"running {case.name}", flush=True)
        for problem in _exercise(case, device):
            print(problem, flush=True)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
