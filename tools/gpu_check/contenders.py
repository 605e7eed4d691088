"""Time tropc and its peers on a benchmark, and check what each of them computed."""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tools.benchmark.workloads import Dense, Layer, MaxPlusProduct, TropicalConv
from tools.gpu_check import reference, timing, torch_forms
from tools.gpu_check.benchmarks import BENCHMARKS
from tools.gpu_check.calls import load_case, poisoned_outputs
from tools.gpu_check.cases import Expected, largest_finite
from tools.gpu_check.torch_forms import Compute

TROPC, INDUCTOR, TRITON, ORDINARY, ORDINARY_TF32 = CONTENDERS = (
    "tropc",
    "torch.compile",
    "Triton",
    "ordinary",
    "ordinary TF32",
)
# Of the largest result. Winograd's convolution loses a few bits, and TF32 keeps 10.
_ORDINARY_TOLERANCES = {ORDINARY: 1e-4, ORDINARY_TF32: 3e-3}
_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


@dataclass(frozen=True)
class Measurement:
    benchmark: str
    batch: int
    contender: str
    form: str
    seconds: float | None
    problem: str | None


def _race(
    case: Path, batch: int, contender: str, forms: Mapping[str, Compute | str], expected: Expected
) -> list[Measurement]:
    """A form is a function, or the reason why there is none."""

    def measure(compute: Compute | str) -> tuple[float | None, str | None]:
        if isinstance(compute, str):
            return None, compute
        try:
            launch, result = timing.captured(compute)
            result.fill_(torch.nan)
            seconds = timing.median_seconds(launch)
            return seconds, expected.mismatch(result.cpu().numpy().astype(expected.values.dtype, copy=False))
        except Exception:
            return None, traceback.format_exc()

    return [Measurement(case.name, batch, contender, form, *measure(each)) for form, each in forms.items()]


def time_tropc(case: Path, batch: int) -> list[Measurement]:
    stream, network, inputs = timing.stream(), load_case(case), BENCHMARKS[case.name].inputs(batch)
    *given, result = (
        torch.from_numpy(a).to(timing.DEVICE) for a in (*inputs, *poisoned_outputs(network, inputs))
    )
    seconds = timing.median_seconds(network.bind(given, [result], stream=stream))
    problem = reference.expected(case, inputs, timing.DEVICE).mismatch(result.cpu().numpy())
    return [Measurement(case.name, batch, TROPC, network.launcher.image, seconds, problem)]


def _ordinary_network(layers: tuple[Layer, ...], value: Tensor, *weights: Tensor) -> Tensor:
    for layer, weight in zip(layers, weights, strict=True):
        match layer:
            case TropicalConv():
                geometry = layer.stride, layer.padding, layer.dilation, layer.groups
                value = _CONVOLUTIONS[len(layer.kernel)](value, weight, None, *geometry)
            case MaxPlusProduct():
                value = value @ weight
            case Dense():
                value = value.flatten(1) @ weight.T
    return value


def time_ordinary(case: Path, batch: int) -> list[Measurement]:
    """cuDNN's and cuBLAS's layers of the same shape. Beside the rivals, also in TF32 and channels-last."""
    timing.stream()
    torch.backends.cudnn.benchmark = True
    benchmark, measurements = BENCHMARKS[case.name], []
    network = partial(_ordinary_network, benchmark.workload.layers)
    operands = reference.operands(case, benchmark.inputs(batch), timing.DEVICE)
    exact = network(*(operand.double() for operand in operands)).cpu().numpy().astype(np.float32)
    forms: dict[str, Compute] = {"row-major": partial(network, *operands)}
    is_raced = benchmark.has_rivals and batch == benchmark.timed[-1]
    if is_raced and benchmark.is_batched:
        arranged = (operand.contiguous(memory_format=torch.channels_last) for operand in operands)
        forms["channels-last"] = partial(network, *arranged)
    for contender in (ORDINARY, ORDINARY_TF32) if is_raced else (ORDINARY,):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = contender == ORDINARY_TF32
        expected = Expected(exact, atol=_ORDINARY_TOLERANCES[contender] * largest_finite(exact))
        measurements += _race(case, batch, contender, forms, expected)
    return measurements


def _attempt(make: Callable[[], Compute]) -> Compute | str:
    try:
        return make()
    except Exception:
        return traceback.format_exc()


def _after_one_call(compute: Compute) -> Compute:
    compute()
    return compute


def rival_forms(case: Path) -> list[str]:
    return [*torch_forms.form_names(BENCHMARKS[case.name].workload.layers[0]), TRITON]


def prepare_rival(case: Path, form: str, *, thorough: bool) -> Callable[[], list[Measurement]]:
    """Compiles, which others may do at the same time. The result tunes and times, and needs the GPU alone."""
    timing.stream()
    benchmark = BENCHMARKS[case.name]
    (layer,), batch = benchmark.workload.layers, benchmark.timed[-1]
    inputs = benchmark.inputs(batch)
    x, w = reference.operands(case, inputs, timing.DEVICE)
    if form == TRITON:
        from tools.gpu_check.triton_kernels import candidates

        makers = {str(tile): partial(_after_one_call, each) for tile, each in candidates(layer, x, w).items()}
    else:
        makers = {
            f"{form}, {tiling}": partial(
                torch_forms.written_as, form, layer, x, w, torch_forms.inductor(tiling, thorough=thorough)
            )
            for tiling in torch_forms.TILINGS
        }
    forms = {name: _attempt(make) for name, make in makers.items()}
    expected = reference.expected(case, inputs, timing.DEVICE)
    return partial(_race, case, batch, TRITON if form == TRITON else INDUCTOR, forms, expected)
