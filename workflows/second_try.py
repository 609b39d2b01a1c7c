"""What `shrink` keeps back for a larger cache, in case its first plan does not pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from strata.corpus import Data, Window, WindowMaker
from strata.defaults import MIN_DOCUMENTS
from strata.eval.checks.perplexity import reach_of
from strata.eval.report import Report
from strata.eval.retention import ERROR, FAILED, UNDECIDED
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.sampling import count_by_task, split_contexts
from strata.eval.tasks.supply import FIRST_QUESTIONS

# The chances that each try passes a plan at its margin. Perplexity's 95% interval gives each half of the whole.
FIRST_ERROR, SECOND_ERROR = 0.8 * ERROR, 0.2 * ERROR
_LOSSLESS = 0.995


class Reserve(NamedTuple):
    data: Data  # that `windows` are of
    windows: Sequence[Window]
    questions: QuestionSet | None  # None, for the built-in ones


def share_out(questions: QuestionSet) -> tuple[QuestionSet, QuestionSet] | None:
    """For the two tries. None unless every task can spare a whole confirmation."""
    kept, taken = split_contexts(questions.confirmation)
    if any(count_by_task(taken)[task] < FIRST_QUESTIONS for task in questions.tasks):
        return None
    return replace(questions, confirmation=kept), replace(questions, confirmation=taken)


def keep_back(
    maker: WindowMaker, data: Data | None, confirmation: Sequence[Window], questions: QuestionSet | None
) -> Reserve | None:
    """None unless `data` has unused documents for a whole confirmation."""
    windows = [] if data is None else maker.more(data, len(confirmation))
    if data is None or len(windows) < MIN_DOCUMENTS or reach_of(windows) < reach_of(confirmation):
        return None
    return Reserve(data, windows, questions)


def needs_larger_cache(report: Report) -> bool:
    """Not where a check lost nothing, and only lacks the text to say so."""
    for result in report.results.values():
        parts = filter(None, [result, getattr(result, "prose", None), *getattr(result, "by_task", ())])
        figures = [figure for part in parts if (figure := getattr(part, "retained", 0.0)) is not None]
        if result.outcome == FAILED or (result.outcome == UNDECIDED and min(figures, default=1) < _LOSSLESS):
            return True
    return False
