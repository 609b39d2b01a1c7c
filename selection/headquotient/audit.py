"""audit.json: all that selection needs to know about a model."""

import base64
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from strata.convert.formats import MAX_AUDIT_SIZE, build_record, check_format, read_json
from strata.display.head_map import cost_map
from strata.display.notebook import as_html
from strata.display.parts import Rows
from strata.errors_strata import StrataError
from strata.plan_strata import check_window
from strata.selection.headquotient.ablate import ExactAudit
from strata.selection.headquotient.fisher import RecallAudit
from strata.selection.sensitivities import PRICES_FILE
from strata.selection.shape import HeadIndex, LayerSpec

_SHOWN_HEADS = 6

AUDIT_FILE = "audit.json"
AUDIT_FORMAT = "strata-audit"
AUDIT_VERSION = 3  # 2 added `shape.rows`, and 3 stores `fisher` as safetensors
_TRIANGLE = "lower_triangle"
_DAMAGED = "The file is damaged: run `strata audit` again."


@dataclass(frozen=True)
class Audit:
    """Heads have the numbers that `shape` gives them."""

    shape: HeadIndex
    audit_context: int  # the tokens of each document that `fisher` and `exact` were taken on
    documents: int
    seed: int
    weights_sha256: str
    backbone_sha256: list[str]
    document_hashes: list[str]
    provenance: dict[str, Any]
    recall: RecallAudit
    fisher: bytes  # `F`, as `lower_triangle` packs it
    exact: ExactAudit | None = None

    @property
    def _shape_text(self) -> str:
        return f"window {self.shape.local_window}, {self.shape.sink_tokens} sinks, context {self.shape.context}"

    def __repr__(self) -> str:
        return f"<Audit: {self.method()} of {self.shape.heads} heads on {self.documents} documents, {self._shape_text}>"

    def _repr_html_(self) -> str:
        return as_html(self.rows(), {"What each head would cost if local": cost_map(self.cost_grid())})

    def rows(self) -> Rows:
        shape, recall = self.shape, self.recall

        def largest(values: np.ndarray, form: str) -> str:
            heads = np.argsort(-values)[:_SHOWN_HEADS]
            return ", ".join(f"{shape.name(head)} ({values[head]:{form}})" for head in heads)

        parts = f"largest parts {largest(np.array(recall.parts), '.0%')}" if recall.parts else "there is none to lose"
        return [
            ("Heads", f"{shape.heads}, {self._shape_text}"),
            ("Text", f"{self.documents} documents of {self.provenance['data']['name']}"),
            ("Costliest", f"{largest(np.diag(self.costs()) / 2, '.1e')}, in nats of KL a token"),
            ("Recall", f"dense accuracy {recall.reference:.3f} on {recall.tokens:,} tokens; {parts}"),
            *(self.exact.rows() if self.exact else []),
        ]

    def cost_grid(self) -> np.ndarray:
        """`[heads, layers]`: each head's KL if it alone is local, or NaN if it cannot be."""
        layers, heads = np.array(self.shape.places).T
        grid = np.full((heads.max() + 1, self.shape.layers), np.nan)
        grid[heads, layers] = np.diag(self.costs()) / 2
        return grid

    def fisher_rows(self) -> list[np.ndarray]:
        """Each head's row of `F`, up to and including the diagonal."""
        return np.split(_unpack(self.fisher), np.cumsum(np.arange(1, self.shape.heads)))

    def costs(self, exact: bool = True) -> np.ndarray:
        """`F` in full. With `exact`, whatever was ablated replaces its estimate."""
        fisher = np.empty((self.shape.heads, self.shape.heads))
        for head, row in enumerate(self.fisher_rows()):
            fisher[head, : head + 1] = fisher[: head + 1, head] = row
        return self.exact.costs(fisher) if exact and self.exact else fisher

    def method(self, exact: bool = True) -> str:
        return "exact audit" if exact and self.exact else "gradient audit"

    def to_stored(self) -> dict[str, Any]:
        """The content of an audit file, where `fisher` is in base64."""
        content = asdict(self) | {"shape": self.shape.to_dict(), "fisher": base64.b64encode(self.fisher).decode()}
        return {"format": AUDIT_FORMAT, "version": AUDIT_VERSION, **content}

    def to_dict(self) -> dict[str, Any]:
        """The same with `fisher` as rows of numbers, which `read_audit` takes too."""
        return self.to_stored() | {"fisher": [row.tolist() for row in self.fisher_rows()]}


def lower_triangle(fisher: np.ndarray) -> bytes:
    """A safetensors file with the rows of `fisher` up to the diagonal, in one vector. Gradients hold only float32."""
    return safetensors.numpy.save({_TRIANGLE: fisher[np.tri(len(fisher), dtype=bool)].astype(np.float32)})


def _unpack(fisher: bytes) -> np.ndarray:
    return safetensors.numpy.load(fisher)[_TRIANGLE]


def _read_fisher(stored: Any) -> bytes:
    """From base64, or from rows of numbers, which keep all their digits."""
    if isinstance(stored, str):
        try:
            fisher = base64.b64decode(stored, validate=True)
            _unpack(fisher)
        except (ValueError, KeyError, SafetensorError) as error:
            raise StrataError(f"audit.fisher cannot be read ({error}). {_DAMAGED}") from error
        return fisher
    rows = build_record(list[list[float]], stored, "audit.fisher")
    if not rows or any(len(row) != head + 1 for head, row in enumerate(rows)):
        raise StrataError(f"audit.fisher is no lower triangle. {_DAMAGED}")
    return safetensors.numpy.save({_TRIANGLE: np.concatenate(rows)})


def _are_sound(rows: tuple[LayerSpec, ...], shape: HeadIndex) -> bool:
    return len(rows) == shape.layers and all(
        0 <= row.kv_heads <= shape.kv_heads
        and (row.head_dim > 0 or not row.kv_heads)
        and (row.window is None or row.window > 0)
        for row in rows
    )


def _check(audit: Audit) -> None:
    shape, heads, parts, exact = audit.shape, audit.shape.heads, audit.recall.parts, audit.exact
    check_window(shape.local_window, shape.sink_tokens)
    triangle = _unpack(audit.fisher)
    is_sound = {
        "shape": min(shape.layers, shape.kv_heads, shape.context - shape.local_window - shape.sink_tokens) > 0,
        "shape.rows": shape.rows is None or (heads > 0 and _are_sound(shape.rows, shape)),
        "seed": audit.seed >= 0,
        "fisher": triangle.shape == (heads * (heads + 1) // 2,)
        and triangle.dtype.kind == "f"
        and np.isfinite(triangle).all()
        and all((row[-1:] >= 0).all() for row in audit.fisher_rows()),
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
            raise StrataError(f"audit.{name} cannot be that of {shape.describe()}. {_DAMAGED}")


def read_audit(path: str | Path) -> Audit:
    """`path` is the file, or a folder of `strata localize`."""
    path = Path(path).expanduser()
    if (path / PRICES_FILE).is_file() and not (path / AUDIT_FILE).exists():
        raise StrataError(f"{path} is a folder of `strata shrink`, whose prices serve only `strata select --times`.")
    path = path / AUDIT_FILE if path.is_dir() else path
    content = read_json(path, MAX_AUDIT_SIZE, "an audit")
    try:
        if not isinstance(content, dict) or "format" not in content:
            raise StrataError("this is no audit. `strata audit` writes one.")
        check_format(content, AUDIT_FORMAT, AUDIT_VERSION, "audit")
        audit = build_record(Audit, content | {"fisher": _read_fisher(content.get("fisher"))}, "audit")
        _check(audit)
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error
    return audit
