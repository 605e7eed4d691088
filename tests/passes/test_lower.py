"""The shape of the plan: layouts, copies and memory. Its results are checked with the back end."""

import itertools

import numpy as np
import pytest

from tests.models import normal, parse
from tests.random_graphs import random_graph
from tropc.backends.targets import AVX512, NEON
from tropc.ir.program import Assignment, Guard, kernels_of
from tropc.passes.lower import lower
from tropc.passes.pack_constants import pack_constants
from tropc.passes.plan_memory import ALIGNMENT, plan_memory
from tropc.pipeline import load_graph


@pytest.fixture
def stack(save):
    """The program and constants for 3x3 layers with these channel counts."""

    def stack(size, channels, unit=AVX512.unit, edit=lambda weights: weights):
        pairs = list(itertools.pairwise(channels))
        body = " ".join(
            f'v{i + 1} = ai.tropc.TropicalConv <window="max", channel="sum", pads=[1,1,1,1]> (v{i}, w{i})'
            for i in range(len(pairs))
        )
        weights = {f"w{i}": edit(normal(o, c, 3, 3, seed=i)) for i, (c, o) in enumerate(pairs)}
        model = parse(
            f"m (float[1,{channels[0]},{size},{size}] v0) => (float v{len(pairs)}) {{ {body} }}", **weights
        )
        return pack_constants(lower(load_graph(save(model)), unit))

    return stack


def copies(layer):
    parts = [part for kernel in kernels_of(layer.steps) for part in kernel.parts]
    return [part for part in parts if isinstance(part, Assignment) and part.target and part.sources]


@pytest.mark.parametrize(
    ("size", "channels", "schedule"), [(7, 64, "channel-tiled"), (32, 36, "spatial"), (32, 4, "stencil")]
)
def test_the_layout_suits_the_shape_and_is_kept_between_layers(stack, size, channels, schedule):
    program, _ = stack(size, [channels] * 5)
    assert {layer.schedule for layer in program.layers} == {schedule}
    assert not any(map(copies, program.layers[1:-1]))
    assert not program.closing.steps


def test_the_arena_does_not_grow_with_depth(stack):
    shallow, deep = (plan_memory(stack(16, [16] * depth)[0]).size for depth in (5, 40))
    assert shallow == deep


def test_a_large_layer_is_staged_in_slices_that_share_their_weights(stack):
    program, constants = stack(301, [24, 32])
    assert plan_memory(program).size < 24 * 301 * 301 * 4 / 20
    assert len(constants.block) <= 24 * 32 * 9 * 4 + 4 * ALIGNMENT


def test_arm_scans_its_input_only_if_a_tap_is_masked(stack):
    plain, _ = stack(8, [4, 4], NEON.unit)
    masked, _ = stack(8, [4, 4], NEON.unit, lambda weights: np.where(weights < 0, -np.inf, weights))
    assert not any(isinstance(step, Guard) for step in plain.steps)
    assert any(isinstance(step, Guard) for step in masked.steps)


@pytest.mark.parametrize("seed", range(5))
def test_live_buffers_never_overlap(save, seed):
    model, _ = random_graph(np.random.default_rng(seed))
    program, _ = pack_constants(lower(load_graph(save(model)), AVX512.unit))
    arena = plan_memory(program)
    touched = [
        {buffer for kernel in kernels_of([step]) for buffer in kernel.buffers} for step in program.steps
    ]
    for time in range(len(touched)):
        live = set().union(*touched[: time + 1]) & set().union(*touched[time:]) & set(arena.offsets)
        spans = sorted((arena.offsets[buffer], arena.offsets[buffer] + buffer.nbytes) for buffer in live)
        assert all(
            stop <= start for (_, stop), (start, _) in itertools.pairwise([*spans, (arena.size, None)])
        )
