import pytest

from tests.conftest import require
from tools import firmware
from tropc.runtime.manifest import read_manifest


@pytest.fixture
def on_board():
    """Run a bundle in firmware under QEMU, which must keep within the manifest's stack."""
    for program in firmware.PROGRAMS:
        require(program)

    def on_board(bundle, core, *inputs, options=(), status=0):
        run = firmware.run(bundle, core, inputs, options)
        assert run.status == status
        assert 0 < run.stack_bytes <= read_manifest(bundle).footprint["stack_bytes"]
        return run

    return on_board
