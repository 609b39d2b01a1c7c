"""What a model is asked, as tokens: a context, and the questions and cloze items that continue it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from strata.corpus import tokens_sha256
from strata.eval.tasks.grading import ANY
from strata.eval.tasks.thinking import ThinkingMarkers

RANDOM_TOKENS, PROSE = COPIES = ("random tokens", "prose")  # the cloze items of recall

_KNOWN_MARKERS = ThinkingMarkers()


@dataclass(frozen=True, eq=False)
class Question:
    """A prompt that a model replies to. It need not have answers."""

    task: str
    tokens: torch.Tensor  # the whole prompt
    answers: tuple[str, ...]
    text: str  # its last words, for a reader
    origin: str
    distance: int | None  # tokens from the answer's last mention to the prompt's end, if it has one
    max_new_tokens: int  # of the final answer
    stops: str = ""  # characters that end a reply, once it has a word
    match: str = ANY
    record_sha256: str | None = None  # of a user's question, whatever template or tokenizer it is asked through
    markers: ThinkingMarkers = _KNOWN_MARKERS
    thinking_tokens: int = 0  # that a reply may spend before its answer
    is_thinking: bool = False  # the prompt itself opens the thinking
    has_long_reply: bool = False  # which may outgrow a window that the prompt fits in

    @property
    def sha256(self) -> str:
        return tokens_sha256(self.tokens)

    @property
    def hashes(self) -> tuple[str, ...]:
        """By which a plan records that this question chose it."""
        return tuple(digest for digest in (self.record_sha256, self.sha256) if digest)

    @property
    def most_tokens(self) -> int:
        return self.thinking_tokens + self.max_new_tokens

    def outgrows(self, intact_tokens: int, reply_tokens: int) -> bool:
        """Whether a plan that keeps so many tokens whole could change a reply of this length."""
        return len(self.tokens) + (reply_tokens - 1 if self.has_long_reply else 0) > intact_tokens


class Continuation(NamedTuple):
    """Tokens that are forced after a context. The last `scored` of them are predicted."""

    tokens: torch.Tensor
    scored: int

    @property
    def labels(self) -> torch.Tensor:
        return self.tokens[-self.scored :]


class Cloze(NamedTuple):
    """A continuation whose right end stands far back in the context: a copy, or the answer to a planted fact."""

    task: str
    continuation: Continuation
    distance: int
    text: str = ""  # for a reader
    asks_system_prompt: bool = False  # of a chat


@dataclass(frozen=True, eq=False)
class Context:
    """Tokens that are read once. Each question begins with them, and has at least one more."""

    tokens: torch.Tensor
    origin: str
    questions: Sequence[Question] = ()
    clozes: Sequence[Cloze] = ()
    unit: str = ""  # contexts of one document have the same, since they are not independent.
    length: int = 0  # of a planted one, with what follows it
    for_long_replies: bool = False  # its questions serve free generation alone

    @classmethod
    def of(cls, questions: Sequence[Question]) -> "Context":
        first = questions[0].tokens
        shared = min(min(common_length(first, other.tokens), len(other.tokens) - 1) for other in questions)
        return cls(first[:shared], questions[0].origin, questions, unit=questions[0].sha256)

    @property
    def shared(self) -> int:
        return len(self.tokens)

    def only(self, questions: Sequence[Question]) -> "Context":
        return replace(self, questions=questions)

    def continued(self, question: Question, reply: np.ndarray) -> Continuation:
        return Continuation(torch.cat([question.tokens[self.shared :], torch.as_tensor(reply)]), len(reply))


def common_length(one: torch.Tensor, other: torch.Tensor) -> int:
    length = min(len(one), len(other))
    return int((one[:length] == other[:length]).cumprod(0).sum())


def count_questions(contexts: Sequence[Context]) -> int:
    return sum(len(context.questions) for context in contexts)


def question_hashes(contexts: Sequence[Context]) -> list[str]:
    return [digest for context in contexts for question in context.questions for digest in question.hashes]


def keeping(contexts: Sequence[Context], is_kept: Callable[[Question], bool]) -> list[Context]:
    """Without the other questions, and without the contexts that are then empty."""
    kept = [context.only(list(filter(is_kept, context.questions))) for context in contexts]
    return [context for context in kept if context.questions]
