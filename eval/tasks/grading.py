"""Whether a reply is right, and how many right ones a candidate retains. Text and arrays in, numbers out."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from strata.defaults import MIN_DOCUMENTS
from strata.eval.statistics import ratio_of_sums

MIN_RETAINED = 0.95
# Below either, the reference's right answers are too few to retain, or may be guesses.
MIN_RIGHT, MIN_SHARE = 8, 0.2

_LETTER = r"[^\W_\u0e00-\u0eff\u2e80-\ud7ff]"  # or digit, of a script that sets its words apart


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("\u2019", "'").split())


def answer_pattern(answer: str) -> re.Pattern[str]:
    """`answer` as whole words or a whole number. Case and a final full stop do not count.

    A single letter keeps its case, since the choice "A" is not the article.
    """
    answer = _normal(answer).removesuffix(".") or answer
    before = rf"(?<!{_LETTER})" * bool(re.match(_LETTER, answer)) + r"(?<!\d[.,])" * answer[:1].isdigit()
    after = rf"(?!{_LETTER})" * bool(re.match(_LETTER, answer[-1:])) + r"(?![.,]\d)" * answer[-1:].isdigit()
    return re.compile(before + re.escape(answer) + after, re.IGNORECASE if len(answer) > 1 else re.NOFLAG)


def find_answer(reply: str, answers: Sequence[str]) -> bool:
    return any(answer_pattern(answer).search(_normal(reply)) for answer in answers)


@dataclass(frozen=True)
class Retention:
    """`reference` and `candidate` are shares of right answers, and `lost` and `gained` counts."""

    questions: int
    reference: float
    candidate: float
    retained: float | None  # None where the reference gets too few right
    interval: tuple[float, float] | None
    lost: int
    gained: int

    @property
    def is_enough(self) -> bool | None:
        return None if self.retained is None else self.retained >= MIN_RETAINED


def compare_answers(reference: ArrayLike, candidate: ArrayLike, contexts: ArrayLike, seed: int = 0) -> Retention:
    """From whether each model got each question right, and a label of the question's context.

    Questions on one context are not independent, so contexts are resampled. Too few of them leave only the questions.
    """
    before, after = np.asarray(reference, dtype=bool), np.asarray(candidate, dtype=bool)
    retained = interval = None
    if before.sum() >= MIN_RIGHT and before.mean() >= MIN_SHARE:
        labels, groups = np.unique(np.asarray(contexts), return_inverse=True)
        groups = groups if len(labels) >= MIN_DOCUMENTS else np.arange(len(before))
        retained, interval = ratio_of_sums(np.bincount(groups, after), np.bincount(groups, before), seed)
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    return Retention(len(before), float(before.mean()), float(after.mean()), retained, interval, lost, gained)
