"""Tune a graph into a file, and give a graph the choices that a file holds."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tropc.backends.selection import NATIVE
from tropc.backends.targets import GpuTarget, Target
from tropc.ir.graph import Graph
from tropc.runtime.devices.machine import cpu_names
from tropc.tuning.device import Build, OnDevice, measured_part, require_real
from tropc.tuning.file import Json, Setting, editing, plans_of, read_if_there, settings_for, update_tuning
from tropc.tuning.keys import keys_of, model_mark
from tropc.tuning.options import Measuring
from tropc.tuning.search import Search
from tropc.tuning.subject import Plans, Subject

Progress = Callable[[str], None]


def tune_into(
    graph: Graph, measuring: Measuring, precision: str, ranges: list | None, build: Build, progress: Progress
) -> Json:
    """`ranges` are those of the graph's inputs. Returns the file, which each confirmed gain rewrites."""
    start, path, target, device = time.monotonic(), measuring.path, measuring.target, measuring.device

    def say(text: str) -> None:
        progress(f"[{time.monotonic() - start:.0f} of {measuring.seconds:g} s] {text}")

    say(f"Tuning on {device}, into {path}. Ctrl-C keeps what has been confirmed")
    default = OnDevice(graph, target, build, device, ranges)
    build_seconds, machine = time.monotonic() - start, default.bench.machine
    require_real(machine, device)
    part = measured_part(target, default.bench.instruction_set, device)
    setting = Setting(target.name, target.cpu, precision, default.bench.instruction_set, machine.cpu)
    subject = Subject(graph, part.unit)
    stored = plans_of(read_if_there(path), setting)
    readable = {key: plan for key, plan in stored.items() if plan}
    written = {key: plan for key, plan in stored.items() if key in subject.operations}

    def keep(plans: Plans) -> None:
        """Only the changes, since another compile may have stored gains for the other layers meanwhile."""
        nonlocal written
        gone = dict.fromkeys(written.keys() - plans.keys())
        new = {key: plan for key, plan in plans.items() if written.get(key) != plan}
        update_tuning(path, setting, model_mark(subject.operations), gone | new)
        written = dict(plans)

    # A trial needs only the build that the device runs.
    trial_target = (
        target if target.companions else replace(target, instruction_sets=target.instruction_sets[:1])
    )
    load = partial(OnDevice, target=trial_target, build=build, device=device, ranges=ranges)
    search = Search(subject, load, default, keep, say)
    is_complete = search.run(readable, start + measuring.seconds, build_seconds)
    say(f"Done: {search.outcome}" + ("" if is_complete else ". A larger --tune-seconds would try more"))
    with editing(path) as content:  # so that it exists, even if nothing was measured
        return content


def _serving(content: Json, graph: Graph, target: Target, precision: str) -> tuple[Setting, Target] | None:
    """With the architecture that it is for. `native` takes only this CPU's."""
    parts = {each.instruction_sets[0].name: each for each in target.slices}
    here = cpu_names(Path("/proc/cpuinfo").read_text()) if target.name == NATIVE else None
    for setting in settings_for(content, model_mark(set(keys_of(graph).values()))):
        if (
            setting.options == (target.name, target.cpu, precision)
            and setting.instruction_set in parts
            and (here is None or setting.processor in here)
        ):
            return setting, parts[setting.instruction_set]
    return None


def with_tuning(
    file_name: str, content: Json, graph: Graph, target: Target | GpuTarget, precision: str
) -> tuple[Graph, dict[str, Any]]:
    """Also returns the manifest's account of it."""
    found = _serving(content, graph, target, precision) if isinstance(target, Target) else None
    if found is None:
        return graph, {"file": file_name, "processor": None, "layers": [], "skipped": [], "unmatched": 0}
    setting, part = found
    subject, stored = Subject(graph, part.unit), plans_of(content, setting)
    plans = subject.applicable({key: plan for key, plan in stored.items() if plan})

    def names(*, used: bool) -> list[str]:
        keys = (key for key in subject.operations if key in stored and (key in plans) == used)
        return list(dict.fromkeys(name for key in keys for name in subject.names(key)))

    unmatched = len(stored.keys() - subject.operations.keys())
    account = {"layers": names(used=True), "skipped": names(used=False), "unmatched": unmatched}
    return subject.with_plans(plans), {"file": file_name, "processor": setting.processor, **account}
