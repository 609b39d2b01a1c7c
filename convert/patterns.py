"""Other tools' head patterns as plans: DuoAttention's scores and MoA's spans."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strata.convert.formats import MAX_PLAN_SIZE, build_record
from strata.convert.plan import local_head_count, localizable_heads, parse_plan
from strata.corpus.readers import parse_json, read_text
from strata.errors_strata import StrataError
from strata.plan_strata import GLOBAL, LOCAL, Plan

# Both tools keep 64 sinks. DuoAttention's 256 recent tokens come beside the current one, which our window includes.
SINKS, DUO_WINDOW = 64, 257
MOA_SHORTEST_SPAN = 128
_GOLDEN = (math.sqrt(5) - 1) / 2


def is_scores(path: Path) -> bool:
    """Whether the file is a table, and not JSON."""
    return _is_table(path, read_text(path, MAX_PLAN_SIZE, "a plan"))


def _is_table(path: Path, text: str) -> bool:
    return ".json" not in map(str.lower, path.suffixes) and not text.lstrip().startswith(("{", "["))


def open_plan(path: Path, base: Plan, context: int, fraction: float | None = None) -> Plan:
    """What `--plan` names, for the model of `base`: a plan file, DuoAttention's scores or MoA's spans.

    `fraction` is the share of heads that scores make local, and `context` the length that spans are taken at.
    """
    text = read_text(path, MAX_PLAN_SIZE, "a plan")
    content = None if (is_table := _is_table(path, text)) else parse_json(text, path)
    try:
        if is_table:
            return _from_scores(_read_scores(text), base, fraction)
        if fraction is not None:
            raise StrataError("this plan settles which heads are local, so leave out --fraction.")
        if isinstance(content, dict) and "head_modes" not in content and content.keys() & {"alphas", "betas"}:
            return _from_spans(content, base, context)
        return parse_plan(content, base, path.parent)
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def _by_layer(rows: Sequence[list[float]], base: Plan, name: str, per_query: bool) -> list[list[float]]:
    """A row for every layer. A file has one for each layer with keys of its own."""
    keyed = [(index, layer) for index, layer in enumerate(base.layers) if layer.kv_heads]
    other_model = "Was it made for another model?"
    if len(rows) != len(keyed):
        raise StrataError(
            f"{name} has {len(rows)} rows, but this model has {len(keyed)} layers with keys. {other_model}"
        )
    placed: list[list[float]] = [[] for _ in base.layers]
    for row, (index, layer) in zip(rows, keyed, strict=True):
        if len(row) != layer.kv_heads and not (per_query and len(row) == layer.heads):
            heads = f"{layer.heads} query heads" if per_query else f"{layer.kv_heads} KV heads"
            raise StrataError(f"{name} has {len(row)} values for layer {index}, which has {heads}. {other_model}")
        placed[index] = row
    return placed


def _score(cell: str) -> float | None:
    """Scores lie around 0 to 1, so a comma can only be the decimal mark."""
    try:
        score = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return score if math.isfinite(score) else None


def _read_scores(text: str) -> list[list[float]]:
    """As NumPy or a spreadsheet saves them. Lines without a number, such as a title or a header, may come first."""
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.strip("\ufeff ")).startswith(("#", "```")):
            continue
        separator = next((mark for mark in "\t;|," if mark in line), " ")
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error as error:
            raise StrataError(f"line {number} is no row of a table ({error}).") from error
        while cells and not cells[-1]:
            cells.pop()
        scores = [score for score in map(_score, cells) if score is not None]
        if cells and len(scores) == len(cells):
            rows.append(scores)
        elif cells and (rows or len(scores) > 1):
            column, cell = next((column, cell) for column, cell in enumerate(cells, 1) if _score(cell) is None)
            raise StrataError(
                f"line {number}, column {column} has {cell!r:.40}, where a head's score must be a number."
            )
    if not rows:
        raise StrataError("it is neither a JSON plan, nor DuoAttention's table with a row of scores for each layer.")
    return rows


def _from_scores(rows: list[list[float]], base: Plan, fraction: float | None) -> Plan:
    """The lowest scores of all layers become local."""
    scores = _by_layer(rows, base, "the table", per_query=False)
    if fraction is None:
        raise StrataError(
            "DuoAttention's scores only rank the heads. Give the share to make local, as in --fraction 0.5."
        )
    heads = localizable_heads(base)
    # Many scores tie at 1. Multiples of the golden ratio spread those over the layers.
    ranked = sorted(
        (min(max(scores[layer][head], 0), 1), number * _GOLDEN % 1, layer, head)
        for number, (layer, head) in enumerate(heads)
    )
    modes = base.dense().head_modes
    for *_, layer, head in ranked[: local_head_count(fraction, len(heads)) if fraction else 0]:
        modes[layer][head] = LOCAL
    return base.with_fields(head_modes=modes, local_window=DUO_WINDOW, sink_tokens=SINKS, head_windows=None)


def _from_spans(content: dict[str, Any], base: Plan, context: int) -> Plan:
    """A KV head gets the longest span of its query heads, and stays global if that covers the context."""
    alphas, betas = (
        _by_layer(build_record(list[list[float]], content.get(name), name), base, f'"{name}"', per_query=True)
        for name in ("alphas", "betas")
    )
    if list(map(len, alphas)) != list(map(len, betas)):
        raise StrataError('"alphas" and "betas" must have the same shape.')
    windows: list[list[int | None]] = []
    for alpha, beta, layer in zip(alphas, betas, base.layers, strict=True):
        spans = [max(a + b * context, MOA_SHORTEST_SPAN) for a, b in zip(alpha, beta, strict=True)]
        group = len(spans) // max(layer.kv_heads, 1)
        longest = [max(spans[head * group : (head + 1) * group]) for head in range(layer.kv_heads)]
        windows.append([int(span) - SINKS if span < context and not layer.window else None for span in longest])
    if not (used := [window for row in windows for window in row if window]):
        raise StrataError(f"every span covers a context of {context}, so no head would be local. Raise --context.")
    modes = [[LOCAL if window else GLOBAL for window in row] for row in windows]
    return base.with_fields(head_modes=modes, local_window=min(used), sink_tokens=SINKS, head_windows=windows)
