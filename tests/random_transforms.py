"""CSPNN weights with random radices, and models of bare nodes."""

import numpy as np

from tests.models import parse

SEMIRINGS = ("linear", "max", "min")


def random_radices(random, most_points=400):
    """The input's and the output's, with radices of 1 and primes among them."""
    while True:
        radices = random.choice([1, 2, 2, 3, 3, 4, 5, 7], (2, random.integers(1, 5), 2))
        if radices.prod((1, 2)).max() <= most_points:
            return [list(map(tuple, side)) for side in radices.tolist()]


def random_weights(random, inputs, outputs, planes):
    p, g = np.array(inputs), np.array(outputs)
    shapes = (
        (*(g[m + 1 :].prod(0) if planes else (1, 1)), *p[m + 1 :].prod(0), *g[:m].prod(0), *p[m], *g[m])
        for m in range(len(p))
    )
    return [random.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def input_size(weights):
    return np.prod([w.shape[6:8] for w in weights], 0).tolist()


def transform_model(weights, semiring="linear", batch=1, then="y = Identity (t)", inputs="", **constants):
    """The transform's result is `t`, from which `then` computes `y`."""
    named = {f"w{m}": w for m, w in enumerate(weights)}
    height, width = input_size(weights)
    return parse(
        f"""m (float[{batch},{height},{width}] x{inputs}) => (y) {{
            [layer] t = ai.tropc.CSPNN <semiring="{semiring}"> (x, {", ".join(named)})
            {then}
        }}""",
        **named,
        **constants,
    )
