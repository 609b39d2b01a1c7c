"""Each head's mode, from everything that a plan file and a checkpoint say about it. All of it must agree.

The schema is not known, so heads are read in any of the ways that a plan may write them.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from strata.errors_strata import StrataError
from strata.plan_strata import GLOBAL, LOCAL, LOCAL_GRAPH, MODES, AttentionLayer, HeadModes, check_head_modes


def words(key: object) -> str:
    """A key in lower case with "_" between its words, however it was spelled."""
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()))


def entries(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every value that is no mapping, with the keys that lead to it. Dotted keys count as several."""
    tree = vars(tree) if isinstance(tree, argparse.Namespace) else tree
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from entries(value, (*path, *str(key).split(".")))
    else:
        yield path, tree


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
        matches = [_HEAD_NAME.fullmatch(str(key)) for key in value]
        if matches and all(matches):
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
        matches = [isinstance(item, str) and _HEAD_NAME.fullmatch(item) for item in items]
        if all(matches):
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


_OF_HEADS = "(?:_(?:kv|flat|head|heads|ids|idx|indices|pairs|mask|set|list|records|by_layer|per_layer))*"
# The mode that a key gives the heads it lists. None: its entries must say so themselves.
_KEYS: tuple[tuple[str, str | None], ...] = (
    (f"(?:selected_)?(?:local_)?graph{_OF_HEADS}", LOCAL_GRAPH),
    (f"(?:q25_|selected_)?(?:local|locali[sz]ed|selected|selection){_OF_HEADS}", LOCAL),
    (f"global{_OF_HEADS}", GLOBAL),
    (f"(?:(?:head|static|q25)_)?(?:modes|mode_matrix|assignments?|plan)(?:_by_layer)?|layers|{_OF_HEADS}", None),
)
_LEGEND = "(?:head_)?mode_(?:names|legend|to_id|enum)|legend"
_OTHER_SECTIONS = re.compile(r".*(?:candidate|pool|audit|interaction|triple|rank|score|frontier|previous|optim).*")
_MODE_NAMES = {"global": GLOBAL, "local": LOCAL, "local_graph": LOCAL_GRAPH, "graph": LOCAL_GRAPH}
_NOT_GLOBAL = frozenset({LOCAL, LOCAL_GRAPH})


@dataclass(frozen=True)
class Statement:
    """The modes that one entry of a file leaves open for each head."""

    origin: str
    allowed: dict[Head, frozenset[str]]
    is_complete: bool  # a list of graph heads alone does not say which heads are local
    assumption: str | None = None


def _mode(name: Any) -> str | None:
    return _MODE_NAMES.get(words(name).removeprefix("head_mode_")) if isinstance(name, str) else None


def _legend(tree: Any) -> dict[int, str] | None:
    """Which number stands for which mode, if the file says so."""
    legend: dict[int, str] = {}
    for path, value in entries(tree):
        keys = [words(key) for key in path[-2:]]
        if _is_legend(value) and keys and re.fullmatch(f"{_LEGEND}|modes", keys[-1]):
            return {code: mode for code, name in enumerate(value) if (mode := _mode(name))}
        if len(keys) == 2 and re.fullmatch(_LEGEND, keys[0]):
            code, name = (keys[1], value) if keys[1].isdecimal() else (value, keys[1])
            if str(code).isdecimal() and (mode := _mode(name)):
                legend[int(code)] = mode
    return legend or None


def _is_legend(value: Any) -> bool:
    return isinstance(value, list | tuple) and sorted(_mode(name) or "" for name in value) == sorted(MODES)


def _by_key(value: Any) -> Any:
    """Turn records of whole layers, [{"layer": 0, "local": [1]}], into {"local": {0: [1]}}."""
    if isinstance(value, list | tuple) and value and all(layer_of(record) is not None for record in value):
        records = [(layer_of(record), record) for record in value]
    elif isinstance(value, Mapping) and all(isinstance(record, Mapping) for record in value.values()):
        records = [(layer_named(key), record) for key, record in value.items()]
    else:
        return value
    table: dict[str, dict[int | None, Any]] = defaultdict(dict)
    for layer, record in records:
        for key, item in record.items():
            table[key][layer] = item
    return value if any(layer is None for layer, _ in records) else table


def _statement(cells: Cells, listed: str | None, grid: Grid, legend: dict[int, str] | None, origin: str) -> Statement:
    modes: dict[Head, str] = {}
    assumption = None
    for head, label in cells:
        if label is None or isinstance(label, bool) or (listed and label in (0, 1) and not legend):
            if label is None or label:
                modes[head] = listed or LOCAL
                assumption = None if listed else f"{origin} lists the localized heads."
        elif type(label) is int and label in (codes := legend or dict(enumerate(MODES))):
            modes[head] = codes[label]
            assumption = None if legend else f"In {origin}, 0 is {GLOBAL}, 1 is {LOCAL} and 2 is {LOCAL_GRAPH}."
        elif mode := _mode(label):
            modes[head] = mode
        else:
            raise StrataError(
                f"layer {head[0]}, head {head[1]} has the unknown mode {label!r:.40}. Use one of {MODES}."
            )
    # A list of local heads may count the graph heads among them, or leave them to a list of their own.
    tells_graph = listed == LOCAL_GRAPH or LOCAL_GRAPH in modes.values()
    others = frozenset(MODES) - {listed or LOCAL, *modes.values()}
    allowed = dict.fromkeys(grid, others | {GLOBAL} if listed != GLOBAL else others)
    for head, mode in modes.items():
        allowed[head] = _NOT_GLOBAL if mode == LOCAL and not tells_graph else frozenset({mode})
    return Statement(origin, allowed, listed != LOCAL_GRAPH, assumption)


def statements(tree: Any, source: str, grid: Grid) -> list[Statement]:
    """What a file says under the keys that are known to mean heads or modes."""
    legend = _legend(tree)

    def visit(value: Any, path: tuple[str, ...]) -> Iterator[Statement]:
        key = words(path[-1].rpartition(".")[2]) if path else ""
        origin = f"{source}: {'.'.join(path)}" if any(path) else source
        value = vars(value) if isinstance(value, argparse.Namespace) else value
        if _OTHER_SECTIONS.fullmatch(words(".".join(path))) or (_is_legend(value) and grid.layers * grid.heads > 3):
            return
        for spelling, listed in _KEYS:
            if re.fullmatch(spelling, key) or re.fullmatch(spelling, f"_{key}"):
                try:
                    if (cells := grid.read(value)) is not None:
                        yield _statement(cells, listed, grid, legend, origin)
                        return
                except StrataError as error:
                    raise StrataError(f"{origin}: {error}") from error
                break
        value = _by_key(value)
        if isinstance(value, Mapping):
            for name, item in value.items():
                if layer_named(name) is None:
                    yield from visit(item, (*path, str(name)))

    return list(visit(tree, ()))


def agree(said: list[Statement], grid: Grid) -> HeadModes:
    """The modes that every statement allows: global if they allow it, and else local."""
    modes: HeadModes = [[] for _ in range(grid.layers)]
    for head in grid:
        allowed = frozenset(MODES).intersection(*(statement.allowed[head] for statement in said))
        if not allowed:
            told = "; ".join(f"{item.origin} allows {' or '.join(sorted(item.allowed[head]))}" for item in said)
            raise StrataError(
                f"The files disagree on layer {head[0]}, head {head[1]}: {told}. If an entry of the checkpoint means "
                "something else, leave it out in a --key-map."
            )
        modes[head[0]].append(min(allowed, key=MODES.index))
    try:
        check_head_modes(modes, [AttentionLayer(grid.heads)] * grid.layers)
    except StrataError as error:
        raise StrataError(f"{' and '.join(statement.origin for statement in said)}: {error}") from error
    return modes
