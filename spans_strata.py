"""Positions in a text: whole numbers, character spans, and the tokens that a span covers."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

from .errors_strata import StrataError

# Characters from the first up to but not including the second, as in a slice. Only a scope's may be open.
Span = tuple[int, int | None]


def read_position(value: Any, what: str) -> int | None:
    """A whole number from 0, also as a tensor, or as the float or the digits that a table makes of it."""
    if value is None:
        return None
    try:
        is_whole = value.isdecimal() if isinstance(value, str) else isinstance(value, float) and value.is_integer()
        position = int(value) if is_whole else operator.index(value)
    except TypeError:
        position = None
    if position is None or isinstance(value, bool):
        raise StrataError(f"{what} must be a whole number; got {value!r:.40}.")
    if position < 0:
        raise StrataError(f"{what} is {position}, which lies outside the text. Positions count from 0.")
    return position


def read_span(value: Any, owner: str, may_be_open: bool = False) -> Span | None:
    if value is None:
        return None
    pair = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(pair, list | tuple) and len(pair) == 2:
        start, end = (read_position(part, f"An end of the span of {owner}") for part in pair)
        if start is not None and (may_be_open if end is None else start < end):
            return start, end
    raise StrataError(f"The span of {owner} must be [start, end], with at least one character; got {value!r:.40}.")


class TokenOffsets:
    """Finds the tokens of character spans. `offsets` are a tokenizer's; special tokens have empty ones."""

    def __init__(self, offsets: Sequence[Sequence[int]], text: str) -> None:
        self._text = text
        self._index = [index for index, (start, end) in enumerate(offsets) if start < end]
        self._starts, self._ends = ([offsets[index][side] for index in self._index] for side in (0, 1))

    @classmethod
    def of(cls, text: str, tokenizer: Any, **options: Any) -> "TokenOffsets":
        if not isinstance(text, str):
            raise StrataError(f"A graph is anchored in one row's text; got a {type(text).__name__}.")
        try:
            encoded = tokenizer(text, **{"verbose": False} | options, return_offsets_mapping=True)
            offsets = encoded["offset_mapping"]
        except (KeyError, NotImplementedError) as error:
            raise StrataError(f"{type(tokenizer).__name__} gives no offsets. Anchor the nodes by token.") from error
        mask = encoded.get("attention_mask", [1] * len(offsets))
        if hasattr(offsets, "tolist"):
            offsets, mask = offsets.tolist()[0], mask.tolist()[0]
        return cls([pair for pair, real in zip(offsets, mask, strict=True) if real], text)

    def tokens(self, span: Span, owner: str) -> tuple[int, int]:
        """The first token that overlaps `span`, and the one after the last."""
        start, end = span[0], len(self._text) if span[1] is None else span[1]
        if start >= len(self._text) or end > len(self._text):
            raise StrataError(
                f"The span {list(span)} of {owner} lies outside the text of {len(self._text)} characters."
            )
        first, after = bisect_right(self._ends, start), bisect_left(self._starts, end)
        if first >= after or (span[1] is not None and self._text[self._ends[-1] : end].strip()):
            raise StrataError(f"The tokenizer drops or truncates the characters in the span {list(span)} of {owner}.")
        return self._index[first], self._index[after - 1] + 1
