"""Take the multiplies out of address arithmetic.

Before:  for i in range(n): use(memory[i * stride + rest])
After:   p = memory;  for i in range(n): p = opaque(p);  use(p[rest]);  p += stride

LLVM would turn a plain running pointer back into a multiply wherever that saves a register. `opaque` is an
intrinsic that its loop passes cannot see through, and that becomes no instruction. It also stops copy loops
from becoming calls to memcpy. Every index must be affine in the loop variables.
"""

import tvm
import tvm_ffi
from tvm import tirx

from tropc.backends import tir
from tropc.backends.tir import Block, Expr, Stmt, TirBuffer


def _is_register(memory: TirBuffer) -> bool:
    return bool(memory.ty.storage_scope == "local")


def _walk(loop: Stmt) -> Stmt:
    if loop.kind != tirx.ForKind.SERIAL:
        return loop
    before, inside, advances = Block(), Block(), []
    walkers: dict[tuple[TirBuffer, int], TirBuffer] = {}

    def walker(memory: TirBuffer, stride: int) -> TirBuffer:
        if (memory, stride) not in walkers:
            cursor, start = before.local(1, "uint64"), tir.address(memory, 0)
            before.add(tir.store(cursor, 0, tirx.reinterpret("uint64", start)))
            current = tirx.reinterpret(start.ty, tir.load(cursor, 0))
            moved = inside.memory_at(tirx.call_llvm_intrin(start.ty, "llvm.launder.invariant.group", current))
            advances.append(tir.store(cursor, 0, tirx.reinterpret("uint64", tir.address(moved, stride))))
            walkers[memory, stride] = moved
        return walkers[memory, stride]

    def rebased(memory: TirBuffer, index: Expr) -> tuple[TirBuffer, list[Expr]] | None:
        is_ramp = isinstance(index, tirx.Ramp)
        if not is_ramp and tir.lanes_of(index) > 1:  # a gather
            return None
        stride, rest = tvm.sym.detect_linear_equation(index.base if is_ramp else index, [loop.loop_var])
        if not int(stride):
            return None
        return walker(memory, int(stride)), [tirx.Ramp(rest, index.stride, index.lanes) if is_ramp else rest]

    # Most accesses are to registers, and each is visited once for every loop around it.
    def on_load(node: Expr) -> Expr:
        moved = None if _is_register(node.source) else rebased(node.source, node.indices[0])
        return tirx.BufferLoad(*moved) if moved else node

    def on_store(node: Stmt) -> Stmt:
        moved = None if _is_register(node.buffer) else rebased(node.buffer, node.indices[0])
        return tirx.BufferStore(moved[0], node.value, moved[1]) if moved else node

    body = tvm_ffi.structural_map(loop.body, [(tvm.ir.TensorLoad, on_load), (tirx.BufferStore, on_store)])
    if not walkers:
        return loop
    inside.add(body, *advances)
    before.add(tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, inside.finish()))
    return before.finish()


def walk_pointers(body: Stmt) -> Stmt:
    # Outermost first, so that each inner loop starts from the pointer of the loop around it.
    return tvm_ffi.structural_map(body, (tirx.For, _walk), order="pre")
