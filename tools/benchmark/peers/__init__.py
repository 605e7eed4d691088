"""The other ways to run a workload, each on one thread, from NCHW arrays to an NCHW array.

Each peer's module is imported on first use, because the peers are an optional extra: a missing one
raises ImportError only then.
"""

from collections.abc import Callable
from importlib import import_module

from tools.benchmark.peers.calls import Call
from tools.benchmark.peers.onnx_runtime import ordinary
from tools.benchmark.workloads import Workload

__all__ = ["PEERS", "Call", "Peer", "ordinary"]

# Returns None for a workload that the peer cannot express.
Peer = Callable[[Workload], Call | None]


def _lazy(module: str, **options: bool) -> Peer:
    return lambda workload: import_module(f"{__name__}.{module}").prepare(workload, **options)


PEERS: dict[str, Peer] = {
    "onnxruntime": _lazy("onnx_runtime"),
    "tropical-gemm": _lazy("im2col_gemm"),
    "torch.compile": _lazy("torch_compile"),
    "IREE": _lazy("iree_cpu"),
    # Faster, but promises less than tropc does: it may assume that no value is NaN.
    "IREE no-NaN": _lazy("iree_cpu", propagate_nan=False),
}
