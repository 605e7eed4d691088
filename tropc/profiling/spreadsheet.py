"""The report as CSV: a row for each layer and each bundle, and a column for each figure of the JSON."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from tropc.formatting import printable
from tropc.profiling.fields import Report

_FIRST_COLUMNS = ("bundle", "row", "layer", "op")
OPENING = ",".join(f'"{column}"' for column in _FIRST_COLUMNS)
# A spreadsheet that takes semicolons or line ends for separators starts a cell after each.
_FORMULA = re.compile(r"(^|[;\n])(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])")


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, list):
        value = " ".join(map(str, value))
    return _FORMULA.sub(r"\1'", printable(value)) if isinstance(value, str) else value


def _flattened(fields: Report, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


def _rows(report: Report) -> Iterator[Report]:
    for profile in report["bundles"]:
        for layer in profile["layers"]:
            yield layer | {"bundle": profile["bundle"], "row": "layer", "layer": layer["name"], "name": None}
        seconds = profile["time"] and profile["time"]["median_seconds"]
        yield profile | {"row": "model", "seconds": seconds, "layers": None, "kernels": None}
    yield {"row": "energy model", "energy_model": report["energy_model"]}


def render(report: Report) -> str:
    rows = [{_cell(key): _cell(value) for key, value in _flattened(row)} for row in _rows(report)]
    columns = dict.fromkeys([*_FIRST_COLUMNS, "seconds", *(key for row in rows for key in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
