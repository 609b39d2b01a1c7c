"""The paired comparison of two models' replies, as an `evaluate` Comparison. README.md is its card."""

from typing import Any

import datasets
import evaluate

from strata.defaults import MIN_QUESTIONS
from strata.errors_strata import StrataError
from strata.eval.checks.answers import judge_right_answers
from strata.eval.tasks.grading import ANY, MATCHES, find_answer
from strata.eval.tasks.thinking import ThinkingMarkers, restore_channels

_INPUTS = """
Args:
    predictions (list of str): The candidate's reply to each question. Only what follows its thinking is graded.
    references (list of str): The reference's reply to the same question.
    answers (list of str, or of lists of str): What a right reply holds. Of a list, any one counts.
    contexts (list of int or str): A label of each question's context. By default each has its own.
    tasks (list of int or str): A label of each question's task. Each task must then pass by itself.
    match (str): "any" answer counts, "all" are needed, or one must be the reply's "last_number". Defaults to "any".
    opens_thinking (bool): The prompts end by opening the thinking, so a reply that never closes it has no answer.
        By default, this is so if some reply closes a thinking that it did not open.
    seed (int): Unused, since the interval draws nothing.
Returns:
    questions, reference and candidate (shares of right answers), retained, interval, lost, gained, changed,
    unfinished, threshold, outcome, reasons, advice and passed.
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
        listed = answers if answers is None else [[one] if isinstance(one, str) else one for one in answers]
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
        tasks: list[int] | list[str] | None = None,
        match: str = ANY,
        opens_thinking: bool | None = None,
    ) -> dict[str, Any]:
        if (count := len(answers)) < MIN_QUESTIONS:
            raise StrataError(f"A verdict needs at least {MIN_QUESTIONS} questions; got {count}.")
        for name, labels in {"contexts": contexts, "tasks": tasks}.items():
            if labels is not None and len(labels) != count:
                raise StrataError(f"{name} needs one label for each of the {count} questions; got {len(labels)}.")
        if match not in MATCHES:
            raise StrataError(f"match must be one of {', '.join(MATCHES)}; got {match!r}.")
        rows = list(zip(references, predictions, answers, strict=True))
        for number, (reference, prediction, right) in enumerate(rows, 1):
            if None in (reference, prediction) or not right or not all(answer and answer.strip() for answer in right):
                raise StrataError(f"Question {number} lacks a reply or an answer. Leave it out of every list.")
        markers = ThinkingMarkers()
        sides = [list(map(restore_channels, replies)) for replies in (references, predictions)]
        if opens_thinking is None:
            opens_thinking = any(markers.begins_inside(reply) for replies in sides for reply in replies)
        finals = [[markers.final_answer(reply, opens_thinking) for reply in replies] for replies in sides]
        marks = [[find_answer(*pair, match) for pair in zip(replies, answers, strict=True)] for replies in finals]
        result = judge_right_answers(marks, range(count) if contexts is None else contexts, tasks or [0] * count)
        return result | {
            "changed": sum(reference != prediction for reference, prediction in zip(*finals, strict=True)),
            "unfinished": [sum(markers.is_thinking(reply, opens_thinking) for reply in replies) for replies in sides],
        }
