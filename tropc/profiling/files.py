"""Where the report's files go. One replaces only an earlier report."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from tropc.errors import TropcError
from tropc.files import replacing
from tropc.profiling import page, spreadsheet
from tropc.profiling.fields import Report


@dataclass(frozen=True)
class Destination:
    """Every text that `render` gives starts with `opening`."""

    option: str
    path: Path
    render: Callable[[Report], str]
    opening: str

    def _refusal(self, problem: str) -> TropcError:
        return TropcError(f"{self.option}: cannot write {self.path}: {problem}")

    def check(self) -> None:
        try:
            if not self.path.parent.is_dir():
                raise self._refusal(f"there is no folder {self.path.parent}")
            if self.path.is_file():
                with self.path.open("rb") as file:
                    if file.read(len(self.opening)) in (b"", self.opening.encode()):
                        return
            if self.path.exists():
                raise self._refusal(
                    "it exists, and tropc did not write it. Move it away, or choose another file."
                )
        except OSError as error:
            raise self._refusal(str(error.strerror)) from error

    def write(self, report: Report) -> None:
        self.check()
        try:
            with replacing(self.path) as staged:
                staged.write_bytes(self.render(report).encode(errors="backslashreplace"))
        except OSError as error:
            raise self._refusal(str(error.strerror)) from error


def destinations(html: str | PathLike[str] | None, csv: str | PathLike[str] | None) -> list[Destination]:
    wanted = [
        Destination(option, Path(path), module.render, module.OPENING)
        for option, path, module in (("--html", html, page), ("--csv", csv, spreadsheet))
        if path is not None
    ]
    if len({each.path.resolve() for each in wanted}) < len(wanted):
        raise TropcError(f"--html and --csv both name {html}. Give each a file of its own.")
    for each in wanted:
        each.check()
    return wanted
