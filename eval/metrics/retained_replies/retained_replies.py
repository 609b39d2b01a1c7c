"""The check of replies, as an `evaluate` Metric. README.md is its card."""

from typing import Any

import datasets
import evaluate

from strata.errors_strata import StrataError
from strata.workflows.confirm import evaluate_replies

_INPUTS = """
Args:
    predictions (list of str, or of lists of messages): Prompts. Only messages get the model's chat template.
    model (str or PreTrainedModel): A Strata folder or Hub id, or a loaded model.
    tasks (list of str): A label of each prompt's task. Each task must then pass by itself.
    Any other keyword goes to `strata.evaluate_replies`, such as plan, key_bits, tokenizer, device or dtype.
Returns:
    The `replies` section of a report:
    prompts, tokens, key_tokens, retained, interval, kl, outcome, passed and more.
"""


class RetainedReplies(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="How much of their probability the reference's replies keep under a plan, where they need it.",
            citation="",
            inputs_description=_INPUTS,
            features=[
                datasets.Features({"predictions": text}),
                datasets.Features({"predictions": datasets.List({"role": text, "content": text})}),
            ],
        )

    def _compute(
        self, predictions: list[Any], model: Any = None, tasks: list[str] | None = None, **options: Any
    ) -> dict[str, Any]:
        if model is None:
            raise StrataError("Pass the model to check, as model.")
        if tasks is not None and len(tasks) != len(predictions):
            raise StrataError(f"tasks needs one label for each of the {len(predictions)} prompts; got {len(tasks)}.")
        labels = tasks or [""] * len(predictions)
        records = [{"prompt": prompt, "task": task} for prompt, task in zip(predictions, labels, strict=True)]
        options = {"store": False, **options, "generation": False}
        report = evaluate_replies(model, tasks=records, **options)
        return report.to_dict()["replies"] | {"passed": report.outcomes["replies"] == "passed"}
