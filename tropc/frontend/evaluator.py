"""ONNX's reference evaluator, in a process whose time and memory are limited.

Nothing short of running it tells what an operator will cost there: an attribute or a regular expression can
make it hours. This file is also that process's script, so it imports nothing of tropc.
"""

import ctypes
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

_READY = b"tropc's evaluator is ready\n"  # before it comes whatever Python's start-up hooks print
_SIGNAL_AT_PARENTS_DEATH = 1


def run_node(proto: onnx.NodeProto, opset: int, feeds: Mapping[str, np.ndarray]) -> list[Any]:
    """In this process. One result for each output that has a name."""
    untyped = onnx.helper.make_empty_tensor_value_info
    inputs, outputs = (list(map(untyped, filter(None, names))) for names in (feeds, proto.output))
    with np.errstate(all="ignore"):
        evaluator = ReferenceEvaluator(onnx.helper.make_graph([proto], "fold", inputs, outputs), {"": opset})
        return list(evaluator.run(None, dict(feeds)))


class Evaluator:
    """The process starts on first use. `seconds` are processor time, for all nodes together."""

    def __init__(self, seconds: float, memory: int) -> None:
        self._limits = str(seconds), str(memory)
        self._process: subprocess.Popen[bytes] | None = None

    @cached_property
    def _has_started(self) -> bool:
        """A program that embeds Python may have no interpreter to start."""
        if not sys.executable or getattr(sys, "frozen", False):
            return False
        # One thread, since each would add to both the time and the address space.
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path))),
            "OPENBLAS_NUM_THREADS": "1",
        }
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, *self._limits],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | settings,
            )
        except OSError:
            return False
        return any(line.endswith(_READY) for line in self._process.stdout or ())

    def run(self, proto: onnx.NodeProto, opset: int, feeds: Mapping[str, np.ndarray]) -> list[Any]:
        """Like `run_node`. It raises TimeoutError or MemoryError at a limit, and EOFError if it is killed."""
        if not self._has_started:
            return run_node(proto, opset, feeds)
        process = self._process
        assert process and process.stdin and process.stdout
        try:
            pickle.dump((proto, opset, feeds), process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            process.communicate()
            if process.returncode == -signal.SIGPROF:
                raise TimeoutError from None
            raise EOFError(f"status {process.returncode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()


def _serve(seconds: float, memory: int) -> None:
    # Ctrl-C reaches both processes, and the parent decides what it means.
    ctypes.CDLL(None).prctl(_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    answers.write(_READY)
    answers.flush()
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with suppress(ValueError):  # the user's own limit is lower
        resource.setrlimit(resource.RLIMIT_AS, (in_use + memory, in_use + memory))
    # The signal's default action ends the process, even in the middle of a call into NumPy.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, seconds)
    while True:  # until the parent ends it, or is gone
        request = pickle.load(sys.stdin.buffer)
        answer: list[Any] | Exception
        try:
            answer = run_node(*request)
        except Exception as error:  # whatever NumPy raises, which may not survive pickling
            answer = MemoryError() if isinstance(error, MemoryError) else RuntimeError(str(error))
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    _serve(float(sys.argv[1]), int(sys.argv[2]))
