"""The exceptions that tropc raises on purpose."""


class TropcError(Exception):
    """A refusal. The message names the file, node or option at fault, and the remedy."""


class CheckFailedError(TropcError):
    """The input was accepted, but a check on the result failed."""
