"""Resize and Upsample: along each axis in turn, a constant Gather and a weighted sum of what it picked."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tropc.frontend.node import INDEX_BYTES, Attribute, Node, UnsupportedError, operator
from tropc.frontend.translate.formulas import X, Y, Z, multiply, where
from tropc.ir.operations import FLOAT32, Value


@dataclass(frozen=True)
class _Axis:
    index: int
    extent: int
    length: int  # of the result
    scale: float
    region: tuple[float, float]

    def along(self, array: np.ndarray, rank: int) -> np.ndarray:
        """With its last axis lined up with this one."""
        return array.reshape(*array.shape, *[1] * (rank - 1 - self.index))


def _half_pixel(axis: _Axis, outputs: np.ndarray) -> np.ndarray:
    return (outputs + 0.5) / axis.scale - 0.5


def _symmetric(axis: _Axis, outputs: np.ndarray) -> np.ndarray:
    scale = outputs.dtype.type(axis.scale)
    offset = axis.extent / 2 * (1 - axis.length / (scale * axis.extent))
    return (offset + (outputs.astype(np.float64) + 0.5) / scale - 0.5).astype(outputs.dtype)


def _cropped(axis: _Axis, outputs: np.ndarray) -> np.ndarray:
    (start, end), last = axis.region, axis.extent - 1
    if axis.length == 1:
        return outputs + (start + end) * last / 2
    return start * last + outputs * (end - start) * last / (axis.length - 1)


# From the positions of the result to coordinates in the input.
_TRANSFORMS: dict[str, Callable[[_Axis, np.ndarray], np.ndarray]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _symmetric,
    "pytorch_half_pixel": lambda axis, outputs: _half_pixel(axis, outputs) if axis.length > 1 else outputs,
    "align_corners": lambda axis, outputs: outputs * (axis.extent - 1) / max(axis.length - 1, 1),
    "asymmetric": lambda axis, outputs: outputs / axis.scale,
    "tf_half_pixel_for_nn": lambda axis, outputs: (outputs + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}
_TIE = 1e-6  # this close to halfway, only rounding errors keep a coordinate from a tie
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_RADII = {"linear": 1, "cubic": 2}


def _lengths_and_scales(node: Node, extents: list[int]) -> tuple[list[int], list[float]]:
    scales, lengths = node.constant("scales", []), node.constant("sizes", [])
    given = scales or lengths
    if (scales and lengths) or len(given) != len(extents) or not all(0 < n < math.inf for n in given):
        node.refuse(f"it needs {len(extents)} positive scales or sizes, but has {scales} and {lengths}")
    if scales:
        node.check_size([math.ceil(max(scales))], "the result for one element")
        return list(map(int, np.multiply(scales, extents, dtype=FLOAT32))), scales
    ratios = np.divide(lengths, extents)
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"), "stretch")
    if policy != "stretch":
        ratios[:] = ratios.min() if policy == "not_larger" else ratios.max()
        lengths = list(map(int, ratios * extents + 0.5))
    return lengths, ratios.tolist()


def _read_axes(node: Node, x: Value, crops: bool) -> list[_Axis]:
    indices = node.axes(node.attribute("axes", range(len(x.shape))), len(x.shape))
    count, extents = len(indices), [x.shape[index] for index in indices]
    roi = (node.constant("roi") if crops else None) or [0.0] * count + [1.0] * count
    if len(roi) != 2 * count or not all(map(math.isfinite, roi)):
        node.refuse(f"roi is {roi}, but needs {2 * count} finite values")
    regions = zip(roi[:count], roi[count:], strict=True)
    return list(map(_Axis, indices, extents, *_lengths_and_scales(node, extents), regions))


def _gather_clamped(node: Node, x: Value, axis: _Axis, indices: np.ndarray) -> Value:
    return node.gather(x, node.array(indices.clip(0, axis.extent - 1), np.int64), axis.index)


def _nearest(node: Node, x: Value, axis: _Axis, coordinates: np.ndarray) -> Value:
    rounding = node.choice("nearest_mode", list(_ROUNDINGS), "ceil" if axis.scale < 1 else "floor")
    return _gather_clamped(node, x, axis, _ROUNDINGS[rounding](coordinates))


def _filter_weights(node: Node, distances: np.ndarray) -> np.ndarray:
    if node.attribute("mode") == "linear":
        return np.maximum(1 - distances, 0)
    a = node.attribute("cubic_coeff_a")
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distances), a * (distances - 1) * (distances - 2) ** 2
    return np.select([distances < 1, distances < 2], [near, far])


def _interpolate(node: Node, x: Value, axis: _Axis, coordinates: np.ndarray) -> Value:
    widening = max(1 / axis.scale, 1) if node.attribute("antialias") else 1
    reach = math.ceil(_RADII[node.attribute("mode")] * widening)
    node.check_size([2 * reach, axis.length], "the filter")
    node.spend(memory=2 * INDEX_BYTES * 2 * reach * axis.length)
    indices = np.floor(coordinates) + np.arange(1 - reach, 1 + reach)[:, None]  # [tap, output]
    weights = _filter_weights(node, abs(indices - coordinates) / widening)
    if node.attribute("exclude_outside"):
        weights *= (indices >= 0) & (indices < axis.extent)
    totals = weights.sum(0)
    weights /= np.where(totals, totals, 1)
    taps = _gather_clamped(node, x, axis, indices)
    terms = node.elementwise(multiply(X, Y), taps, node.array(axis.along(weights, len(x.shape))))
    return node.reduce(terms, "sum", [axis.index])


@operator("Upsample", constants=("scales",), mode=Attribute.STRING, scales=Attribute.FLOATS)
@operator(
    "Resize",
    limits="integers only in mode `nearest`",
    constants=("roi", "scales", "sizes"),
    antialias=Attribute.INT,
    axes=Attribute.INTS,
    coordinate_transformation_mode=Attribute.STRING,
    cubic_coeff_a=Attribute.FLOAT,
    exclude_outside=Attribute.INT,
    extrapolation_value=Attribute.FLOAT,
    keep_aspect_ratio_policy=Attribute.STRING,
    mode=Attribute.STRING,
    nearest_mode=Attribute.STRING,
)
def resize(node: Node) -> Value:
    x = node.tensor(0)
    mode = node.choice("mode", ("nearest", *_RADII) if node.opset >= 11 else ("nearest", "linear"))
    transform = node.choice("coordinate_transformation_mode", list(_TRANSFORMS), "asymmetric")
    if mode != "nearest" and x.dtype != FLOAT32:
        node.refuse(f"mode {mode!r} needs float32, not {x.dtype}; cast the input first", UnsupportedError)
    if not x.size:
        node.refuse(f"input {x.name!r} is empty", UnsupportedError)
    crops, rank = transform == "tf_crop_and_resize", len(x.shape)
    axes = _read_axes(node, x, crops)
    lengths = {axis.index: axis.length for axis in axes}
    shape = [lengths.get(index, extent) for index, extent in enumerate(x.shape)]
    node.check_size(shape)
    if 0 in shape:
        return node.full(shape, 0, x.dtype)

    is_inside = np.ones([1] * rank, bool)
    # Shrinking comes first, to keep the intermediates small. Then inner axes, whose gathers are the slowest.
    for axis in sorted(axes, key=lambda axis: (axis.length > axis.extent, -axis.index)):
        node.spend(memory=INDEX_BYTES * max(axis.length, axis.extent))
        # Which pixel is nearest can hang on the last bit, so that is worked out as runtimes do, in float32.
        outputs = np.arange(axis.length, dtype=np.float32 if mode == "nearest" else np.float64)
        coordinates = _TRANSFORMS[transform](axis, outputs).astype(np.float64)
        if (axis.scale == 1 and not crops) or np.array_equal(coordinates, np.arange(axis.extent)):
            continue
        x = (_nearest if mode == "nearest" else _interpolate)(node, x, axis, coordinates)
        if crops:
            is_inside = is_inside & axis.along((coordinates >= 0) & (coordinates <= axis.extent - 1), rank)
    if is_inside.all():
        return x
    outside = node.array(np.float32(node.attribute("extrapolation_value")), x.dtype)
    return node.elementwise(where(X, Y, Z), node.array(is_inside, bool), x, outside)
