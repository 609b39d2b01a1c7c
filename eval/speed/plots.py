"""The pictures of a profile."""

from collections.abc import Callable
from pathlib import Path

from strata.eval.speed.report import Cell, Profile
from strata.runtime.timing import Spread


def _mebibytes(size: int) -> Spread:
    return Spread.of([size / 2**20])


# For each file: the axis's label, and what a cell shows.
_PICTURES: dict[str, tuple[str, Callable[[Cell], Spread | None]]] = {
    "decode.png": ("Decode (tokens/s)", lambda cell: cell.decode.tokens_per_second),
    "prefill.png": ("Prefill (tokens/s)", lambda cell: cell.prefill.tokens_per_second if cell.prefill else None),
    "bandwidth.png": ("Share of the bandwidth limit", lambda cell: cell.bandwidth_share),
    "kv.png": ("KV cache (MiB)", lambda cell: _mebibytes(cell.kv_bytes)),
    "peak_memory.png": ("Peak memory while decoding (MiB)", lambda cell: _mebibytes(cell.decode.peak_bytes)),
}


def draw_profile(profile: Profile, folder: Path) -> None:
    """A panel for each batch, with a bar for each prefix and variant. Whiskers span the rounds."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    prefixes, names = profile.grid.prefixes, list(profile.variants)
    width = 0.8 / len(names)
    for file, (label, read) in _PICTURES.items():
        shown = [(cell, spread) for cell in profile.cells if (spread := read(cell))]
        if not (batches := sorted({cell.batch for cell, _ in shown})):
            continue
        figure = Figure(figsize=(max(3 * len(batches), 7), 4), layout="constrained")
        panels = dict(zip(batches, figure.subplots(1, len(batches), sharey=True, squeeze=False)[0], strict=True))
        for cell, spread in shown:
            number = names.index(cell.variant)
            place = prefixes.index(cell.prefix) + (number - (len(names) - 1) / 2) * width
            errors = [[spread.median - spread.low], [spread.high - spread.median]]
            panels[cell.batch].bar(place, spread.median, width, yerr=errors, color=f"C{number}")
        for batch, axes in panels.items():
            axes.set(
                title=f"Batch {batch}", xlabel="Prefix (tokens)", xticks=range(len(prefixes)), xticklabels=prefixes
            )
        panels[batches[0]].set_ylabel(label)
        patches = [Patch(color=f"C{number}") for number in range(len(names))]
        legend = figure.legend(patches, names, loc="outside lower center", ncols=min(len(names), 5), frameon=False)
        for text in legend.get_texts():  # plans are named after the user's files
            text.set_parse_math(False)
        figure.savefig(folder / file, dpi=110)
