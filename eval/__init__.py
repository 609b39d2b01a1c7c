"""Confirmations: what a plan saves, and what it loses against its reference."""

from pathlib import Path
from typing import Any

from strata.errors_strata import StrataError

_METRICS = Path(__file__).with_name("metrics")


def load(name: str, **options: Any) -> Any:
    """One of Strata's `evaluate` modules: perplexity_ratio, retained_answers, retained_replies, token_perplexity or
    semantic_execution.

    It needs no network. The keywords go to `evaluate.load`.
    """
    import evaluate

    names = sorted(path.stem for path in _METRICS.glob("*/*.py"))
    if name not in names:
        raise StrataError(f"Strata has no evaluate module {name!r}. It has {', '.join(names)}.")
    return evaluate.load(str(_METRICS / name), **options)
