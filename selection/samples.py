"""What the estimator differentiates: contexts, and the continuations of them that the dense model gets right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch

from strata.corpus import Window, tokens_sha256
from strata.eval.checks.recall import MIN_REFERENCE
from strata.eval.checks.replies import key_tokens, look_ups
from strata.eval.reader import Reader, batches
from strata.eval.tasks.answering import Grader
from strata.eval.tasks.prompts import PROSE, RANDOM_TOKENS, Context, Continuation, common_length
from strata.runtime.store import digest
from strata.selection import sensitivities as checks
from strata.selection.sensitivity_probe import Rows

TEXT_RUNS, _TEXT_RUN = 4, 128  # of a document, and the most tokens of each
COPIES = 6  # of each kind, from a context
TOKENS_AT_ONCE = 160
LEAST_RECALL = MIN_REFERENCE / 2  # well below what a verdict needs, since that may find the model a little better
_LEAD = 24  # tokens before a label that are differentiated at least, since a question's own words look far back too
_MOST_ALONE = 2  # long rows of a context, each of which needs a reading of its own
_MOST_WHOLE = 3  # rows of a check, where a model's recurrent layers make each a whole pass
_OF_COPIES = {RANDOM_TOKENS: checks.RECALL, PROSE: checks.PROSE}
_KIND = attrgetter("asks_system_prompt")  # a batch has one


class Sample(NamedTuple):
    """Tokens that are read once, and for each check the batches that continue them."""

    tokens: torch.Tensor
    batches: dict[int, list[Rows]]

    def sha256(self, check: int) -> str:
        parts = [(rows.shared, *map(tokens_sha256, (*rows.inputs, *rows.labels))) for rows in self.batches[check]]
        return digest(tokens_sha256(self.tokens), parts)


class _Target(NamedTuple):
    check: int
    continuation: Continuation
    reference: float  # the dense model's score
    weights: np.ndarray | None = None
    asks_system_prompt: bool = False


def text_length(context: int) -> int:
    return min(max(context // 16, 2), _TEXT_RUN)


def text_sample(window: Window, rng: np.random.Generator) -> Sample:
    """Runs from all along the document, which begin where it is scored."""
    tokens, length = window.tokens[: window.reach], text_length(window.reach)
    scored = 1 + np.flatnonzero(window.predicting[1 : len(tokens) - 1].numpy())
    starts = [
        min(int(rng.choice(part)), len(tokens) - length - 1) for part in np.array_split(scored, TEXT_RUNS) if len(part)
    ]
    runs = [Rows(start, [tokens[start : start + length]], [tokens[start + 1 : start + length + 1]]) for start in starts]
    return Sample(tokens, {checks.KL: runs})


@dataclass(frozen=True, eq=False)
class SampleMaker:
    """`hits` counts the dense model's recall of random tokens as it goes: right ones, and all."""

    reader: Reader
    grader: Grader | None
    window: int  # the shortest that a head can get
    hits: list[int]

    @property
    def _is_whole(self) -> bool:
        return bool(self.reader.scorer.model.config.has_recurrent_layers)

    def _clozes(self, context: Context) -> Iterator[_Target]:
        found = self.reader.scores(context.tokens, [cloze.continuation for cloze in context.clozes])
        for cloze, (log_probs, hits) in zip(context.clozes, found, strict=True):
            if cloze.task == RANDOM_TOKENS:
                self.hits[:] = self.hits[0] + int(hits.sum()), self.hits[1] + len(hits)
            if cloze.task not in _OF_COPIES and hits.all():
                yield _Target(checks.TASKS, cloze.continuation, np.exp(log_probs.sum()), None, cloze.asks_system_prompt)
            elif cloze.task in _OF_COPIES and hits.mean() >= MIN_REFERENCE:
                weights = np.full(len(hits), 1 / len(hits))
                yield _Target(_OF_COPIES[cloze.task], cloze.continuation, hits.mean(), weights)

    def _replies(self, context: Context) -> Iterator[_Target]:
        assert self.grader is not None
        replies = self.reader.replies(context, self.grader)
        keys = key_tokens(self.reader, context, replies, self.window)
        found = self.reader.scores(context.tokens, list(map(context.continued, context.questions, replies)))
        for question, reply, places, (log_probs, _) in zip(context.questions, replies, keys, found, strict=True):
            if question.answers and self.grader.grade(question, reply).is_right:
                span = self.grader.answer_span(question, reply)
                whole = context.continued(question, reply[: span.stop])
                yield _Target(
                    checks.TASKS, whole._replace(scored=span.stop - span.start), np.exp(log_probs[span].sum())
                )
            places = places[places < places[:1].sum() + TOKENS_AT_ONCE // 2]
            if len(places):
                weights = np.zeros(places[-1] + 1)
                for part in look_ups(places):
                    weights[part] = 1 / len(part)
                row = context.continued(question, reply[: len(weights)])._replace(scored=len(weights) - places[0])
                yield _Target(checks.REPLIES, row, np.exp(log_probs[: len(weights)]) @ weights, weights[places[0] :])

    def _batched(self, context: Context, targets: Sequence[_Target], start: int) -> list[Rows]:
        """Their rows begin at the token `start`, which may be one of the context."""
        inputs = [torch.cat([context.tokens, target.continuation.tokens])[start:-1] for target in targets]
        found = []
        for batch in batches([*map(len, inputs)], 1 if self._is_whole else len(targets), TOKENS_AT_ONCE):
            members = [targets[number] for number in batch]
            weights = [target.weights for target in members if target.weights is not None]
            rows = Rows(
                shared=start,
                inputs=[inputs[number] for number in batch],
                labels=[target.continuation.labels for target in members],
                weights=np.concatenate(weights) if weights else None,
                is_copy=members[0].check in _OF_COPIES.values(),
                reference=float(sum(target.reference for target in members)),
                asks_system_prompt=members[0].asks_system_prompt,
            )
            found.append(rows)
        return found

    def _sample(self, context: Context, targets: Sequence[_Target], lead: int) -> Sample:
        """What the questions begin with joins the context, but for `lead` tokens before a label."""
        asked = [target.continuation for target in targets if target.check not in _OF_COPIES.values()]
        first = asked[0].tokens if asked else context.tokens[:0]
        ends = [min(common_length(first, row.tokens), len(row.tokens) - row.scored - lead) for row in asked]
        opening = max(min(ends, default=0), 1 - context.shared)
        by_check = dict[int, list[Rows]]()
        for check in dict.fromkeys(target.check for target in targets):
            members, start = [target for target in targets if target.check == check], context.shared + opening
            if check in _OF_COPIES.values():
                evenly = np.unique(((np.arange(COPIES) + 0.5) / COPIES * len(members)).astype(int))
                members, start = [members[number] for number in evenly], context.shared
            if self._is_whole:
                members = members[:_MOST_WHOLE]
            alike = groupby(sorted(members, key=_KIND), _KIND)
            by_check[check] = [rows for _, part in alike for rows in self._batched(context, list(part), start)]
        return Sample(torch.cat([context.tokens, first[: max(opening, 0)]]), by_check)

    def samples(self, context: Context) -> list[Sample]:
        """A long row takes a context of its own."""
        targets = [*self._clozes(context), *(self._replies(context) if context.questions else ())]
        near = [target for target in targets if len(target.continuation.tokens) <= TOKENS_AT_ONCE]
        far = [target for target in targets if len(target.continuation.tokens) > TOKENS_AT_ONCE]
        alone = [self._sample(context, [target], TOKENS_AT_ONCE // 2) for target in far[:_MOST_ALONE]]
        return [self._sample(context, near, _LEAD), *alone] if near else alone
