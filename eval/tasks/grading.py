"""Whether a reply is right."""

import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

import regex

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
