"""Ways in which people write tropical layers in PyTorch, and the checks that lifted graphs must pass."""

import io
import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import inf

import numpy as np
import onnx
import torch
import torch.nn.functional as F

from tests.models import normal
from tropc.frontend.importer import import_graph
from tropc.ir.operations import Contraction, Reduce
from tropc.ir.reference import run_graph

IMAGE, FILTERS, MORPHOLOGY = (2, 3, 7, 6), (4, 3, 3, 3), (3, 3, 3)
CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)


def imported(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [port for port in model.graph.input if port.name not in weights]
    return import_graph(
        model, {p.name: tuple(d.dim_value or 1 for d in p.type.tensor_type.shape.dim) for p in inputs}
    )


def tropical_layers(graph):
    return [op for op in graph.operations if isinstance(op, Contraction) and op.arithmetic.combine == "add"]


def selections(graph):
    return [op for op in graph.operations if isinstance(op, Reduce) and op.reducer in ("min", "max")]


def assert_same_results(before, after, sums=False):
    """To the bit unless sums are reordered, on finite inputs and on ones with infinities and NaN."""
    rng = np.random.default_rng(0)
    for specials in ([], [inf], [-inf], [inf, -inf, np.nan]):
        inputs = [rng.standard_normal(port.value.shape, np.float32) for port in before.inputs]
        for x, special in itertools.product(inputs, specials):
            x.flat[rng.integers(x.size, size=1 + x.size // 100)] = special
        for found, expected in zip(run_graph(after, inputs), run_graph(before, inputs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 if sums else 0, strict=True)


@dataclass(frozen=True)
class Spelling:
    """`function` takes run-time inputs, then weights, and lifts to `layers` contractions of one `kind`."""

    function: Callable
    inputs: tuple
    weights: tuple
    kind: str
    layers: int
    sums: bool


SPELLINGS: dict[str, Spelling] = {}


def spelling(x, *weights, second=None, kind="TropicalConv", layers=1, sums=False):
    def register(function):
        inputs = (x, second) if second else (x,)
        SPELLINGS[function.__name__] = Spelling(function, inputs, weights, kind, layers, sums)
        return function

    return register


class _Module(torch.nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.function = spelling.function
        self.weights = torch.nn.ParameterList(
            torch.from_numpy(normal(*shape, seed=seed)) for seed, shape in enumerate(spelling.weights)
        )

    def forward(self, *inputs):
        return self.function(*inputs, *self.weights)


def export(spelling, dynamo):
    module, inputs = _Module(spelling).eval(), tuple(map(torch.zeros, spelling.inputs))
    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            return torch.onnx.export(module, inputs, dynamo=True, verbose=False).model_proto
        file = io.BytesIO()
        torch.onnx.export(module, inputs, file, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def sized(x):
    """The legacy exporter refuses to unfold a padded tensor until it is told the size."""
    return x.reshape([int(extent) for extent in x.shape])


def patches(x):
    """[N, C, H, W, 3, 3]"""
    return sized(x).unfold(2, 3, 1).unfold(3, 3, 1)


def shifts(x):
    height, width = (int(extent) - 2 for extent in x.shape[-2:])
    for i, j in itertools.product(range(3), repeat=2):
        yield i, j, x[..., i : i + height, j : j + width]


def framed(x, value=-inf):
    return F.pad(x, (1, 1, 1, 1), value=value)


@spelling(IMAGE, FILTERS, sums=True)
def unfold_columns(x, w):
    columns = F.unfold(x, 3, padding=1).view(2, 1, 3, 9, -1)
    return (columns + w.view(1, 4, 3, 9, 1)).min(3).values.sum(2).view(2, 4, 7, 6)


@spelling(IMAGE, (4, 3, 2, 3))
def unfold_rows(x, w):
    rows = F.unfold(x, (2, 3), dilation=(2, 1), padding=(1, 0), stride=(1, 2)).transpose(1, 2)
    return (rows[:, :, None] + w.flatten(1)).amax(-1).transpose(1, 2)


@spelling(IMAGE, FILTERS)
def unfold_with_merged_batch(x, w):
    rows = F.unfold(x, 3, padding=1).transpose(1, 2).reshape(-1, 27, 1)
    return (rows + w.flatten(1).t()).amin(1).view(2, 7, 6, 4).permute(0, 3, 1, 2)


@spelling(IMAGE, FILTERS)
def repeated_not_broadcast(x, w):
    columns = F.unfold(x, 3).unsqueeze(1).repeat(1, 4, 1, 1)
    return (columns + w.view(1, 4, 27, 1).expand(2, 4, 27, 20)).view(2, 4, 3, 9, 20).amax(3).amin(2)


@spelling(IMAGE, FILTERS)
def flipped_and_subtracted(x, w):
    windows = patches(F.pad(x, (2, 0, 0, 1), value=inf)).flip(4, 5)
    return (windows[:, None] - w[:, :, None, None]).amin((2, 5, 6))


@spelling(IMAGE, MORPHOLOGY)
def erosion_by_negation(x, w):
    return -(patches(framed(-x)) + w[:, None, None]).amax((4, 5))


@spelling(IMAGE, MORPHOLOGY)
def weight_minus_input(x, w):
    return (w[:, None, None] - patches(framed(x, 2.0))).flatten(4).amax(4)


@spelling((2, 7, 6, 3), (3, 3, 3, 4), sums=True)
def channels_last(x, w):
    windows = sized(F.pad(x, (0, 0, 1, 1, 1, 1))).unfold(1, 3, 2).unfold(2, 3, 1)
    return (windows[..., None] + w).amax((4, 5)).mean(3)


@spelling(IMAGE, FILTERS)
def strided_view(x, w):
    windows = x.as_strided((2, 1, 3, 3, 3, 3, 2), (126, 0, 42, 6, 1, 12, 2))
    return (windows + w[..., None, None]).amin((3, 4)).amax(2)


@spelling(IMAGE, FILTERS)
def advanced_indexing(x, w):
    rows = torch.arange(7)[:, None, None, None] + torch.arange(3)[:, None]
    columns = torch.arange(6)[:, None, None] + torch.arange(3)
    return (framed(x)[:, :, rows, columns][:, None] + w[:, :, None, None]).amax((2, 5, 6))


@spelling((2, 3, 9), (4, 3, 3))
def gathered_elements(x, w):
    index = (torch.arange(7)[:, None] + torch.arange(3)).flatten().expand(2, 3, -1)
    return (x.gather(2, index).view(2, 1, 3, 7, 3) + w[:, :, None]).amax((2, 4))


@spelling(IMAGE, FILTERS, sums=True)
def stacked_slices(x, w):
    stack = torch.stack([shifted for _, _, shifted in shifts(framed(x, 0.0))], 2)
    return (stack[:, None] + w.view(4, 3, 9, 1, 1)).amax(3).sum(2)


@spelling(IMAGE, MORPHOLOGY)
def stacked_sums(x, w):
    return torch.stack([shifted + w[:, i, j, None, None] for i, j, shifted in shifts(x)]).amin(0)


@spelling(IMAGE, (3, 3))
def scalar_taps_from_minus_infinity(x, w):
    terms = (shifted + w[i, j] for i, j, shifted in shifts(framed(x)))
    return reduce(torch.maximum, terms, torch.full(IMAGE, -inf))


@spelling(IMAGE)
def cross_with_a_bare_centre(x):
    terms = [shifted - 0.5 for i, j, shifted in shifts(framed(x)) if CROSS[i, j] and i != j]
    return reduce(torch.maximum, terms, x)


@spelling((2, 3, 9), (3, 3, 1))
def added_then_shifted(x, w):
    return reduce(torch.minimum, ((x + w[t])[..., t : t + 7] for t in range(3)))


@spelling(IMAGE, (2, 2, 3, 1, 1))
def rolled(x, w):
    terms = (x.roll((i, j - 1), (2, 3)) + w[i, j] for i in range(2) for j in range(2))
    return reduce(torch.maximum, terms)


@spelling((2, 3, 9), (3, 3, 1))
def padded_tap_by_tap(x, w):
    left, right = F.pad(x[..., :-1], (1, 0)), F.pad(x[..., 1:], (0, 1))
    return torch.minimum(torch.minimum(left + w[0], x + w[1]), right + w[2])


@spelling((2, 3, 9), (4, 3, 3))
def padded_by_concatenation(x, w):
    padded = torch.cat([torch.full((2, 3, 2), -7.0), x], 2)
    return (padded.unfold(2, 3, 1)[:, None] + w[:, :, None]).amax(4).amin(2)


@spelling(IMAGE, MORPHOLOGY)
def replicated_border(x, w):
    return (patches(F.pad(x, (1, 1, 1, 1), "replicate")) + w[:, None, None]).amax((4, 5))


@spelling(IMAGE, MORPHOLOGY)
def circular_border(x, w):
    return (patches(F.pad(x, (1, 1, 1, 1), "circular")) + w[:, None, None]).amax((4, 5))


@spelling(IMAGE, FILTERS, sums=True)
def loop_over_channels(x, w):
    windows = patches(x)
    return sum((windows[:, None, c] + w[:, c, None, None]).amax((4, 5)) for c in range(3))


@spelling(IMAGE, FILTERS, sums=True)
def loop_over_outputs(x, w):
    columns = F.unfold(x, 3).view(2, 3, 9, 20)
    return torch.stack([(columns + w[o].view(3, 9, 1)).amin(2).sum(1) for o in range(4)], 1)


@spelling((1, 2, 6), (2, 2, 2))
def loop_over_everything(x, w):
    def window(o, c):
        return reduce(torch.maximum, (x[:, c, t : t + 5] + w[o, c, t] for t in range(2)))

    return torch.stack([torch.minimum(window(o, 0), window(o, 1)) for o in range(2)], 1)


@spelling((2, 3, 9), (4, 3, 3), (4,))
def loop_over_biased_outputs(x, w, b):
    windows = x.unfold(2, 3, 1)
    return torch.stack([(windows + w[o, :, None]).amax((1, 3)) + b[o] for o in range(4)], 1)


@spelling((2, 3, 9), (3, 3))
def loop_over_planes(x, w):
    return torch.cat([(x[:, c : c + 1].unfold(2, 3, 2) - w[c]).amin(3) for c in range(3)], 1)


@spelling((2, 3, 9), (3, 1, 3))
def reduced_by_pooling(x, w):
    return F.max_pool2d(x.unfold(2, 3, 1) + w, (1, 3))


@spelling((2, 4, 7, 6), (6, 2, 3, 3), sums=True)
def grouped(x, w):
    columns = F.unfold(x, 3, padding=1).view(2, 2, 1, 2, 9, -1)
    return (columns + w.view(2, 3, 2, 9, 1)).amax(4).sum(3).view(2, 6, 7, 6)


@spelling(IMAGE, (6, 3, 3))
def channel_multiplier(x, w):
    return (patches(x.repeat_interleave(2, 1)) + w[:, None, None]).amax((4, 5))


@spelling((2, 3, 8, 6), (3, 2, 2))
def windows_by_reshaping(x, w):
    return (x.view(2, 3, 4, 2, 3, 2) + w.view(3, 1, 2, 1, 2)).amax((3, 5))


@spelling(IMAGE, (4, 3, 1, 1))
def pointwise(x, w):
    return (x[:, None] + w).amax(2)


@spelling((1, 2, 5, 4, 5), (3, 2, 2, 3, 2))
def volume(x, w):
    windows = x.unfold(2, 2, 2).unfold(3, 3, 1).unfold(4, 2, 1)
    return (windows[:, None] + w[:, :, None, None, None]).flatten(6).amin(6).amax(2)


@spelling(IMAGE, FILTERS)
def masked_after_adding(x, w):
    sums = patches(framed(x))[:, None] + w[:, :, None, None]
    return sums.masked_fill(torch.from_numpy(~CROSS), -inf).amax((5, 6)).amin(2)


@spelling(IMAGE, MORPHOLOGY)
def masked_before_adding(x, w):
    return (torch.where(torch.from_numpy(CROSS), patches(x), inf) + w[:, None, None]).amin((4, 5))


@spelling(IMAGE, MORPHOLOGY)
def masked_with_a_floor(x, w):
    return (patches(x) + w[:, None, None]).masked_fill(torch.from_numpy(~CROSS), 1.5).amax((4, 5))


@spelling(IMAGE, (4, 27, 1))
def masked_with_a_floor_before_adding(x, w):
    mask = torch.from_numpy(np.tile(~CROSS.ravel(), 3)[:, None])
    return (F.unfold(x, 3, padding=1).masked_fill(mask, 1.5)[:, None] + w).amax(2)


@spelling((2, 3, 9), (3, 3, 1))
def rolled_and_masked(x, w):
    def term(shift):
        wrapped = torch.from_numpy((np.arange(9) - shift) // 9 != 0)
        return (x.roll(shift, 2) + w[shift]).masked_fill(wrapped, -inf)

    return reduce(torch.maximum, map(term, (-1, 0, 1)))


@spelling(IMAGE)
def flat_structuring_element(x):
    return patches(framed(x)).masked_fill(torch.from_numpy(~CROSS), -inf).amax((4, 5))


@spelling(IMAGE, (9,))
def one_hot_convolution(x, w):
    # Finite values only, as the convolution turns an infinity into NaN and the lifted layer does not.
    planes = torch.where(x.abs() < inf, x, 0).view(6, 1, 7, 6)
    return F.conv2d(planes, torch.eye(9).view(9, 1, 3, 3), w, padding=1).amax(1).view(IMAGE)


@spelling(IMAGE, (3, 1, 1, 3), (3, 1, 1, 3), layers=2)
def separable(x, across, down):
    return ((x.unfold(3, 3, 1) + across).amax(4).unfold(2, 3, 1) + down).amax(4)


@spelling(IMAGE, MORPHOLOGY, layers=2)
def opening(x, w):
    eroded = reduce(torch.minimum, (s - w[:, i, j, None, None] for i, j, s in shifts(framed(x, inf))))
    return (patches(framed(eroded)) + w.flip(1, 2)[:, None, None]).amax((4, 5))


@spelling(IMAGE, FILTERS, (4, 3, 1, 1), layers=2, sums=True)
def compound(x, w, share):
    sums = patches(framed(x.clamp(-9, 9), 0.0))[:, None] + w[:, :, None, None]
    return (share * sums.amax((5, 6)) + (1 - share) * sums.amin((5, 6))).sum(2)


@spelling(IMAGE, FILTERS, FILTERS, layers=2, sums=True)
def hit_or_miss(x, hit, miss):
    windows = patches(x)[:, None]
    lowest, highest = (windows - hit[:, :, None, None]).amin((5, 6)), windows + miss[:, :, None, None]
    return (lowest - highest.amax((5, 6))).sum(2)


@spelling((2, 3, 4), (5, 12), kind="TropicalMatMul")
def dense(x, w):
    return (x.flatten(1)[:, None] + w).max(2).values


@spelling((2, 3, 4), (4, 5), kind="TropicalMatMul")
def dense_on_a_sequence(x, w):
    return (w + x[..., None]).amin(2)


@spelling((3, 4), (1, 4), kind="TropicalMatMul")
def one_neuron(x, w):
    return (x[:, None] + w).amax(2)


@spelling((3, 4), (5, 4), kind="TropicalMatMul")
def neuron_by_neuron(x, w):
    return torch.cat([(x + w[o]).amax(1, keepdim=True) for o in range(5)], 1)


@spelling((4, 3), (5, 4), kind="TropicalMatMul")
def weights_on_the_left(x, w):
    return (w[:, :, None] + x).amax(1)


@spelling((2, 1, 3, 4), second=(3, 4, 5), kind="TropicalMatMul")
def batched_product(a, b):
    return (a[..., None] + b[:, None]).amax(3)


@spelling((2, 3, 4), second=(2, 5, 4), kind="TropicalMatMul")
def tropical_attention(q, k):
    return (q[:, :, None] - k[:, None]).amin(3)


@spelling((3, 4), second=(4, 5), kind="TropicalMatMul")
def expanded_product(a, b):
    return (a[:, :, None].expand(3, 4, 5) + b.repeat(3, 1, 1)).amax(1)


@spelling((4,), second=(5, 4), kind="TropicalMatMul")
def vector_product(v, m):
    return (m + v).amin(1)


@spelling((4, 4), kind="TropicalMatMul", layers=2)
def shortest_paths(d):
    for _ in range(2):
        d = (d[:, :, None] + d).amin(1)
    return d


@spelling((3, 4), second=(4, 5), kind="TropicalMatMul")
def outer_sums(a, b):
    return reduce(torch.minimum, (a[:, k, None] + b[k] for k in range(4)))


@spelling((2, 3, 4), (4, 4), kind="TropicalMatMul", layers=2)
def viterbi(emissions, transitions):
    best = emissions[:, 0]
    for t in (1, 2):
        best = (best[:, :, None] + transitions).amax(1) + emissions[:, t]
    return best
