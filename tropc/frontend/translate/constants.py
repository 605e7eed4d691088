"""Operators whose results are known at compile time."""

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tropc.errors import TropcError
from tropc.frontend.evaluator import run_node
from tropc.frontend.limits import LONGEST_SETTING, LimitError
from tropc.frontend.node import Attribute, Node, describe, operator
from tropc.ir.operations import Value

SHAPE_READERS = ("Shape", "Size")
# Their results differ from run to run, or depend on more than their listed inputs.
_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "If", "Loop", "Scan")
# On numbers, these take one pass over their result. They are common, and need no process of their own.
_QUICK = {
    *("Constant", "ConstantOfShape", "Range", "Shape"),
    *("Cast", "CastLike", "Identity", "Reshape", "Unsqueeze"),
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Exp", "Log", "Sin", "Cos", "Floor", "Ceil"),
}


def is_foldable(proto: onnx.NodeProto) -> bool:
    return not proto.domain and not proto.op_type.startswith(_NEVER_FOLDED)


def _expected_bytes(node: Node, feeds: dict[str, np.ndarray]) -> int:
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(data.dtype), data.shape)
        for name, data in feeds.items()
    }
    settings = {n: numpy_helper.from_array(data) for n, data in feeds.items() if data.size <= LONGEST_SETTING}
    opsets = [helper.make_opsetid("", node.opset)]
    inferred = onnx.shape_inference.infer_node_outputs(node.schema, node.proto, types, settings, None, opsets)
    total = 0
    for output in inferred.values():
        tensor = output.tensor_type
        # A size that depends on the values, as NonZero's does, is at most that of an input.
        unknown = max((data.size for data in feeds.values()), default=0)
        known = [dim.dim_value for dim in tensor.shape.dim if dim.HasField("dim_value")]
        node.check_size(known)
        if tensor.elem_type:
            size = math.prod(known) * (unknown if len(known) < len(tensor.shape.dim) else 1)
            total += size * helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
    return total


def _run(node: Node, feeds: dict[str, np.ndarray]) -> list[Any]:
    makes_text = node.kind == "Cast" and node.attribute("to") == onnx.TensorProto.STRING
    if (
        node.kind in _QUICK
        and not makes_text
        and all(data.dtype.kind not in "OSU" for data in feeds.values())
    ):
        return run_node(node.proto, node.opset, feeds)
    node.spend(scratch=sum(data.nbytes for data in feeds.values()))
    try:
        return node.folding.evaluator.run(node.proto, node.opset, feeds)
    except TimeoutError:
        problem = f"takes ONNX's evaluator past the limit of {node.allowance.seconds:.0f} s for this file"
    except MemoryError:
        problem = "takes ONNX's evaluator past the limit of memory for this file"
    except EOFError as error:
        problem = f"was in ONNX's evaluator when that ended with {error}, perhaps for lack of memory"
    raise LimitError(f"{describe(node.proto)} {problem}. Store its result in the file.")


def evaluate(node: Node) -> list[Value]:
    """Run any standard operator on constant inputs, in ONNX's reference implementation."""
    inputs = zip(node.proto.input, node.inputs, strict=True)
    feeds = {name: value.data for name, value in inputs if value and value.data is not None}
    try:
        node.spend(memory=(expected := _expected_bytes(node, feeds)))
        arrays = _run(node, feeds)
    except TropcError:
        raise
    except Exception as error:  # the evaluator passes on whatever NumPy raises
        node.refuse(f"cannot evaluate it on its constant inputs: {error}")
    if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        node.refuse("its result is not a tensor")
    node.spend(memory=max(0, sum(array.nbytes for array in arrays) - expected))
    results = dict(zip(filter(None, node.proto.output), arrays, strict=True))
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
