"""Write a file whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a place to write, which becomes `path` only if the block ends without an exception."""
    with tempfile.TemporaryDirectory(prefix=".tropc-", dir=path.parent) as folder:
        staged = Path(folder, "staged")
        yield staged
        staged.replace(path)
