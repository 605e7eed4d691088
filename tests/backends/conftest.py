import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.embedding.programs import share_finely
from tropc import runtime
from tropc.passes import slicing
from tropc.passes.gpu import planning
from tropc.passes.gpu.plans import Staged
from tropc.passes.layouts.choice import layouts
from tropc.runtime import host

SEEDS = range(int(os.environ.get("TROPC_TEST_SEEDS", "2")))
BUILDS = {
    "arm": {"target": "arm"},
    "zen5": {"target": "x86", "cpu": "znver5"},
    "avx512": {"target": "x86", "cpu": "skylake-avx512"},
    "avx2": {"target": "x86", "cpu": "haswell"},
    "sse2": {"target": "x86", "cpu": "core2"},
    "sse2 on wide layouts": {"target": "x86"},
    "cuda": {"target": "cuda", "cpu": "sm_90"},
}
NEEDS = {"zen5": "avx512", "avx512": "avx512", "avx2": "avx2"}


@pytest.fixture(params=SEEDS)
def random(request):
    return np.random.default_rng(list(request.node.name.encode()))


@pytest.fixture(params=BUILDS)
def options(request):
    """`native` is always one of the builds, and so only for tests that name it."""
    needed = NEEDS.get(request.param)
    if needed and not host.runs("x86_64", needed):
        pytest.skip(f"neither this machine nor the emulator runs {needed}")
    return {} if request.param == "native" else BUILDS[request.param]


@pytest.fixture
def arbitrary_gpu_plans(random, monkeypatch):
    """Small tensors favour a few plans, so this picks among all that apply."""

    def arbitrary_plan(fold, least_batch, gpu):
        plans = list(planning.plans_for(fold, least_batch, gpu))
        kind = type(plans[random.integers(len(plans))]) if random.random() < 0.4 else Staged
        plans = [plan for plan in plans if isinstance(plan, kind)] or plans
        return plans[random.integers(len(plans))]

    def use():
        monkeypatch.setattr(planning, "best_plan", arbitrary_plan)
        monkeypatch.setattr(planning, "_WORTH_A_KERNEL", -np.inf)

    return use


@pytest.fixture
def force(monkeypatch):
    """Makes the compiler take any layout that `wanted` accepts, if there is one. By default, in slices."""

    def force(wanted, random, *, sliced=True):
        def choose(op, placement, unit, like=None):
            candidates = list(layouts(op, placement, unit, like and like.panel_width))
            candidates = list(filter(wanted, candidates)) or candidates[:1]
            return replace(candidates[random.integers(len(candidates))], cycles=random.lognormal(0, 3))

        monkeypatch.setattr(slicing, "best_layout", choose)
        if sliced:
            monkeypatch.setattr(slicing, "_slice_bytes", lambda op: max(1, op.output.nbytes // 3))

    return force


@pytest.fixture(params=["cheapest", "arbitrary"])
def any_plan(request, random, monkeypatch, arbitrary_gpu_plans, force):
    """Small layers are never sliced or shared, and favour few layouts. In half the runs, that changes."""
    if request.param == "arbitrary":
        arbitrary_gpu_plans()
        share_finely(monkeypatch)
        force(lambda layout: True, random)
    return request.param


@pytest.fixture
def load(options):
    """The emulator has no AVX, so there the default `x86` bundle takes its narrowest path."""
    return partial(runtime.load, threads=2, device="emulator" if options == {"target": "x86"} else None)
