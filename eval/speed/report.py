"""profile.json."""

from dataclasses import asdict, dataclass
from typing import Any

from strata.eval.kv_size import KVResult
from strata.runtime.timing import Spread

PROFILE_FORMAT = "strata-profile"
PROFILE_VERSION = 1


@dataclass(frozen=True)
class Grid:
    prefixes: list[int]
    batches: list[int]
    new_tokens: int
    repeats: int


@dataclass(frozen=True)
class Speed:
    """Of a prefill or a decode. A ratio is None where it does not apply, or its baseline was skipped."""

    tokens_per_second: Spread
    over_stock: Spread | None
    kernel_gain: Spread | None  # the dense model over itself on plain torch
    plan_gain: Spread | None  # a plan over the dense model, on the same kernels
    compression_gain: Spread | None  # a quantized cache or sparse V, over the same plan without it
    peak_bytes: int  # weights, cache and working memory
    backend: dict[str, Any] | None  # `explain_backend()` after the last step. None for the stock model.


@dataclass(frozen=True)
class Cell:
    prefix: int
    batch: int
    variant: str
    prefill: Speed | None  # on a CPU, only at batch 1
    decode: Speed
    kv_bytes: int  # after the last token, spare slots included
    step_bytes: int  # the least that a decoding step must read: weights and cache
    bandwidth_share: Spread  # the speed at which it read them, over the bandwidth around that run


@dataclass(frozen=True)
class Skipped:
    prefix: int
    batch: int
    variant: str
    reason: str


@dataclass(frozen=True)
class Profile:
    grid: Grid
    variants: dict[str, KVResult]
    bandwidth: Spread  # bytes a second
    cells: list[Cell]
    skipped: list[Skipped]
    notes: list[str]
    provenance: dict[str, Any]

    def __repr__(self) -> str:
        grid = f"prefixes {self.grid.prefixes}, batches {self.grid.batches}"
        return f"<Profile: {len(self.cells)} cells of {len(self.variants)} models, {grid}>"

    def _repr_html_(self) -> str:
        from strata.model_card.notebook import profile_html

        return profile_html(self)

    def cell(self, prefix: int, batch: int, variant: str) -> Cell | None:
        return next((c for c in self.cells if (c.prefix, c.batch, c.variant) == (prefix, batch, variant)), None)

    def to_dict(self) -> dict[str, Any]:
        return {"format": PROFILE_FORMAT, "version": PROFILE_VERSION, **asdict(self)}
