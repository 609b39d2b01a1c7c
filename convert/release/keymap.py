"""A key map: a user's own rows for the table of names, and settings that the release does not state."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from strata.convert.files import read_json
from strata.convert.release import names
from strata.convert.release.names import Reading
from strata.convert.versions import check_format
from strata.errors_strata import StrataError

KEY_MAP_FORMAT = "strata-key-map"
KEY_MAP_VERSION = 1
_OPTIONS = ("to", "heads", "interleaved", "transposed")
_ROLES = (*names.TOP_ROLES, *names.LAYER_ROLES, names.INDEX, names.MODES)
_ASKED = "the key map leaves it out"


@dataclass(frozen=True)
class _Row:
    text: str
    pattern: re.Pattern[str]
    reading: Reading
    kind: str | None  # None takes it from the tensor's name


@dataclass(frozen=True)
class KeyMap:
    """The first row that fits a name wins, and the table is not asked then."""

    content: dict[str, Any] = field(default_factory=dict)  # in the file's full form, for the report
    rows: tuple[_Row, ...] = ()

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.content.get("config", {}))

    def _find(self, name: str) -> tuple[_Row, re.Match[str]] | None:
        """A pattern may leave out the containers in front, and ".weight" or ".bias" at the end."""
        spellings = [
            spelling for whole in (name, names.unwrap(name)) for spelling in (whole, names.split_kind(whole)[0])
        ]
        matches = ((row, row.pattern.fullmatch(spelling)) for row in self.rows for spelling in spellings)
        return next(((row, match) for row, match in matches if match), None)

    def readings(self, name: str) -> list[Reading]:
        if (found := self._find(name)) is None:
            return names.readings(name)
        row, match = found
        layer = int(match["layer"]) if row.reading.layer is None and match.groupdict() else row.reading.layer
        return [replace(row.reading, layer=layer, kind=row.kind or names.split_kind(name)[1])]

    def leaves_out(self, name: str) -> bool:
        return (found := self._find(name)) is not None and not found[0].reading.roles

    def unused(self, stored: list[str]) -> list[str]:
        used = {found[0].text for name in stored if (found := self._find(name))}
        return [row.text for row in self.rows if row.text not in used]


def _parts(value: Any, what: str) -> list[str]:
    parts = value.split("+") if isinstance(value, str) else value
    if not isinstance(parts, list) or not parts or not all(isinstance(part, str) for part in parts):
        raise StrataError(f'"{what}" must be a name, or several joined by "+"; got {value!r}.')
    return [part.strip().lower() for part in parts]


def _parse_row(text: str, value: Any) -> _Row:
    if text.count("{layer}") > 1 or text.count("*") > 4:
        raise StrataError("a pattern may hold {layer} once, and * four times.")
    pattern = re.compile(re.escape(text.strip()).replace(r"\{layer\}", r"(?P<layer>\d{1,4})").replace(r"\*", ".*?"))
    if value is None:
        return _Row(text, pattern, Reading((), _ASKED), None)
    options = value if isinstance(value, dict) else {"to": value}
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise StrataError(f"unknown keys {unknown}. A row has {', '.join(_OPTIONS)}.")
    # A role alone, such as q_proj, or a whole name, such as model.layers.{layer}.self_attn.q_proj.weight.
    targets = _parts(options.get("to"), "to")
    roles = tuple(names.split_kind(target)[0].rpartition(".")[2] for target in targets)
    module, kind = names.split_kind(targets[0])
    number = re.search(r"layers\.(\d+)\.", targets[0])
    heads = tuple(_parts(options["heads"], "heads")) if "heads" in options else None
    flags = [options.get(flag, False) for flag in ("interleaved", "transposed")]
    in_attention = set(roles) <= {*names.HEAD_ROLES, names.INDEX}
    if wrong := [role for role in roles if role not in _ROLES]:
        raise StrataError(f"{wrong[0]!r} is no place in the model. Use null to leave a tensor out, or one of {_ROLES}.")
    if len(roles) > 1 and sorted(roles) != ["gate_proj", "up_proj"] and not _is_qkv(roles):
        raise StrataError("only q_proj, k_proj and v_proj, or gate_proj and up_proj, can share a tensor.")
    if roles[0] not in (*names.TOP_ROLES, names.MODES) and not number and "{layer}" not in text:
        raise StrataError(f"{roles[0]} is in a layer, so the pattern needs {{layer}} where its number stands.")
    if not all(isinstance(flag, bool) for flag in flags) or (flags[0] and not _is_qkv(roles)):
        raise StrataError('"interleaved" and "transposed" are true or false, and the first is for q, k and v.')
    if (heads or roles == (names.INDEX,)) and not (in_attention and heads and set(heads) <= set(names.GROUPS)):
        raise StrataError(f'"heads" is for attention projections and head_index, and takes {", ".join(names.GROUPS)}.')
    reading = Reading(roles, None, flags[0], flags[1], heads, int(number[1]) if number else None)
    return _Row(text, pattern, reading, None if module == targets[0] else kind)


def _is_qkv(roles: tuple[str, ...]) -> bool:
    return len(set(roles)) == len(roles) and set(roles) <= set(names.HEAD_ROLES[:3])


def parse_key_map(content: Any, origin: str) -> KeyMap:
    """A file with rows alone may leave out the "tensors" around them."""
    try:
        if not isinstance(content, dict):
            raise StrataError('a key map is an object, such as {"tensors": {"blocks.{layer}.mix": "o_proj"}}.')
        check_format(content, KEY_MAP_FORMAT, KEY_MAP_VERSION, "key map")
        content = {key: value for key, value in content.items() if key not in ("format", "version")}
        if "tensors" not in content:
            content = {"config": content.pop("config", {}), "tensors": content}
        if unknown := sorted(set(content) - {"tensors", "config"}):
            raise StrataError(f'unknown keys {unknown}. A key map has "tensors" and "config".')
        if not all(isinstance(section, dict) for section in content.values()):
            raise StrataError('"tensors" and "config" must be objects.')
    except StrataError as error:
        raise StrataError(f"{origin}: {error}") from error
    rows = []
    for text, value in content["tensors"].items():
        try:
            rows.append(_parse_row(text, value))
        except StrataError as error:
            raise StrataError(f"{origin}, row {text!r}: {error}") from error
    return KeyMap({"format": KEY_MAP_FORMAT, "version": KEY_MAP_VERSION, **content}, tuple(rows))


def read_key_map(path: str | Path | None) -> KeyMap:
    return KeyMap() if path is None else parse_key_map(read_json(Path(path).expanduser()), str(path))
