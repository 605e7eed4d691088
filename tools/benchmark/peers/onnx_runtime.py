"""Unmodified onnxruntime, on the portable file and on the ordinary network of the same shape."""

from dataclasses import replace

import numpy as np
import onnxruntime
from onnx import ModelProto

from tools.benchmark.peers.calls import Call
from tools.benchmark.workloads import Workload
from tropc.frontend.operators import attach_functions


def prepare(workload: Workload) -> Call:
    return session_call(attach_functions(workload.onnx()), workload.inputs())


def ordinary(workload: Workload) -> Call:
    """Conv and MatMul in place of the tropical layers: context for the timings, with another result."""
    finite = replace(workload, infinite_share=0.0)
    return session_call(finite.ordinary_onnx(), finite.inputs())


def session_call(model: ModelProto, inputs: tuple[np.ndarray, ...]) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feeds = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    outputs = [model.graph.output[0].name]
    return lambda: session.run(outputs, feeds)[0]
