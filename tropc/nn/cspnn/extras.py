"""Libraries that only the classifier and the picture need."""

from importlib import import_module
from types import ModuleType

from tropc.errors import TropcError


def optional_module(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise TropcError(
            f"this needs the `cspnn` extra ({error}); in tropc's checkout, pip install '.[cspnn]'"
        ) from error
