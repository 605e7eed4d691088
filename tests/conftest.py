import os
import shutil
from itertools import count
from pathlib import Path

import onnx
import pytest

import tropc
from tests import models

REFERENCE = Path(__file__).parents[2] / "shared"


def _cannot_run(reason):
    """A test skips, except in CI, where it must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(program):
    return shutil.which(program) or _cannot_run(f"{program} is not installed; see .ci/run")


def reference_file(name):
    """A model or data set from the folder of reference material beside the checkout."""
    return REFERENCE / name if (REFERENCE / name).exists() else _cannot_run(f"../shared/{name} is absent")


@pytest.fixture(scope="session", autouse=True)
def kernel_folder(tmp_path_factory):
    """Training kernels go to a folder that lasts for one run, and that its workers share."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "TROPC_CACHE_DIR", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels")
        )
        yield


@pytest.fixture
def save(tmp_path):
    numbers = count()

    def save(model, name=None):
        path = tmp_path / (name or f"model{next(numbers)}.onnx")
        onnx.save(model, path)
        return path

    return save


@pytest.fixture
def build(save):
    """Compile a model, and return the bundle's folder."""

    def build(model, target="native", **options):
        path = save(model)
        tropc.compile(path, target, output=path.with_suffix(""), **{"name": "net"} | options)
        return path.with_suffix("")

    return build


@pytest.fixture(scope="session")
def tropical_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "net.onnx"
    onnx.save(models.tropical_network(batch="N"), path)
    return path


@pytest.fixture(scope="session")
def bundles(tropical_file):
    """The tropical-only network, compiled once for each target that is asked for. Do not change them."""

    class Bundles(dict):
        def __missing__(self, target):
            self[target] = tropical_file.parent / target
            tropc.compile(tropical_file, target, output=self[target])
            return self[target]

    return Bundles()


@pytest.fixture
def bundle_copy(bundles, tmp_path):
    return lambda target="native": shutil.copytree(bundles[target], tmp_path / f"copy-{target}")
