"""A value as a tropical function of one source tensor, and how each operation changes that function.

Every rule here is exact, apart from the order of sums. One that does not apply raises `NotLifted`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tropc.ir.expression import FUNCTIONS
from tropc.ir.operations import REDUCER_FUNCTION, REDUCER_IDENTITY, Operation, Pad, Reducer, Shape, Value
from tropc.passes.lifting import tables
from tropc.passes.lifting.misses import require
from tropc.passes.lifting.tables import CHANNELS, TAPS, table_of

_OPPOSITE: dict[Reducer | None, Reducer | None] = {"min": "max", "max": "min", "sum": "sum", None: None}


@dataclass(frozen=True, eq=False)
class Source:
    """A tensor, and the constants that moves put among its elements. Index -1 - i stands for `fills[i]`."""

    value: Value
    fills: list[float] = field(default_factory=list)

    def index_of(self, fill: float) -> int:
        if fill not in self.fills:
            self.fills.append(fill)
        return -1 - self.fills.index(fill)


@dataclass(frozen=True, eq=False)
class Form:
    """CHANNEL over c of (scale * WINDOW over t of (sign * source[index] + weight)), in tables.

    Until the window is reduced, `override` replaces the terms for which it is not NaN. Afterwards,
    `constant` is one more term of the last reduction. With a `weight_source`, the weights are run-time
    values, `weight_sign * weight_source[weight]`.
    """

    source: Source
    shape: Shape
    index: np.ndarray
    sign: int = 1
    weight: np.ndarray | None = None
    weight_source: Value | None = None
    weight_sign: int = 1
    override: np.ndarray | None = None
    scale: np.ndarray | None = None
    constant: np.ndarray | None = None
    window: Reducer | None = None
    channel: Reducer | None = None
    channels: int = 1
    taps: int = 1
    additions: frozenset[Operation] = frozenset()  # those that brought in the weights
    masks: bool = False  # some terms were masked, as opposed to having an infinity added
    weighs_terms: bool = False  # some reduction is over terms with weights of their own
    pools_terms: bool = False  # some reduction is over terms that share their weights

    @classmethod
    def of(cls, value: Value) -> "Form":
        tables.check_size(value.shape)
        index = np.arange(value.size, dtype=np.int32).reshape(*value.shape, 1, 1)
        return cls(Source(value), value.shape, index)

    @property
    def full_shape(self) -> Shape:
        return (*self.shape, self.channels, self.taps)

    @property
    def terms(self) -> int:
        return math.prod(self.full_shape)

    @property
    def is_plain(self) -> bool:
        """Whether it only rearranges the source."""
        return self.weight is None and self.override is None and self.window is None

    @property
    def has_two_stages(self) -> bool:
        """If not, any term can count as a tap or as a channel."""
        return self.channels > 1 or self.scale is not None

    @property
    def weights(self) -> np.ndarray:
        return table_of(np.zeros((), np.float32), self.shape) if self.weight is None else self.weight

    @property
    def last_reducer(self) -> Reducer:
        reducer = self.channel or self.window
        assert reducer
        return reducer

    def index_of(self, fill: float) -> int:
        return self.source.index_of(self.sign * float(fill))

    def _mapped(self, shape: Shape, change: Callable[[np.ndarray], np.ndarray]) -> "Form":
        def changed(table: np.ndarray | None) -> np.ndarray | None:
            return None if table is None else change(table)

        return replace(
            self,
            shape=shape,
            index=change(self.index),
            weight=changed(self.weight),
            override=changed(self.override),
            scale=changed(self.scale),
            constant=changed(self.constant),
        )

    def broadcast(self, shape: Shape) -> "Form":
        # Repeating a result would mean computing it again.
        require(self.window is None or math.prod(shape) == math.prod(self.shape))
        return self._mapped(shape, lambda table: table[(None,) * (len(shape) - len(self.shape))])

    def moved(self, move: Operation) -> "Form":
        if isinstance(move, Pad):
            return self._padded(move)
        require(self.is_plain or move.output.size <= math.prod(self.shape))
        return self._mapped(move.output.shape, lambda table: tables.rearrange(table, move))

    def _padded(self, pad: Pad) -> "Form":
        require(self.is_plain)
        index = tables.spread(self.index, self.shape, [axis for axis, p in enumerate(pad.pads) if any(p)])
        widths = (*pad.pads, (0, 0), (0, 0))
        if pad.mode == "constant":
            index = np.pad(index, widths, constant_values=self.index_of(pad.value))
        else:
            index = np.pad(index, widths, pad.mode)
        return replace(self, shape=pad.output.shape, index=index)

    def filled(self, data: np.ndarray) -> "Form":
        """A constant that is concatenated with this form, as padding."""
        require(self.is_plain and (data == data.flat[0]).all())
        index = np.array(self.index_of(data.flat[0]), np.int32)
        return replace(self, shape=data.shape, index=table_of(index, data.shape))

    def negated(self) -> "Form":
        def negative(table: np.ndarray | None) -> np.ndarray | None:
            return None if table is None else -table

        return replace(
            self,
            sign=-self.sign,
            weight=self.weight if self.weight_source else negative(self.weight),
            weight_sign=-self.weight_sign if self.weight_source else 1,
            override=negative(self.override),
            constant=negative(self.constant),
            window=_OPPOSITE[self.window],
            channel=_OPPOSITE[self.channel],
        )

    def plus(self, weight: np.ndarray, addition: Operation) -> "Form":
        # Adding two constants together first would round differently.
        require(self.weight is None and self.window is None)
        weight, override = table_of(weight, self.shape), self.override
        if override is not None:
            require(np.isfinite(weight).all())
            tables.check_size(np.broadcast_shapes(override.shape, weight.shape))
            override = override + weight
        return replace(self, weight=weight, override=override, additions=frozenset([addition]))

    def plus_variable(self, other: "Form", addition: Operation) -> "Form":
        require(self.is_plain and other.is_plain and other.index.min() >= 0)
        return replace(
            self,
            weight=other.index,
            weight_source=other.source.value,
            weight_sign=other.sign,
            additions=frozenset([addition]),
        )

    def masked(self, mask: np.ndarray, value: np.ndarray) -> "Form":
        """`value` where `mask` holds."""
        require(self.window is None and self.weight_source is None and not np.isnan(value).any())
        mask = tables.collapse(table_of(mask, self.shape), range(len(self.shape)))
        value = tables.collapse(table_of(value, self.shape), range(len(self.shape)))
        # Zeros and infinities may turn out to be padding. Any other value becomes a floor.
        may_pad = value.size == 1 and value.item() in (0, math.inf, -math.inf)
        if self.is_plain and may_pad and _fits_within(mask, self.index):
            return replace(self, index=self._index_filled(mask, value.item()))
        earlier = np.float32("nan") if self.override is None else self.override
        tables.check_size(np.broadcast_shapes(mask.shape, value.shape, earlier.shape))
        return replace(self, override=np.where(mask, value, earlier))

    def _index_filled(self, mask: np.ndarray, fill: float) -> np.ndarray:
        tables.check_size(np.broadcast_shapes(mask.shape, self.index.shape))
        return np.where(mask, self.index_of(fill), self.index)

    def scaled(self, factor: np.ndarray) -> "Form":
        require(self.window and not self.channel and self.scale is None and self.constant is None)
        return replace(self, scale=table_of(factor, self.shape))

    def with_constant(self, data: np.ndarray) -> "Form":
        """One more term for the last reduction: the start of an accumulator, or a floor."""
        if (data == REDUCER_IDENTITY[self.last_reducer]).all():
            return self
        if self.constant is not None:
            data = _function(self.last_reducer)(data, self.constant[..., 0, 0])
        return replace(self, constant=table_of(data, self.shape))

    def can_skip_taps(self, window: Reducer) -> bool:
        """Whether every weight, added to the window's identity, leaves it the identity."""
        return bool((np.isfinite(self.weights) | (self.weights == REDUCER_IDENTITY[window])).all())

    def _opened(self, window: Reducer) -> "Form":
        """Start the window's reduction. An overridden term becomes a skipped tap, and a constant."""
        require(window != "sum")
        form = replace(self, window=window, override=None)
        if self.override is None:
            return form
        identity, mask = np.float32(REDUCER_IDENTITY[window]), ~np.isnan(self.override)
        form = replace(form, masks=True).with_constant(np.where(mask, self.override, identity)[..., 0, 0])
        # A mask that changes where only the index does marks the image's border, and so is padding.
        if any(
            m > w and i > 1 for m, w, i in zip(mask.shape, self.weights.shape, self.index.shape, strict=True)
        ):
            require(self.can_skip_taps(window))
            return replace(form, index=self._index_filled(mask, identity.item()))
        return replace(form, weight=np.where(mask, identity, self.weights))

    def entering(self, reducer: Reducer) -> "Form":
        """Ready for a reduction, which is the window's for as long as it can be, and then the channels'."""
        if self.window is None:
            return self._opened(reducer)
        if reducer == self.last_reducer and (self.channel or self.scale is None):
            return self
        require(self.channel is None and self.constant is None)
        return replace(self, channel=reducer)

    def reduced(self, reducer: Reducer, axes: Shape, shape: Shape) -> "Form":
        form = self.entering(reducer)
        into, count = CHANNELS if form.channel else TAPS, math.prod(self.shape[axis] for axis in axes)
        weighed = [form.weights.shape[axis] > 1 for axis in axes if self.shape[axis] > 1]
        dropped = () if len(shape) == len(self.shape) else axes
        folded = replace(form, constant=None)._mapped(
            shape, lambda table: tables.fold(table, form.full_shape, axes, into).squeeze(dropped)
        )
        if form.constant is not None:
            constants = tables.spread(form.constant, self.shape, axes)
            folded = replace(
                folded, constant=_function(reducer).reduce(constants, axes, keepdims=not dropped)
            )
        return replace(
            folded,
            channels=form.channels * (count if form.channel else 1),
            taps=form.taps * (1 if form.channel else count),
            weighs_terms=form.weighs_terms or any(weighed),
            pools_terms=form.pools_terms or not all(weighed),
        )


def _function(reducer: Reducer) -> np.ufunc:
    function = FUNCTIONS[REDUCER_FUNCTION[reducer]].reference
    assert isinstance(function, np.ufunc)
    return function


def _fits_within(table: np.ndarray, other: np.ndarray) -> bool:
    return np.broadcast_shapes(table.shape, other.shape) == other.shape


def are_alike(forms: Sequence[Form], axis: int) -> bool:
    """Whether `forms` can be concatenated along an axis of their tables."""

    def outline(form: Form) -> tuple[object, ...]:
        across = np.delete(form.full_shape, axis).tolist()
        return (form.sign, form.weight_source, form.weight_sign, form.window, form.channel, *across)

    return len(set(map(outline, forms))) == 1


def concatenate(forms: Sequence[Form], axis: int) -> Form:
    """Along an axis of the value, or along `CHANNELS` or `TAPS`."""
    require(are_alike(forms, axis))
    first, extents = forms[0], [form.full_shape[axis] for form in forms]

    def joined(parts: list[np.ndarray | None], neutral: float, share: bool = True) -> np.ndarray | None:
        if all(part is None for part in parts):
            return None
        blank = table_of(np.array(neutral, np.float32), first.shape)
        return tables.concatenate([blank if p is None else p for p in parts], extents, axis, share=share)

    *shape, channels, taps = (
        sum(extents) if a == axis % len(first.full_shape) else n for a, n in enumerate(first.full_shape)
    )
    # Weights from different additions are different weights, even if they are equal.
    one_addition = all(form.additions == first.additions for form in forms)
    return replace(
        first,
        shape=tuple(shape),
        channels=channels,
        taps=taps,
        index=tables.concatenate([form.index for form in forms], extents, axis, share=True),
        weight=joined([form.weight for form in forms], 0, share=one_addition),
        override=joined([form.override for form in forms], math.nan),
        scale=joined([form.scale for form in forms], 1),
        constant=joined(
            [form.constant for form in forms], REDUCER_IDENTITY[first.last_reducer] if first.window else 0
        ),
        additions=frozenset().union(*(form.additions for form in forms)),
        masks=any(form.masks for form in forms),
        weighs_terms=any(form.weighs_terms for form in forms),
        pools_terms=any(form.pools_terms for form in forms),
    )


def combine(forms: Sequence[Form]) -> Form:
    """The elementwise reduction of forms that have entered it."""
    axis = CHANNELS if forms[0].channel else TAPS
    combined = concatenate([replace(form, constant=None) for form in forms], axis)
    for form in forms:
        if form.constant is not None:
            combined = combined.with_constant(form.constant[..., 0, 0])
    return replace(combined, weighs_terms=combined.weighs_terms or combined.weights.shape[axis] > 1)
