"""The paired comparison of two models' replies, as an `evaluate` Comparison. README.md is its card."""

from dataclasses import asdict
from typing import Any

import datasets
import evaluate

from strata.defaults import MIN_QUESTIONS
from strata.errors_strata import StrataError
from strata.eval.tasks.grading import MIN_RETAINED, compare_answers, find_answer

_INPUTS = """
Args:
    predictions (list of str): The candidate's reply to each question.
    references (list of str): The reference's reply to the same question.
    answers (list of str, or of lists of str): What a right reply holds. Of a list, any one counts.
    contexts (list of int or str): A label of each question's context. By default each has its own.
    seed (int): Seeds the bootstrap. Defaults to 0.
Returns:
    questions, reference and candidate (shares of right answers), retained, interval, lost, gained, changed, threshold
    and passed.
"""


class RetainedAnswers(evaluate.Comparison):
    def _info(self) -> evaluate.ComparisonInfo:
        text = datasets.Value("string")
        return evaluate.ComparisonInfo(
            description="The candidate's right answers over the reference's, with a 95% interval over contexts.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features({"predictions": text, "references": text, "answers": datasets.List(text)}),
        )

    def add_batch(self, *, answers: Any = None, **inputs: Any) -> None:
        """Add several questions. An answer that is a string stands for a list of one."""
        listed = answers if answers is None else [[own] if isinstance(own, str) else own for own in answers]
        super().add_batch(answers=listed, **inputs)

    def add(self, *, answers: Any = None, **inputs: Any) -> None:
        """Add one question."""
        super().add(answers=[answers] if isinstance(answers, str) else answers, **inputs)

    def _compute(
        self,
        predictions: list[str],
        references: list[str],
        answers: list[list[str]],
        contexts: list[int] | list[str] | None = None,
        seed: int = 0,
    ) -> dict[str, Any]:
        if (count := len(answers)) < MIN_QUESTIONS:
            raise StrataError(f"A verdict needs at least {MIN_QUESTIONS} questions; got {count}.")
        if contexts is not None and len(contexts) != count:
            raise StrataError(f"contexts needs one label for each of the {count} questions; got {len(contexts)}.")
        rows = list(zip(references, predictions, answers, strict=True))
        for number, (reference, prediction, own) in enumerate(rows, 1):
            if None in (reference, prediction) or not own or not all(answer and answer.strip() for answer in own):
                raise StrataError(f"Question {number} lacks a reply or an answer. Leave it out of every list.")
        right = [list(map(find_answer, replies, answers)) for replies in (references, predictions)]
        result = compare_answers(right[0], right[1], range(count) if contexts is None else contexts, seed)
        changed = sum(reference != prediction for reference, prediction, _ in rows)
        return asdict(result) | {"changed": changed, "threshold": MIN_RETAINED, "passed": result.is_enough}
