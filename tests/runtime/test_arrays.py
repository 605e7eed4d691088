import zipfile

import numpy as np
import pytest

from tropc import TropcError
from tropc.runtime.arrays import check_output_path, write_outputs


def test_only_an_empty_file_or_an_earlier_result_is_replaced(tmp_path):
    (path := tmp_path / "out.npz").touch()
    for value in (1, 2):
        write_outputs(path, {"y": np.array(value)})
    assert np.load(path)["y"] == 2

    damaged = path.read_bytes().replace(zipfile.stringCentralDir, b"????")
    for content in (b"notes", damaged):
        path.write_bytes(content)
        with pytest.raises(TropcError, match="tropc did not write it"):
            write_outputs(path, {})
        assert path.read_bytes() == content


@pytest.mark.parametrize(("name", "message"), [("absent/out.npz", "no folder"), ("x" * 300, "too long")])
def test_a_place_that_cannot_be_written_is_refused_beforehand(tmp_path, name, message):
    with pytest.raises(TropcError, match=message):
        check_output_path(tmp_path / name)
