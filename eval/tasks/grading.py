"""Whether a reply is right, and how many right ones a candidate retains. Text and arrays in, numbers out."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np
import regex
from numpy.typing import ArrayLike

from strata.defaults import MIN_DOCUMENTS
from strata.eval.statistics import bootstrap

MIN_RETAINED = 0.95
# Below either, the reference's right answers are too few to retain, or may be guesses.
MIN_RIGHT, MIN_SHARE = 8, 0.2

# A right reply holds any one of the answers, holds all of them, or has one as its last number.
ANY, ALL, LAST_NUMBER = MATCHES = ("any", "all", "last_number")

_LETTER = r"(?:(?![\u0e00-\u0eff\u2e80-\ud7ff])[\p{L}\p{N}])"  # or digit, of a script that sets its words apart
_MARK = r"[\p{M}\u200c\u200d]"  # and the joiners, which also stand inside a word
_SIGN = r"(?<![\p{N}\p{L}&&\P{Han}])-\p{Sc}?"  # after a word or a number, it is a hyphen
_NUMBER = regex.compile(rf"(?V1)(?:{_SIGN})?(?:\d+(?:,\d{{3}})*(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+)?")
_WHOLE_NUMBER = regex.compile(
    r"-?[1-9](?:[0-9]{0,2}(?:[, ][0-9]{3}){1,9}|[0-9]{0,30})(?:\.0+|\.[0-9]+[eE]\+[0-9]{1,2})?"
)
_PLAIN_FORMS = str.maketrans({"\u2019": "'", "\u2212": "-", "\u2013": "-", "\u2044": "/", "\u2215": "/"})


def _normal(text: str) -> str:
    text = regex.sub(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])", " ", text)  # or 1½ would become 11/2
    text = regex.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return " ".join(unicodedata.normalize("NFKC", text).translate(_PLAIN_FORMS).split())


def _spellings(answer: str) -> str:
    """A whole number counts in the forms that spreadsheets and models give it: 1200, 1,200, 1 200, 1200.0, 1.2E+03."""
    if not _WHOLE_NUMBER.fullmatch(answer) or (value := Fraction(regex.sub("[, ]", "", answer))).denominator > 1:
        return regex.escape(answer)
    digits = f"{value.numerator:,}".replace(",", "[, ]?")
    return rf"(?:{regex.escape(answer)}|{digits}(?:\.0+)?)"


@lru_cache(maxsize=4096)
def answer_pattern(answer: str) -> regex.Pattern[str]:
    """`answer` as whole words, with their combining marks, or as a whole number, with its sign and its fraction.

    Case and a final full stop do not count. A single letter keeps its case, since the choice "A" is not the article.
    """
    answer = _normal(answer).removesuffix(".") or answer
    before, after = "", rf"(?!{_MARK})"
    if regex.match(rf"{_LETTER}|-\d", answer):
        before += rf"(?<!{_LETTER}{_MARK}*)"
    if regex.search(rf"{_LETTER}{_MARK}*$", answer):
        after += rf"(?!{_LETTER})"
    if regex.match(r"\p{Sc}?\.?\d", answer):
        before += rf"(?<!\d[.,/:]|(?<![\w.])\.|{_SIGN})"
    if regex.match(r"\d+/\d", answer):
        before += r"(?<!\d )"
    if answer[-1:].isdigit():
        after += r"(?![.,/:]\d| \d+/\d)"
    case = regex.IGNORECASE if len(answer) > 1 else 0
    return regex.compile(before + _spellings(answer) + after, case | regex.V1)


def last_number(text: str) -> Fraction | None:
    """The value of the last number in `text`, if it has one."""
    numbers = _NUMBER.findall(_normal(text))
    try:
        whole, _, divisor = regex.sub(r"[,\p{Sc}]", "", numbers[-1]).partition("/")
        return Fraction(whole) / int(divisor or 1)
    except (IndexError, ValueError, ZeroDivisionError):
        return None


def find_answer(reply: str, answers: Sequence[str], match: str = ANY) -> bool:
    """Whether `reply`, which holds no thinking, is right."""
    if match == LAST_NUMBER:
        number = last_number(reply)
        return number is not None and number in map(last_number, answers)
    text = _normal(reply)
    found = [answer_pattern(answer).search(text) for answer in answers]
    return all(found) if match == ALL else any(found)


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


def _is_able(right: np.ndarray) -> bool:
    return bool(right.sum() >= MIN_RIGHT and right.mean() >= MIN_SHARE)


def _retained(kept: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Both are `[..., tasks]`. Of several tasks, none counts for more than the reference got right in it."""
    if right.shape[-1] > 1:
        kept = np.minimum(kept, right)
    return kept.sum(-1) / right.sum(-1)


def compare_answers(
    reference: ArrayLike, candidate: ArrayLike, contexts: ArrayLike, seed: int = 0, tasks: ArrayLike | None = None
) -> Retention:
    """From whether each model got each question right, and labels of the question's context and of its task.

    Questions on one context are not independent, so contexts are resampled. Too few of them leave only the questions.
    """
    before, after = np.asarray(reference, dtype=bool), np.asarray(candidate, dtype=bool)
    if not len(before):
        return Retention(questions=0, reference=0.0, candidate=0.0, retained=None, interval=None, lost=0, gained=0)
    names, task_of = np.unique(np.zeros(len(before)) if tasks is None else np.asarray(tasks), return_inverse=True)
    retained = interval = None
    if _is_able(before) or any(_is_able(before[task_of == task]) for task in range(len(names))):
        labels, unit_of = np.unique(np.asarray(contexts), return_inverse=True)
        if len(labels) < MIN_DOCUMENTS:
            unit_of = np.arange(len(before))
        kept, right = np.zeros((2, unit_of.max() + 1, len(names)))
        np.add.at(kept, (unit_of, task_of), after)
        np.add.at(right, (unit_of, task_of), before)
        retained, interval = bootstrap(_retained, kept, right, seed=seed)
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    return Retention(len(before), float(before.mean()), float(after.mean()), retained, interval, lost, gained)
