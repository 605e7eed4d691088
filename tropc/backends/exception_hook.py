"""Importing TVM installs a hook that kills the program's child processes on any uncaught exception."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def keeping_exception_hook() -> Iterator[None]:
    """For any block that may be the first to import TVM."""
    hook = sys.excepthook
    try:
        yield
    finally:
        sys.excepthook = hook
