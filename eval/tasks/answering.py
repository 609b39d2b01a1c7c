"""Questions as tokens, and a model's greedy replies. A context is read once, and each question from a copy of it."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus import tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.runner import Runner, digest, naming
from strata.eval.scoring import Scorer
from strata.generation_strata import CACHE_KEY

_MOST_READ_AGAIN = 128  # tokens of a question. A longer one gets no draft, since a wrong draft has it read twice.


@dataclass(frozen=True, eq=False)
class Question:
    task: str
    tokens: torch.Tensor  # the whole prompt
    answers: tuple[str, ...]  # any one counts
    text: str  # its last words, for a reader
    origin: str
    distance: int | None  # tokens from the answer's last mention to the prompt's end, if it has one
    max_new_tokens: int
    stops: str = ""  # characters that end a reply, once it has a word
    draft: tuple[int, ...] = ()  # the tokens with which a right reply is likely to begin

    @property
    def sha256(self) -> str:
        return tokens_sha256(self.tokens)


Replies = Mapping[Question, np.ndarray]


@dataclass(frozen=True, eq=False)
class Context:
    """Questions whose first `shared` tokens are the same. Each has at least one more."""

    questions: Sequence[Question]
    shared: int

    @classmethod
    def of(cls, questions: Sequence[Question]) -> "Context":
        first = questions[0].tokens
        return cls(questions, min(min(common_length(first, own.tokens), len(own.tokens) - 1) for own in questions))

    def only(self, questions: Sequence[Question]) -> "Context":
        """The cut stays where it is, so that a reply does not depend on which other questions are asked."""
        return Context(questions, self.shared)


def common_length(one: torch.Tensor, other: torch.Tensor) -> int:
    length = min(len(one), len(other))
    return int((one[:length] == other[:length]).cumprod(0).sum())


def count_questions(contexts: Sequence[Context]) -> int:
    return sum(len(context.questions) for context in contexts)


def first_questions(contexts: Sequence[Context], count: int) -> list[Context]:
    kept = []
    for context in contexts:
        if count > 0:
            kept.append(context.only(context.questions[:count]))
        count -= len(context.questions)
    return kept


def end_tokens(model: Any, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Those at which `generate` stops, and the tokenizer's own."""
    named = [getattr(model.generation_config, "eos_token_id", None), tokenizer.eos_token_id]
    return frozenset(int(token) for ids in named if ids is not None for token in np.ravel(ids))


@dataclass(frozen=True, eq=False)
class Answerer:
    """One model's replies: always its likeliest token, whatever sampling or penalty its generation config names."""

    scorer: Scorer
    tokenizer: PreTrainedTokenizerBase
    ends: frozenset[int]

    def text(self, reply: Sequence[int] | np.ndarray) -> str:
        return str(self.tokenizer.decode([int(token) for token in reply], skip_special_tokens=True))

    def _step(self, tokens: torch.Tensor, cache: Any, count: int = 1) -> tuple[torch.Tensor, Any]:
        """The likeliest token after each of the last `count`."""
        model = self.scorer.model
        ids = tokens[None].to(model.device)
        output = model(input_ids=ids, use_cache=True, logits_to_keep=count, **{CACHE_KEY: cache})
        if not (logits := output.logits[0, -count:]).max().isfinite():
            raise StrataError(f"The model's logits are not finite in {model.dtype}. Try --dtype float32.")
        if output.get(CACHE_KEY) is None:
            raise StrataError(f"{type(model).__name__} returns no `{CACHE_KEY}`, so it cannot be asked questions.")
        return logits.argmax(-1).cpu(), output[CACHE_KEY]

    def _tokens(self, asked: torch.Tensor, context: Any, draft: torch.Tensor) -> Iterator[int]:
        """The reply, without an end. As far as it is the `draft`, it takes one step."""
        found, cache = self._step(torch.cat([asked, draft]), copy.deepcopy(context), len(draft) + 1)
        agreed = common_length(found, draft)
        yield from found[: agreed + 1].tolist()
        tokens = found[-1:]
        if agreed < len(draft):  # not every cache can take tokens back
            del cache
            tokens, cache = torch.cat([asked, found[: agreed + 1]]), copy.deepcopy(context)
        while True:
            tokens, cache = self._step(tokens, cache)
            yield int(tokens)

    def _reply(self, question: Question, shared: int, cache: Any, draft: Sequence[int]) -> np.ndarray:
        asked, reply = question.tokens[shared:], list[int]()
        ended = re.compile(rf"\w.*[{re.escape(question.stops)}]", re.DOTALL) if question.stops else None
        drafted = question.max_new_tokens - 1 if len(asked) <= _MOST_READ_AGAIN else 0
        known = list(takewhile(lambda token: token < self.scorer.vocab_size, draft[:drafted]))
        for token in islice(self._tokens(asked, cache, asked.new_tensor(known)), question.max_new_tokens):
            reply.append(token)
            if token in self.ends or (ended and ended.search(self.text(reply))):
                break
        return np.array(reply)

    @torch.no_grad()
    def _replies(self, context: Context, runner: Runner, others: Replies) -> list[np.ndarray]:
        replies, cache = [], None
        for question in context.questions:
            settings = digest(context.shared, question.max_new_tokens, question.stops, sorted(self.ends))
            key = ["reply", question.sha256, settings, self.scorer.key]
            if (reply := runner.store.get(key)) is None:
                draft = others[question][:-1].tolist() if question in others else question.draft
                with naming(question.origin), self.scorer.running():
                    if cache is None and context.shared:
                        _, cache = self._step(question.tokens[: context.shared], None)
                    reply = runner.store.put(key, self._reply(question, context.shared, cache, draft))
            replies.append(reply)
        return replies

    def replies(
        self, contexts: Sequence[Context], runner: Runner, description: str, others: Replies | None = None
    ) -> dict[Question, np.ndarray]:
        """The new tokens for every question. Each process reads its share of the contexts.

        The replies of `others` change none, and save steps wherever this model's begin alike.
        """
        done = runner.map(lambda i: self._replies(contexts[i], runner, others or {}), len(contexts), description)
        questions = (question for context in contexts for question in context.questions)
        return dict(zip(questions, (reply for replies in done for reply in replies), strict=True))
