"""Random chains of tropical and ordinary operators, with branches and several outputs."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.random_layers import pick


class Builder:
    def __init__(self, random, shape):
        self.random, self.shapes, self.nodes, self.weights = random, {"x": shape}, [], []

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.random.standard_normal(shape, np.float32))

    def node(self, op, inputs, shape, **attributes):
        name, domain = f"v{len(self.nodes)}", "ai.tropc" if op.startswith("Tropical") else None
        self.nodes.append(helper.make_node(op, inputs, [name], domain=domain, **attributes))
        self.shapes[name] = tuple(map(int, shape))
        return name

    def convolution(self, x):
        random, (batch, channels, *extents) = self.random, self.shapes[x]
        group = pick(random, 1, 1, channels)
        outputs = group * pick(random, 1, 1, 2) if group > 1 else pick(random, 1, 3, 4, 16, 21)
        kernel = np.minimum(extents, pick(random, 1, 2, 3, 3))
        pads, stride = (kernel - 1) // 2 * pick(random, 0, 1, 1), pick(random, 1, 1, 2)
        attributes = {"pads": [*pads.tolist()] * 2, "strides": [stride] * 2, "group": group}
        op = pick(random, "Conv", "TropicalConv", "TropicalConv")
        if op == "TropicalConv":
            attributes |= {"window": pick(random, "min", "max"), "channel": pick(random, "sum", "min", "max")}
        inputs = [x, self.weight(outputs, channels // group, *kernel), self.weight(outputs)]
        positions = (extents + 2 * pads - kernel) // stride + 1
        return self.node(op, inputs[: pick(random, 2, 3)], [batch, outputs, *positions], **attributes)

    def product(self, x):
        *leading, depth = self.shapes[x]
        columns = pick(self.random, 1, 5, 18)
        op, attributes = pick(self.random, ("MatMul", {}), ("TropicalMatMul", {"reduce": "max"}))
        return self.node(op, [x, self.weight(depth, columns)], [*leading, columns], **attributes)

    def activation(self, x):
        op = pick(self.random, "Relu", "LeakyRelu", "Clip", "Neg", "Abs")
        bounds = [self.constant(np.float32(-9)), self.constant(np.float32(6))] if op == "Clip" else []
        return self.node(op, [x, *bounds], self.shapes[x])

    def arithmetic(self, x):
        shape = self.shapes[x]
        broadcast = [pick(self.random, 1, extent) for extent in shape][self.random.integers(5) :]
        twins = [name for name, other in self.shapes.items() if other == shape]
        other = pick(self.random, *twins) if self.random.random() < 0.5 else self.weight(*broadcast)
        inputs = pick(self.random, [x, other], [other, x])
        return self.node(pick(self.random, "Add", "Sub", "Max", "Min"), inputs, shape)

    def pad(self, x):
        pads = self.random.integers(0, 3, (2, 4)) * [0, pick(self.random, 0, 0, 1), 1, 1]
        pads = np.minimum(pads, np.subtract(self.shapes[x], 1))
        inputs = [x, self.constant(pads.ravel()), self.constant(np.float32(0.5))]
        mode = pick(self.random, "constant", "reflect", "edge", "wrap")
        return self.node("Pad", inputs, self.shapes[x] + pads.sum(0), mode=mode)

    def transpose(self, x):
        order = pick(self.random, [0, 2, 3, 1], [0, 3, 1, 2], [0, 1, 3, 2], [0, 2, 1, 3])
        return self.node("Transpose", [x], np.take(self.shapes[x], order), perm=order)

    def reshape(self, x):
        n, c, h, w = self.shapes[x]
        shape = pick(self.random, [n, c, 1, h * w], [n, h, c, w], [n, 1, c * h, w], [n, c, w, h])
        return self.node("Reshape", [x, self.constant(shape)], shape)

    def pool(self, x):
        n, c, *extents = self.shapes[x]
        kernel, stride = np.minimum(extents, self.random.integers(1, 6, 2)), pick(self.random, 1, 1, 2)
        pads = (kernel - 1) // 2 * pick(self.random, 0, 1)
        shape = [n, c, *(extents + 2 * pads - kernel) // stride + 1]
        window = {"kernel_shape": kernel.tolist(), "pads": pads.tolist() * 2, "strides": [stride] * 2}
        return self.node(pick(self.random, "MaxPool", "MaxPool", "AveragePool"), [x], shape, **window)

    def morphology(self, x):
        """One window for each channel, flat or not, with some taps masked."""
        n, c, *extents = self.shapes[x]
        kernel, window = np.minimum(extents, self.random.integers(1, 8, 2)), pick(self.random, "min", "max")
        w = self.random.standard_normal((c, 1, *kernel), np.float32) * pick(self.random, 0, 1)
        w[self.random.random(w.shape) < pick(self.random, 0, 0.3)] = np.inf if window == "min" else -np.inf
        w[..., kernel[0] // 2, kernel[1] // 2] = 0
        pads = [*(kernel // 2).tolist(), *((kernel - 1) // 2).tolist()]
        settings = {"window": window, "channel": window, "group": c, "pads": pads}
        return self.node("TropicalConv", [x, self.constant(w)], [n, c, *extents], **settings)

    def reduce(self, x):
        axes = self.random.choice([1, 2, 3], pick(self.random, 1, 1, 2), replace=False)
        shape = [1 if axis in axes else extent for axis, extent in enumerate(self.shapes[x])]
        op = pick(self.random, "ReduceMax", "ReduceMin", "ReduceSum", "ReduceMean")
        reduced = self.node(op, [x, self.constant(axes)], shape)
        return pick(self.random, reduced, *[self.node("Sub", [x, reduced], self.shapes[x])] * 3)

    def join(self, x):
        axis, shape = pick(self.random, 1, 1, 2, 3), list(self.shapes[x])
        other = pick(self.random, *(name for name, each in self.shapes.items() if each == self.shapes[x]))
        shape[axis] *= 2
        return self.node("Concat", pick(self.random, [x, other], [other, x]), shape, axis=axis)

    def cut(self, x):
        axis, step, shape = pick(self.random, 1, 2, 3), pick(self.random, 1, 2, -1), list(self.shapes[x])
        start = shape[axis] - 1 if step < 0 else shape[axis] // 3
        end = -99999 if step < 0 else shape[axis]
        shape[axis] = len(range(start, max(end, -1), step))
        return self.node("Slice", [x, *(self.constant([n]) for n in (start, end, axis, step))], shape)

    def curve(self, x):
        return self.node(pick(self.random, "Tanh", "Sigmoid", "Softmax", "HardSigmoid"), [x], self.shapes[x])

    def scale(self, x):
        return self.node("Mul", [x, self.weight(self.shapes[x][1], 1, 1)], self.shapes[x])


STEPS = ["convolution"] * 5 + ["activation", "arithmetic"] * 2 + ["product", "pad", "transpose", "reshape"]
EVERY_STEP = [*STEPS, "pool", "pool", "morphology", "morphology", "reduce", "join", "cut", "curve", "scale"]


def random_graph(random, steps=STEPS, length=12, longest_side=35):
    """A model, and an input `x` for it."""
    batch, channels = pick(random, 1, 1, 2), pick(random, 1, 3, 16, 18)
    shape = (batch, channels, *random.integers(5, longest_side + 1, 2).tolist())
    builder, value = Builder(random, shape), "x"
    for step in random.choice(steps, length):
        value = getattr(builder, step)(value)
    outputs = dict.fromkeys([value, *random.choice(list(builder.shapes), 2).tolist()])

    def info(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, builder.shapes[name])

    graph = helper.make_graph(builder.nodes, "random", [info("x")], list(map(info, outputs)), builder.weights)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.tropc", 1)]
    return helper.make_model(graph, opset_imports=opsets), random.standard_normal(shape, np.float32)
