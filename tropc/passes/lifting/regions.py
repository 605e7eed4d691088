"""Find the operations that may make up one layer, from the graph's structure alone.

This is cheap, and keeps ordinary graphs from ever reaching the tables.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tropc.ir.graph import Graph, Port
from tropc.ir.operations import Operation, Value
from tropc.passes.lifting.steps import Action, Step, step_of

# In operations, by the shortest way from a layer's result. Without a bound, deep graphs take quadratic time.
_FARTHEST_WEIGHTS = 48


@dataclass(frozen=True)
class Region:
    """The steps, in execution order, that compute one value from `source` and constants.

    `anchor` is a step that brings in weights. If those are run-time values, they come from `weight_source`.
    """

    steps: dict[Value, Step]
    source: Value
    anchor: Step
    weight_source: Value | None

    @property
    def root(self) -> Step:
        return next(reversed(self.steps.values()))

    @cached_property
    def reduced(self) -> set[Value]:
        """The values that are, or come after, a window's reduction."""
        reduced: set[Value] = set()
        for step in self.steps.values():
            if step.selects or not reduced.isdisjoint(step.variables):
                reduced.add(step.output)
        return reduced

    @property
    def last_reduction(self) -> Operation:
        return next(step.operation for step in reversed(self.steps.values()) if step.reduces)

    @property
    def negates_source(self) -> bool:
        return any(
            step.action is Action.NEGATE and self.source in step.variables for step in self.steps.values()
        )

    @property
    def work(self) -> int:
        """How many times two run-time elements are combined by a reducer."""
        return sum(
            step.arguments[0].size - step.output.size if step.action is Action.REDUCE else step.output.size
            for step in self.steps.values()
            if step.reduces and step.output in self.reduced
        )


class Structure:
    def __init__(self, graph: Graph) -> None:
        self.steps = {op.output: step for op in graph.operations if (step := step_of(op))}
        self.users = graph.users()
        self._order = {value: number for number, value in enumerate(self.steps)}

    def _weighs(self, step: Step) -> bool:
        """Whether it could be the addition of weights: those are constant, or else broadcast."""
        if step.action not in (Action.ADD, Action.SUBTRACT):
            return False
        return bool(step.constants) or any(
            self.ancestry(v)[0].size < step.output.size for v in step.variables
        )

    def anchors(self, root: Step) -> list[Step]:
        """Behind a min or max, the nearest addition of weights, and any mask that could stand in for it."""
        masks: list[Step] = []
        queue, seen = deque([(root, False, 0)]), set()
        while queue:
            step, selected, distance = queue.popleft()
            if selected and self._weighs(step):
                return [step, *masks[:1]]
            if selected and step.action is Action.MASK:
                masks.append(step)
            for value in step.variables:
                state = (value, selected or step.selects)
                if value in self.steps and state not in seen and distance < _FARTHEST_WEIGHTS:
                    seen.add(state)
                    queue.append((self.steps[value], state[1], distance + 1))
        return masks[:1]

    def ancestry(self, value: Value) -> list[Value]:
        """The values that `value` is a rearrangement of, earliest first and itself last."""
        chain = [value]
        while (step := self.steps.get(chain[-1])) and step.rearranges:
            chain.append(step.variables[0])
        return chain[::-1]

    def regions(self, root: Step, anchor: Step) -> Iterator[Region]:
        """One for each value that could be the layer's input, earliest first."""
        sources, *others = map(self.ancestry, anchor.variables)
        for source in sources:
            for weight_source in others[0] if others else [None]:
                if steps := self._between({source, weight_source or source}, root):
                    yield Region(steps, source, anchor, weight_source)

    def _between(self, sources: set[Value], root: Step) -> dict[Value, Step] | None:
        inside, pending = set(), [root.output]
        while pending:
            value = pending.pop()
            if value in sources or value in inside:
                continue
            if value not in self.steps:
                return None
            inside.add(value)
            pending += self.steps[value].variables
        return {value: self.steps[value] for value in sorted(inside, key=self._order.__getitem__)}

    def shares_results(self, region: Region) -> bool:
        """Whether something outside reads a partly reduced value, which would then be computed twice."""
        return any(
            isinstance(user, Port) or user.output not in region.steps
            for value in region.reduced - {region.root.output}
            for user in self.users[value]
        )

    def is_only_selected_from(self, value: Value) -> bool:
        """Whether every use of `value` ends in a min or max."""
        pending, seen = [value], set()
        while pending:
            for user in self.users[pending.pop()]:
                step = None if isinstance(user, Port) else self.steps.get(user.output)
                if step is None or not (step.selects or step.rearranges or step.action is Action.COMPARE):
                    return False
                if not step.selects and step not in seen:
                    seen.add(step)
                    pending.append(step.output)
        return True

    def chain(self, root: Step) -> tuple[list[Value], list[Step]]:
        """The terms of a tree of one elementwise function, left to right, and the steps below its root."""
        terms, links, pending = [], [], list(reversed(root.arguments))
        while pending:
            value = pending.pop()
            step = self.steps.get(value)
            if (
                step
                and (step.action, step.reducer) == (root.action, root.reducer)
                and step.action in (Action.ADD, Action.COMPARE)
                and len(self.users[value]) == 1
                and step not in links
            ):
                links.append(step)
                pending += reversed(step.arguments)
            else:
                terms.append(value)
        return terms, links
