"""Recursion along a graph, which can be deeper than Python's stack.

Such a function is a generator. It calls another as `result = yield other(...)`, and `unwound` runs them.
"""

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
Deep = Generator["Deep[Any]", Any, T]


def unwound(call: Deep[T]) -> T:
    stack: list[Deep[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as returned:
            stack.pop()
            result = returned.value
    return result


def in_turn(calls: Iterable[Deep[T]]) -> Deep[list[T]]:
    results = []
    for call in calls:
        results.append((yield call))
    return results
