"""Sharing documents between confirmation and calibration."""

from strata.corpus.documents import Data
from strata.corpus.windows import WindowMaker, Windows


def split_corpus(
    maker: WindowMaker,
    data: Data,
    calibration_data: Data | None,
    *,
    confirm: int,
    calibrate: int,
    at_least: int,
    purpose: str = "calibration",
) -> tuple[Windows, Windows]:
    """Up to `confirm` and `calibrate` windows that share no document; confirmation gets `at_least` its number."""
    if calibration_data is not None:
        return (
            maker.take(data, confirm, at_least, f"a verdict needs {at_least}"),
            maker.take(calibration_data, calibrate, 1, f"{purpose} needs one that is not among the confirmation's"),
        )
    pool = maker.take(data, confirm + calibrate, at_least + 1, f"a verdict needs {at_least} and {purpose} one more")
    # A short supply is shared in proportion. Calibration is spread over the pool, in case the source is sorted.
    share = min(max(len(pool) * calibrate // (confirm + calibrate), 1), len(pool) - at_least)
    chosen = {(2 * i + 1) * len(pool) // (2 * share) for i in range(share)}
    return Windows(window for i, window in enumerate(pool) if i not in chosen), Windows(pool[i] for i in sorted(chosen))
