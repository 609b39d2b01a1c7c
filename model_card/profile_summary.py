"""A profile as text."""

from collections.abc import Sequence

from strata.eval.speed.report import Profile, Speed, Spread
from strata.model_card.compression_summary import compression_rows

_SPEED = [
    "Prefix",
    "Batch",
    "Model",
    "Tokens/s",
    "Over stock",
    "Kernel gain",
    "Plan gain",
    "Compression gain",
    "Peak MiB",
]
_NAME = _SPEED.index("Model")


def _spread(spread: Spread | None, form: str) -> str:
    if spread is None:
        return ""
    median, low, high = (format(value, form) for value in (spread.median, spread.low, spread.high))
    return median if low == high else f"{median} ({low}-{high})"


def _speed(speed: Speed) -> list[str]:
    rate = _spread(speed.tokens_per_second, ".1f" if speed.tokens_per_second.median < 100 else ".0f")
    ratios = (speed.over_stock, speed.kernel_gain, speed.plan_gain, speed.compression_gain)
    return [rate, *(_spread(ratio, ".2f") for ratio in ratios), f"{speed.peak_bytes / 2**20:.0f}"]


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Without the columns that are empty, and nothing at all without rows."""
    columns = []
    for number, (name, *cells) in enumerate(zip(header, *rows, strict=True)):
        if any(cells := list(map(str, cells))):
            width = max(map(len, [name, *cells]))
            columns.append([(str.ljust if number == _NAME else str.rjust)(text, width) for text in [name, *cells]])
    return [title, *("  ".join(line).rstrip() for line in zip(*columns, strict=True)), ""] if rows else []


def profile_tables(profile: Profile) -> list[str]:
    prefill = [[c.prefix, c.batch, c.variant, *_speed(c.prefill)] for c in profile.cells if c.prefill]
    decode = [
        [
            c.prefix,
            c.batch,
            c.variant,
            *_speed(c.decode),
            f"{c.kv_bytes / 2**20:.1f}",
            _spread(c.bandwidth_share, ".0%"),
        ]
        for c in profile.cells
    ]
    return _table("Prefill", _SPEED, prefill) + _table("Decode", [*_SPEED, "KV MiB", "Of the limit"], decode)


def profile_rows(profile: Profile) -> list[tuple[str, str]]:
    grid, provenance, hardware = profile.grid, profile.provenance, profile.provenance["hardware"]
    machine = f"{hardware['processor']}, {hardware['threads']} threads" if hardware["device"] == "cpu" else None
    bandwidth = Spread(*(value / 1e9 for value in vars(profile.bandwidth).values()))
    return [
        ("Model", f"{provenance['model']} in {provenance['dtype']}, on {machine or hardware['device']}"),
        ("Figures", f"The median and range of {grid.repeats} rounds, with {grid.new_tokens} new tokens"),
        ("Bandwidth", f"{_spread(bandwidth, '.1f')} GB/s"),
        *(
            ("Plan", f"{name}: {local} of {local + kv.global_heads} heads local, window {kv.local_window}")
            for name, kv in profile.variants.items()
            if (local := kv.local_heads + kv.graph_heads) and not (kv.key_bits or kv.sparse_v_threshold)
        ),
        *((label, f"{name}: {text}") for name, kv in profile.variants.items() for label, text in compression_rows(kv)),
        *(("Skipped", f"{s.variant}, prefix {s.prefix}, batch {s.batch}: {s.reason}") for s in profile.skipped),
        *(("Note", note) for note in profile.notes),
    ]
