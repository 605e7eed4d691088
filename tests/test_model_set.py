"""The model set's reference results are the models' own, and its comparison can fail."""

import numpy as np
import onnx
import pytest

from tests import model_set
from tropc.frontend.oracle import Oracle


@pytest.mark.parametrize("case", model_set.CASES, ids=str)
def test_the_reference_results_are_near_onnxruntimes(case):
    (want,) = Oracle(onnx.load(case.file)).run({"x": case.input}, non_finite=False)
    share = 0.05 if case.precision == "int8" else 0.005 if case.mul_free else 1e-6
    np.testing.assert_allclose(case.expected, want, rtol=0, atol=share * np.abs(want).max())
    case.check(case.expected.tobytes())
    with pytest.raises(AssertionError):
        case.check(case.expected * np.float32(1.0001))
