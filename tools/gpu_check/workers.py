"""Run jobs in other processes, since a faulty kernel ruins its process's GPU context for good."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any


class JobError(Exception):
    pass


def _serve(connection: Connection) -> None:
    kept: Any = None
    while True:
        job = connection.recv() or kept
        try:
            result = job()
        except Exception:
            connection.send(JobError(traceback.format_exc()))
        else:
            kept = result if callable(result) else None
            connection.send(None if kept else result)


class Worker:
    """A process that starts when it is needed, and starts afresh after a job fails."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None

    def run(self, job: Callable[[], object] | None, seconds: float) -> Any:
        """A job may return a function. That stays in the process, and `None` as the next job calls it."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send(job)
            is_done = self._connection.poll(seconds)
            result = self._connection.recv() if is_done else JobError(f"did not finish in {seconds:.0f} s")
        except (EOFError, OSError):
            self._process.join(seconds)
            result = JobError(f"its process died with status {self._process.exitcode}")
        if isinstance(result, JobError):
            self.close()
            raise result
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
