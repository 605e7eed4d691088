"""Writes tensor operations as MLIR text in the linalg dialect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tools.benchmark.workloads import Shape

IDENTITIES = {"sum": 0.0, "min": math.inf, "max": -math.inf}
OPERATIONS = {"sum": "arith.addf", "product": "arith.mulf", "min": "arith.minimumf", "max": "arith.maximumf"}
OPERATIONS_WITHOUT_NAN = OPERATIONS | {"min": "arith.minnumf", "max": "arith.maxnumf"}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape

    @property
    def type(self) -> str:
        return _tensor_type(self.shape)


def _tensor_type(shape: Shape) -> str:
    return f"tensor<{'x'.join(map(str, shape))}xf32>"


class FunctionBody:
    """Collects operations, naming their results."""

    def __init__(self, propagate_nan: bool) -> None:
        self.propagate_nan = propagate_nan
        self.lines: list[str] = []

    def constant(self, array: np.ndarray) -> Tensor:
        data = array.astype("<f4").tobytes().hex()
        return self._tensor(f'arith.constant dense<"0x{data}"> : {_tensor_type(array.shape)}', array.shape)

    def reshape(self, value: Tensor, shape: Shape) -> Tensor:
        flat_shape = (math.prod(shape),)
        flat = self._tensor(
            f"tensor.collapse_shape {value.name} [{list(range(len(value.shape)))}]"
            f" : {value.type} into {_tensor_type(flat_shape)}",
            flat_shape,
        )
        return self._tensor(
            f"tensor.expand_shape {flat.name} [{list(range(len(shape)))}] output_shape {list(shape)}"
            f" : {flat.type} into {_tensor_type(shape)}",
            shape,
        )

    def pad(self, value: Tensor, widths: list[int], fill: float) -> Tensor:
        shape = tuple(size + 2 * width for size, width in zip(value.shape, widths, strict=True))
        indices = ", ".join(f"%index{axis}: index" for axis in range(len(shape)))
        return self._tensor(
            f"tensor.pad {value.name} low{widths} high{widths}"
            f" {{ ^bb0({indices}): tensor.yield {self._scalar(fill)} : f32 }}"
            f" : {value.type} to {_tensor_type(shape)}",
            shape,
        )

    def slice(self, value: Tensor, slices: Sequence[slice]) -> Tensor:
        ranges = [range(size)[part] for size, part in zip(value.shape, slices, strict=True)]
        shape = tuple(map(len, ranges))
        return self._tensor(
            f"tensor.extract_slice {value.name}{[r.start for r in ranges]} {list(shape)}"
            f" {[r.step for r in ranges]} : {value.type} to {_tensor_type(shape)}",
            shape,
        )

    def stored(self, value: Tensor) -> Tensor:
        """Keeps IREE from fusing across `value`, and so from undoing the layout chosen for it."""
        return self._tensor(f"util.optimization_barrier {value.name} : {value.type}", value.shape)

    def transpose(self, value: Tensor, order: list[int]) -> Tensor:
        result = self._empty(tuple(value.shape[axis] for axis in order))
        return self._tensor(
            f"linalg.transpose ins({value.name} : {value.type}) outs({result.name} : {result.type})"
            f" permutation = {order}",
            result.shape,
        )

    def contract(
        self,
        taps: Sequence[tuple[Tensor, Tensor]],
        subscripts: str,
        reduction: str,
        pairing: str = "sum",
        window: str = "sum",
    ) -> Tensor:
        """Like einsum: `reduction` over the dropped axes, of `window` over the taps, of their `pairing`."""
        left_axes, right_axes, result_axes = subscripts.replace("->", ",").split(",")
        sizes = dict(zip(left_axes + right_axes, taps[0][0].shape + taps[0][1].shape, strict=True))
        loops = [*result_axes, *(axis for axis in sizes if axis not in result_axes)]
        maps = ", ".join(
            f"affine_map<({', '.join(loops)}) -> ({', '.join(axes)})>"
            for axes in [left_axes, right_axes] * len(taps) + [result_axes]
        )
        iterators = ", ".join('"parallel"' if axis in result_axes else '"reduction"' for axis in loops)
        operands = [operand for tap in taps for operand in tap]
        start = self._filled(tuple(sizes[axis] for axis in result_axes), IDENTITIES[reduction])
        return self._tensor(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}"
            f" ins({', '.join(o.name for o in operands)} : {', '.join(o.type for o in operands)})"
            f" outs({start.name} : {start.type})"
            f" {self._scalar_region(len(taps), reduction, pairing, window)} -> {start.type}",
            start.shape,
        )

    def _empty(self, shape: Shape) -> Tensor:
        return self._tensor(f"tensor.empty() : {_tensor_type(shape)}", shape)

    def _filled(self, shape: Shape, fill: float) -> Tensor:
        empty = self._empty(shape)
        return self._tensor(
            f"linalg.fill ins({self._scalar(fill)} : f32) outs({empty.name} : {empty.type}) -> {empty.type}",
            shape,
        )

    def _scalar(self, number: float) -> str:
        # MLIR can spell an infinity only by its bits.
        return self._emit(f"arith.constant 0x{int(np.float32(number).view(np.uint32)):08X} : f32")

    def _tensor(self, operation: str, shape: Shape) -> Tensor:
        return Tensor(self._emit(operation), shape)

    def _emit(self, operation: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {operation}")
        return name

    def _scalar_region(self, taps: int, reduction: str, pairing: str, window: str) -> str:
        operations = OPERATIONS if self.propagate_nan else OPERATIONS_WITHOUT_NAN
        flags = "none" if self.propagate_nan else "nnan"

        def apply(result: str, operation: str, left: str, right: str) -> str:
            return f"{result} = {operations[operation]} {left}, {right} fastmath<{flags}> : f32"

        arguments = "".join(f"%left{tap}: f32, %right{tap}: f32, " for tap in range(taps))
        lines = [f"^bb0({arguments}%total: f32):", apply("%best0", pairing, "%left0", "%right0")]
        for tap in range(1, taps):
            lines.append(apply(f"%pair{tap}", pairing, f"%left{tap}", f"%right{tap}"))
            lines.append(apply(f"%best{tap}", window, f"%best{tap - 1}", f"%pair{tap}"))
        lines += [apply("%next", reduction, "%total", f"%best{taps - 1}"), "linalg.yield %next : f32"]
        return "\n".join(["{", *lines, "}"])
