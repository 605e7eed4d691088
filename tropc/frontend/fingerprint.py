"""A short record of a model's weights, by which `verify` tells one training run from another."""

import hashlib

import numpy as np
import onnx


def fingerprint(model: onnx.ModelProto) -> dict[str, str]:
    """Digests of the float initializers' names and shapes (`layout`), and of their values."""
    layout, values = hashlib.sha256(), hashlib.sha256()
    weights = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT]
    for tensor in sorted(weights, key=lambda tensor: repr(tensor.name)):
        layout.update(repr((tensor.name, list(tensor.dims))).encode())
        values.update(tensor.raw_data or np.asarray(tensor.float_data, "<f4").tobytes())
    return {"layout": layout.hexdigest(), "values": values.hexdigest()}
