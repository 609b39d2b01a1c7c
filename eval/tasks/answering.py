"""Questions as tokens, and a model's greedy replies. A context is read once, and each question from a copy of it."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.configuration_strata import rope_switch_of
from strata.corpus import tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.tasks.grading import ANY, find_answer
from strata.eval.tasks.thinking import ThinkingMarkers
from strata.generation_strata import CACHE_KEY
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import Scorer
from strata.runtime.store import digest

_MOST_READ_AGAIN = 128  # tokens of a question. A longer one gets no draft, since a wrong draft has it read twice.
_LONGEST_DRAFT = 256  # tokens, whose logits are all held at once
_MARKER_TOKENS = 48  # in which the longest marker of thinking fits
_DRAFTED, _SHORT_REPLY, _LONG_REPLY = 2, 8, 400  # steps, for a forecast
_KNOWN_MARKERS = ThinkingMarkers()


@dataclass(frozen=True, eq=False)
class Question:
    task: str
    tokens: torch.Tensor  # the whole prompt
    answers: tuple[str, ...]
    text: str  # its last words, for a reader
    origin: str
    distance: int | None  # tokens from the answer's last mention to the prompt's end, if it has one
    max_new_tokens: int  # of the final answer
    stops: str = ""  # characters that end a reply, once it has a word
    draft: tuple[int, ...] = ()  # the tokens with which a right reply is likely to begin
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


class Reply(NamedTuple):
    """As it is graded."""

    answer: str  # without the thinking
    tokens: int
    is_right: bool
    is_cut: bool  # by a limit, and not by its own end
    is_thinking: bool  # at its end, so that it has no final answer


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


def question_hashes(contexts: Sequence[Context]) -> list[str]:
    return [digest for context in contexts for question in context.questions for digest in question.hashes]


def keeping(contexts: Sequence[Context], is_kept: Callable[[Question], bool]) -> list[Context]:
    """Without the other questions, and without the contexts that are then empty."""
    kept = [context.only(list(filter(is_kept, context.questions))) for context in contexts]
    return [context for context in kept if context.questions]


def first_questions(contexts: Sequence[Context], count: int) -> list[Context]:
    kept = []
    for context in contexts:
        if count > 0:
            kept.append(context.only(context.questions[:count]))
        count -= len(context.questions)
    return kept


def _has_stopped(answer: str, stops: str) -> bool:
    return bool(stops and re.search(rf"\w.*[{re.escape(stops)}]", answer, re.DOTALL))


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

    @classmethod
    def of(cls, scorer: Scorer, tokenizer: PreTrainedTokenizerBase) -> "Answerer":
        return cls(scorer, tokenizer, end_tokens(scorer.model, tokenizer))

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

    def _step(self, tokens: torch.Tensor, cache: Any, count: int = 1) -> tuple[torch.Tensor, Any]:
        """The likeliest token after each of the last `count`."""
        model = self.scorer.model
        output = self.scorer.forward(tokens[None], use_cache=True, logits_to_keep=count, **{CACHE_KEY: cache})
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

    def _tokens_across(self, switch: int, text: torch.Tensor, shared: int, context: Any) -> Iterator[int]:
        """As `_tokens`, near LongRoPE's `switch`. A draft would pass it early, and a stock cache would miss it."""
        cache, seen = copy.deepcopy(context), shared
        while True:
            if seen <= switch < len(text):
                cache, seen = None, 0
            token, cache = self._step(text[seen:], cache)
            seen, text = len(text), torch.cat([text, token])
            yield int(token)

    def _reply(self, question: Question, shared: int, cache: Any, draft: Sequence[int]) -> np.ndarray:
        """The answer's limit and its stops hold from where the thinking ends."""
        asked, markers, reply = question.tokens[shared:], question.markers, list[int]()
        drafted = min(question.most_tokens - 1, _LONGEST_DRAFT) if len(asked) <= _MOST_READ_AGAIN else 0
        known = list(takewhile(lambda token: token < self.scorer.vocab_size, draft[:drafted]))
        tokens, config = self._tokens(asked, cache, asked.new_tensor(known)), self.scorer.model.config
        switch = getattr(config, "rope_switch", None) or rope_switch_of(getattr(config, "rope_parameters", None))
        if switch and shared <= switch < len(question.tokens) + question.most_tokens:
            tokens = self._tokens_across(switch, question.tokens, shared, cache)
        is_thinking, thought = question.is_thinking, 0  # the tokens before the answer
        for token in tokens:
            reply.append(token)
            if token in self.ends or len(reply) == question.most_tokens:
                break
            latest = self.text(reply[-_MARKER_TOKENS:], with_special_tokens=True)
            was_thinking, is_thinking = is_thinking, markers.is_thinking(latest, is_thinking)
            if was_thinking or is_thinking or (thought and not self.text(reply[thought:]).strip()):
                thought = len(reply)
            if is_thinking and thought >= question.thinking_tokens:
                break
            is_full = len(reply) - thought >= question.max_new_tokens and not markers.may_open(latest)
            if is_full or (question.stops and _has_stopped(self.text(reply[thought:]), question.stops)):
                break
        return np.array(reply)

    def _key(self, question: Question, shared: int) -> tuple[str, ...]:
        limits = question.max_new_tokens, question.thinking_tokens, question.stops, sorted(self.ends)
        markers = sorted(question.markers.openers | question.markers.closers)
        return "reply", question.sha256, digest(shared, *limits, markers), self.scorer.key

    @torch.no_grad()
    def _replies(self, context: Context, runner: Runner, others: Replies) -> list[np.ndarray]:
        replies, cache = [], None
        for question in context.questions:
            key = self._key(question, context.shared)
            if (reply := runner.store.get(key)) is None:
                draft = others[question][:-1].tolist() if question in others else question.draft
                with naming(question.origin):
                    if cache is None and context.shared:
                        _, cache = self._step(question.tokens[: context.shared], None)
                    reply = runner.store.put(key, self._reply(question, context.shared, cache, draft))
            replies.append(reply)
        return replies

    def replies(
        self, contexts: Sequence[Context], runner: Runner, description: str, others: Replies | None = None
    ) -> dict[Question, np.ndarray]:
        """The new tokens for every question. Each process reads its share of the contexts, and none is asked twice.

        The replies of `others` change none, and save steps wherever this model's begin alike.
        """
        keys = {question: self._key(question, context.shared) for context in contexts for question in context.questions}
        known = runner.store.small
        if left := keeping(contexts, lambda question: keys[question] not in known):
            done = runner.map(lambda index: self._replies(left[index], runner, others or {}), len(left), description)
            for context, replies in zip(left, done, strict=True):
                known |= zip(map(keys.__getitem__, context.questions), replies, strict=True)
        return {question: known[key] for question, key in keys.items()}


def answering_cost(words: str, contexts: Sequence[Context], under_plan: bool = False) -> Cost:
    """For the dense model, and the planned one too if `under_plan`. Most replies end well before their limit."""
    lengths, steps = [context.shared for context in contexts], 0
    for context in contexts:
        for question in context.questions:
            lengths.append(len(question.tokens) - context.shared)
            likely = _LONG_REPLY if question.has_long_reply else _DRAFTED if question.draft else _SHORT_REPLY
            steps += min(question.most_tokens, likely) + 1
    if under_plan:
        return Cost(words=words, dense=lengths, planned=lengths, decoded=2 * steps, caches=2)
    return Cost(words=words, dense=lengths, decoded=steps, caches=2)
