import pytest

import tropc
from tests.model_set import MIXED_INT8
from tests.runtime.devices.test_runner import A7, A53, PHONE


@pytest.mark.parametrize(("target", "cpu"), [("arm", A53), ("armv7", A7), ("armv7", ("aarch64", *A7[1:]))])
def test_the_add_max_limit_runs_on_the_device_in_the_bundles_architecture(adb, board, target, cpu):
    """The last is a 32-bit system under a 64-bit kernel, as on many a Raspberry Pi."""
    board.emulate(*cpu)
    bundle = MIXED_INT8.bundle(target)
    (profile,) = tropc.profile(bundle, device=PHONE, seconds=0.01, instructions=False)["bundles"]
    (tropical,) = (layer for layer in profile["layers"] if layer["limit_share"])
    assert (tropical["name"], list(profile["limit_pairs_per_second"])) == (
        "tropical",
        list(tropical["pairs"]),
    )
