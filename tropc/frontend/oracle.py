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

from tropc.errors import TropcError
from tropc.frontend.operators import DOMAIN, attach_functions, inline_other_functions
from tropc.frontend.portable import OLDEST_OPSET

_FATAL_ONLY = 4


def _with_portable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = next(
        (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), OLDEST_OPSET
    )
    if opset >= OLDEST_OPSET or all(node.domain != DOMAIN for node in model.graph.node):
        return model
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        raise TropcError(f"onnxruntime needs opset {OLDEST_OPSET} to run tropical nodes: {error}") from error


class Oracle:
    """onnxruntime drops NaN in min and max, so onnx's reference evaluator judges non-finite values."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = attach_functions(_with_portable_opset(model))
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
        self.has_non_finite_weights = any(
            not np.isfinite(numpy_helper.to_array(tensor)).all()
            for tensor in model.graph.initializer
            if tensor.data_type == onnx.TensorProto.FLOAT
        )

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        return ReferenceEvaluator(onnx.inliner.inline_local_functions(inline_other_functions(self._model)))

    def run(self, inputs: Mapping[str, np.ndarray], *, non_finite: bool) -> list[np.ndarray]:
        try:
            with np.errstate(all="ignore"):
                judge: Any = self._evaluator if non_finite else self._session
                return judge.run(None, dict(inputs))
        except Exception as error:
            raise TropcError(f"the model cannot be run on the bundle's inputs: {error}") from error
