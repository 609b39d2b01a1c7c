"""Questions as tokens, and a model's greedy replies. A context is read once, and each question from a copy of it."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus import tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.runner import Runner, digest, naming
from strata.eval.scoring import Scorer
from strata.generation_strata import CACHE_KEY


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

    @property
    def sha256(self) -> str:
        return tokens_sha256(self.tokens)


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

    def _step(self, tokens: torch.Tensor, cache: Any) -> tuple[int, Any]:
        model = self.scorer.model
        output = model(input_ids=tokens[None].to(model.device), use_cache=True, logits_to_keep=1, **{CACHE_KEY: cache})
        if not (logits := output.logits[0, -1]).max().isfinite():
            raise StrataError(f"The model's logits are not finite in {model.dtype}. Try --dtype float32.")
        if output.get(CACHE_KEY) is None:
            raise StrataError(f"{type(model).__name__} returns no `{CACHE_KEY}`, so it cannot be asked questions.")
        return int(logits.argmax()), output[CACHE_KEY]

    def _reply(self, question: Question, shared: int, cache: Any) -> np.ndarray:
        tokens, reply = question.tokens[shared:], list[int]()
        ended = re.compile(rf"\w.*[{re.escape(question.stops)}]", re.DOTALL) if question.stops else None
        while len(reply) < question.max_new_tokens:
            token, cache = self._step(tokens, cache)
            reply.append(token)
            if token in self.ends or (ended and ended.search(self.text(reply))):
                break
            tokens = torch.tensor([token])
        return np.array(reply)

    @torch.no_grad()
    def _replies(self, context: Context, runner: Runner) -> list[np.ndarray]:
        replies, cache = [], None
        for question in context.questions:
            settings = digest(context.shared, question.max_new_tokens, question.stops, sorted(self.ends))
            key = ["reply", question.sha256, settings, self.scorer.key]
            if (reply := runner.store.get(key)) is None:
                with naming(question.origin), self.scorer.running():
                    if cache is None and context.shared:
                        _, cache = self._step(question.tokens[: context.shared], None)
                    reply = runner.store.put(key, self._reply(question, context.shared, copy.deepcopy(cache)))
            replies.append(reply)
        return replies

    def replies(self, contexts: Sequence[Context], runner: Runner, description: str) -> dict[Question, np.ndarray]:
        """The new tokens for every question. Each process reads its share of the contexts."""
        done = runner.map(lambda index: self._replies(contexts[index], runner), len(contexts), description)
        questions = (question for context in contexts for question in context.questions)
        return dict(zip(questions, (reply for replies in done for reply in replies), strict=True))
