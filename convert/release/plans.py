"""Each head's mode, from everything that a plan file and a checkpoint say about it. All of it must agree."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from strata.configuration_strata import GLOBAL, LOCAL, LOCAL_GRAPH, MODES, HeadModes, check_head_modes
from strata.convert.release.heads import Cells, Grid, Head, layer_named, layer_of
from strata.convert.release.trees import entries, words
from strata.errors_strata import StrataError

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
        if isinstance(value := _by_key(value), Mapping):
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
        check_head_modes(modes, grid.layers, grid.heads)
    except StrataError as error:
        raise StrataError(f"{' and '.join(statement.origin for statement in said)}: {error}") from error
    return modes
