"""Run cases under compute-sanitizer, one process for each of its tools.

Run as a module, this is the program under test. It leaves out PyTorch, whose kernels would be checked too.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tools.gpu_check.benchmarks import BENCHMARKS
from tools.gpu_check.calls import judge, load_case, on_device_arrays
from tools.gpu_check.cases import stored_trials

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
# The other stored cases repeat these ones' kinds of kernel.
_STORED = {
    "batched-convs0",
    "convs0",
    "gather",
    "graph0",
    "moves",
    "ordinary-layers",
    "products0",
    "reductions",
}
_LARGEST_STORED_BATCH = 3
_RUNNING, _SKIPPED = "running ", "no time for "
_SHOWN_LINES = 60


@dataclass(frozen=True)
class Sanitized:
    ran: list[str]
    skipped: list[str]
    problems: list[str]


def is_suitable(case: Path) -> bool:
    return case.name in _STORED or case.name in BENCHMARKS


def sanitize(tool: str, cases: Sequence[Path], device: str, seconds: float) -> Sanitized:
    """The program plans for a third of `seconds`, and is stopped after all of them."""
    # The launcher checks every driver call itself, and may try an image that the driver refuses.
    settings = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "5", "--report-api-errors", "no"]
    program = [sys.executable, "-m", __name__, device, str(seconds / 3), *map(str, cases)]
    with subprocess.Popen(
        ["compute-sanitizer", *settings, *program],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            output, ending = process.communicate(timeout=seconds)[0], f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, ending = process.communicate()[0], f"did not finish in {seconds:.0f} s"
    lines = [line for line in output.splitlines() if "Host Frame" not in line and line.strip("= ")]
    ran, skipped = (
        [line.removeprefix(start) for line in lines if line.startswith(start)]
        for start in (_RUNNING, _SKIPPED)
    )
    # Races that racecheck is unsure of are warnings, which leave the exit status alone.
    if ran and process.returncode == 0 and (": 0 errors" in output or "(0 errors, 0 warnings)" in output):
        return Sanitized(ran, skipped, [])
    telling = [
        line
        for line, following in zip(lines, [*lines[1:], ""], strict=True)
        if not line.startswith(_SKIPPED)
        and not (line.startswith(_RUNNING) and following.startswith(_RUNNING))
    ]
    shown = [ending, *telling[:_SHOWN_LINES], *telling[_SHOWN_LINES:][-3:]]
    return Sanitized(ran, skipped, ["\n".join(shown)])


def _exercise(device: str, seconds: float, cases: Sequence[Path]) -> Iterator[str]:
    """Yields what was wrong. The tools differ in speed by orders of magnitude, so each takes the benchmarks
    from the smallest up, as far as its time allows."""
    deadline, network = time.monotonic() + seconds, cache(load_case)
    for case in (each for each in cases if each.name not in BENCHMARKS):
        print(f"{_RUNNING}{case.name}", flush=True)
        trials = stored_trials(case, _LARGEST_STORED_BATCH)
        yield from judge(network(case, device), trials, {"device arrays": on_device_arrays})

    calls = sorted(
        (BENCHMARKS[case.name].at(batch).pairs, case, batch)
        for case in cases
        if case.name in BENCHMARKS
        for batch in BENCHMARKS[case.name].verified
    )
    seconds_per_pair = 0.0
    for pairs, case, batch in calls:
        has_time = time.monotonic() + pairs * seconds_per_pair < deadline
        print(f"{_RUNNING if has_time else _SKIPPED}{case.name} at {batch}", flush=True)
        if has_time:
            loaded, inputs = network(case, device), BENCHMARKS[case.name].inputs(batch)
            start = time.monotonic()
            on_device_arrays(loaded, inputs)
            seconds_per_pair = (time.monotonic() - start) / pairs


def _main(device: str, seconds: str, *cases: str) -> int:
    status = 0
    for problem in _exercise(device, float(seconds), list(map(Path, cases))):
        print(problem, flush=True)
        status = 1
    return status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
