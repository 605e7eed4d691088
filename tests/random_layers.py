"""Random tropical layers, each with its expected result."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.formulas import IDENTITIES, tropical_conv, tropical_matmul


@dataclass
class Case:
    """One node: `operands` are its inputs in order, of which those in `fed` arrive at run time."""

    op: str
    operands: dict
    fed: list
    attributes: dict

    def expected(self, feeds):
        operands = (self.operands | feeds).values()
        formula = tropical_conv if self.op == "TropicalConv" else tropical_matmul
        return formula(*operands, **self.attributes)

    @property
    def is_exact(self):
        return self.attributes.get("channel") != "sum" and self.operands.get("s") is None

    def __str__(self):
        shapes = {name: a.shape for name, a in self.operands.items() if a is not None}
        return f"{self.op} {shapes} fed={self.fed} {self.attributes}"


def side_by_side(cases):
    """One model that holds every case, so that they share one compile."""
    nodes, inputs, weights = [], [], []
    for index, case in enumerate(cases):
        names = ["" if array is None else f"{name}{index}" for name, array in case.operands.items()]
        nodes.append(helper.make_node(case.op, names, [f"y{index}"], domain="ai.tropc", **case.attributes))
        for name, array in case.operands.items():
            if name in case.fed:
                inputs.append(
                    helper.make_tensor_value_info(f"{name}{index}", onnx.TensorProto.FLOAT, array.shape)
                )
            elif array is not None:
                weights.append(numpy_helper.from_array(array, f"{name}{index}"))
    outputs = [helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None) for node in nodes]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.tropc", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "cases", inputs, outputs, weights), opset_imports=opsets
    )


def sprinkle(random, array, specials, share):
    """A copy with at least one element, and about `share` of them, drawn from `specials`."""
    array = array.copy()
    places = random.integers(array.size, size=max(1, int(array.size * share)))
    array.flat[places] = random.choice(specials, len(places))
    return array


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def random_conv(random):
    rank = pick(random, 1, 2, 2, 2, 3)
    group = pick(random, 1, 1, 1, 2, 3, 16, 19)
    depthwise = group > 3
    channels = 1 if depthwise else pick(random, 1, 2, 3, 5, 17)
    outputs = pick(random, 1, 1, 2) if depthwise else pick(random, 1, 2, 4, 7, 16, 21, 37, 70)
    kernel = random.integers(1, (10, 6, 4)[rank - 1], rank)
    dilations = random.choice([1, 1, 2, 3], rank)
    pads = random.integers(0, 4, 2 * rank) * pick(random, 0, 1, 1)
    least = np.maximum(1, (kernel - 1) * dilations + 1 - pads[:rank] - pads[rank:])
    extents = least + random.integers(0, (150, 22, 7)[rank - 1], rank)
    window = pick(random, "min", "max")
    attributes = {
        "window": window,
        "channel": pick(random, "sum", "min", "max"),
        "strides": random.choice([1, 1, 1, 2, 2, 3], rank).tolist(),
        "dilations": dilations.tolist(),
        "pads": pads.tolist(),
        "group": group,
    }
    if random.random() < 0.3:
        attributes["pad_value"] = pick(random, 0.0, 0.0, -1.5, np.inf, -np.inf, np.nan)

    def draw(*shape):
        return random.standard_normal(shape, np.float32)

    w = draw(group * outputs, channels, *kernel)
    specials = pick(
        random, None, None, None, [IDENTITIES[window]], [IDENTITIES[window]], [np.inf, -np.inf, np.nan]
    )
    operands = {
        "x": draw(pick(random, 1, 1, 2), group * channels, *extents),
        "w": sprinkle(random, w, specials, 0.3 if len(specials) == 1 else 0.01) if specials else w,
        "b": pick(random, None, draw(len(w))),
        "s": pick(random, None, None, None, None, sprinkle(random, draw(len(w), channels), [0], 0.1)),
    }
    fed = ["x", *(name for name in "wbs" if operands[name] is not None and random.random() < 0.12)]
    return Case("TropicalConv", operands, fed, attributes)


def random_stencil(random):
    """Few channels and long rows, with windows that are learned or flat, and whole, shaped or riddled."""
    rank, window = pick(random, 1, 2, 2, 2, 3), pick(random, "min", "max")
    group, channels, outputs = pick(
        random, (1, 1, 1), (1, 1, 1), (3, 1, 1), (1, 3, 5), (2, 2, 1), (1, 1, 2), (1, 1, 35)
    )
    kernel = random.integers(1, pick(random, 4, 4, (40, 12, 5)[rank - 1]), rank)
    dilations = random.choice([1, 1, 1, 2, 3], rank)
    pads = random.integers(0, np.tile(kernel, 2) + 1) * pick(random, 0, 1, 1)
    least = np.maximum(1, (kernel - 1) * dilations + 1 - pads[:rank] - pads[rank:])
    extents = least + random.integers(0, [4, 19, pick(random, 20, 150)][-rank:])
    attributes = {
        "window": window,
        "channel": pick(random, "sum", "min", "max"),
        "strides": random.choice([1, 1, 1, 1, 2, 2, 3, 4], rank).tolist(),
        "dilations": dilations.tolist(),
        "pads": pads.tolist(),
        "group": group,
    }
    if random.random() < 0.3:
        attributes["pad_value"] = pick(random, 0.0, 0.0, -1.5, np.inf, -np.inf, np.nan)
    shape = (group * outputs, channels, *kernel)
    w = random.standard_normal(pick(random, shape, (*shape[:2], *[1] * rank)), np.float32)
    masked = random.random(pick(random, kernel, kernel, shape)) < pick(random, 0, 0, 0.4)
    operands = {
        "x": random.standard_normal((pick(random, 1, 1, 2), group * channels, *extents), np.float32),
        "w": np.where(masked, np.float32(IDENTITIES[window]), w),
        "b": pick(random, None, random.standard_normal(len(w), np.float32)),
    }
    return Case("TropicalConv", operands, ["x"], attributes)


def random_matmul(random):
    rows, depth, columns = (pick(random, 1, 2, 5, 16, 33, 70) for _ in range(3))
    a_shape, b_shape = pick(
        random,
        *[((rows, depth), (depth, columns))] * 3,
        ((depth,), (depth, columns)),
        ((rows, depth), (depth,)),
        ((depth,), (depth,)),
        ((3, rows, depth), (depth, columns)),
        ((2, 1, rows, depth), (3, depth, columns)),
    )
    operands = {
        "a": random.standard_normal(a_shape, np.float32),
        "b": random.standard_normal(b_shape, np.float32),
    }
    for name, array in operands.items():
        specials = pick(random, None, None, [np.inf], [-np.inf], [np.nan])
        operands[name] = sprinkle(random, array, specials, 0.02) if specials else array
    fed = pick(random, ["a"], ["b"], ["a", "b"])
    return Case("TropicalMatMul", operands, fed, {"reduce": pick(random, "min", "max")})
