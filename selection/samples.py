"""What the estimator differentiates: contexts, and the continuations of them that the dense model gets right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
_MOST_ALONE = 2  # long rows of a context, each of which needs a reading of its own
_MOST_WHOLE = 3  # rows of a check, where a model's recurrent layers make each a whole pass
_OF_COPIES = {RANDOM_TOKENS: checks.RECALL, PROSE: checks.PROSE}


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
    weights: np.ndarray | None = None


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

    def _clozes(self, context: Context) -> Iterator[_Target]:
        found = self.reader.scores(context.tokens, [cloze.continuation for cloze in context.clozes])
        for cloze, (_, hits) in zip(context.clozes, found, strict=True):
            if cloze.task == RANDOM_TOKENS:
                self.hits[:] = self.hits[0] + int(hits.sum()), self.hits[1] + len(hits)
            if cloze.task not in _OF_COPIES and hits.all():
                yield _Target(checks.TASKS, cloze.continuation)
            elif cloze.task in _OF_COPIES and hits.mean() >= MIN_REFERENCE:
                yield _Target(_OF_COPIES[cloze.task], cloze.continuation, np.full(len(hits), 1 / len(hits)))

    def _replies(self, context: Context) -> Iterator[_Target]:
        assert self.grader is not None
        replies = self.reader.replies(context, self.grader)
        keys = key_tokens(self.reader, context, replies, self.window)
        for question, reply, places in zip(context.questions, replies, keys, strict=True):
            if question.answers and self.grader.grade(question, reply).is_right:
                span = self.grader.answer_span(question, reply)
                whole = context.continued(question, reply[: span.stop])
                yield _Target(checks.TASKS, whole._replace(scored=span.stop - span.start))
            if len(places := places[places < places[:1].sum() + TOKENS_AT_ONCE // 2]):
                weights = np.zeros(places[-1] + 1)
                for part in look_ups(places):
                    weights[part] = 1 / len(part)
                whole = context.continued(question, reply[: len(weights)])
                yield _Target(checks.REPLIES, whole._replace(scored=len(weights) - places[0]), weights[places[0] :])

    def _batched(self, shared: int, targets: Sequence[_Target], skipped: int) -> list[Rows]:
        """The first `skipped` tokens of each are in the context."""
        is_whole = self.reader.scorer.model.config.has_recurrent_layers
        targets = targets[:_MOST_WHOLE] if is_whole else targets
        lengths = [len(target.continuation.tokens) - skipped for target in targets]
        found = []
        for batch in batches(lengths, 1 if is_whole else len(targets), TOKENS_AT_ONCE):
            members = [targets[number] for number in batch]
            weights = [target.weights for target in members if target.weights is not None]
            inputs = [target.continuation.tokens[skipped:-1] for target in members]
            labels = [target.continuation.labels for target in members]
            is_copy = members[0].check in _OF_COPIES.values()
            found.append(Rows(shared + skipped, inputs, labels, np.concatenate(weights) if weights else None, is_copy))
        return found

    def samples(self, context: Context) -> list[Sample]:
        """What the questions begin with joins the context. A long row takes a context of its own."""
        targets = [*self._clozes(context), *(self._replies(context) if context.questions else ())]
        far = [target for target in targets if len(target.continuation.tokens) > TOKENS_AT_ONCE]
        by_check = dict[int, list[_Target]]()
        for target in targets:
            if len(target.continuation.tokens) <= TOKENS_AT_ONCE:
                by_check.setdefault(target.check, []).append(target)
        for check in set(_OF_COPIES.values()) & set(by_check):
            copies = by_check[check]
            by_check[check] = [copies[part[0]] for part in np.array_split(range(len(copies)), min(COPIES, len(copies)))]

        asked = [target for check in (checks.TASKS, checks.REPLIES) for target in by_check.get(check, ())]
        opening = asked[0].continuation.tokens if asked else context.tokens[:0]
        for row in (target.continuation for target in asked):
            opening = opening[: min(common_length(opening, row.tokens), len(row.tokens) - row.scored - 1)]
        joint = {
            check: self._batched(context.shared, members, 0 if check in _OF_COPIES.values() else len(opening))
            for check, members in by_check.items()
        }
        samples = [Sample(torch.cat([context.tokens, opening]), joint)] if joint else []
        for target in far[:_MOST_ALONE]:
            skipped = len(target.continuation.tokens) - TOKENS_AT_ONCE
            tokens = torch.cat([context.tokens, target.continuation.tokens[:skipped]])
            samples.append(Sample(tokens, {target.check: self._batched(context.shared, [target], skipped)}))
        return samples
