"""The models on which every target must give the reference results.

    @pytest.mark.parametrize("case", model_set.CASES, ids=str)
    def test_it(case):
        case.check(load(case.bundle("arm"))(case.input))

Each model is named `net`, and has one float32 input `x` and one float32 output `y`, with a symbolic batch.
Files and bundles are made once for each process. Do not change them.
"""

import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import onnx

import tropc
from tests.models import normal, parse
from tests.random_transforms import random_weights
from tropc.ir.reference import run_graph
from tropc.pipeline import load_approximated
from tropc.precision.options import Numerics

NAME = "net"
BATCH = 3
INPUT_RANGE = (-2.0, 2.0)
_FOLDER = tempfile.TemporaryDirectory(prefix="tropc-model-set-")


def _tropical():
    """Narrow and wide layers, both semirings, padding, a stride, and tails on every vector width."""
    return parse(
        """
        tropical (float[N,3,7,6] x) => (float[N,5] y) {
            [narrow] a = ai.tropc.TropicalConv <window="min", channel="sum"> (x, w1, b1)
            [wide] b = ai.tropc.TropicalConv <window="max", channel="min", strides=[2,2],
                                              pads=[1,0,0,0]> (a, w2)
            c = Flatten (b)
            [product] y = ai.tropc.TropicalMatMul <reduce="max"> (c, w3)
        }""",
        w1=normal(3, 3, 2, 2),
        b1=normal(3) + 4,
        w2=normal(17, 3, 2, 2),
        w3=normal(17 * 3 * 2, 5),
    )


def _mixed():
    """Layers that multiply, around one that does not."""
    return parse(
        """
        mixed (float[N,2,6,6] x) => (float[N,5] y) {
            [ordinary] a = Conv (x, w1, b1)
            b = Relu (a)
            [tropical] c = ai.tropc.TropicalConv <window="max", channel="max", strides=[2,2]> (b, w2)
            d = Flatten (c)
            [dense] y = Gemm <transB=1> (d, w3, b3)
        }""",
        w1=normal(8, 2, 3, 3) / 4,
        b1=normal(8),
        w2=normal(4, 8, 2, 2),
        w3=normal(5, 16) / 4,
        b3=normal(5),
    )


def _cspnn():
    """A linear transform and a max-plus one, each in two stages."""
    radices, random = [(2, 3), (3, 2)], np.random.default_rng(0)
    weights = [w for _ in range(2) for w in random_weights(random, radices, radices, planes=False)]
    return parse(
        """
        cspnn (float[N,6,6] x) => (float[N,6,6] y) {
            [linear] a = ai.tropc.CSPNN <semiring="linear"> (x, w0, w1)
            [tropical] y = ai.tropc.CSPNN <semiring="max"> (a, w2, w3)
        }""",
        **{f"w{number}": w for number, w in enumerate(weights)},
    )


MODELS = {"tropical": _tropical, "mixed": _mixed, "cspnn": _cspnn}


@cache
def model_file(model):
    path = Path(_FOLDER.name) / f"{model}.onnx"
    onnx.save(MODELS[model](), path)
    return path


@cache
def _bundle(case, target, options):
    folder = Path(tempfile.mkdtemp(prefix=f"{case}-{target}-", dir=_FOLDER.name))
    tropc.compile(case.file, target, output=folder, name=NAME, **case.options | dict(options))
    return folder


@dataclass(frozen=True)
class Case:
    model: str
    precision: str = "fp32"
    mul_free: bool = False

    def __str__(self):
        return f"{self.model}-{self.precision}" + "-mul-free" * self.mul_free

    @property
    def file(self):
        return model_file(self.model)

    @property
    def options(self):
        """Keywords for `tropc.compile`."""
        input_range = INPUT_RANGE if self.precision.startswith("int") else None
        return {"precision": self.precision, "mul_free": self.mul_free, "input_range": input_range}

    def bundle(self, target, **options):
        """The bundle's folder. `options`, such as `cpu`, go to `tropc.compile`."""
        return _bundle(self, target, tuple(sorted(options.items())))

    @cached_property
    def _graph(self):
        numerics = Numerics.of(self.precision, None, self.options["input_range"], self.mul_free)
        return load_approximated(self.file, None, numerics)[0]

    @cached_property
    def input(self):
        """`BATCH` samples."""
        shape = BATCH, *self._graph.inputs[0].value.shape[1:]
        return np.random.default_rng(0).uniform(*INPUT_RANGE, shape).astype(np.float32)

    @cached_property
    def expected(self):
        """By the IR's NumPy reference, which knows no target."""
        return np.concatenate([run_graph(self._graph, [sample[None]])[0] for sample in self.input])

    def check(self, got, samples=BATCH):
        """`got` is the output, as an array or its bytes, for the first `samples` of `input`.

        Integer bundles must give every bit. Float ones may add in another order.
        """
        want = self.expected[:samples]
        if isinstance(got, bytes):
            got = np.frombuffer(got, np.float32).reshape(want.shape)
        slack = 0 if self.precision.startswith("int") else 2e-6 * np.abs(want).max()
        np.testing.assert_allclose(got, want, rtol=0, atol=slack, err_msg=str(self), strict=True)


TROPICAL, MIXED, CSPNN = map(Case, MODELS)
TROPICAL_INT8, MIXED_INT8, CSPNN_INT8 = (Case(model, "int8") for model in MODELS)
MIXED_MUL_FREE, MIXED_INT8_MUL_FREE = Case("mixed", mul_free=True), Case("mixed", "int8", mul_free=True)
CASES = (TROPICAL, TROPICAL_INT8, MIXED, MIXED_INT8, MIXED_MUL_FREE, MIXED_INT8_MUL_FREE, CSPNN, CSPNN_INT8)
