"""Reading a set of heads, or their modes, in any of the ways that a plan may write them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strata.convert.release.trees import words
from strata.errors_strata import StrataError

Head = tuple[int, int]  # layer, head
# What stands at a head: a mode's name, a number, a flag, or None where the head is merely listed.
Cells = list[tuple[Head, Any]]

_LAYER_KEY, _HEAD_KEY = "layer(?:_(?:idx|index|id))?|l", "(?:kv_)?head(?:_(?:idx|index|id))?|h"
_FLAT_KEY = "(?:flat_|global_)?(?:index|idx|id)"
_LABEL_KEYS = ("(?:head_)?mode|assignment", "selected|(?:is_)?local(?:i[sz]ed)?")
_HEAD_NAME = re.compile(r"\W*(?:l|layers?)?[\W_]*(\d+)(?:[\W_]*(?:h|heads?)[\W_]*|[\W_]+)(\d+)\W*", re.IGNORECASE)
_LAYER_NAME = re.compile(r"(?:l|layers?)?[\W_]*(\d+)", re.IGNORECASE)


def field(record: Mapping[Any, Any], spelling: str) -> Any:
    return next((value for key, value in record.items() if re.fullmatch(spelling, words(key))), None)


def layer_of(record: Any) -> int | None:
    """The layer of a record that speaks of a whole layer, not of one head."""
    if isinstance(record, Mapping) and field(record, _HEAD_KEY) is None and field(record, _LAYER_KEY) is not None:
        return _number(field(record, _LAYER_KEY))
    return None


def layer_named(key: Any) -> int | None:
    return int(match[1]) if (match := _LAYER_NAME.fullmatch(str(key))) else None


def _is_number(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and value.strip().isdecimal())


def _number(value: Any) -> int:
    if _is_number(value) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise StrataError(f"{value!r:.40} stands where a layer's or a head's number belongs.")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | set)


def _label(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return next((label for key in _LABEL_KEYS if (label := field(value, key)) is not None), None)


def _are_codes(rows: Sequence[Sequence[Any]], width: int) -> bool:
    """Rows with one small number for each head. Lists of heads would never name one twice."""
    fits = all(len(row) == width and all(type(item) is int and 0 <= item <= 2 for item in row) for row in rows)
    return fits and any(len(set(row)) < len(row) for row in rows)


@dataclass(frozen=True)
class Grid:
    layers: int
    heads: int

    def __iter__(self) -> Iterator[Head]:
        return (divmod(index, self.heads) for index in range(self.layers * self.heads))

    def read(self, value: Any) -> Cells | None:
        """None if `value` is not about heads at all, such as a count."""
        cells = (
            self._mapping(value) if isinstance(value, Mapping) else self._list(list(value)) if _is_list(value) else None
        )
        seen = set()
        for (layer, head), _ in cells or ():
            if not (0 <= layer < self.layers and 0 <= head < self.heads):
                raise StrataError(
                    f"it lists layer {layer}, head {head}, but this model has {self.layers} layers of {self.heads} KV "
                    "heads, counted from 0. Was the plan made for another model?"
                )
            if (layer, head) in seen:
                raise StrataError(f"it lists layer {layer}, head {head} twice.")
            seen.add((layer, head))
        return cells

    def _mapping(self, value: Mapping[Any, Any]) -> Cells | None:
        """By head, as in {"L3H5": "LOCAL"}, or by layer, as in {"3": [5]}."""
        if value and all(matches := [_HEAD_NAME.fullmatch(str(key)) for key in value]):
            named = zip(filter(None, matches), value.values(), strict=True)
            return [((int(match[1]), int(match[2])), _label(item)) for match, item in named]
        rows = {layer: row for key, row in value.items() if (layer := layer_named(key)) is not None}
        if not rows or len(rows) != len(value):
            return None
        if all(isinstance(row, str) for row in rows.values()):
            return [(divmod(index, self.heads), mode) for index, mode in rows.items()]
        if all(isinstance(row, Mapping) and all(map(_is_number, row)) for row in rows.values()):
            return [((layer, int(head)), _label(item)) for layer, row in rows.items() for head, item in row.items()]
        return self._rows(rows) if all(map(_is_list, rows.values())) else None

    def _rows(self, rows: Mapping[int, Sequence[Any]]) -> Cells:
        are_codes, cells = _are_codes(list(rows.values()), self.heads), Cells()
        for layer, row in rows.items():
            if not are_codes and all(map(_is_number, row)):
                cells += [((layer, int(head)), None) for head in row]
            elif len(row) == self.heads:
                cells += [((layer, head), _label(item)) for head, item in enumerate(row)]
            else:
                raise StrataError(f"layer {layer} has {len(row)} modes, but this model has {self.heads} KV heads.")
        return cells

    def _list(self, items: list[Any]) -> Cells | None:
        total = self.layers * self.heads
        if all(map(_is_number, items)) and not _are_codes([items], total):
            return [(divmod(int(index), self.heads), None) for index in items]
        if all(isinstance(item, Mapping) for item in items):
            return None if all(layer_of(item) is not None for item in items) else list(map(self._record, items))
        if all(map(_is_list, items)):
            return self._nested(items)
        if all(matches := [isinstance(item, str) and _HEAD_NAME.fullmatch(item) for item in items]):
            return [((int(match[1]), int(match[2])), None) for match in matches if match]
        if len(items) != total:
            raise StrataError(f"its {len(items)} entries are neither heads nor one mode for each of the {total} heads.")
        return list(zip(self, items, strict=True))

    def _record(self, record: Mapping[Any, Any]) -> tuple[Head, Any]:
        layer, head, flat = (field(record, key) for key in (_LAYER_KEY, _HEAD_KEY, _FLAT_KEY))
        if layer is not None and head is not None:
            return (_number(layer), _number(head)), _label(record)
        if flat is None:
            raise StrataError(f"the record {record!r:.60} has no layer and head.")
        return divmod(_number(flat), self.heads), _label(record)

    def _nested(self, rows: list[Sequence[Any]]) -> Cells:
        """One list for each layer, or one [layer, head] or [layer, head, mode] for each head."""
        if all(len(row) == 3 and _is_number(row[0]) and isinstance(row[2], str) for row in rows):
            return [((_number(layer), _number(head)), mode) for layer, head, mode in rows]
        if all(len(row) == 2 and all(map(_is_number, row)) for row in rows):
            pairs = [(int(layer), int(head)) for layer, head in rows]
            may_be_rows = len(rows) == self.layers and (
                _are_codes(rows, self.heads) or all(a != b and max(a, b) < self.heads for a, b in pairs)
            )
            if not may_be_rows:
                return [(pair, None) for pair in pairs]
            if len(set(pairs)) == len(pairs) and set(pairs) <= set(self):
                raise StrataError(
                    'it can be read as [layer, head] pairs, or as one list for each layer. Write {"layer": 0, '
                    '"head": 1} records, and pass that file as --plan.'
                )
        if len(rows) != self.layers:
            raise StrataError(f"it has {len(rows)} rows, but this model has {self.layers} layers.")
        return self._rows(dict(enumerate(rows)))
