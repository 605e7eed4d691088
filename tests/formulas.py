"""The tropical operators as plain NumPy: the oracle that everything else is compared with.

Written to be checked by eye, not to be fast. It must import nothing of tropc.
"""

import numpy as np

REDUCTIONS = {"min": np.minimum, "max": np.maximum, "sum": np.add}
IDENTITIES = {"min": np.inf, "max": -np.inf}


@np.errstate(invalid="ignore", over="ignore")
def tropical_conv(
    x, w, b=None, s=None, *, window, channel, strides=None, dilations=None, pads=None, group=1, pad_value=None
):
    """Y[n,o,p] = B[o] + CHANNEL_c(S[o,c] * WINDOW_t(X[n, c, p*stride + t*dilation - pad] + W[o,c,t])).

    `pads` lists every axis's start, then every axis's end. A tap is skipped if its weight is the
    window's identity, or if it falls on padding and there is no `pad_value`.
    """
    rank = x.ndim - 2
    strides = strides or [1] * rank
    dilations = dilations or [1] * rank
    pads = pads or [0] * (2 * rank)
    outputs, channels, *kernel = w.shape
    assert x.shape[1] == channels * group and outputs % group == 0 and len(kernel) == rank
    identity = IDENTITIES[window]

    margins = list(zip(pads[:rank], pads[rank:], strict=True))
    padded = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=0 if pad_value is None else pad_value)
    counted = np.pad(np.ones(x.shape[2:], bool), margins, constant_values=pad_value is not None)
    size = [
        (n - (k - 1) * dilation - 1) // stride + 1
        for n, k, stride, dilation in zip(counted.shape, kernel, strides, dilations, strict=True)
    ]

    y = np.empty((len(x), outputs, *size), x.dtype)
    per_channel = (channels,) + (1,) * rank
    for o in range(outputs):
        first = o // (outputs // group) * channels
        inputs = padded[:, first : first + channels]
        windows = np.full((len(x), channels, *size), identity, x.dtype)
        for tap in np.ndindex(*kernel):
            positions = np.ix_(
                *(np.arange(size[a]) * strides[a] + tap[a] * dilations[a] for a in range(rank))
            )
            weights = w[o, :, *tap].reshape(per_channel)
            skipped = (weights == identity) | ~counted[positions]
            terms = np.where(skipped, identity, inputs[:, :, *positions] + weights)
            windows = REDUCTIONS[window](windows, terms)
        if s is not None:
            windows = s[o].reshape(per_channel) * windows
        y[:, o] = REDUCTIONS[channel].reduce(windows, axis=1)
        if b is not None:
            y[:, o] += b[o]
    return y


@np.errstate(invalid="ignore", over="ignore")
def tropical_matmul(a, b, reduce):
    """Y[..., i, j] = REDUCE_k(A[..., i, k] + B[..., k, j]), with the shape rules of `numpy.matmul`."""
    rows = a[None, :] if a.ndim == 1 else a
    columns = b[:, None] if b.ndim == 1 else b
    assert rows.shape[-1] == columns.shape[-2]
    sums = rows[..., :, :, None] + columns[..., None, :, :]
    y = REDUCTIONS[reduce].reduce(sums, axis=-2, initial=IDENTITIES[reduce])
    return y.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))


@np.errstate(invalid="ignore", over="ignore")
def cspnn_matrix(weights, semiring="linear"):
    """[Ny, Nx, My, Mx], in float64: the product, or sum, over m of Wm[q, j, l, u, v] along each path."""
    p, g = (np.array([w.shape[axis : axis + 2] for w in weights]) for axis in (6, 8))
    coordinates = np.indices([*p.prod(0), *g.prod(0)])
    u, v = np.moveaxis(coordinates[:2], 0, -1), np.moveaxis(coordinates[2:], 0, -1)
    factors = []
    for m, w in enumerate(weights):
        plane = v // g[: m + 1].prod(0) * (w.shape[:2] != (1, 1))
        above, below = u // p[: m + 1].prod(0), v % g[:m].prod(0)
        digits = u // p[:m].prod(0) % p[m], v // g[:m].prod(0) % g[m]
        index = np.moveaxis(np.concatenate([plane, above, below, *digits], -1), -1, 0)
        factors.append(np.asarray(w, float)[tuple(index)])
    return np.prod(factors, 0) if semiring == "linear" else np.sum(factors, 0)


@np.errstate(invalid="ignore", over="ignore")
def cspnn(x, weights, semiring="linear"):
    """Y[V] = sum over U of X[U] * matrix[U, V], or the max or min of X[U] + matrix[U, V]."""
    x, matrix = x[..., None, None], cspnn_matrix(weights, semiring)
    if semiring == "linear":
        return (x * matrix).sum((-4, -3))
    return REDUCTIONS[semiring].reduce(x + matrix, (-4, -3))
