"""The exceptions that tropc raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

OUT_OF_MEMORY = "this machine ran out of memory. Use a smaller model or input, or free some."


class TropcError(Exception):
    """A refusal. The message names the file, node or option at fault, and the remedy."""


class CheckFailedError(TropcError):
    """The input was accepted, but a check on the result failed."""


@contextmanager
def naming(path: str | PathLike[str]) -> Iterator[None]:
    """Starts a refusal with the file that it is about."""
    try:
        yield
    except TropcError as error:
        raise TropcError(f"{path}: {error}") from error
