"""Files that released versions wrote. They stand for what users keep, so never regenerate them."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import tropc
from tests.backends.test_c_api import STRICT
from tests.conftest import require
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


def test_a_released_header_and_a_new_one_share_a_program_in_either_order(tmp_path):
    tropc.compile(STORED / "cspnn.onnx", name="other", output=tmp_path)
    body = """int both(net_context *a, other_context *b) {
        tropc_status status = net_invoke(a, 1, 0, 0);
        return status == TROPC_NO_DRIVER || other_set_parallel_for(b, 0, 0) == TROPC_NAN_INPUT;
    }"""
    for language, standard in (("c", "c99"), ("c++", "c++11")):
        for first, second in (("net", "other"), ("other", "net")):
            command = [require("cc"), "-x", language, f"-std={standard}", *STRICT, "-fsyntax-only"]
            includes = ["-I", tmp_path, "-I", STORED / "bundle-format-1-cuda"]
            source = f'#include "{first}.h"\n#include "{second}.h"\n{body}\n'
            subprocess.run([*command, *includes, "-"], input=source, text=True, check=True)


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
