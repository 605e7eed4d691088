import numpy as np
import pytest

from tropc.ir.view import View


@pytest.mark.parametrize("seed", range(20))
def test_reshape_needs_a_copy_exactly_when_numpy_does(seed):
    random, memory = np.random.default_rng(seed), np.arange(720, dtype=np.float32)
    for _ in range(50):
        view = View.of(memory.reshape(2, 1, 6, 3, 20)).narrow(4, 1, 4, step=random.choice([1, 5]))
        view = view.permute(random.choice([range(5), random.permutation(5)]))
        factors = random.permutation([1, 2, 2, 2, 2, 3, 3])
        shape = [int(part.prod()) for part in np.array_split(factors, random.integers(1, 6))]
        want, got = view.select(memory).reshape(shape), view.reshape(shape)
        assert (got is not None) == np.shares_memory(want, memory)
        if got:
            np.testing.assert_array_equal(got.select(memory), want, strict=True)
