import pytest

from tropc.backends.targets import NEON
from tropc.pipeline import load_graph
from tropc.tuning.subject import Subject


@pytest.fixture(scope="session")
def subject(tropical_file):
    return Subject(load_graph(tropical_file), NEON.unit)
