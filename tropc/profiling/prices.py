"""The table of energy prices: tropc's own, or a user's TOML file of the same form."""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from tropc.errors import TropcError
from tropc.ir.counts import KINDS

BUILT_IN = Path(__file__).with_name("prices.toml")
TYPES = ("int8", "int16", "int32", "int64", "float16", "float32")
INSTRUCTION, MEMORY, LARGER = "instruction", "memory", "larger"
_ASSUMED = "assumed"
_MOST_PICOJOULES = 1e12
_LIKE_AN_ADD = "No price is given for {}, so each costs an add of its type."


class _FormError(Exception):
    pass


@dataclass(frozen=True)
class Node:
    """Keys are "add.int8", "memory.8192" or "instruction". `assumed` lists those that have no source."""

    picojoules: dict[str, float]
    assumed: list[str]

    def access(self, size: int) -> float:
        """64 bits, from the smallest memory that holds `size` bytes."""
        levels = (key.removeprefix(f"{MEMORY}.") for key in self.picojoules)
        level = min((int(each) for each in levels if each.isdigit() and int(each) >= size), default=LARGER)
        return self.picojoules[f"{MEMORY}.{level}"]


@dataclass(frozen=True)
class Prices:
    """`file` is None for tropc's own table."""

    file: str | None
    source: str | None
    assumptions: list[str]
    nodes: dict[str, Node]

    def operation(self, node: str, kind: str, dtype: str) -> float:
        """Unsigned integers cost what signed ones do, and a bool what an int8 does."""
        key = f"{kind}.{'int8' if dtype == 'bool' else dtype.removeprefix('u')}"
        if key not in self.nodes[node].picojoules:
            raise TropcError(
                f"--energy-table: {self.file}: node {node!r} has no price for {key}, which this model needs. "
                "Add one."
            )
        return self.nodes[node].picojoules[key]


def _table(value: Any, place: str, keys: tuple[str, ...] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _FormError(f"{place} must be a table, not {value!r}")
    if keys and (unknown := [key for key in value if key not in keys]):
        raise _FormError(f"{place} has the unknown key {unknown[0]!r}; its keys are {', '.join(keys)}")
    return value


def _flattened(table: dict[str, Any], place: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if name == INSTRUCTION:
            yield name, value
        elif name != _ASSUMED:
            for key, price in _table(value, f"{name} of {place}", None if name == MEMORY else TYPES).items():
                if name == MEMORY and not re.fullmatch(f"[1-9][0-9]{{,18}}|{LARGER}", key):
                    raise _FormError(f"{MEMORY} of {place} takes sizes in bytes and {LARGER!r}, not {key!r}")
                yield f"{name}.{key}", price


def _node(value: Any, place: str) -> tuple[Node, set[str]]:
    """Also gives the kinds of operation that took the price of an add."""
    keys = (*KINDS, INSTRUCTION, MEMORY)
    sourced = dict(_flattened(_table(value, place, (*keys, _ASSUMED)), place))
    assumed = dict(_flattened(_table(value.get(_ASSUMED, {}), f"{_ASSUMED} of {place}", keys), place))
    if twice := sorted(sourced.keys() & assumed):
        raise _FormError(f"{place} gives {twice[0]} twice, once under {_ASSUMED}")
    given = sourced | assumed
    for key, price in given.items():
        if type(price) not in (int, float) or not 0 <= price <= _MOST_PICOJOULES:
            raise _FormError(f"{key} of {place} must be a number of picojoules, 0 or more, not {price!r}")
    if missing := [key for key in (INSTRUCTION, f"{MEMORY}.{LARGER}") if key not in given]:
        raise _FormError(f"{place} has no price for {missing[0]}")
    like_adds = {
        f"{kind}.{dtype}": given[f"add.{dtype}"]
        for kind in KINDS
        for dtype in TYPES
        if kind != "multiply" and f"add.{dtype}" in given and f"{kind}.{dtype}" not in given
    }
    picojoules = {key: float(price) for key, price in (given | like_adds).items()}
    return Node(picojoules, [*assumed, *like_adds]), {key.partition(".")[0] for key in like_adds}


def _prices(file: str | None, fields: dict[str, Any]) -> Prices:
    _table(fields, "the file", ("source", "assumptions", "nodes"))
    source, assumptions = fields.get("source"), fields.get("assumptions", [])
    if not isinstance(source, str | None):
        raise _FormError(f"source must be a string, not {source!r}")
    if not isinstance(assumptions, list) or not all(isinstance(each, str) for each in assumptions):
        raise _FormError(f"assumptions must be a list of strings, not {assumptions!r}")
    tables = _table(fields.get("nodes", {}), "nodes")
    if not tables:
        raise _FormError('it has no section such as [nodes."45 nm"]')
    nodes = {name: _node(table, f"node {name!r}") for name, table in tables.items()}
    if unpriced := [kind for kind in KINDS if any(kind in kinds for _, kinds in nodes.values())]:
        assumptions = [*assumptions, _LIKE_AN_ADD.format(", ".join(map(repr, unpriced)))]
    return Prices(file, source, assumptions, {name: node for name, (node, _) in nodes.items()})


def read_prices(path: str | PathLike[str] | None = None) -> Prices:
    try:
        text = Path(BUILT_IN if path is None else path).read_text(encoding="utf-8-sig")
        return _prices(None if path is None else str(path), tomllib.loads(text))
    except OSError as error:
        problem = f"cannot read it ({error.strerror})"
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text, which TOML must be"
    except tomllib.TOMLDecodeError as error:
        problem = f"it is not valid TOML: {error}"
    except _FormError as error:
        problem = str(error)
    raise TropcError(f"--energy-table: {path}: {problem}. For the form, see {BUILT_IN}")
