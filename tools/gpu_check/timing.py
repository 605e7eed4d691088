"""One way to time every contender on the GPU."""

import statistics
from collections.abc import Callable
from functools import cache

import torch

Launch = Callable[[], object]

DEVICE = "cuda"

_ROUNDS, _ROUND_SECONDS, _MOST_LAUNCHES = 7, 0.01, 100
# About 25 microseconds, which is longer than Python takes to queue a launch.
_HEAD_START_CYCLES = 50_000


@cache
def stream() -> int:
    """Makes a stream current, since the default one cannot be captured, and returns its handle."""
    torch.cuda.set_stream(torch.cuda.Stream())
    return torch.cuda.current_stream().cuda_stream


def _seconds_per_launch(launch: Launch, count: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU idles while the launches queue up, so that it never waits for Python between them.
    torch.cuda._sleep(count * _HEAD_START_CYCLES)
    start.record()
    for _ in range(count):
        launch()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


def median_seconds(launch: Launch) -> float:
    """`launch` must use the current stream."""
    launch()
    count = max(1, min(_MOST_LAUNCHES, round(_ROUND_SECONDS / _seconds_per_launch(launch, 1))))
    _warm_up, *rounds = (_seconds_per_launch(launch, count) for _ in range(1 + _ROUNDS))
    return statistics.median(rounds)


def captured(compute: Callable[[], torch.Tensor]) -> tuple[Launch, torch.Tensor]:
    """As one CUDA graph, which is how tropc launches, and the tensor that the graph writes."""
    compute()  # tunes, and loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = compute()
    return graph.replay, result
