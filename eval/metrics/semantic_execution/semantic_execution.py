"""The semantic confirmation, as an `evaluate` Metric. README.md is its card."""

from dataclasses import asdict
from typing import Any

import datasets
import evaluate

from strata.defaults import DEFAULT_CASES
from strata.eval.checks.semantic import confirm_on_texts
from strata.eval.texts import choose_model

_INPUTS = """
Args:
    predictions (list of str): The texts that the events are stated in.
    model: A loaded Strata model with a graph adapter, a folder or a Hub id. `model_id` is another name for it.
    tokenizer: Defaults to the one that is stored with the model.
    cases (int): Defaults to 2000.
    seed (int): Seeds the cases and the controls. Defaults to 0.
    context (int): Tokens in each window. Defaults to the model's, at most 8192.
    device, dtype, revision: How to load a named model.
Returns:
    cases, the counts typed, untyped, wrong_role, wrong_event, graph_off and top1, their intervals, and passed.
"""


class SemanticExecution(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="How often a model answers from a typed predicate graph, under five controls.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features({"predictions": datasets.Value("string")}),
        )

    def _compute(
        self,
        predictions: list[str],
        cases: int = DEFAULT_CASES,
        seed: int = 0,
        context: int | None = None,
        **model: Any,
    ) -> dict[str, Any]:
        result = confirm_on_texts(*choose_model(**model), predictions, cases, context, seed)
        return asdict(result) | {"outcome": result.outcome}
