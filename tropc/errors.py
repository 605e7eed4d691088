"""The exceptions that tropc raises on purpose."""

OUT_OF_MEMORY = "this machine ran out of memory. Use a smaller model or input, or free some."


class TropcError(Exception):
    """A refusal. The message names the file, node or option at fault, and the remedy."""


class CheckFailedError(TropcError):
    """The input was accepted, but a check on the result failed."""
