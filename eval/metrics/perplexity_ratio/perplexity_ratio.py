"""The paired perplexity ratio, as an `evaluate` Comparison. README.md is its card."""

from dataclasses import asdict
from typing import Any

import datasets
import evaluate

from strata.defaults import DEFAULT_MARGIN, MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.statistics import check_margin, compare_perplexity, ratio_outcome

_INPUTS = """
Args:
    predictions (list of float): The candidate's summed negative log-likelihood for each document, in nats.
    references (list of float): The reference's, on the same tokens.
    tokens (list of int): How many tokens each sum covers.
    margin (float): The interval must end below this. Defaults to 1.03.
    seed (int): Seeds the bootstrap. Defaults to 0.
Returns:
    documents, tokens, reference and candidate (perplexities), ratio, interval, margin, outcome and passed.
"""


class PerplexityRatio(evaluate.Comparison):
    def _info(self) -> evaluate.ComparisonInfo:
        loss = datasets.Value("float64")
        return evaluate.ComparisonInfo(
            description="Candidate over reference perplexity, with a 95% interval from resampling whole documents.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features({"predictions": loss, "references": loss, "tokens": datasets.Value("int64")}),
        )

    def _compute(
        self,
        predictions: list[float],
        references: list[float],
        tokens: list[int],
        margin: float = DEFAULT_MARGIN,
        seed: int = 0,
    ) -> dict[str, Any]:
        check_margin(margin)
        if len(tokens) < MIN_DOCUMENTS:
            raise StrataError(f"A verdict needs at least {MIN_DOCUMENTS} documents; got {len(tokens)}.")
        result = compare_perplexity(references, predictions, tokens, seed)
        assert result.interval is not None
        outcome = ratio_outcome(result.interval, margin)
        return asdict(result) | {"margin": margin, "outcome": outcome, "passed": result.is_below(margin)}
