"""audit.json: all that selection needs to know about a model."""

import math
from array import array
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from strata.convert.formats import MAX_AUDIT_SIZE, build_record, check_format
from strata.corpus.readers import parse_json, read_text
from strata.errors_strata import StrataError
from strata.plan_strata import check_window
from strata.selection.headquotient.ablate import ExactAudit
from strata.selection.headquotient.fisher import RecallAudit
from strata.selection.sensitivities import PRICES_FILE
from strata.selection.shape import Row, Shape

AUDIT_FILE = "audit.json"
AUDIT_FORMAT = "strata-audit"
AUDIT_VERSION = 2  # adds `shape.rows`. An audit without them is still written as version 1.


@dataclass(frozen=True)
class Audit:
    """Heads have the numbers that `shape` gives them."""

    shape: Shape
    audit_context: int  # the tokens of each document that `fisher` and `exact` were taken on
    documents: int
    seed: int
    weights_sha256: str
    backbone_sha256: list[str]
    document_hashes: list[str]
    provenance: dict[str, Any]
    recall: RecallAudit
    fisher: list[Any]  # the lower triangle of `F`, its diagonal included. The rows of a file are arrays.
    exact: ExactAudit | None = None

    def __repr__(self) -> str:
        shape = self.shape
        seen = f"window {shape.local_window}, {shape.sink_tokens} sinks, context {shape.context}"
        return f"<Audit: {self.method()} of {shape.heads} heads on {self.documents} documents, {seen}>"

    def _repr_html_(self) -> str:
        from strata.model_card.notebook import audit_html

        return audit_html(self)

    def costs(self, exact: bool = True) -> np.ndarray:
        """`F` in full. With `exact`, whatever was ablated replaces its estimate."""
        fisher = np.empty((len(self.fisher),) * 2)
        for head, row in enumerate(self.fisher):
            fisher[head, : head + 1] = fisher[: head + 1, head] = np.asarray(row)
        return self.exact.costs(fisher) if exact and self.exact else fisher

    def method(self, exact: bool = True) -> str:
        return "exact audit" if exact and self.exact else "gradient audit"

    def to_dict(self) -> dict[str, Any]:
        content = asdict(replace(self, fisher=[]))
        content |= {"shape": self.shape.to_dict(), "fisher": [list(row) for row in self.fisher]}
        return {"format": AUDIT_FORMAT, "version": 1 if self.shape.rows is None else AUDIT_VERSION, **content}


def lower_triangle(fisher: np.ndarray) -> list[list[float]]:
    """To seven digits, which is all that float32 gradients hold."""
    return [[float(f"{value:.7g}") for value in row[: head + 1]] for head, row in enumerate(fisher)]


def _are_sound(rows: tuple[Row, ...], shape: Shape) -> bool:
    return len(rows) == shape.layers and all(
        0 <= row.kv_heads <= shape.kv_heads
        and (row.head_dim > 0 or not row.kv_heads)
        and (row.window is None or row.window > 0)
        for row in rows
    )


def _check(audit: Audit) -> None:
    shape, heads, parts, exact = audit.shape, audit.shape.heads, audit.recall.parts, audit.exact
    check_window(shape.local_window, shape.sink_tokens)
    is_sound = {
        "shape": min(shape.layers, shape.kv_heads, shape.context - shape.local_window - shape.sink_tokens) > 0,
        "shape.rows": shape.rows is None or (heads > 0 and _are_sound(shape.rows, shape)),
        "seed": audit.seed >= 0,
        "fisher": len(audit.fisher) == heads
        and all(len(row) == head + 1 and row[-1] >= 0 for head, row in enumerate(audit.fisher)),
        "recall.parts": parts is None or len(parts) == heads,
        "exact": exact is None
        or (
            len(exact.singles) == heads
            and min(exact.singles, default=0) >= 0
            and exact.pool == sorted({head for head in exact.pool if 0 <= head < heads})
            and 0 < len(exact.pairs) == math.comb(len(exact.pool), 2)
        ),
    }
    for name, holds in is_sound.items():
        if not holds:
            raise StrataError(
                f"audit.{name} cannot be that of {shape.describe()}. The file is damaged: run `strata audit` again."
            )


def _parse(path: Path) -> Any:
    """The file's JSON. `fisher` is parsed a row at a time, since as Python's floats it takes four times the memory."""
    import msgspec

    text = read_text(path, MAX_AUDIT_SIZE, "an audit")
    try:
        sections = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        rows = msgspec.json.decode(sections.pop("fisher"), type=list[msgspec.Raw])
        fisher = [array("d", msgspec.json.decode(row, type=list[float])) for row in rows]
        return {name: msgspec.json.decode(section) for name, section in sections.items()} | {"fisher": fisher}
    except (msgspec.DecodeError, KeyError, RecursionError):
        return parse_json(text, path)  # so that the error names the line or the key


def read_audit(path: str | Path) -> Audit:
    """`path` is the file, or a folder of `strata localize`."""
    path = Path(path).expanduser()
    if (path / PRICES_FILE).is_file() and not (path / AUDIT_FILE).exists():
        raise StrataError(f"{path} is a folder of `strata shrink`, whose prices serve only `strata select --times`.")
    path = path / AUDIT_FILE if path.is_dir() else path
    content = _parse(path)
    try:
        if not isinstance(content, dict) or "format" not in content:
            raise StrataError("this is no audit. `strata audit` writes one.")
        check_format(content, AUDIT_FORMAT, AUDIT_VERSION, "audit")
        audit = build_record(Audit, content, "audit")
        rows = [
            row if isinstance(row, array) else build_record(list[float], row, "audit.fisher") for row in audit.fisher
        ]
        _check(audit := replace(audit, fisher=rows))
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error
    return audit
