"""ONNX in and out: operator definitions, import to the IR, and export from PyTorch."""
