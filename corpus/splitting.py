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
    calibrate_at_least: int = 1,
    purpose: str = "calibration",
) -> tuple[Windows, Windows]:
    """Up to `confirm` and `calibrate` windows that share no document; confirmation gets `at_least` its number."""
    least, needs = calibrate_at_least, f"a verdict needs {at_least}"
    if not calibrate:
        return maker.take(data, confirm, at_least, needs), Windows([])
    others = "one" if least == 1 else str(least)
    if calibration_data is not None:
        return (
            maker.take(data, confirm, at_least, needs),
            maker.take(calibration_data, calibrate, least, f"{purpose} needs {others} not among the confirmation's"),
        )
    pool = maker.take(data, confirm + calibrate, at_least + least, f"{needs} and {purpose} {others} more")
    # A short supply is shared in proportion. Calibration is spread over the pool, in case the source is sorted.
    share = min(max(len(pool) * calibrate // (confirm + calibrate), least), len(pool) - at_least)
    chosen = {(2 * i + 1) * len(pool) // (2 * share) for i in range(share)}
    return Windows(window for i, window in enumerate(pool) if i not in chosen), Windows(pool[i] for i in sorted(chosen))
