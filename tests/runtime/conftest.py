import pytest

from tests.runtime import cuda_bundles


@pytest.fixture(scope="session")
def chain(tmp_path_factory):
    """With every default image. Do not change it."""
    return cuda_bundles.chain(tmp_path_factory.mktemp("chain"), cpu="default")


@pytest.fixture(scope="session")
def gather(tmp_path_factory):
    return cuda_bundles.gather(tmp_path_factory.mktemp("gather"))
