"""What an ONNX file computes, according to software that is not tropc."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_max_pool

from tropc.errors import TropcError
from tropc.frontend.operators import DOMAIN, attach_functions, inline_other_functions, opset_versions, walk
from tropc.frontend.portable import OLDEST_OPSET

_FATAL_ONLY = 4
_UNLISTED_CONSTANTS_IR_VERSION = 4  # from here on, an initializer need not be listed as an input
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "TropicalConv", "TropicalMatMul", "CSPNN"}
# With these the reference evaluator multiplies by zeros of its own, which makes NaN of an infinity.
_MISJUDGE_INFINITIES = {"Conv", "Resize", "Upsample"}


class MaxPool(op_max_pool.MaxPool):
    """The evaluator's own skips NaN. Here a window that holds one gives one, as in NumPy and PyTorch."""

    op_domain = ""

    def _run(self, x: np.ndarray, **attributes: Any) -> Any:  # type: ignore[override]
        y, *indices = super()._run(np.where(x != x, 0, x), **attributes)
        holds_nan, *_ = super()._run((x != x).astype(np.float32), **attributes)
        return (np.where(holds_nan > 0, np.nan, y).astype(x.dtype), *indices)


def _all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return walk(chain(model.graph.node, *(function.node for function in model.functions)))


def _with_portable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = opset_versions(model).get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET or all(node.domain != DOMAIN for node in model.graph.node):
        return model
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        raise TropcError(f"onnxruntime needs opset {OLDEST_OPSET} to run tropical nodes: {error}") from error


def _take_weights(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Make the layers' weights inputs, so that a run can replace them, and no runtime keeps a copy."""
    graph, weights = model.graph, {}
    read = {name for node in graph.node if node.op_type in _LAYERS for name in node.input}
    listed = {info.name for info in graph.input}
    for place, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in read:
            if tensor.name not in listed:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            weights[tensor.name] = numpy_helper.to_array(tensor)
            del graph.initializer[place]
    model.ir_version = max(model.ir_version, _UNLISTED_CONSTANTS_IR_VERSION)
    return weights


class Oracle:
    """onnxruntime drops NaN in min and max, so onnx's reference evaluator judges non-finite values."""

    def __init__(self, model: onnx.ModelProto) -> None:
        portable = attach_functions(_with_portable_opset(model))
        self.weights = _take_weights(portable)
        self._file = portable.SerializeToString()  # protobuf frees nothing of a message that lives on
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Its rewrites are one more thing that could be wrong.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Its threads would spin while NumPy and the bundle need the cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(self._file, options)
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise TropcError(f"onnxruntime cannot load the model: {error}") from error
        self.input_names = [info.name for info in self._session.get_inputs() if info.name not in self.weights]
        self.output_names = [info.name for info in self._session.get_outputs()]
        self.judges_infinities = _MISJUDGE_INFINITIES.isdisjoint(node.op_type for node in _all_nodes(model))
        others = (each for each in portable.graph.initializer if each.data_type == onnx.TensorProto.FLOAT)
        self.has_nan_weights = any(
            array.dtype.kind == "f" and np.isnan(array).any()
            for array in chain(self.weights.values(), map(numpy_helper.to_array, others))
        )

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        """Functions stay whole: inlined, each step of their loops would copy every earlier layer's names."""
        model = inline_other_functions(onnx.load_from_string(self._file))
        # The evaluator tells functions apart by name alone.
        for function in model.functions:
            function.name += function.overload
        for node in _all_nodes(model):
            node.op_type += node.overload
        return ReferenceEvaluator(model, new_ops=[MaxPool])

    def run(self, feeds: Mapping[str, np.ndarray], *, non_finite: bool) -> list[np.ndarray]:
        """`feeds` holds every input, and any of `weights`."""
        try:
            with np.errstate(all="ignore"):
                judge: Any = self._evaluator if non_finite else self._session
                return list(map(np.asarray, judge.run(None, {**self.weights, **feeds})))
        except Exception as error:
            raise TropcError(f"the model cannot be run on the bundle's inputs: {error}") from error
