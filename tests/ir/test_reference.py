import numpy as np
import pytest

from tests.random_layers import random_conv, random_matmul, side_by_side
from tropc.ir.reference import run_graph
from tropc.pipeline import load_graph


@pytest.mark.parametrize("draw", [random_conv, random_matmul])
def test_the_reference_agrees_with_the_formulas(save, draw):
    random = np.random.default_rng(0)
    cases = [draw(random) for _ in range(40)]
    inputs = [array for case in cases for name, array in case.operands.items() if name in case.fed]
    for case, got in zip(cases, run_graph(load_graph(save(side_by_side(cases))), inputs), strict=True):
        np.testing.assert_allclose(got, case.expected({}), rtol=1e-5, atol=2e-5, err_msg=str(case))
