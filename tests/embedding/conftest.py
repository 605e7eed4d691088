import shutil

import onnx
import pytest

import tropc
from tests.embedding.programs import fine_grained, varied_model
from tropc import compiler


@pytest.fixture(scope="session")
def varied(tmp_path_factory):
    """`varied_model`, finely shared, by target. Its folder also keeps the glue's source and the objects."""
    folder = tmp_path_factory.mktemp("varied")
    onnx.save(varied_model(), folder / "net.onnx")

    class Bundles(dict):
        def __missing__(self, target):
            with fine_grained(), pytest.MonkeyPatch.context() as patch:
                patch.setattr(compiler, "publish", lambda built, _, bundle: shutil.copytree(built, bundle))
                tropc.compile(folder / "net.onnx", target, output=folder / target)
            return self.setdefault(target, folder / target)

    return Bundles()
