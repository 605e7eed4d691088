"""Rewrite the operator table in docs/onnx.md from the importer's declarations.

python -m tools.operator_table
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import tropc.frontend.translate  # noqa: F401
from tropc.frontend.node import FLOATS, INTEGERS, OPERATORS, Operator
from tropc.ir.expression import DTYPES

PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"
_HEADER = "| Operator | Data | Constant inputs | Limits |\n|---|---|---|---|\n"
_TYPES = {DTYPES: "any", FLOATS: "float32", INTEGERS: "integers"}


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _cells(declared: Operator) -> tuple[str, ...]:
    return _TYPES[declared.types], _code(declared.constants), declared.limits


def table() -> str:
    """One row for the operators of a module that have the same limits."""
    rows: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for (domain, name), declared in sorted(OPERATORS.items()):
        rows[declared.translate.__module__, *_cells(declared)].append(f"{domain}.{name}" if domain else name)
    lines = (" | ".join([_code(names), *cells]) for (_, *cells), names in sorted(rows.items()))
    return _HEADER + "".join(f"| {line} |\n" for line in lines)


def with_current_table(page: str) -> str:
    before, after = re.split(r"^\| Operator \|.*\n(?:\|.*\n)+", page, flags=re.MULTILINE)
    return before + table() + after


if __name__ == "__main__":
    PAGE.write_text(with_current_table(PAGE.read_text()))
