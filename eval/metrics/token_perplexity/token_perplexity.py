"""Token-weighted perplexity, as an `evaluate` Metric. README.md is its card."""

from dataclasses import asdict
from typing import Any

import datasets
import evaluate

from strata.eval.texts import choose_model, text_perplexity

_INPUTS = """
Args:
    predictions (list of str): The texts.
    model: A loaded causal model, a folder or a Hub id. `model_id` is another name for it.
    tokenizer: Defaults to the one that is stored with the model.
    context (int): Tokens read from each text. Defaults to the model's, at most 8192.
    device, dtype, revision, trust_remote_code: How to load a named model.
Returns:
    perplexity, each scored text's losses and tokens, truncated and passed_over.
"""


class TokenPerplexity(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="The exponential of a causal model's mean loss over all the tokens of all the texts.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(self, predictions: list[str], context: int | None = None, **model: Any) -> dict[str, Any]:
        return asdict(text_perplexity(*choose_model(**model), predictions, context))
