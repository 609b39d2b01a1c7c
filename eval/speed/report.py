"""profile.json."""

from dataclasses import asdict, dataclass
from typing import Any

from strata.display.notebook import as_html
from strata.display.parts import Rows, Table, aligned
from strata.eval.kv_size import KVResult
from strata.eval.plan_words import compression_rows, heads_text
from strata.runtime.timing import Spread

PROFILE_FORMAT = "strata-profile"
PROFILE_VERSION = 1
_CASE = ["Prefix", "Batch", "Model"]
_SPEED = ["Tokens/s", "Over stock", "Kernel gain", "Plan gain", "Compression gain", "Peak MiB"]


@dataclass(frozen=True)
class Grid:
    prefixes: list[int]
    batches: list[int]
    new_tokens: int
    repeats: int


def _spread_text(spread: Spread | None, form: str) -> str:
    if spread is None:
        return ""
    median, low, high = (format(value, form) for value in (spread.median, spread.low, spread.high))
    return median if low == high else f"{median} ({low}-{high})"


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

    def cells(self) -> list[str]:
        rate = _spread_text(self.tokens_per_second, ".1f" if self.tokens_per_second.median < 100 else ".0f")
        ratios = (self.over_stock, self.kernel_gain, self.plan_gain, self.compression_gain)
        return [rate, *(_spread_text(ratio, ".2f") for ratio in ratios), f"{self.peak_bytes / 2**20:.0f}"]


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
        return as_html(self.rows(), lines=self.table_lines())

    def table_lines(self) -> list[str]:
        prefill = Table("Prefill", [*_CASE, *_SPEED], [])
        decode = Table("Decode", [*_CASE, *_SPEED, "KV MiB", "Of the limit"], [])
        for cell in self.cells:
            case, share = [str(cell.prefix), str(cell.batch), cell.variant], _spread_text(cell.bandwidth_share, ".0%")
            if cell.prefill:
                prefill.rows.append([*case, *cell.prefill.cells()])
            decode.rows.append([*case, *cell.decode.cells(), f"{cell.kv_bytes / 2**20:.1f}", share])
        return aligned(prefill, left=["Model"]) + aligned(decode, left=["Model"])

    def rows(self) -> Rows:
        grid, provenance, hardware = self.grid, self.provenance, self.provenance["hardware"]
        machine = f"{hardware['processor']}, {hardware['threads']} threads" if hardware["device"] == "cpu" else None
        bandwidth = Spread(*(value / 1e9 for value in vars(self.bandwidth).values()))
        rows = [
            ("Model", f"{provenance['model']} in {provenance['dtype']}, on {machine or hardware['device']}"),
            ("Figures", f"The median and range of {grid.repeats} rounds, with {grid.new_tokens} new tokens"),
            ("Bandwidth", f"{_spread_text(bandwidth, '.1f')} GB/s"),
        ]
        for name, kv in self.variants.items():
            if kv.plan.has_local_heads and not kv.plan.is_compressed:
                rows.append(("Heads", f"{name}: {heads_text(kv.plan)}"))
            rows += [(label, f"{name}: {text}") for label, text in compression_rows(kv.plan, kv.code)]
        rows += [("Skipped", f"{s.variant}, prefix {s.prefix}, batch {s.batch}: {s.reason}") for s in self.skipped]
        return rows + [("Note", note) for note in self.notes]

    def cell(self, prefix: int, batch: int, variant: str) -> Cell | None:
        return next((c for c in self.cells if (c.prefix, c.batch, c.variant) == (prefix, batch, variant)), None)

    def to_dict(self) -> dict[str, Any]:
        return {"format": PROFILE_FORMAT, "version": PROFILE_VERSION, **asdict(self)}
