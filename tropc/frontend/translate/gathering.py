"""Operators that pick or replace elements by index."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tropc.frontend.node import INDEX_BYTES, Attribute, Node, operator
from tropc.frontend.translate.formulas import X, Y, add
from tropc.ir.operations import Value

_NO_REDUCTION = "`reduction` is `none`"
_STEPS_PER_INDEX = 16  # to check it, and to look for even spacing


def _from_start(node: Node, x: Value, axis: int, indices: np.ndarray) -> np.ndarray:
    node.spend(steps=_STEPS_PER_INDEX * indices.size)
    extent = x.shape[axis]
    outside = indices[(indices < -extent) | (indices >= extent)]
    if outside.size:
        node.refuse(f"index {outside[0]} is outside axis {axis} of {list(x.shape)}")
    return np.where(indices < 0, indices + extent, indices).astype(np.int64)


def _constant_indices(node: Node) -> np.ndarray:
    indices = node.tensor(1, least_rank=1)
    if indices.data is None:
        node.refuse(f"input {indices.name!r} (indices) must be a constant")
    return indices.data


def _pick(node: Node, x: Value, first: int, coordinates: Sequence[np.ndarray]) -> Value:
    """Index consecutive axes of `x` together, from `first` on."""
    indexed = x.shape[first : first + len(coordinates)]
    merged = node.reshape(x, [*x.shape[:first], math.prod(indexed), *x.shape[first + len(indexed) :]])
    return node.gather(merged, node.array(np.ravel_multi_index(coordinates, indexed), np.int64), first)


@operator("Gather", axis=Attribute.INT)
def gather(node: Node) -> Value:
    x, indices = node.tensors()
    axis = node.axis(x)
    if indices.data is not None:
        positions = _from_start(node, x, axis, indices.data)
        # Exports of `as_strided` take everything in order, and may do so across a symbolic batch.
        if len(x.shape) == 1 and positions.size == x.size and (positions.ravel() == np.arange(x.size)).all():
            return node.reshape(x, indices.shape)
        indices = node.array(positions, np.int64)
    elif not x.shape[axis]:
        node.refuse(f"axis {axis} of {list(x.shape)} is empty")
    return node.gather(x, indices, axis)


def _element_indices(node: Node, x: Value) -> np.ndarray:
    indices, axis = _constant_indices(node), node.axis(x)
    if indices.ndim != len(x.shape) or (np.delete(indices.shape, axis) > np.delete(x.shape, axis)).any():
        node.refuse(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    return _from_start(node, x, axis, indices)


def _element_coordinates(indices: np.ndarray, axis: int) -> list[np.ndarray]:
    own: Sequence[np.ndarray] = np.indices(indices.shape, sparse=True)
    return [*own[:axis], indices, *own[axis + 1 :]]


def _check_tuples(node: Node, x: Value, shape: Sequence[int], shared: int) -> None:
    """The last axis of the indices holds coordinates, after `shared` axes in common with `x`."""
    fits = 0 <= shared < len(shape) and shape[:shared] == x.shape[:shared]
    if not fits or not 0 < shape[-1] <= len(x.shape) - shared:
        node.refuse(f"indices of shape {list(shape)} do not fit {list(x.shape)}")


def _tuple_coordinates(node: Node, x: Value, shared: int) -> list[np.ndarray]:
    indices = _constant_indices(node)
    _check_tuples(node, x, indices.shape, shared)
    given = [
        _from_start(node, x, axis, each) for axis, each in enumerate(np.moveaxis(indices, -1, 0), shared)
    ]
    return [*np.indices(indices.shape[:-1], sparse=True)[:shared], *given]


@operator("GatherElements", constants=("indices",), axis=Attribute.INT)
def gather_elements(node: Node) -> Value:
    x = node.tensor(0, least_rank=1)
    indices, axis, first = _element_indices(node, x), node.axis(x), 0
    # Leading axes that are all indexed alike, such as the batch, stay out of the table.
    while first < axis and 0 < len(indices) == x.shape[first] and (indices == indices[0]).all():
        first, indices = first + 1, indices[0]
    return _pick(node, x, first, _element_coordinates(indices, axis - first))


def _pick_at_run_time(node: Node, x: Value, tuples: Value, shared: int) -> Value:
    """Each coordinate is looked up in a table of offsets, which checks it and needs no multiply."""
    _check_tuples(node, x, tuples.shape, shared)
    *picks, depth = tuples.shape
    indexed, rest = x.shape[: shared + depth], x.shape[shared + depth :]
    if 0 in indexed:
        node.refuse(f"an indexed axis of {list(x.shape)} is empty")

    def offsets(axis: int) -> Value:
        if axis < shared:
            coordinates = node.array(np.indices(picks, sparse=True)[axis], np.int64)
        else:
            coordinates = node.gather(tuples, node.array(axis - shared, np.int64), len(picks))
        node.spend(memory=INDEX_BYTES * indexed[axis])
        table = np.arange(indexed[axis]) * math.prod(indexed[axis + 1 :])
        return node.gather(node.array(table, np.int32), coordinates, 0)

    places = reduce(partial(node.elementwise, add(X, Y)), map(offsets, range(len(indexed))))
    return node.gather(node.reshape(x, [math.prod(indexed), *rest]), places, 0)


@operator("GatherND", batch_dims=Attribute.INT)
def gather_nd(node: Node) -> Value:
    x, indices, shared = node.tensor(0), node.tensor(1, least_rank=1), node.attribute("batch_dims", 0)
    if indices.data is None:
        return _pick_at_run_time(node, x, indices, shared)
    return _pick(node, x, 0, _tuple_coordinates(node, x, shared))


def _overwrite(node: Node, x: Value, coordinates: Sequence[np.ndarray], updates: Value) -> Value:
    """`x[coordinates] = updates`, as a gather from both."""
    node.choice("reduction", ("none",), "none")
    indexed, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    places, count = np.ravel_multi_index(coordinates, indexed), math.prod(indexed)
    if updates.shape != (*places.shape, *rest):
        node.refuse(f"updates of shape {list(updates.shape)} do not fit the indices")
    node.check_size(x.shape)
    node.spend(memory=INDEX_BYTES * x.size)
    sources = np.arange(count)
    sources[places.ravel()] = count + np.arange(places.size)
    both = node.concat([node.reshape(x, [count, *rest]), node.reshape(updates, [places.size, *rest])], 0)
    return node.gather(both, node.array(sources.reshape(indexed), np.int64), 0)


@operator(
    "ScatterElements",
    constants=("indices",),
    limits=_NO_REDUCTION,
    axis=Attribute.INT,
    reduction=Attribute.STRING,
)
def scatter_elements(node: Node) -> Value:
    x = node.tensor(0, least_rank=1)
    return _overwrite(node, x, _element_coordinates(_element_indices(node, x), node.axis(x)), node.tensor(2))


@operator("ScatterND", constants=("indices",), limits=_NO_REDUCTION, reduction=Attribute.STRING)
def scatter_nd(node: Node) -> Value:
    return _overwrite(node, node.tensor(0), _tuple_coordinates(node, node.tensor(0), 0), node.tensor(2))
