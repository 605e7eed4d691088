"""Models from a few lines of ONNX text, and the comparison of their import with onnxruntime."""

import numpy as np
import onnx
import onnxruntime

from tests.models import parse
from tropc.frontend.importer import import_graph
from tropc.ir.reference import run_graph


def model_for(body, inputs, opset=20, outputs="y", **weights):
    """`inputs` are ONNX text, or arrays by name. The outputs get no declared type or shape."""
    declared = inputs if isinstance(inputs, str) else ""
    model = parse(f"m ({declared}) => ({outputs}) {{ {body} }}", opset, **weights)
    for name, array in {} if declared else inputs.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    return model


def attributes(**settings):
    """As ONNX text, without those that are None."""
    given = {name: np.asarray(value).tolist() for name, value in settings.items() if value is not None}
    return "<" + ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in given.items()) + ">"


def graph_for(body, inputs, opset=20, outputs="y", **weights):
    model = model_for(body, inputs, opset, outputs, **weights)
    return import_graph(model, {name: array.shape for name, array in inputs.items()})


def imported(body, inputs, opset=20, outputs="y", **weights):
    return run_graph(graph_for(body, inputs, opset, outputs, **weights), list(inputs.values()))


def run_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_matches_onnxruntime(body, inputs, opset=20, outputs="y", **weights):
    wanted = run_onnxruntime(model_for(body, inputs, opset, outputs, **weights), inputs)
    for got, want in zip(imported(body, inputs, opset, outputs, **weights), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, strict=True, err_msg=body)
