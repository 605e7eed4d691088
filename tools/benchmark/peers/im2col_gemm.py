"""tropical-gemm's matrix products, with convolutions unfolded by im2col in NumPy."""

import math
import os
from collections.abc import Callable

import numpy as np
import tropical_gemm
from numpy.lib.stride_tricks import as_strided

from tools.benchmark.peers.calls import Call
from tools.benchmark.workloads import Dense, MaxPlusProduct, Step, TropicalConv, Workload

# The library starts its thread pool at the first product, and reads this then.
os.environ["RAYON_NUM_THREADS"] = "1"

Stage = Callable[[np.ndarray], np.ndarray]

PRODUCTS = {"min": tropical_gemm.minplus_matmul_2d, "max": tropical_gemm.maxplus_matmul_2d}
COMBINERS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def prepare(workload: Workload) -> Call | None:
    if any(isinstance(layer, TropicalConv) for layer in workload.layers) and workload.input_shape[0] != 1:
        return None
    data = workload.inputs()[0]
    stages = [_stage(step) for step in workload.steps()]

    def call() -> np.ndarray:
        value = data
        for stage in stages:
            value = stage(value)
        return value

    return call


def _stage(step: Step) -> Stage:
    weight = step.weight
    match step.layer:
        case TropicalConv() as layer:
            return _convolution(step, layer)
        case MaxPlusProduct():
            return lambda value: PRODUCTS["max"](value, weight)
        case Dense():
            return lambda value: value.reshape(len(value), -1) @ weight.T


def _convolution(step: Step, layer: TropicalConv) -> Stage:
    """Weights times patches, for one sample: this order needs no transpose to give NCHW."""
    product, combine = PRODUCTS[layer.window], COMBINERS[layer.channel]
    output_shape = step.output_shape
    positions = math.prod(output_shape[2:])
    # One product covers all channels only if they reduce as the window does. Otherwise each needs its own.
    parts = 1 if layer.window == layer.channel else step.weight.shape[1]

    weights = step.weight.reshape(layer.groups, layer.out_channels // layer.groups, parts, -1)
    weights = np.ascontiguousarray(weights.transpose(0, 2, 1, 3))
    interior, windows = _padded_views(step, layer)
    unfolded = np.empty(windows.shape, np.float32)
    patches = unfolded.reshape(layer.groups, parts, -1, positions)
    operands = [list(zip(left, right, strict=True)) for left, right in zip(weights, patches, strict=True)]

    def stage(value: np.ndarray) -> np.ndarray:
        interior[...] = value[0]
        unfolded[...] = windows
        results = []
        for first, *others in operands:
            total = product(*first)
            for left, right in others:
                combine(total, product(left, right), out=total)
            results.append(total)
        result = results[0] if len(results) == 1 else np.concatenate(results)
        return result.reshape(output_shape)

    return stage


def _padded_views(step: Step, layer: TropicalConv) -> tuple[np.ndarray, np.ndarray]:
    """Two views of one padded buffer: where the input goes, and its [channel, *tap, *position] windows."""
    _, channels, *sizes = step.input_shape
    padded = np.full((channels, *(size + 2 * layer.padding for size in sizes)), layer.pad_value, np.float32)
    interior = padded[:, *(slice(layer.padding, layer.padding + size) for size in sizes)]
    channel_stride, *strides = padded.strides
    windows = as_strided(
        padded,
        (channels, *layer.kernel, *step.output_shape[2:]),
        (channel_stride, *(s * layer.dilation for s in strides), *(s * layer.stride for s in strides)),
    )
    return interior, windows
