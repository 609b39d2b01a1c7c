"""A low-bit cache, sparse V and its sweep in words."""

from collections.abc import Sequence

from strata.eval.kv_size import KVResult
from strata.eval.sparse_v import SparseVResult
from strata.model_card.selection_summary import Rows, ratio_text


def bits_text(kv: KVResult) -> str:
    return (
        f"{kv.key_bits}-bit keys and {kv.value_bits}-bit values, but for the last {kv.exact_window} tokens"
        f"{' and the sinks' if kv.sink_tokens else ''}"
    )


def compression_rows(kv: KVResult) -> Rows:
    rows = []
    if kv.key_bits and kv.ratio_16bit:
        centers = "keys centered" if kv.keys_centered else "keys not centered, which `strata localize` does"
        share = f"{kv.ratio_16bit:.1%} of a dense 16-bit cache"
        rows.append(("Low-bit", f"{bits_text(kv)}; {centers}; {share}, scales included"))
    if kv.sparse_v_threshold:
        rows.append(("Sparse V", f"skips a value below {kv.sparse_v_threshold:g} of a query's largest weight"))
    return rows


def _cells(row: SparseVResult) -> dict[str, str]:
    cells = {
        "Rows skipped": f"{row.skipped:.2%}",
        "Mass dropped": f"{row.dropped_mass:.1e}",
        "Perplexity": ratio_text(row.ratio, row.interval),
        "KL": "none" if row.kl is None else f"{row.kl:.1e}",
        "Recall": "no verdict" if row.recall is None else f"{row.recall:.3f}",
    }
    for speed in row.decode:
        text = "{:.1f} tokens/s, gain {:.2f} (quartiles {:.2f} to {:.2f})"
        label = f"Decode after {speed.prefix} tokens at batch {speed.batch}"
        cells[label] = text.format(speed.tokens_per_second, speed.gain, *speed.gain_quartiles)
    return cells | {"Checks": "pass" if row.passed else "FAIL"}


def sweep_table(sweep: Sequence[SparseVResult]) -> tuple[list[str], list[list[str]]]:
    """A header, and rows."""
    return ["Threshold", *_cells(sweep[0])], [[f"{row.tau:g}", *_cells(row).values()] for row in sweep]


def sweep_rows(sweep: Sequence[SparseVResult]) -> Rows:
    return [(f"tau {row.tau:g}", "; ".join(f"{name}: {text}" for name, text in _cells(row).items())) for row in sweep]
