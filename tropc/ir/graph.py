"""A model as operations in execution order."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tropc.ir.operations import Operation, Value


@dataclass(frozen=True)
class Port:
    """An input or output of the model. If `batched`, the value describes one sample of a run-time batch."""

    name: str
    value: Value
    batched: bool = False


@dataclass(frozen=True)
class NearMiss:
    """A layer that looks tropical, but is left as ordinary operations."""

    name: str
    reason: str


@dataclass(frozen=True)
class Graph:
    """Checked on construction, so a pass cannot hand a broken graph to the next."""

    inputs: tuple[Port, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Port, ...]
    near_misses: tuple[NearMiss, ...] = ()
    source_weights: dict[str, str] = field(default_factory=dict)  # a fingerprint of the file
    refuses_nan: bool = False  # if so, a NaN in any input ends the run with an error
    written: "Graph | None" = field(default=None, repr=False)  # the model before any pass saved work

    def __post_init__(self) -> None:
        defined = {port.value for port in self.inputs}

        def require(value: Value) -> None:
            if value.data is None and value not in defined:
                raise ValueError(f"{value.name} is used before it is defined")

        for operation in self.operations:
            for value in operation.inputs:
                require(value)
            if operation.output in defined:
                raise ValueError(f"{operation.output.name} is defined twice")
            defined.add(operation.output)
        for port in self.outputs:
            require(port.value)

    def layers(self) -> list[list[Operation]]:
        """The operations, grouped as users see them."""
        layers = defaultdict(list)
        for operation in self.operations:
            layers[operation.name, operation.kind].append(operation)
        return list(layers.values())

    def layer_numbers(self, operations: Iterable[Operation]) -> list[int]:
        """Where among `layers` each belongs. They may be those of a graph that was made from this one."""
        numbers = {(first.name, first.kind): number for number, (first, *_) in enumerate(self.layers())}
        return [numbers[operation.name, operation.kind] for operation in operations]

    def users(self) -> dict[Value, list[Operation | Port]]:
        """The operations and output ports that read each value, once each."""
        users: dict[Value, list[Operation | Port]] = defaultdict(list)
        for operation in self.operations:
            for value in dict.fromkeys(operation.inputs):
                users[value].append(operation)
        for port in self.outputs:
            users[port.value].append(port)
        return users

    def producers(self) -> dict[Value, Operation]:
        """The operation that computes each value, in execution order."""
        return {operation.output: operation for operation in self.operations}

    def spliced(self, replacements: Mapping[Value, Sequence[Operation]]) -> "Graph":
        """With these operations where each value was computed, and pruned.

        The one that computed it follows them, unless they compute it themselves.
        """
        operations: list[Operation] = []
        for old in self.operations:
            new = replacements.get(old.output, ())
            operations += new if any(each.output is old.output for each in new) else (*new, old)
        return replace(self, operations=tuple(operations)).pruned()

    def pruned(self) -> "Graph":
        """Without the operations that no output needs."""
        needed, kept = {port.value for port in self.outputs}, []
        for operation in reversed(self.operations):
            if operation.output in needed:
                needed.update(operation.inputs)
                kept.append(operation)
        return replace(self, operations=tuple(reversed(kept)))
