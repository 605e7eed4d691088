"""Build small ONNX models from text."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

HEADER = '<ir_version: 10, opset_import: ["": {opset}, "ai.tropc": 1]>\n'


def parse(text, opset=20, **weights):
    """A model from ONNX text, with `weights` as initializers."""
    model = onnx.parser.parse_model(HEADER.format(opset=opset) + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items()
    )
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def paper_network():
    return parse(
        """
        paper (float[1,3,32,32] x) => (float[1,10] y) {
            [first] a = ai.tropc.TropicalConv <window="min", channel="sum", strides=[2,2]> (x, w1, b1)
            [second] b = ai.tropc.TropicalConv <window="max", channel="sum", strides=[2,2]> (a, w2, b2)
            [flatten] c = Flatten (b)
            [dense] y = Gemm <transB=1> (c, w3, b3)
        }""",
        w1=normal(4, 3, 4, 4),
        b1=normal(4),
        w2=normal(4, 4, 3, 3),
        b2=normal(4, seed=1),
        w3=normal(10, 196),
        b3=normal(10),
    )


def tropical_network(batch=1):
    """Both layouts, padding, a fused activation and a product, and nothing that multiplies."""
    return parse(
        f"""
        tropical (float[{batch},3,13,11] x) => (float[{batch},10] y) {{
            [narrow] a = ai.tropc.TropicalConv <window="min", channel="sum", pads=[1,1,1,1]> (x, w1, b1)
            [wide] b = ai.tropc.TropicalConv <window="max", channel="min", strides=[2,2],
                                              pads=[1,1,1,1]> (a, w2)
            c = Relu (b)
            d = Flatten (c)
            [product] y = ai.tropc.TropicalMatMul <reduce="max"> (d, w3)
        }}""",
        w1=normal(3, 3, 3, 3),
        b1=normal(3) + 4,
        w2=normal(47, 3, 3, 3),
        w3=normal(47 * 7 * 6, 10),
    )
