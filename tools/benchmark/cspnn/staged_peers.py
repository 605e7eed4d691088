"""The staged form in ordinary PyTorch, spelled several ways. Each peer gets the one that suits it best."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

import tropc
from tools.benchmark.peers.calls import Call, fastest
from tools.benchmark.peers.onnx_runtime import session_call
from tools.benchmark.peers.torch_compile import compiled_call, stored
from tropc.ir.stages import STAGE_ORDER, stage_shape
from tropc.nn import CSPNN

# From blocks, [uy, ux, N, 1, ry, 1, rx], and kernels, [uy, ux, 1, vy, ry, vx, rx], to [N, vy, ry, vx, rx].
Spelling = Callable[[Tensor, Tensor], Tensor]
SPELLINGS: list[Spelling] = [
    lambda x, w: (x * w).sum((0, 1)),
    lambda x, w: reduce(torch.add, (x[at] * w[at] for at in np.ndindex(w.shape[:2]))),
    lambda x, w: torch.einsum("ijnrs,ijarbs->narbs", x[:, :, :, 0, :, 0], w[:, :, 0]),
]


class _Staged(torch.nn.Module):
    """A linear transform without planes, in the same transpose-free order of digits that tropc uses."""

    def __init__(self, layer: CSPNN, spelling: Spelling) -> None:
        super().__init__()
        kernels = (w.detach().permute(STAGE_ORDER).reshape(1, *stage_shape(w.shape)) for w in layer.weights)
        self.kernels = torch.nn.ParameterList(w.movedim((-2, -1), (0, 1)).contiguous() for w in kernels)
        self.spelling = spelling

    def run(self, x: Tensor, *kernels: Tensor, keep: Callable[[Tensor], Tensor] = lambda y: y) -> Tensor:
        for w in kernels:
            uy, ux, _, vy, ry, vx, rx = w.shape
            blocks = x.reshape(-1, 1, ry, uy, 1, rx, ux).permute(3, 6, 0, 1, 2, 4, 5)
            x = keep(self.spelling(blocks, w).reshape(-1, vy * ry, vx * rx))
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.run(x, *self.kernels)


def onnxruntime_call(layer: CSPNN, x: np.ndarray, folder: Path) -> Call:
    """The exported layer, with its portable function, competes too."""

    def call(model: torch.nn.Module) -> Call:
        tropc.export(model, torch.from_numpy(x), folder / "staged.onnx")
        return session_call(onnx.load(folder / "staged.onnx"), (x,))

    return fastest([call(layer), *(call(_Staged(layer, spelling)) for spelling in SPELLINGS)])


def torch_compile_call(layer: CSPNN, x: np.ndarray) -> Call:
    def call(spelling: Spelling) -> Call:
        model = _Staged(layer, spelling)
        arguments: list[Any] = [torch.from_numpy(x).clone(), *(w.detach() for w in model.kernels)]
        # Inductor would otherwise fuse the stages into the dense product.
        return compiled_call(lambda *tensors: (model.run(*tensors, keep=stored),), arguments)

    return fastest(list(map(call, SPELLINGS)))
