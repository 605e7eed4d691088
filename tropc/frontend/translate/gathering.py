"""Operators that pick elements by index."""

import math
from collections.abc import Sequence

import numpy as np

from tropc.frontend.node import Attribute, Node, operator
from tropc.ir.operations import Value


def _from_start(node: Node, x: Value, axis: int, indices: np.ndarray) -> np.ndarray:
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
        indices = node.array(_from_start(node, x, axis, indices.data), np.int64)
    elif not x.shape[axis]:
        node.refuse(f"axis {axis} of {list(x.shape)} is empty")
    return node.gather(x, indices, axis)


@operator("GatherElements", constants=("indices",), axis=Attribute.INT)
def gather_elements(node: Node) -> Value:
    x, indices = node.tensor(0, least_rank=1), _constant_indices(node)
    axis = node.axis(x)
    if indices.ndim != len(x.shape) or (np.delete(indices.shape, axis) > np.delete(x.shape, axis)).any():
        node.refuse(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    indices = _from_start(node, x, axis, indices)
    # Leading axes that are all indexed alike, such as the batch, stay out of the table.
    first = 0
    while first < axis and 0 < len(indices) == x.shape[first] and (indices == indices[0]).all():
        first, indices = first + 1, indices[0]
    coordinates: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis - first] = indices
    return _pick(node, x, first, coordinates)


@operator("GatherND", constants=("indices",), batch_dims=Attribute.INT)
def gather_nd(node: Node) -> Value:
    x, indices, shared = node.tensor(0), _constant_indices(node), node.attribute("batch_dims", 0)
    fits = 0 <= shared < indices.ndim and indices.shape[:shared] == x.shape[:shared]
    if not fits or not 0 < indices.shape[-1] <= len(x.shape) - shared:
        node.refuse(f"indices of shape {list(indices.shape)} do not fit {list(x.shape)}")
    given = [
        _from_start(node, x, axis, each) for axis, each in enumerate(np.moveaxis(indices, -1, 0), shared)
    ]
    return _pick(node, x, 0, [*np.indices(indices.shape[:-1], sparse=True)[:shared], *given])
