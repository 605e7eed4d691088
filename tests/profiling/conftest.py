from pathlib import Path

import onnx
import pytest

import tropc
from tests.models import normal, parse

HOSTILE = ['=HYPERLINK("x");@b', "<script>alert(1)</script>&amp;", "[red]\x1b[2J\u202e"]


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """An ARM bundle whose folder and layers have names that a spreadsheet, browser or terminal would obey."""
    folder = tmp_path_factory.mktemp("hostile")
    model = parse(
        """m (float[2,4] x) => (float y, float[2,4] same) {
            a = ai.tropc.TropicalMatMul <reduce="max"> (x, w)  b = MatMul (a, w)
            y = ReduceMax (b)  same = Identity (x)
        }""",
        w=normal(4, 4),
    )
    for node, name in zip(model.graph.node, HOSTILE, strict=False):
        node.name = name
    onnx.save(model, folder / "m.onnx")
    tropc.compile(folder / "m.onnx", "arm", output=folder / "<b>'\"")
    return folder / "<b>'\""


@pytest.fixture(scope="session")
def released():
    return Path(__file__).parents[1] / "runtime/stored/bundle-format-1"
