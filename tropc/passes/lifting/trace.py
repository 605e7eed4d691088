"""Push the indices of a region's source through its steps, to learn what its root computes."""

import numpy as np

from tropc.ir.operations import Concat, Reduce, Value
from tropc.passes.lifting.form import Form, are_alike, combine, concatenate
from tropc.passes.lifting.misses import NotLifted, require
from tropc.passes.lifting.regions import Region, Structure
from tropc.passes.lifting.steps import Action, Step
from tropc.passes.lifting.tables import CHANNELS

# A value is the sum of its branches. Compound and parallel layers have two, and the others have one.
Branches = list[Form]


def _add_up(forms: list[Form]) -> Branches:
    """Terms that read different channels join one branch. One that reads a channel again starts another."""
    branches: list[tuple[list[Form], set[int]]] = []
    for form in forms:
        # Windows of one shape read the same channel if the last element that they reach is the same.
        channels = set(np.moveaxis(form.index, CHANNELS, 0).max(tuple(range(1, form.index.ndim))).tolist())
        for members, taken in branches:
            if are_alike([members[0], form], CHANNELS) and taken.isdisjoint(channels):
                members.append(form)
                taken |= channels
                break
        else:
            branches.append(([form], channels))
    return [combine(members) for members, _ in branches]


class _Tracer:
    def __init__(self, structure: Structure, region: Region, source: Value) -> None:
        self.structure, self.region = structure, region
        self.known: dict[Value, Branches] = {source: [Form.of(source)]}
        self.weights = None
        if region.weight_source and region.weight_source is not source:
            self.weights = _Tracer(structure, region, region.weight_source)

    def branches(self, value: Value) -> Branches:
        """Depth first, on a stack of its own: unrolled loops make graphs deeper than Python's."""
        pending = [value]
        while pending:
            if pending[-1] in self.known:
                pending.pop()
                continue
            require(pending[-1] in self.region.steps)
            step = self.region.steps[pending[-1]]
            missing = [v for v in self._terms(step) if v.data is None and v not in self.known]
            if missing:
                pending += missing
            else:
                self.known[step.output] = self._follow(step)
        return self.known[value]

    def form(self, value: Value) -> Form:
        branches = self.branches(value)
        require(len(branches) == 1)
        return branches[0]

    def _combines(self, step: Step) -> bool:
        sums = step.action in (Action.ADD, Action.SUBTRACT) and step.output in self.region.reduced
        return sums or step.action is Action.COMPARE

    def _terms(self, step: Step) -> list[Value]:
        """What this tracer must know before it follows `step`. A chain is followed at once, not by link."""
        if self._combines(step) and step.action is not Action.SUBTRACT:
            return self.structure.chain(step)[0]
        if step.action in (Action.ADD, Action.SUBTRACT) and not self._combines(step):
            return step.variables[:1]
        return list(step.arguments)

    def _follow(self, step: Step) -> Branches:
        operation, first, shape = step.operation, step.variables[0], step.output.shape
        if self._combines(step):
            return self._combined(step)
        match step.action:
            case Action.MOVE:
                return [form.moved(operation) for form in self.branches(first)]
            case Action.CONCAT if isinstance(operation, Concat):
                return self._concatenated(step, operation.axis)
            case Action.NEGATE:
                return [form.broadcast(shape).negated() for form in self.branches(first)]
            case Action.MASK:
                return [self._masked(step)]
            case Action.SCALE:
                return [self.form(first).broadcast(shape).scaled(step.constants[0])]
            case Action.ADD | Action.SUBTRACT:
                return [self._weighted(step)]
            case Action.REDUCE if isinstance(operation, Reduce):
                branches = self.branches(first)
                require(len(branches) == 1 or operation.reducer == "sum")
                # Pooling that follows a layer is a layer of its own, even where the two would merge.
                require(branches[0].window is None or "Pool" not in operation.kind)
                return [form.reduced(operation.reducer, operation.axes, shape) for form in branches]
        raise NotLifted

    def _concatenated(self, step: Step, axis: int) -> Branches:
        model = self.branches(step.variables[0])
        parts = [self.branches(v) if v.data is None else [model[0].filled(v.data)] for v in step.arguments]
        require(all(len(part) == len(model) for part in parts))
        return [concatenate(forms, axis) for forms in zip(*parts, strict=True)]

    def _masked(self, step: Step) -> Form:
        form = self.form(step.variables[0]).broadcast(step.output.shape)
        condition, value = step.constants
        if self.region.anchor.action is Action.MASK and form.weight is None:
            form = form.plus(np.zeros(condition.shape, np.float32), step.operation)
        return form.masked(~condition if step.arguments[1].data is None else condition, value)

    def _weighted(self, step: Step) -> Form:
        left, right = step.arguments
        shape, subtracts = step.output.shape, step.action is Action.SUBTRACT
        form = self.form(step.variables[0]).broadcast(shape)
        if left.data is not None:
            return (form.negated() if subtracts else form).plus(left.data, step.operation)
        if right.data is not None:
            return form.plus(-right.data if subtracts else right.data, step.operation)
        require(self.region.weight_source)
        other = (self.weights or self).form(right).broadcast(shape)
        return form.plus_variable(other.negated() if subtracts else other, step.operation)

    def _combined(self, step: Step) -> Branches:
        assert step.reducer
        forms, constants = [], []
        for number, term in enumerate(self._terms(step)):
            subtracted = step.action is Action.SUBTRACT and number == 1
            if term.data is not None:
                constants.append(-term.data if subtracted else term.data)
                continue
            for form in self.branches(term) if step.reducer == "sum" else [self.form(term)]:
                form = form.broadcast(step.output.shape)
                forms.append((form.negated() if subtracted else form).entering(step.reducer))
        first, *others = _add_up(forms) if step.reducer == "sum" else [combine(forms)]
        # Whole layers that are merely added together are lifted one by one, under their own names.
        require(step is not self.region.root or len(forms) > 1 + len(others))
        for constant in constants:
            first = first.with_constant(constant)
        return [first, *others]


def trace(structure: Structure, region: Region) -> Branches:
    with np.errstate(all="ignore"):
        return _Tracer(structure, region, region.source).branches(region.root.output)
