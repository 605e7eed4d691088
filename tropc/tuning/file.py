"""The tuning file. docs/tuning.md describes the format, which every later release must read.

It is handled as plain JSON, so that whatever this release does not understand is written back unchanged.
"""

import json
import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tropc.errors import TropcError
from tropc.files import exclusive, replacing
from tropc.ir.choice import Plan, TileShape
from tropc.tuning.keys import Key, as_key

FORMAT, FORMAT_VERSION = "tropc-tuning", 1
SUFFIX = ".tropc-tuning.json"
_MOST_BYTES = 16 << 20
_REMEDY = "Restore it, move it away, name another with --tuning, or give --no-tuning."

Json = dict[str, Any]


@dataclass(frozen=True)
class Setting:
    """What a section was compiled for, and which `processor` it was measured on."""

    target: str
    cpu: str | None
    precision: str
    instruction_set: str
    processor: str

    @classmethod
    def of(cls, section: Json) -> "Setting":
        return cls(*(section[name] for name in cls.__annotations__))


def _is_section(section: Any) -> bool:
    return (
        isinstance(section, dict)
        and all(isinstance(section.get(name), str) for name in Setting.__annotations__.keys() - {"cpu"})
        and isinstance(section.get("cpu", 0), str | None)
        and isinstance(section.get("layers"), list)
        and all(isinstance(each, dict) and isinstance(each.get("layer"), dict) for each in section["layers"])
    )


def _number(text: str) -> float:
    """Some JSON tools write 3 as 3.0, which must still match a layer."""
    number = float(text)
    return int(number) if number.is_integer() else number


def read_tuning(path: Path) -> Json:
    try:
        if path.exists() and (not path.is_file() or path.stat().st_size > _MOST_BYTES):
            raise TropcError(f"{path} is not a tuning file. {_REMEDY}")
        content = json.loads(path.read_bytes(), parse_float=_number)
    except OSError as error:
        raise TropcError(
            f"cannot read the tuning file {path}: {error.strerror}. Check the path, or make one with --tune."
        ) from error
    except (ValueError, RecursionError) as error:
        raise TropcError(
            f"{path} is damaged or not a tuning file: it is not JSON ({error}). {_REMEDY}"
        ) from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise TropcError(f"{path} is not a tuning file. {_REMEDY}")
    version, sections = content.get("format_version"), content.get("tunings")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TropcError(
            f"{path} has format version {version}, and this tropc reads {FORMAT_VERSION}. "
            "Upgrade tropc, or give --no-tuning."
        )
    if version != FORMAT_VERSION or not isinstance(sections, list) or not all(map(_is_section, sections)):
        raise TropcError(f"the tuning file {path} is damaged: fields are missing or malformed. {_REMEDY}")
    return content


def _plan(fields: Any) -> Plan | None:
    try:
        plan = Plan(**fields | {"tile": TileShape(**fields["tile"]) if fields.get("tile") else None})
        hash(plan)
    except (TypeError, AttributeError):
        return None
    counts = (plan.tile.rows, plan.tile.vectors) if plan.tile else ()
    return plan if all(type(count) is int for count in counts) else None


def plans_of(section: Json) -> dict[Key, Plan | None]:
    """None for a plan that this release cannot read."""
    return {as_key(entry["layer"]): _plan(entry.get("plan")) for entry in section["layers"]}


def _entry(key: Key, plan: Plan) -> Json:
    fields = asdict(plan, dict_factory=lambda pairs: {k: v for k, v in pairs if v not in (None, "")})
    return {"layer": json.loads(key), "plan": fields}


def _text(content: Json) -> str:
    """With each list of numbers on one line."""
    text = json.dumps(content, indent=1)
    return re.sub(r"\[\n([-\d,\s]*)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


def update_tuning(path: Path, setting: Setting, keys: Collection[Key], plans: Mapping[Key, Plan]) -> None:
    """Replace the entries for `keys` in one section, which becomes the last. The file may not exist yet."""
    place = Path(os.path.realpath(path))
    try:
        with exclusive(place.parent), replacing(place) as staged:
            empty = {"format": FORMAT, "format_version": FORMAT_VERSION, "tunings": []}
            content: Json = read_tuning(path) if place.exists() else empty
            own = [each for each in content["tunings"] if Setting.of(each) == setting]
            entries = [e for each in own for e in each["layers"] if as_key(e["layer"]) not in keys]
            entries += [_entry(key, plan) for key, plan in plans.items()]
            entries.sort(key=lambda entry: as_key(entry["layer"]))
            section = (own[-1] if own else asdict(setting)) | {"layers": entries}
            content["tunings"] = [*(each for each in content["tunings"] if each not in own), section]
            staged.write_text(_text(content))
            if place.exists():
                shutil.copymode(place, staged)
    except OSError as error:
        raise TropcError(
            f"cannot write the tuning file {path}: {error.strerror}. Name another place with --tuning."
        ) from error
