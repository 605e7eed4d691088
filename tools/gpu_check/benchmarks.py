"""The workloads that are timed. They are too large to store, so PyTorch works out their results."""

from dataclasses import dataclass, replace

import numpy as np

from tools.benchmark.workloads import (
    MM_HALF_INFINITE,
    STANDARD,
    MaxPlusProduct,
    TropicalConv,
    Workload,
    irregular,
)

# Integers are normal values times this, so that a sum of two stays far inside 16 bits.
_INTEGER_SCALE = 100


@dataclass(frozen=True)
class Benchmark:
    """A workload that starts with a convolution has a symbolic batch. A product has none."""

    workload: Workload
    # Whether the last timed batch is also raced against torch.compile and Triton.
    has_rivals: bool = False
    # Of inputs and weights. int16 is for one layer alone.
    dtype: str = "float32"
    # The kind of add+max limit that it is judged against.
    limit: str = "fp32"
    timed_batches: tuple[int, ...] = (1, 64)

    @property
    def name(self) -> str:
        return self.workload.name.replace(" ", "_")

    @property
    def result_type(self) -> str:
        layer = self.workload.layers[-1]
        widens = self.dtype == "int16" and isinstance(layer, TropicalConv) and layer.channel == "sum"
        return "int32" if widens else self.dtype

    @property
    def is_batched(self) -> bool:
        return isinstance(self.workload.layers[0], TropicalConv)

    @property
    def timed(self) -> tuple[int, ...]:
        return self.timed_batches if self.is_batched else (1,)

    @property
    def verified(self) -> list[int]:
        return sorted({*self.timed, 3, 13}) if self.is_batched else [1]

    def at(self, batch: int) -> Workload:
        first, *rest = self.workload.input_shape
        return replace(self.workload, input_shape=(first * batch, *rest))

    def _typed(self, values: np.ndarray) -> np.ndarray:
        is_float = np.dtype(self.dtype).kind == "f"
        return (values if is_float else np.rint(values * _INTEGER_SCALE)).astype(self.dtype, copy=False)

    def inputs(self, batch: int) -> list[np.ndarray]:
        return list(map(self._typed, self.at(batch).inputs()))

    def constants(self) -> list[np.ndarray]:
        return [self._typed(step.weight) for step in self.workload.steps() if not step.weight_is_input]


def _product(name: str, rows: int, depth: int, columns: int) -> Workload:
    return Workload(name, (rows, depth), (MaxPlusProduct(columns, constant=False),))


def _layer(name: str, shape: tuple[int, ...], layer: TropicalConv) -> Benchmark:
    return Benchmark(Workload(name, (1, *shape), (layer,)))


def _in_int16(workload: Workload) -> Benchmark:
    renamed = replace(workload, name=f"{workload.name} int16")
    return Benchmark(renamed, dtype="int16", limit="int16", timed_batches=(64,))


_HEADLINE = [
    *(each for each in STANDARD if each.name in ("L2", "L3", "L4")),
    _product("MM4096", 4096, 4096, 4096),
]

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        *(Benchmark(workload, has_rivals=True) for workload in _HEADLINE),
        *map(_in_int16, _HEADLINE),
        *(Benchmark(workload) for workload in STANDARD if workload not in _HEADLINE),
        Benchmark(MM_HALF_INFINITE),
        Benchmark(_product("matrix-vector", 4000, 4000, 1)),
        Benchmark(_product("vector-matrix", 1, 4000, 4000)),
        _layer("depthwise", (96, 56, 56), TropicalConv("max", "max", 96, (3, 3), padding=1, groups=96)),
        _layer("strided", (32, 57, 55), TropicalConv("max", "sum", 64, (3, 3), stride=2, padding=1)),
        _layer("1D", (33, 2001), TropicalConv("min", "min", 47, (5,), padding=4, dilation=2)),
        _layer("3D", (16, 12, 14, 16), TropicalConv("max", "min", 32, (3, 3, 3), padding=1)),
        # No plan was tuned on these.
        *(
            Benchmark(replace(workload, name=f"irregular{number}"), timed_batches=(1, 16))
            for number, workload in enumerate(irregular(seed=9, count=6))
        ),
    )
}
