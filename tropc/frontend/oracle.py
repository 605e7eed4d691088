"""What an ONNX file computes, according to software that is not tropc."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_max_pool

from tropc.errors import TropcError
from tropc.frontend.operators import DOMAIN, attach_functions, inline_other_functions, opset_versions
from tropc.frontend.portable import OLDEST_OPSET

_FATAL_ONLY = 4
_OVERRIDABLE_IR_VERSION = 4  # from here on, an initializer that is also an input can be fed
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


def _with_portable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = opset_versions(model).get("", OLDEST_OPSET)
    if opset >= OLDEST_OPSET or all(node.domain != DOMAIN for node in model.graph.node):
        return model
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        raise TropcError(f"onnxruntime needs opset {OLDEST_OPSET} to run tropical nodes: {error}") from error


def _expose_weights(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Make the layers' weights inputs with defaults, so that a run can replace them."""
    read = {name for node in model.graph.node if node.op_type in _LAYERS for name in node.input}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in read]
    listed = {info.name for info in model.graph.input}
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
        for each in weights
        if each.name not in listed
    )
    model.ir_version = max(model.ir_version, _OVERRIDABLE_IR_VERSION)
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in weights}


class Oracle:
    """onnxruntime drops NaN in min and max, so onnx's reference evaluator judges non-finite values."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = attach_functions(_with_portable_opset(model))
        self.weights = _expose_weights(self._model)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Its rewrites are one more thing that could be wrong.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            self._session = onnxruntime.InferenceSession(self._model.SerializeToString(), options)
        except Exception as error:  # onnxruntime's exceptions share no base class
            raise TropcError(f"onnxruntime cannot load the model: {error}") from error
        self.input_names = [info.name for info in self._session.get_inputs()]
        self.output_names = [info.name for info in self._session.get_outputs()]
        self.judges_infinities = _MISJUDGE_INFINITIES.isdisjoint(node.op_type for node in model.graph.node)
        self.has_nan_weights = any(
            np.isnan(numpy_helper.to_array(tensor)).any()
            for tensor in model.graph.initializer
            if tensor.data_type == onnx.TensorProto.FLOAT
        )

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        inlined = onnx.inliner.inline_local_functions(inline_other_functions(self._model))
        return ReferenceEvaluator(inlined, new_ops=[MaxPool])

    def run(self, feeds: Mapping[str, np.ndarray], *, non_finite: bool) -> list[np.ndarray]:
        """`feeds` holds every input, and any of `weights`."""
        try:
            with np.errstate(all="ignore"):
                judge: Any = self._evaluator if non_finite else self._session
                return judge.run(None, dict(feeds))
        except Exception as error:
            raise TropcError(f"the model cannot be run on the bundle's inputs: {error}") from error
