"""Decide whether a value is a tropical layer, on which input, and of which kind."""

from dataclasses import dataclass
from functools import reduce

from tropc.ir.builder import Builder
from tropc.ir.expression import Operand, call
from tropc.ir.operations import Operation, Reshape, Value
from tropc.passes.lifting.filters import Filters, sort_into_filters
from tropc.passes.lifting.form import Form
from tropc.passes.lifting.layers import emit_convolution, emit_product
from tropc.passes.lifting.misses import Miss, NotLifted, require
from tropc.passes.lifting.regions import Region, Structure
from tropc.passes.lifting.steps import Action, Step
from tropc.passes.lifting.trace import trace
from tropc.passes.lifting.windows import Windows, fit_windows


@dataclass(frozen=True)
class Layer:
    region: Region
    operations: list[Operation]  # the last one defines the region's root


def _is_unsqueezed(structure: Structure, value: Value) -> bool:
    step = structure.steps.get(value)
    if step is None or not isinstance(step.operation, Reshape):
        return False
    before, after = step.operation.x.shape, value.shape
    return len(after) > len(before) and [n for n in after if n > 1] == [n for n in before if n > 1]


def _is_bias(structure: Structure, anchor: Step, filters: Filters) -> bool:
    """A product with one row or column is a bias, unless its operands were shaped to meet as a product's."""
    is_spelled_out = all(_is_unsqueezed(structure, value) for value in anchor.variables)
    if filters.form.weight_source is None:
        return filters.outputs == 1 and not is_spelled_out
    shorter, longer = sorted([filters.outputs, filters.positions])
    is_vector_product = longer > 1 and (is_spelled_out or len(anchor.output.shape) <= 3)
    return shorter == 1 and not is_vector_product


def _is_convolution(form: Form, windows: Windows) -> bool:
    source = form.source.value
    is_image = len(source.shape) >= 4 and windows.image.shape == source.shape and max(windows.positions) > 1
    return windows.is_sliding or form.has_two_stages or is_image


class _Attempts:
    """Tries one root against each possible input in turn, and remembers what the failures showed."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        self.earliest: Filters | None = None
        self.misses: set[Miss] = set()

    def _check_dense(self, region: Region, filters: Filters) -> None:
        """Any sum is dense over a tensor that already holds its windows, so those must not overlap."""
        assert self.earliest
        overlap = None if region.weight_source else self.earliest.overlap()
        require(overlap is None, overlap)
        require(not filters.form.pools_terms and not _is_bias(self.structure, region.anchor, filters))

    def _fit(self, region: Region, form: Form) -> tuple[Filters, Windows | None]:
        """Without windows, the layer is a product."""
        require(form.weighs_terms and form.index.shape[-2:] == form.full_shape[-2:])
        require(form.weight_source is region.weight_source)
        filters = sort_into_filters(form)
        self.earliest = self.earliest or filters
        windows = None if form.weight_source else fit_windows(filters)
        if not (windows and windows.is_sliding):
            self._check_dense(region, filters)
        return filters, windows if windows and _is_convolution(form, windows) else None

    def emit(self, region: Region) -> list[Operation]:
        root, branches = region.root, trace(self.structure, region)
        require(sum(form.terms for form in branches) - root.output.size <= region.work)
        # A negation at either end belongs to the layer only if it undoes another, as in -max(-x + w).
        if root.action is Action.NEGATE or region.negates_source:
            require(any(form.sign > 0 for form in branches))
        fits = [self._fit(region, form) for form in branches]
        kind = "TropicalConv" if any(windows for _, windows in fits) else "TropicalMatMul"
        builder = Builder(region.last_reduction.name, kind, root.output.name)
        results = [emit_convolution(builder, f, w) if w else emit_product(builder, f) for f, w in fits]
        reduce(lambda a, b: builder.elementwise(call("add", Operand(0), Operand(1)), a, b), results)
        return builder.ending_in(root.output)

    @property
    def miss(self) -> Miss | None:
        """What to tell the user. A sum that reads no element twice is not broadcast, and so is no miss."""
        form = self.earliest and self.earliest.form
        if form and form.terms <= form.source.value.size:
            return None
        return next((miss for miss in Miss if miss in self.misses), None)


def recognise(structure: Structure, root: Step, anchor: Step) -> Layer:
    """The layer that ends at `root` and takes its weights at `anchor`, on the earliest input that fits."""
    attempts = _Attempts(structure)
    for region in structure.regions(root, anchor):
        if anchor.output not in region.steps or structure.shares_results(region):
            continue
        if not structure.is_only_selected_from(anchor.output):
            is_broadcast = all(value.size < anchor.output.size for value in anchor.arguments)
            raise NotLifted(Miss.SUM_IS_READ if is_broadcast else None)
        try:
            return Layer(region, attempts.emit(region))
        except NotLifted as failure:
            if failure.miss:
                attempts.misses.add(failure.miss)
    raise NotLifted(attempts.miss)
