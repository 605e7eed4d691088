"""A shell on a device, as a stream of bytes on which nothing waits for ever."""

import os
import secrets
import selectors
import signal
import subprocess
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from tropc.errors import TropcError
from tropc.runtime.devices.address import Address

# The runner gives a sign of life every two seconds, however long a call takes.
SILENCE_SECONDS = 30
_CLOSING_SECONDS = 2
_CHUNK_BYTES, _KEPT_COMPLAINT_BYTES = 1 << 16, 1 << 12
_SHOWN_LINES = 4
# As a shell reports them. adb exits with 255 or 1, and ssh with 255, for failures of their own.
_DEATHS = {
    128 + signal.SIGILL: "the CPU lacks an instruction that the bundle uses",
    128 + signal.SIGKILL: "the runner was killed, perhaps for want of memory",
    128 + signal.SIGBUS: "the runner crashed with a bus error",
    128 + signal.SIGSEGV: "the runner crashed with a segmentation fault",
}


class DeviceError(TropcError):
    """The device cannot be reached, or has stopped answering."""


def _hang_up(process: subprocess.Popen[bytes], owner: int) -> None:
    """The end of its input ends the runner, and with it the shell and the client."""
    assert process.stdin and process.stdout and process.stderr
    process.stdin.close()
    if os.getpid() == owner:
        process.stdout.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_CLOSING_SECONDS)
        process.kill()
        process.wait()
        process.stderr.close()


class Connection:
    """What is sent waits until something is received, so that a call's requests share their packets."""

    def __init__(self, address: Address) -> None:
        self.name, self._address, self._owner = address.name, address, os.getpid()
        pipe = subprocess.PIPE
        try:
            # In a session of its own, a Ctrl-C at Python's prompt leaves it be; but it cannot prompt there.
            self._process = subprocess.Popen(
                address.command, 0, None, pipe, pipe, pipe, start_new_session=not address.may_prompt
            )
        except OSError as error:
            raise DeviceError(
                f"{self.name}: cannot start {address.command[0]} ({error.strerror}). "
                f"Install {address.package}."
            ) from None
        self.close = weakref.finalize(self, _hang_up, self._process, self._owner)
        streams = self._process.stdin, self._process.stdout, self._process.stderr
        self._input, self._output, self._errors = (stream.fileno() for stream in streams if stream)
        for descriptor in self._input, self._output, self._errors:
            os.set_blocking(descriptor, False)
        self._unsent, self._received, self._complaints = bytearray(), bytearray(), b""
        # Marks the answers off from whatever a login prints.
        self.mark = f"tropc-{secrets.token_hex(8)}"
        self._reached = False

    @property
    def is_open(self) -> bool:
        return self.close.alive and os.getpid() == self._owner and self._process.poll() is None

    def send(self, content: bytes | memoryview) -> None:
        self._unsent += content

    def receive(self, size: int, *, prompt: bool = False) -> bytearray:
        """Unless `prompt`, it waits for as long as the device shows signs of life."""
        self._exchange(lambda: len(self._received) >= size, SILENCE_SECONDS, renewed=not prompt)
        content, self._received = self._received[:size], self._received[size:]
        return content

    def ask(self, script: str) -> list[str]:
        """Run a script, and return the words after `mark` on the line that it prints."""
        mark = f"{self.mark} ".encode()
        self.send(f"{script}\n".encode())
        seconds = SILENCE_SECONDS if self._reached else self._address.connect_seconds
        self._exchange(lambda: b"\n" in self._received.partition(mark)[2], seconds, renewed=False)
        answer, _, self._received = self._received.partition(mark)[2].partition(b"\n")
        self._reached, self._complaints = True, b""
        return answer.decode(errors="replace").split()

    def _exchange(self, done: Callable[[], bool], seconds: float, *, renewed: bool) -> None:
        if not self.close.alive or os.getpid() != self._owner:
            raise DeviceError(
                f"{self.name}: the connection was closed by an error, an interrupt or a fork. "
                "Load the bundle again."
            )
        deadline = time.monotonic() + seconds
        with selectors.PollSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            selector.register(self._errors, selectors.EVENT_READ)
            if self._unsent:
                selector.register(self._input, selectors.EVENT_WRITE)
            while not done():
                ready = selector.select(deadline - time.monotonic())
                for key, _ in ready:
                    if not self._move(key.fd):
                        selector.unregister(key.fd)
                if ready and renewed:
                    deadline = time.monotonic() + seconds
                elif time.monotonic() >= deadline and not done():
                    raise self._failure(f"no answer for {seconds:g} s", "Check the device and its link.")

    def _move(self, descriptor: int) -> bool:
        """Whether there may be more to move."""
        if descriptor == self._input:
            try:
                del self._unsent[: os.write(descriptor, self._unsent[:_CHUNK_BYTES])]
            except BrokenPipeError:
                self._unsent.clear()
            return bool(self._unsent)
        content = os.read(descriptor, _CHUNK_BYTES)
        if descriptor == self._errors:
            self._complaints = (self._complaints + content.replace(b"\0", b""))[-_KEPT_COMPLAINT_BYTES:]
        elif content:
            self._received += content
        else:
            raise self._ended()
        return bool(content)

    def _ended(self) -> DeviceError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)
        with suppress(BlockingIOError):
            self._move(self._errors)
        if not self._reached:
            self._complaints = bytes(self._received[-_KEPT_COMPLAINT_BYTES:]) + b"\n" + self._complaints
            said = self._complaints.decode(errors="replace")
            remedies = (remedy for sign, remedy in self._address.remedies.items() if sign in said)
            return self._failure("cannot connect", next(remedies, "Check that it gives you a shell."))
        if death := _DEATHS.get(self._process.returncode):
            return self._failure(death, "")
        return self._failure("the connection was lost", "Check the device and its link, and try again.")

    def _failure(self, what: str, remedy: str) -> DeviceError:
        self.close()
        lines = filter(None, map(str.strip, self._complaints.decode(errors="replace").splitlines()))
        said = [f"  {line}" for line in lines][-_SHOWN_LINES:]
        return DeviceError("\n".join([f"{self.name}: {what}. {remedy}".strip(), *said]))
