"""Files that released versions wrote. They stand for what users keep, so never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tropc
from tropc.nn import CSPNN
from tropc.runtime import load, manifest

STORED = Path(__file__).with_name("stored")
IMAGE = np.arange(16, dtype=np.float32).reshape(1, 4, 4)
TRANSFORMED = [[[61, 35, 12, 91], [24, -182, -175, -51], [-67, -123, -51, -7], [-44, 100, 32, 141]]]


def check_product(bundle):
    """Each is x max-plus [[0, 10], [1, -10]]."""
    assert load(bundle)(np.float32([[5, 2], [-30, 0]])).tolist() == [[5, 15], [1, -10]]


@pytest.mark.parametrize("bundle", ["bundle-format-1", "bundle-format-1-int8", "bundle-format-1-cuda"])
def test_a_bundle_of_format_1_still_runs(bundle):
    check_product(STORED / bundle)


def test_a_field_from_a_later_compiler_is_ignored(tmp_path):
    bundle = shutil.copytree(STORED / "bundle-format-1", tmp_path / "net")
    fields = manifest.read_manifest_fields(bundle) | {"later": 1}
    del fields["checksum"]
    (bundle / "manifest.json").write_text(json.dumps(fields | {"checksum": manifest._checksum(fields)}))
    check_product(bundle)


def test_a_cspnn_file_of_version_1_still_compiles(tmp_path):
    tropc.compile(STORED / "cspnn.onnx", output=tmp_path / "net")
    assert load(tmp_path / "net")(IMAGE).tolist() == TRANSFORMED


def test_a_cspnn_state_dict_still_loads():
    layer = CSPNN(4, 4)
    layer.load_state_dict(torch.load(STORED / "cspnn-state.pt"))
    assert layer(torch.from_numpy(IMAGE)).tolist() == TRANSFORMED
