import subprocess
from pathlib import Path

import tropc
from tests.backends.test_c_api import STRICT
from tests.conftest import require

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_c_and_cpp_examples_build_with_cmake_and_read_their_digits(tmp_path):
    bundle, build = tmp_path / "a folder" / "digits", tmp_path / "build"
    tropc.compile(EXAMPLES / "digits.onnx", output=bundle)
    flags = [f"-DCMAKE_{language}_FLAGS={' '.join(STRICT)}" for language in ("C", "CXX")]
    subprocess.run(
        [require("cmake"), "-S", EXAMPLES / "embedding", "-B", build, f"-DBUNDLE={bundle}", *flags],
        check=True,
    )
    subprocess.run(["cmake", "--build", build], check=True)
    described, *read = subprocess.check_output([build / "classify"], text=True).splitlines()
    assert described == "input: 1 1 8 8"
    assert read == [f"drawing {number} is a {digit}" for number, digit in enumerate([0, 1, 7, 6])]
    counted = subprocess.check_output([build / "batch"], text=True).splitlines()
    assert counted == [f"250 images show a {digit}" for digit in (0, 1, 6, 7)]
