"""The host's end of runtime/c/runner: a device's memory, calls, clock and files."""

import io
import os
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from itertools import cycle

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from tropc.errors import TropcError
from tropc.runtime.devices.connection import Connection, DeviceError

_Operation = IntEnum(
    "_Operation",
    "ALLOCATE FREE WRITE READ EXECUTABLE CALL REPEAT PIN NOW USE_CLOCK FETCH WATCH UNWATCH",
    start=0,
)
_REQUEST, _CALL, _PAIR = struct.Struct("<6Q"), struct.Struct("<9Q"), struct.Struct("<2q")
_GREETING, _SEAL = struct.Struct("<7Q"), b"\x01\x06tropc\x07"
# By the size of a word: where an ELF header has the sections' offset, entry size and count.
_SECTION_TABLES = {4: struct.Struct("<32xI10xHH"), 8: struct.Struct("<40xQ10xHH")}
_CLOCKS = ("__vdso_clock_gettime", "__kernel_clock_gettime")
_NANO, _INT_BITS = 1e-9, 0xFFFFFFFF

# A function's address, and then its arguments.
Call = Sequence[int]


@dataclass(frozen=True)
class Memory:
    """Zeroed pages on the device, which are freed with this object."""

    address: int
    size: int


@dataclass(frozen=True)
class Pool:
    """The size of a `tropc_pool`, and the addresses of its functions."""

    size: int
    init: int
    run: int
    destroy: int


@dataclass(frozen=True)
class Reading:
    """`seconds` are on the device's clock."""

    seconds: float
    text: str


def _padded(layout: struct.Struct, words: Sequence[int]) -> bytes:
    return layout.pack(*words, *[0] * (layout.size // 8 - len(words)))


def _text(content: bytes | bytearray) -> str:
    return content.decode(errors="replace")


def _logged(log: bytearray) -> Iterator[Reading]:
    """One that failed has no text."""
    start = 0
    while start < len(log):
        nanoseconds, result = _PAIR.unpack_from(log, start)
        start, length = start + _PAIR.size, max(result, 0)
        yield Reading(nanoseconds * _NANO, _text(log[start : start + length]))
        start += length + -length % 8


class Runner:
    """Safe from several threads. Hold `lock` to keep several requests together."""

    def __init__(self, connection: Connection, machine: str, kernel: str) -> None:
        """`machine` is ELF's name for the runner's architecture, and `kernel` is `uname -m`'s."""
        self.connection, self.name, self.machine, self.kernel = connection, connection.name, machine, kernel
        self.word = struct.Struct("<I" if machine == "EM_ARM" else "<Q")
        self.lock = threading.RLock()
        self._unused: list[tuple[int, int]] = []
        self._chores: list[tuple[Call, Sequence[object]]] = []
        greeting = _GREETING.unpack(self._reply(prompt=True)[1])
        self.page_bytes, self._kernel_library, self._dlsym, *pool = greeting
        self.pool = Pool(*pool)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After an interrupt, replies would be taken for those of later requests."""
        with self.lock:
            try:
                yield
            except BaseException:
                self.connection.close()
                raise

    def _post(self, *words: int, content: bytes | memoryview = b"") -> None:
        with self._in_step():
            self.connection.send(_padded(_REQUEST, words))
            self.connection.send(content)

    def _sealed(self, size: int, *, prompt: bool) -> bytearray:
        content = self.connection.receive(size + len(_SEAL), prompt=prompt)
        if not content.endswith(_SEAL):
            raise DeviceError(
                f"{self.name}: another program writes into the connection. "
                "Keep the background jobs of the shell's start-up files from printing."
            )
        del content[size:]
        return content

    def _reply(self, *, prompt: bool) -> tuple[int, bytearray]:
        result, size = _PAIR.unpack(self._sealed(_PAIR.size, prompt=prompt))
        return result, self._sealed(size, prompt=False) if size else bytearray()

    def _ask(self, *words: int, content: bytes = b"", prompt: bool = False) -> tuple[int, bytearray]:
        with self._in_step():
            while self._chores:
                call, _needed_until_then = self._chores.pop()
                self.call(*call)
            while self._unused:
                self._post(_Operation.FREE, *self._unused.pop())
            self._post(*words, content=content)
            return self._reply(prompt=prompt)

    def allocate(self, size: int) -> Memory:
        size = max(size, 1)
        address = size < 2**63 and self._ask(_Operation.ALLOCATE, size)[0]
        if not address:
            raise TropcError(f"{self.name} has no room for {size:,} bytes. Use a smaller batch or model.")
        memory = Memory(address, size)
        weakref.finalize(memory, self._unused.append, (address, size))
        return memory

    def write(self, address: int, content: bytes) -> None:
        self._post(_Operation.WRITE, address, len(content), content=content)

    def store(self, content: bytes) -> Memory:
        memory = self.allocate(len(content))
        self.write(memory.address, content)
        return memory

    def read(self, address: int, size: int) -> bytearray:
        return self._ask(_Operation.READ, address, size)[1]

    def make_executable(self, address: int, size: int) -> None:
        if error := -self._ask(_Operation.EXECUTABLE, address, size)[0]:
            raise TropcError(
                f"{self.name} lets no program load code ({os.strerror(error)}). "
                "Its security policy must allow this user execmem."
            )

    def call(self, *call: int) -> int:
        """Returns a word. `status_of` is for a function that returns an int."""
        return self._ask(_Operation.CALL, content=_padded(_CALL, call))[0]

    def status_of(self, *call: int) -> int:
        return self.call(*call) & _INT_BITS

    def call_after(self, owner: object, call: Call, *needed: object) -> None:
        """Once `owner` is collected, with the next request. Until then, `needed` stay."""
        weakref.finalize(owner, self._chores.append, (call, needed))

    def text(self, text: str) -> Memory:
        return self.store(text.encode() + b"\0")

    def text_at(self, address: int) -> str:
        """In a hosted runner."""
        return _text(self.read(address, self.call(self.symbol("strlen"), address)))

    def symbol(self, name: str, library: int = 0) -> int:
        """In a hosted runner, the address of a function of the system, or of a `dlopen`'s result. Else 0."""
        text = self.text(name)
        return self._dlsym and self.call(self._dlsym, library, text.address)

    def _repeat(self, calls: Sequence[Call], seconds: float, most: int, times: int) -> int:
        table = self.store(b"".join(_padded(_CALL, call) for call in calls))
        return self._ask(_Operation.REPEAT, table.address, len(calls), int(seconds / _NANO), most, times)[0]

    def repeat(self, calls: Sequence[Call], seconds: float) -> int:
        """Make the calls in turn, at least once and until the time is up. Returns the rounds."""
        return self._repeat(calls, seconds, 2**63, 0)

    def time(self, calls: Sequence[Call], seconds: float, most: int) -> np.ndarray:
        """The same, for at most `most` rounds. Returns each call's seconds, in a row for each round."""
        times = self.allocate(8 * len(calls) * most)
        rounds = self._repeat(calls, seconds, most, times.address)
        nanoseconds = np.frombuffer(self.read(times.address, 8 * len(calls) * rounds), "<i8")
        return nanoseconds.reshape(rounds, -1) * _NANO

    def now(self) -> float:
        return self._ask(_Operation.NOW)[0] * _NANO

    def use_quick_clock(self) -> None:
        """The kernel maps a library into every program that reads the clock without a system call."""
        base = self._kernel_library
        if not base:
            return
        # Its section headers come last, within the pages that are mapped.
        layout = _SECTION_TABLES[self.word.size]
        start, size, count = layout.unpack(self.read(base, layout.size))
        image = io.BytesIO(self.read(base, start + size * count))
        with suppress(ELFError):
            symbols = ELFFile(image).get_section_by_name(".dynsym")
            for symbol in symbols.iter_symbols() if symbols else ():
                if symbol.name in _CLOCKS:
                    self._post(_Operation.USE_CLOCK, base + symbol["st_value"])

    def pin(self, thread: int, cores: Sequence[int]) -> bool:
        """Whether the system allowed it."""
        mask = sum(1 << core for core in cores).to_bytes(8 * (max(cores) // 64 + 1), "little")
        return self._ask(_Operation.PIN, thread, len(mask), content=mask)[0] == 0

    def fetch(self, source: str) -> str:
        """A file's text, or for "!command" what that prints. Raises `OSError`, as `open` would there."""
        name = source.encode() + b"\0"
        length, content = self._ask(_Operation.FETCH, 0, len(name), content=name, prompt=True)
        if length < 0:
            raise OSError(-length, os.strerror(-length), source)
        return _text(content)

    def peek(self, source: str) -> str:
        """The same, stripped, and empty if it cannot be read."""
        try:
            return self.fetch(source).strip(" \t\r\n\0")
        except OSError:
            return ""

    def names_in(self, folder: str) -> list[str]:
        return sorted(set(self.peek(f"{folder}/").split("\0")) - {"", ".", ".."})

    @contextmanager
    def watch(
        self, sources: Sequence[str], seconds: float, cores: Sequence[int]
    ) -> Iterator[list[list[Reading]]]:
        """Read the sources over and over, on `cores`. At the end, the list gets the readings of each."""
        readings: list[list[Reading]] = [[] for _ in sources]
        with self._in_step():
            names = self.text("".join(f"{source}\0" for source in sources))
            thread = self._ask(_Operation.WATCH, names.address, *divmod(int(seconds / _NANO), 10**9))[0]
            if not thread:
                raise TropcError(f"{self.name} cannot start a thread to read its meter. Free some memory.")
            self.pin(thread, cores)
            yield readings
            log = self._ask(_Operation.UNWATCH, prompt=True)[1]
        for of_source, reading in zip(cycle(readings), _logged(log)):
            if reading.text:
                of_source.append(reading)
