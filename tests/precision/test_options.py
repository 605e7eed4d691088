"""What `--precision` and `--mul-free` refuse, and what they say then."""

import numpy as np
import pytest

import tropc
from tests import models
from tests.models import normal, parse

SAMPLES = normal(4, 3, 32, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "--calibrate SAMPLES.*--input-range LO:HI"),
        ({"precision": "int16", "input_range": "1:0"}, "the lesser first"),
        ({"precision": "int16", "input_range": "0:inf"}, "two finite numbers"),
        ({"precision": "int16", "input_range": "-1e308:1e308"}, "two finite numbers"),
        ({"precision": "int16", "input_range": "0,1"}, "such as 0:1"),
        ({"precision": "int16", "input_range": 1}, "such as 0:1"),
        ({"precision": "int16", "input_range": "0:1", "calibrate": SAMPLES}, "Leave one out"),
        ({"input_range": "0:1"}, "no effect at fp32"),
        ({"precision": "int16", "calibrate": SAMPLES[:, :2]}, r"the model takes \[1, 3, 32, 32\]"),
        ({"precision": "int16", "calibrate": SAMPLES * np.inf}, "Give finite ones"),
        ({"precision": "int16", "calibrate": {"image": SAMPLES}}, r"inputs are \['x'\]"),
        ({"precision": "int16", "calibrate": "absent.npy"}, "cannot read absent.npy"),
    ],
)
def test_bad_options_are_refused(build, options, message):
    with pytest.raises(tropc.TropcError, match=message):
        build(models.paper_network(), **options)


@pytest.mark.parametrize(
    ("node", "options", "message"),
    [
        ("MatMul (x, x)", {"mul_free": True}, "only known at run time"),
        ("MatMul (x, x)", {"mul_free": True, "precision": "int8", "input_range": "0:1"}, "at run time"),
        ("ReduceProd (x)", {"mul_free": True}, "--mul-free"),
        ("MatMul (x, holed)", {"mul_free": True}, "not all finite"),
        ("Reciprocal (x)", {"precision": "int16", "input_range": "-1:1"}, "Give --calibrate"),
        ("Floor (x)", {"precision": "int16", "input_range": "-1:1"}, "'floor'"),
        (
            'ai.tropc.TropicalMatMul <reduce="max"> (x, holed)',
            {"precision": "int16", "input_range": "0:1"},
            "infinite",
        ),
    ],
)
def test_the_node_that_is_in_the_way_is_named(build, node, options, message):
    holed = normal(4, 4)
    holed[:, 1] = -np.inf
    model = parse(f"g (float[4,4] x) => (float[?,?] y) {{ [culprit] y = {node} }}", holed=holed)
    with pytest.raises(tropc.TropcError, match=rf"'culprit'.*{message}|{message}.*'culprit'"):
        build(model, **options)


def test_ranges_too_wide_to_be_of_use_are_refused(build):
    nodes = " ".join(f"v{n + 1} = MatMul (v{n}, w)" for n in range(12))
    model = parse(f"g (float[1,64] v0) => (float[1,64] v12) {{ {nodes} }}", w=normal(64, 64) / 8)
    with pytest.raises(tropc.TropcError, match=r"would be off by .* Give --calibrate"):
        build(model, precision="int16", input_range="-1:1")
    build(model, precision="int16", calibrate=normal(16, 64))


@pytest.mark.parametrize("input_range", ["0.2:0.8", "300:400", "-1:0.5"])
def test_a_range_that_makes_an_integer_input_constant_is_refused(build, input_range):
    model = parse("g (uint8[4] x) => (float[4] y) { y = Cast <to=1> (x) }")
    with pytest.raises(tropc.TropcError, match="fewer than two values of input 'x', which is uint8"):
        build(model, precision="int16", input_range=input_range)
