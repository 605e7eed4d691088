"""A graph as text, one operation to a line."""

from dataclasses import fields

from tropc.ir.graph import Graph
from tropc.ir.operations import Operation, Value

_IMPLIED = {"name", "kind", "output", "fused"}


def _typed(value: Value) -> str:
    return f"%{value.name}: {value.dtype}{list(value.shape)}"


def _argument(argument: object) -> str:
    if isinstance(argument, Value):
        return f"%{argument.name}" if argument.data is None else f"const{list(argument.shape)}"
    if isinstance(argument, tuple):
        return f"({', '.join(map(_argument, argument))})"
    return str(argument)


def _line(operation: Operation) -> str:
    arguments = ", ".join(
        f"{field.name}={_argument(getattr(operation, field.name))}"
        for field in fields(operation)
        if field.name not in _IMPLIED and getattr(operation, field.name) != field.default
    )
    return f"{_typed(operation.output)} = {type(operation).__name__}({arguments})"


def format_graph(graph: Graph) -> str:
    return "\n".join(
        [
            *(f"input {_typed(port.value)}" for port in graph.inputs),
            *map(_line, graph.operations),
            *(f"output {_argument(port.value)}" for port in graph.outputs),
        ]
    )
