"""Verify, sanitize, time and profile the bundles that `tools.gpu_check.build` wrote."""

import argparse
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from tools.gpu_check import contenders, sanitizer
from tools.gpu_check.benchmarks import BENCHMARKS
from tools.gpu_check.cases import BUNDLE, built_cases
from tools.gpu_check.limits import measure_card
from tools.gpu_check.report import Report
from tools.gpu_check.verification import MOST_EMULATED_PAIRS, verify
from tools.gpu_check.workers import JobError, Worker

STEPS = ("verify", "sanitize", "time", "profile")
# With their batches.
_PROFILED = {"Net": 1, "L3": 64, "resnet-tropical": 64}
# Each has a GPU context of its own, and those take turns.
_MOST_VERIFIERS = 6


class _Check:
    def __init__(self, options: argparse.Namespace, cases: Sequence[Path]) -> None:
        self.options, self.cases, self.report = options, cases, Report(options.json)
        self.benchmarks = [case for case in cases if case.name in BENCHMARKS]
        self._rivals: dict[str, Worker] = {}

    def attempt(self, name: str, check: Callable[[], Sequence[str]]) -> None:
        """Whatever goes wrong in one check, the others go on."""
        try:
            problems = check()
        except JobError as error:
            problems = [str(error)]
        except Exception:
            problems = [traceback.format_exc()]
        self.report.record(name, problems)

    def _verify(self, idle: SimpleQueue[Worker], case: Path) -> list[str]:
        worker = idle.get()
        try:
            return worker.run(partial(verify, case, self.options.device), self.options.timeout)
        finally:
            idle.put(worker)

    def _sanitize(self, tool: str, cases: Sequence[Path]) -> list[str]:
        result = sanitizer.sanitize(tool, cases, self.options.device, self.options.timeout)
        self.report.sanitized[tool] = {"ran": result.ran, "skipped": result.skipped}
        return result.problems

    def _prepare_rival(self, name: str, case: Path, form: str) -> list[str]:
        worker = Worker()
        worker.run(
            partial(contenders.prepare_rival, case, form, thorough=self.options.thorough),
            self.options.timeout,
        )
        self._rivals[name] = worker
        return []

    def run_together(self, steps: Sequence[str]) -> None:
        """Everything that is not timed shares the GPU, while the rivals compile."""
        cores, idle = os.cpu_count() or 1, SimpleQueue[Worker]()
        for _ in range(min(_MOST_VERIFIERS, cores)):
            idle.put(Worker())
        with ThreadPoolExecutor(idle.qsize()) as verifiers, ThreadPoolExecutor(2 * cores) as others:
            for case in self.cases if "verify" in steps else ():
                verifiers.submit(self.attempt, f"verify {case.name}", partial(self._verify, idle, case))
            if "sanitize" in steps and (suitable := list(filter(sanitizer.is_suitable, self.cases))):
                for tool in sanitizer.TOOLS:
                    others.submit(self.attempt, tool, partial(self._sanitize, tool, suitable))
            for case in self.benchmarks if "time" in steps and not self.options.no_peers else ():
                for form in contenders.rival_forms(case) if BENCHMARKS[case.name].has_rivals else ():
                    name = f"{case.name} {form}"
                    others.submit(
                        self.attempt, f"compile {name}", partial(self._prepare_rival, name, case, form)
                    )
        while not idle.empty():
            idle.get().close()

    def _measure(self, worker: Worker, job: Callable[[], object] | None) -> list[str]:
        measurements = worker.run(job, self.options.timeout)
        self.report.measurements += measurements
        return [f"{each.contender}, {each.form}: {each.problem}" for each in measurements if each.problem]

    def _measure_card(self, worker: Worker) -> list[str]:
        self.report.card = worker.run(partial(measure_card, self.options.folder), self.options.timeout)
        return []

    def time(self) -> None:
        """One thing at a time, the most important first."""
        worker = Worker()
        self.attempt("limits", partial(self._measure_card, worker))
        points = [(case, batch) for case in self.benchmarks for batch in BENCHMARKS[case.name].timed]
        for case, batch in points:
            job = partial(contenders.time_tropc, case, batch)
            self.attempt(f"time {case.name} at {batch}", partial(self._measure, worker, job))
        for name, rival in sorted(self._rivals.items()):
            self.attempt(f"time {name}", partial(self._measure, rival, None))
        for case, batch in () if self.options.no_peers else points:
            if BENCHMARKS[case.name].dtype == "float32" and not BENCHMARKS[case.name].workload.infinite_share:
                job = partial(contenders.time_ordinary, case, batch)
                self.attempt(f"time ordinary {case.name} at {batch}", partial(self._measure, worker, job))
        for each in (worker, *self._rivals.values()):
            each.close()

    def profile(self, case: Path) -> list[str]:
        command = [sys.executable, "-m", "tropc", "profile", str(case / BUNDLE), "--json"]
        result = subprocess.run(
            [*command, "--batch", str(_PROFILED[case.name]), "--device", self.options.device],
            capture_output=True,
            text=True,
            timeout=self.options.timeout,
        )
        if result.returncode:
            return [result.stderr.strip() or f"exit status {result.returncode}"]
        self.report.profiles[case.name] = json.loads(result.stdout)
        return []


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check.run", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--json", type=Path, metavar="FILE", help="write every result here")
    add("--only", nargs="+", default=[], metavar="REGEX", help="check only these cases")
    add("--steps", help=f"some of {','.join(STEPS)} (default: all, or verify in the emulator)")
    add("--device", choices=("local", "emulator"), default="local")
    add("--no-peers", action="store_true", help="time only tropc and the card's limits")
    add("--thorough", action="store_true", help="let torch.compile tune by coordinate descent, which is slow")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for each check (default: %(default)s)")
    return parser


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    emulated, cases = options.device == "emulator", built_cases(options.folder, options.only)
    steps = options.steps.split(",") if options.steps else ["verify"] if emulated else STEPS
    if not set(steps) <= set(STEPS):
        parser.error(f"--steps takes some of {','.join(STEPS)}")
    if emulated:
        if "time" in steps:
            parser.error("the emulator cannot be timed")
        too_large = {name for name, each in BENCHMARKS.items() if each.workload.pairs > MOST_EMULATED_PAIRS}
        cases = [case for case in cases if case.name not in too_large]
    if not cases:
        parser.error(f"{options.folder} holds no case to check. Run tools.gpu_check.build, or widen --only.")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)

    # The processes that follow fill the cores already.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    check = _Check(options, cases)
    check.run_together(steps)
    if "time" in steps:
        check.time()
    for case in cases:
        if "profile" in steps and case.name in _PROFILED:
            check.attempt(f"profile {case.name}", partial(check.profile, case))
    print("", *check.report.summary(), sep="\n")
    return 0 if check.report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
