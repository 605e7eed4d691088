"""Operators whose results are known at compile time."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tropc.errors import TropcError
from tropc.frontend.node import Attribute, Node, operator
from tropc.ir.operations import Value

SHAPE_READERS = ("Shape", "Size")
# Their results differ from run to run, or depend on more than their listed inputs.
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")
# An input that sets an output's shape has at most two numbers per axis, and NumPy allows 64 axes.
_LONGEST_SETTING = 128


def is_foldable(proto: onnx.NodeProto) -> bool:
    return not proto.domain and not proto.op_type.startswith(_NEVER_FOLDED)


def _check_output_sizes(node: Node, feeds: dict[str, np.ndarray]) -> None:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(data.dtype), data.shape)
        for name, data in feeds.items()
    }
    settings = {
        n: numpy_helper.from_array(data) for n, data in feeds.items() if data.size <= _LONGEST_SETTING
    }
    opsets = [helper.make_opsetid("", node.opset)]
    inferred = onnx.shape_inference.infer_node_outputs(node.schema, node.proto, types, settings, None, opsets)
    for output in inferred.values():
        tensor = output.tensor_type
        # A size that depends on the values, as NonZero's does, is at most that of an input.
        unknown = max((data.size for data in feeds.values()), default=0)
        known = [dim.dim_value for dim in tensor.shape.dim if dim.HasField("dim_value")]
        node.check_size(known)
        if tensor.elem_type:
            size = math.prod(known) * (unknown if len(known) < len(tensor.shape.dim) else 1)
            node.spend(memory=size * helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize)


def evaluate(node: Node) -> list[Value]:
    """Run any standard operator on constant inputs, in ONNX's reference implementation."""
    inputs = zip(node.proto.input, node.inputs, strict=True)
    feeds = {name: value.data for name, value in inputs if value and value.data is not None}
    outputs = list(filter(None, node.proto.output))
    untyped = helper.make_empty_tensor_value_info
    graph = helper.make_graph([node.proto], "fold", list(map(untyped, feeds)), list(map(untyped, outputs)))
    try:
        _check_output_sizes(node, feeds)
        with np.errstate(all="ignore"):
            arrays = ReferenceEvaluator(graph, {"": node.opset}).run(None, feeds)
    except TropcError:
        raise
    except Exception as error:  # the evaluator passes on whatever NumPy raises
        node.refuse(f"cannot evaluate it on its constant inputs: {error}")
    if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        node.refuse("its result is not a tensor")
    results = dict(zip(outputs, arrays, strict=True))
    return [Value.constant(name, np.asarray(results.get(name, ()))) for name in node.proto.output]


@operator("ConstantOfShape", constants=("input",), value=Attribute.TENSOR)
@operator("Range", constants=("start", "limit", "delta"), stash_type=Attribute.INT)
def generated(node: Node) -> list[Value]:
    for formal in node.schema.inputs:
        node.constant(formal.name)
    return evaluate(node)


@operator("Shape", start=Attribute.INT, end=Attribute.INT)
def shape(node: Node) -> Value:
    return node.array(node.tensor(0).shape[node.attribute("start") : node.attribute("end")], np.int64)


@operator("Size")
def size(node: Node) -> Value:
    return node.array(node.tensor(0).size, np.int64)
