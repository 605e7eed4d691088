"""Layers of random geometry, spelled in random ways."""

import itertools
import math
import os
import tracemalloc

import numpy as np
import pytest

from tests.models import normal, parse
from tests.spellings import assert_same_results, imported, selections, tropical_layers
from tropc.passes.lifting import lift

SEEDS = 40 * int(os.environ.get("TROPC_TEST_SEEDS", "5"))
REDUCE = {"min": "ReduceMin", "max": "ReduceMax", "sum": "ReduceSum"}
COMBINE = {"min": "Min", "max": "Max", "sum": "Sum"}


class Text:
    """Writes ONNX text a node at a time. Arguments that are not names become initializers."""

    def __init__(self):
        self.lines, self.weights = [], {}

    def _name(self, argument):
        if isinstance(argument, str):
            return argument
        self.weights[name := f"c{len(self.weights)}"] = argument
        return name

    def __call__(self, operator, *arguments):
        self.lines.append(f"v{len(self.lines)} = {operator} ({', '.join(map(self._name, arguments))})")
        return f"v{len(self.lines) - 1}"

    def transpose(self, x, order):
        return self(f"Transpose <perm={list(map(int, order))}>", x)

    def graph(self, shape, y):
        body = "\n".join([*self.lines, f"y = Identity ({y})"])
        signature = f"(float{list(map(int, shape))} x) => (float y)"
        return imported(parse(f"m {signature} {{ {body} }}", **self.weights))


def random_layer(rng):
    """A graph, and whether it sums. Its terms are [N, group, output, channel, *taps, *positions]."""
    node, rank = Text(), rng.integers(1, 4)
    batch, groups, outputs, channels = (int(n) for n in rng.integers(1, [3, 3, 4, 4]))
    kernel, strides, dilations = rng.integers(1, [[4], [4], [3]], (3, rank))
    positions = rng.integers(1, 5, rank)
    sliding = rng.integers(rank)
    kernel[sliding], positions[sliding] = max(kernel[sliding], 2), max(positions[sliding], 2)
    window, channel = rng.choice(["min", "max"]), rng.choice(list(REDUCE))
    identity = np.float32(math.inf if window == "min" else -math.inf)

    crop = rng.integers(0, 2, rank)
    padded = crop + (positions - 1) * strides + (kernel - 1) * dilations + rng.integers(1, 3, rank)
    pads = np.minimum(rng.integers(0, 3, (2, rank)), (padded - 1) // 3)
    shape = np.array([batch, groups * channels, *(padded - pads.sum(0))])
    stored = rng.permutation(rank + 2) if rng.random() < 0.4 else np.arange(rank + 2)
    x = node.transpose("x", np.argsort(stored))
    mode = rng.choice(["constant"] * 4 + ["reflect", "edge", "wrap"])
    fill = np.float32(rng.choice([0, identity, -identity, -1e4]))
    x = node(f'Pad <mode="{mode}">', x, np.pad(pads, ((0, 0), (2, 0))).ravel(), fill)
    x = node("Reshape", x, [batch, groups, 1, channels, *padded])

    reach = [
        crop[a]
        + np.arange(kernel[a])[:: rng.choice([1, -1]), None] * dilations[a]
        + np.arange(n) * strides[a]
        for a, n in enumerate(positions)
    ]
    w = normal(groups, outputs, channels, *kernel, *[1] * rank)
    addition, tap_axes = rng.choice(["Add", "Sub"]), list(range(4, 4 + rank))
    if rng.random() < 0.3:
        terms = []
        for tap in itertools.product(*map(range, kernel)):
            shifted = x
            for axis, t in enumerate(tap):
                shifted = node(f"Gather <axis={4 + axis}>", shifted, reach[axis][t])
            terms.append(node(addition, shifted, w[(slice(None),) * 3 + tap]))
        y = node(COMBINE[window], *map(str, rng.permutation(terms)))
    else:
        for axis in reversed(range(rank)):
            x = node(f"Gather <axis={4 + axis}>", x, reach[axis])
        x = node.transpose(x, [0, 1, 2, 3, *range(4, 4 + 2 * rank, 2), *range(5, 4 + 2 * rank, 2)])
        y = node(addition, *([w, x] if rng.random() < 0.3 else [x, w]))
        if rng.random() < 0.3:
            y = node("Where", rng.random(w.shape[rng.choice([0, 3]) :]) < 0.2, identity, y)
        order = rng.permutation(4 + 2 * rank)
        y = node.transpose(y, order)
        axes = np.argsort(order)[tap_axes]
        for some in [axes] if rng.random() < 0.5 else axes[:, None]:
            y = node(REDUCE[window], y, some)
        y = node("Squeeze", node.transpose(y, np.argsort(order)), tap_axes)
    if rng.random() < 0.2:
        y = node("Mul", y, normal(groups, outputs, channels, *[1] * rank))
    y = node(f"{REDUCE[channel]} <keepdims=0>", y, [3])
    return node.graph(shape[stored], y), channel == "sum"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_layer_is_lifted_whole(seed):
    graph, sums = random_layer(np.random.default_rng(seed))
    lifted = lift(graph)
    assert_same_results(graph, lifted, sums)
    assert len(tropical_layers(lifted)) == 1
    assert not selections(lifted)
    assert not lifted.near_misses


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_one_wrong_index_is_never_overlooked(seed):
    rng, node = np.random.default_rng(seed), Text()
    index = np.lib.stride_tricks.sliding_window_view(np.arange(84).reshape(2, 7, 6), (3, 2), (1, 2)).copy()
    index.flat[rng.integers(index.size)] = rng.integers(84)
    windows = node("Gather", node("Reshape", node("Pad", "x", [0, 1, 0, 0, 1, 1]), [-1]), index)
    graph = node.graph(
        (2, 5, 5), node("ReduceMax", node("Add", windows, normal(3, 2, 1, 1, 3, 2)), [1, 4, 5])
    )
    assert_same_results(graph, lift(graph))


def test_a_large_layer_is_lifted_without_its_broadcast_sum():
    node, reach = Text(), np.arange(3)[:, None] + np.arange(56)
    x = node("Pad", "x", [0, 0, 1, 1, 0, 0, 1, 1])
    x = node.transpose(node("Gather <axis=4>", node("Gather <axis=2>", x, reach), reach), [0, 1, 2, 4, 3, 5])
    terms = node("Add", node("Reshape", x, [1, 1, 576, -1]), normal(64, 576, 1))
    windows = node("ReduceMin", node("Reshape", terms, [1, 64, 64, 9, -1]), [3])
    graph = node.graph((1, 64, 56, 56), node("Reshape", node("ReduceSum", windows, [2]), [1, 64, 56, 56]))

    tracemalloc.start()
    (layer,) = lift(graph).operations
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (layer.w.shape, layer.pads, layer.pad_value) == ((64, 64, 3, 3), ((1, 1), (1, 1)), 0)
    assert peak < 100e6  # the sum alone is 462 MB
