"""A reply as text: where it ends, its final answer, and whether that is right."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from strata.eval.tasks.grading import ALL, ANY, find_answer
from strata.eval.tasks.prompts import Question

_MARKER_TOKENS = 48  # in which the longest marker of thinking fits
_LONGEST_ANSWER = 64  # tokens


class Reply(NamedTuple):
    """As it is graded."""

    answer: str  # without the thinking
    tokens: int
    is_right: bool
    is_cut: bool  # by a limit, and not by its own end
    is_thinking: bool  # at its end, so that it has no final answer


def _has_stopped(answer: str, stops: str) -> bool:
    return bool(stops and re.search(rf"\w.*[{re.escape(stops)}]", answer, re.DOTALL))


@dataclass(frozen=True, eq=False)
class Grader:
    tokenizer: PreTrainedTokenizerBase
    ends: frozenset[int]

    @classmethod
    def of(cls, model: Any, tokenizer: PreTrainedTokenizerBase) -> "Grader":
        """A reply ends where `generate` stops, and at the tokenizer's own end."""
        named = [getattr(model.generation_config, "eos_token_id", None), tokenizer.eos_token_id]
        return cls(tokenizer, frozenset(int(token) for ids in named if ids is not None for token in np.ravel(ids)))

    def text(self, reply: Sequence[int] | np.ndarray, with_special_tokens: bool = False) -> str:
        return str(self.tokenizer.decode([int(token) for token in reply], skip_special_tokens=not with_special_tokens))

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        tokens = sorted({*added, *self.tokenizer.all_special_tokens}, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)))

    def grade(self, question: Question, reply: np.ndarray) -> Reply:
        whole = self.text(reply, with_special_tokens=True)
        answer = question.markers.final_answer(whole, question.is_thinking)
        answer = self.text(reply) if answer == whole else self._special_tokens.sub("", answer).lstrip()
        return Reply(
            answer=answer,
            tokens=len(reply),
            is_right=find_answer(answer, question.answers, question.match),
            is_cut=int(reply[-1]) not in self.ends and not _has_stopped(answer, question.stops),
            is_thinking=question.markers.is_thinking(whole, question.is_thinking),
        )

    def answer_span(self, question: Question, reply: np.ndarray) -> slice:
        """The tokens at which a right reply first names its answer.

        A model that thinks reads the far context there, and later only copies itself.
        """

        def holds(start: int, end: int) -> bool:
            return find_answer(self.text(reply[start:end]), question.answers, ALL if question.match == ALL else ANY)

        if not holds(0, len(reply)):  # it spells the number in another way
            return slice(max(len(reply) - 8, 0), len(reply))
        end = bisect_left(range(len(reply)), True, key=lambda end: holds(0, end))
        start = bisect_left(range(end), True, lo=1, key=lambda start: not holds(start, end)) - 1
        return slice(max(start, end - _LONGEST_ANSWER), end)


@dataclass(eq=False)
class Draft:
    """A reply as it grows. The answer's limit and its stops hold from where the thinking ends."""

    question: Question
    grader: Grader
    tokens: list[int] = field(default_factory=list)
    is_done: bool = False

    def __post_init__(self) -> None:
        self._is_thinking, self._thought = self.question.is_thinking, 0  # the tokens before the answer

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.is_done = token in self.grader.ends or len(self.tokens) == self.question.most_tokens or self._is_full()

    def _is_full(self) -> bool:
        question, tokens, text = self.question, self.tokens, self.grader.text
        if not (question.thinking_tokens or question.stops):
            return False
        latest, was_thinking = text(tokens[-_MARKER_TOKENS:], with_special_tokens=True), self._is_thinking
        self._is_thinking = question.markers.is_thinking(latest, was_thinking)
        if was_thinking or self._is_thinking or (self._thought and not text(tokens[self._thought :]).strip()):
            self._thought = len(tokens)
        if self._is_thinking and self._thought >= question.thinking_tokens:
            return True
        if len(tokens) - self._thought >= question.max_new_tokens and not question.markers.may_open(latest):
            return True
        return _has_stopped(text(tokens[self._thought :]), question.stops)
