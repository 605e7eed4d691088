"""Gather the check's results as they come, and end with what failed and a table of speeds."""

import json
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tools.gpu_check.benchmarks import BENCHMARKS
from tools.gpu_check.contenders import CONTENDERS, TROPC, Measurement

_SHOWN_FAILURES, _SHOWN_CHARACTERS = 12, 220
_PEERS = [name for name in CONTENDERS if name != TROPC]


def _gist(problem: str) -> str:
    lines = problem.strip().splitlines()
    gist = lines[-1] if problem.startswith("Traceback") or not lines[1:] else f"{lines[0]}: {lines[-1]}"
    return gist[:_SHOWN_CHARACTERS]


class Report:
    """The file is rewritten after every check, so a run that is cut short keeps what it found."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._start, self._lock = path, time.perf_counter(), threading.Lock()
        self.checks: list[dict[str, Any]] = []
        self.card: dict[str, Any] = {}
        self.profiles: dict[str, Any] = {}
        self.sanitized: dict[str, dict[str, list[str]]] = {}
        self.measurements: list[Measurement] = []

    @property
    def passed(self) -> bool:
        return bool(self.checks) and not any(check["problems"] for check in self.checks)

    def record(self, name: str, problems: Sequence[str]) -> None:
        with self._lock:
            seconds = round(time.perf_counter() - self._start, 1)
            self.checks.append({"name": name, "finished_at": seconds, "problems": list(problems)})
            print(
                f"{seconds:6.1f} s  {name}: {'FAILED' if problems else 'ok'}",
                *problems[:3],
                sep="\n",
                flush=True,
            )
            if self._path:
                fields = {"card": self.card, "speeds": self._speeds(), "checks": self.checks}
                details = {
                    "measurements": list(map(asdict, self.measurements)),
                    "sanitized": dict(self.sanitized),
                    "profiles": self.profiles,
                }
                self._path.write_text(json.dumps(fields | details, indent=1))

    def _speeds(self) -> list[dict[str, Any]]:
        """Each contender's fastest form that was right."""
        best: dict[tuple[str, int], dict[str, float]] = {}
        for each in self.measurements:
            if each.seconds and not each.problem:
                times = best.setdefault((each.benchmark, each.batch), {})
                times[each.contender] = min(each.seconds, times.get(each.contender, each.seconds))
        rows = []
        for (name, batch), seconds in best.items():
            benchmark = BENCHMARKS[name]
            rate = benchmark.at(batch).pairs / seconds[TROPC] if TROPC in seconds else None
            limit = self.card.get("limits", {}).get(benchmark.limit)
            share = rate / limit if rate and limit else None
            rows.append(
                {
                    "benchmark": name,
                    "batch": batch,
                    "seconds": seconds,
                    "pairs_per_second": rate,
                    "share_of_limit": share,
                }
            )
        return rows

    def _table(self) -> Iterator[str]:
        yield "Each peer's column is its time over tropc's, then its own time in microseconds."
        yield f"{'':16}batch{'tropc us':>10} T pairs/s  limit" + "".join(f"{peer:>16}" for peer in _PEERS)
        for row in sorted(self._speeds(), key=lambda row: len(row["seconds"]) > 2):
            seconds, own = row["seconds"], row["seconds"].get(TROPC)
            line = f"{row['benchmark']:16}{row['batch']:5}"
            line += (
                f"{own * 1e6:10.1f}{row['pairs_per_second'] / 1e12:10.2f}" if own else f"{'-':>10}{'-':>10}"
            )
            line += f"{row['share_of_limit']:7.1%}" if row["share_of_limit"] else f"{'-':>7}"
            for peer in _PEERS:
                ratio = f"{seconds[peer] / own:.2f}x" if own and peer in seconds else "-"
                line += f"{ratio:>7}{seconds[peer] * 1e6:9.1f}" if peer in seconds else " " * 16
            yield line.rstrip()

    def summary(self) -> Iterator[str]:
        failed = [check for check in self.checks if check["problems"]]
        for check in failed[:_SHOWN_FAILURES]:
            yield f"FAILED {check['name']}: {_gist(check['problems'][0])}"
        if failed[_SHOWN_FAILURES:]:
            yield f"FAILED too: {'; '.join(check['name'] for check in failed[_SHOWN_FAILURES:])}"
        for tool, calls in self.sanitized.items():
            if skipped := len(calls["skipped"]):
                yield f"{tool} ran {len(calls['ran'])} cases, and had no time for the {skipped} largest."
        if self.card:
            limits = ", ".join(f"{kind} {rate / 1e12:.2f}" for kind, rate in self.card["limits"].items())
            copy = self.card["copy_bytes_per_second"] / 1e12
            yield f"{self.card['name']}. Add+max limits in T pairs/s: {limits}. Copy: {copy:.2f} TB/s."
        if self.measurements:
            yield from self._table()
        seconds = time.perf_counter() - self._start
        yield f"{len(self.checks) - len(failed)} of {len(self.checks)} checks passed in {seconds:.0f} s."
