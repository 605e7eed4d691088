"""The options of `compile` that concern tuning. They are checked before anything slow is done."""

import os
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from tropc.backends.targets import GpuTarget, Target
from tropc.errors import TropcError
from tropc.tuning.device import require_timeable
from tropc.tuning.file import SUFFIX, check_writable

DEFAULT_SECONDS, _MOST_SECONDS = 60, 86_400


def tuning_file(
    model: str | PathLike[str], tuning: str | PathLike[str] | None, *, tune: bool, no_tuning: bool
) -> Path | None:
    """The file that a compile reads, or with `tune` also writes."""
    if tuning is not None and not isinstance(tuning, str | PathLike):
        raise TropcError(f"--tuning takes the path of a file, not {tuning!r}")
    if no_tuning:
        if tune or tuning is not None:
            raise TropcError(f"--no-tuning contradicts {'--tune' if tune else '--tuning'}. Leave one out.")
        return None
    if tuning is not None:
        return Path(tuning)
    beside = Path(model).parent / (Path(model).stem + SUFFIX)
    return beside if tune or os.path.lexists(beside) else None


@dataclass(frozen=True)
class Measuring:
    path: Path
    target: Target
    device: str
    seconds: float


def checked_measuring(
    path: Path | None, target: Target | GpuTarget, tune: bool, device: str | None, seconds: float | None
) -> Measuring | None:
    """None without `tune`."""
    if not tune and (device is not None or seconds is not None):
        option = "--tune-seconds" if device is None else "--device"
        raise TropcError(f"{option} applies only with --tune. Add that, or leave {option} out.")
    if not (tune and path):
        return None
    seconds, device = DEFAULT_SECONDS if seconds is None else seconds, "local" if device is None else device
    if not isinstance(seconds, int | float) or not 0 < seconds <= _MOST_SECONDS:
        raise TropcError(f"--tune-seconds must be above 0 and at most {_MOST_SECONDS:,}, not {seconds!r}")
    target = require_timeable(target, device)
    check_writable(path)
    return Measuring(path, target, device, seconds)
