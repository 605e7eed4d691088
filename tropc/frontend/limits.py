"""How large a model may be. A few bytes of a file can ask for any amount of memory or time."""

import math
from collections.abc import Iterable, Sequence

from tropc.errors import TropcError
from tropc.ir.operations import Value

# Kernels index with 32 bits, and a padded or packed copy is larger than its tensor.
MAX_ELEMENTS = 2**28
# NumPy broadcasts over 32 axes, and windows add some.
MAX_RANK = 24
MAX_NODES = 200_000
MAX_OPERANDS = 10 * MAX_NODES
# ctypes passes 1,024 arguments.
MAX_PORTS = 1000
# Both protobuf's limit and the reach of position-independent code.
MAX_FILE_BYTES = 2**31 - 1
# Each time that a reflecting or wrapping Pad passes over its input is a copy of its own.
MAX_PAD_REPEATS = 1000
# An input that sets a shape or the like has at most two numbers per axis, and NumPy allows 64 axes.
LONGEST_SETTING = 128

# A step is one operation on one element, in NumPy. One turn of a Python loop around it takes about so many.
TURN_STEPS = 2**13
_BASE_BYTES, _BYTES_PER_STORED_BYTE = 2**29, 32
_BASE_STEPS, _STEPS_PER_STORED_BYTE = 2**31, 1024
_BASE_SECONDS, _SECONDS_PER_STORED_BYTE = 10, 1e-6


class LimitError(TropcError):
    """It ends the import at once, since the nodes that follow would be refused alike."""


def check_size(shape: Sequence[int], what: str, limit: int = MAX_ELEMENTS) -> None:
    # NumPy cannot make even an empty array whose other sizes are huge.
    if math.prod(int(extent) or 1 for extent in shape) > limit:
        raise TropcError(f"{what} has shape {list(shape)}, but a tensor may hold at most {limit:,} elements")


def check_rank(shape: Sequence[int], what: str) -> None:
    if len(shape) > MAX_RANK:
        raise TropcError(f"{what} has {len(shape)} axes, but a tensor may have at most {MAX_RANK}")


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"it has {count:,} {what}, and the limit is {limit:,}. Split the model.")


class Allowance:
    """What may be computed at compile time. It grows with the file, so that large weights can be folded."""

    def __init__(self, stored_bytes: int, elements: int = MAX_ELEMENTS) -> None:
        self.elements = elements  # of one tensor
        self.seconds = _BASE_SECONDS + _SECONDS_PER_STORED_BYTE * stored_bytes  # in ONNX's evaluator
        self.bytes = _BASE_BYTES + _BYTES_PER_STORED_BYTE * stored_bytes
        self._steps = _BASE_STEPS + _STEPS_PER_STORED_BYTE * stored_bytes
        self._spent_bytes = self._spent_steps = 0

    def check_bytes(self, count: int, who: str) -> None:
        if count > self.bytes:
            raise LimitError(
                f"{who} takes the constants computed at compile time past the limit of {self.bytes:,} bytes "
                "for a file of this size. Make the large constants inputs, or store them in the file."
            )

    def spend(self, who: str, *, memory: int = 0, steps: int = 0) -> None:
        self._spent_bytes += memory
        self._spent_steps += steps
        self.check_bytes(self._spent_bytes, who)
        if self._spent_steps > self._steps:
            raise LimitError(
                f"{who} takes the arithmetic on constants past the limit of {self._steps:,} operations for a "
                "file of this size. Store its result in the file."
            )

    def check_constants(self, values: Iterable[Value]) -> None:
        """Broadcast constants cost nothing until a bundle has to hold them."""
        total = 0
        for value in dict.fromkeys(value for value in values if value.data is not None):
            total += value.nbytes
            self.check_bytes(total, f"constant {value.name!r}")
