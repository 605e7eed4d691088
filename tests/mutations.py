"""Seeded damage to files: to their bytes, and to the fields of an ONNX model."""

import numpy as np
import onnx

from tests.random_layers import pick

ODD_INTEGERS = (-(2**63), -(2**31), -3, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 100, 2**31, 2**63 - 1)
ODD_FLOATS = (-np.inf, -1e30, -1.0, -0.0, 0.0, 1e-40, 0.5, 3.0, 1e30, np.inf, np.nan)
ODD_TEXT = (
    b'"',
    b"[",
    b"{",
    b"=",
    b"\n",
    b"-",
    b"9" * 30,
    b"nan",
    b"1e999",
    b"true",
    b"null",
    b"\xff",
    b"\0",
)


def mutated_bytes(random, content):
    content = bytearray(content)
    for _ in range(pick(random, 1, 1, 2, 5)):
        # Headers and directories lie at the two ends.
        reach = pick(random, len(content), min(len(content), 130)) or 1
        at = int(random.integers(reach))
        at = pick(random, at, max(0, len(content) - 1 - at))
        span = slice(at, at + pick(random, 1, 1, 1, 4, 40))
        content[span] = pick(
            random,
            random.bytes(len(content[span])),
            bytes(byte ^ 1 << int(random.integers(8)) for byte in content[span]),
            b"",
            content[span] * 2,
            pick(random, *ODD_TEXT),
        )
    return bytes(content[: pick(random, *[None] * 9, int(random.integers(len(content) + 1)))])


def _one_of(random, items):
    return items[int(random.integers(len(items)))]


def _change_list(random, values, choices):
    action = pick(random, "set", "set", "set", "drop", "add") if values else "add"
    if action == "add":
        values.append(_one_of(random, choices))
    elif action == "drop":
        del values[int(random.integers(len(values)))]
    else:
        values[int(random.integers(len(values)))] = _one_of(random, choices)


def _change_attribute(random, model):
    node = _one_of(random, model.graph.node)
    if not node.domain and onnx.defs.has(node.op_type) and random.random() < 0.5:
        known = onnx.defs.get_schema(node.op_type).attributes
        if absent := sorted(set(known) - {attribute.name for attribute in node.attribute}):
            name = _one_of(random, absent)
            node.attribute.add(name=name, type=int(known[name].type))
    if node.attribute:
        attribute = pick(random, node.attribute[-1], _one_of(random, node.attribute))
        match attribute.type:
            case attribute.INT:
                attribute.i = _one_of(random, ODD_INTEGERS)
            case attribute.FLOAT:
                attribute.f = _one_of(random, ODD_FLOATS)
            case attribute.INTS:
                _change_list(random, attribute.ints, ODD_INTEGERS)
            case attribute.STRING:
                attribute.s = pick(random, b"", b"min", b"sum", b"VALID", b"SAME_LOWER", b"edge", b"\xff")
            case _:
                attribute.type = int(random.integers(15))


def _change_wiring(random, model):
    node = _one_of(random, model.graph.node)
    names = [each.name for each in (*model.graph.initializer, *model.graph.input)]
    names += [name for each in model.graph.node for name in each.output]
    _change_list(random, pick(random, node.input, node.input, node.input, node.output), ["", *names])


def _change_operator(random, model):
    from tropc.frontend.node import OPERATORS

    node = _one_of(random, model.graph.node)
    node.domain, node.op_type = _one_of(random, list(OPERATORS))
    del node.attribute[pick(random, 0, 0, 9) :]


def _change_constant(random, model):
    if model.graph.initializer:
        tensor = _one_of(random, model.graph.initializer)
        action = pick(random, "value", "value", "value", "shape", "order", "type")
        if action == "shape":
            _change_list(random, tensor.dims, ODD_INTEGERS)
        elif action == "order":
            tensor.dims[:] = random.permutation(list(tensor.dims)).tolist() + [1] * pick(random, 0, 1)
        elif action == "type":
            tensor.data_type = int(random.integers(27))
        elif tensor.raw_data and tensor.data_type in (tensor.FLOAT, tensor.INT64):
            floats = tensor.data_type == tensor.FLOAT
            values = np.frombuffer(tensor.raw_data, np.uint8).copy()
            values = values[: len(values) // 8 * 8].view(np.float32 if floats else np.int64)
            if values.size:
                values[random.integers(values.size)] = _one_of(random, ODD_FLOATS if floats else ODD_INTEGERS)
                tensor.raw_data = values.tobytes() + tensor.raw_data[values.nbytes :]


def _change_interface(random, model):
    action = pick(random, "size", "size", "type", "opset", "output")
    tensor = _one_of(random, model.graph.input).type.tensor_type
    if action == "size" and tensor.shape.dim:
        _one_of(random, tensor.shape.dim).dim_value = _one_of(random, ODD_INTEGERS)
    elif action == "type":
        tensor.elem_type = int(random.integers(27))
    elif action == "opset":
        model.opset_import[0].version = int(random.integers(5, 30))
    else:
        model.graph.output.add(name=pick(random, "", model.graph.input[0].name, model.graph.output[0].name))


def mutated_model(random, original):
    """The bytes of a file."""
    if random.random() < 0.15:
        return mutated_bytes(random, original.SerializeToString())
    model = onnx.ModelProto()
    model.CopyFrom(original)
    changes = [_change_attribute] * 3 + [_change_constant] * 2
    for _ in range(pick(random, 1, 1, 2)):
        _one_of(random, [*changes, _change_wiring, _change_operator, _change_interface])(random, model)
    return model.SerializeToString()
