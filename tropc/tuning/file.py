"""The tuning file. docs/tuning.md describes the format, which every later release must read.

It is handled as plain JSON, so that whatever this release does not understand is written back unchanged.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tropc.errors import TropcError
from tropc.files import exclusive, real_place, replacing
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

    @property
    def options(self) -> tuple[str, str | None, str]:
        return self.target, self.cpu, self.precision


def _malformed(content: Json) -> Iterator[str]:
    """The paths of the fields that are missing or of a wrong type."""
    if content.get("format_version") != FORMAT_VERSION:
        yield "format_version"
    if not isinstance(content.get("tunings"), list):
        yield "tunings"
        return
    for number, section in enumerate(content["tunings"]):
        fields: Json = {"models": []} | section if isinstance(section, dict) else {}
        for name, kind in (Setting.__annotations__ | {"layers": list, "models": list}).items():
            if name not in fields or not isinstance(fields[name], kind):
                yield f"tunings[{number}].{name}"
                return
        for index, entry in enumerate(fields["layers"]):
            if not isinstance(entry, dict) or not isinstance(entry.get("layer"), dict):
                yield f"tunings[{number}].layers[{index}].layer"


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
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TropcError(
            f"{path} has format version {version}, and this tropc reads {FORMAT_VERSION}. "
            "Upgrade tropc, or give --no-tuning."
        )
    if field := next(_malformed(content), None):
        raise TropcError(f"the tuning file {path} is damaged: {field} is missing or malformed. {_REMEDY}")
    return content


def read_if_there(path: Path) -> Json:
    empty = {"format": FORMAT, "format_version": FORMAT_VERSION, "tunings": []}
    return read_tuning(path) if os.path.lexists(path) else empty


def _plan(fields: Any) -> Plan | None:
    try:
        fields = {name: value for name, value in fields.items() if value is not None}
        plan = Plan(**fields | {"tile": TileShape(**fields["tile"]) if fields.get("tile") else None})
        hash(plan)
    except (TypeError, AttributeError):
        return None
    counts = (plan.tile.rows, plan.tile.vectors) if plan.tile else ()
    return plan if all(type(count) is int for count in counts) else None


def _sections(content: Json, setting: Setting) -> list[Json]:
    """Merging two versions of a file can leave more than one."""
    return [each for each in content["tunings"] if Setting.of(each) == setting]


def plans_of(content: Json, setting: Setting) -> dict[Key, Plan | None]:
    """None for a plan that this release cannot read."""
    entries = (entry for section in _sections(content, setting) for entry in section["layers"])
    return {as_key(entry["layer"]): _plan(entry.get("plan")) for entry in entries}


def settings_for(content: Json, model: str) -> list[Setting]:
    """Best first: where that model was tuned last, and then where any was."""
    sections = content["tunings"][::-1]
    sections.sort(key=lambda each: model not in each.get("models", ()))
    return list(map(Setting.of, sections))


def _entry(key: Key, plan: Plan) -> Json:
    fields = asdict(plan, dict_factory=lambda pairs: {k: v for k, v in pairs if v not in (None, "")})
    return {"layer": json.loads(key), "plan": fields}


def _text(content: Json) -> str:
    """With each list of numbers on one line."""
    text = json.dumps(content, indent=1)
    return re.sub(r"\[\n([-\d,\s]*)\]", lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TropcError(
            f"cannot write the tuning file {path}: {error.strerror}. Name another place with --tuning."
        ) from error


def check_writable(path: Path) -> None:
    with _writing(path):
        tempfile.TemporaryFile(dir=real_place(path).parent).close()


@contextmanager
def editing(path: Path) -> Iterator[Json]:
    """The content, to change in place while no other compile can. The file may not exist yet."""
    with _writing(path), exclusive(real_place(path).parent), replacing(path) as staged:
        yield (content := read_if_there(path))
        staged.write_text(_text(content))


def update_tuning(path: Path, setting: Setting, model: str, changes: Mapping[Key, Plan | None]) -> None:
    """Change one section, which then is the last, and the one that serves `model`. None removes an entry."""
    with editing(path) as content:
        own = _sections(content, setting)
        others = [each for each in content["tunings"] if Setting.of(each) != setting]
        for each in others:
            if Setting.of(each).options == setting.options and model in each.get("models", ()):
                each["models"].remove(model)
        entries = {as_key(entry["layer"]): entry for each in own for entry in each["layers"]}
        entries |= {key: plan and _entry(key, plan) for key, plan in changes.items()}
        models = {model, *(str(mark) for each in own for mark in each.get("models", ()))}
        section: Json = asdict(setting) | {"models": []} | {k: v for each in own for k, v in each.items()}
        section |= {"models": sorted(models), "layers": [entries[k] for k in sorted(entries) if entries[k]]}
        content["tunings"] = [*others, section]
