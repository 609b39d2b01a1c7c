"""One model's reading of a context. The context is read once, and what continues it runs in batches on its cache.

No batch has padding before a real token, so any causal model can be read, and always through its real cache.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from strata.configuration_strata import rope_switch_of
from strata.corpus import tokens_sha256
from strata.defaults import REPLY_TOKENS
from strata.eval.tasks.answering import Draft, Grader
from strata.eval.tasks.prompts import Context, Continuation, common_length
from strata.runtime.scoring import LOGIT_BLOCK, Scorer, label_losses, log_probabilities, repeat_rows
from strata.runtime.store import ResultCache, digest

MOST_ROWS = 32
_MOST_FORCED = 2048  # tokens of a batch
_SPREAD = 16  # tokens by which the rows of a batch may differ

# From the rows' numbers, their texts and their logits, to their next tokens.
Choose = Callable[[Sequence[int], torch.Tensor, torch.Tensor], torch.Tensor]


def batches(lengths: Sequence[int], most_rows: int, most_tokens: int) -> Iterator[list[int]]:
    """The numbers of rows that are about as long as each other."""
    batch = list[int]()
    for row in np.argsort(lengths, kind="stable").tolist():
        is_far = bool(batch) and lengths[row] > lengths[batch[0]] + _SPREAD
        if is_far or len(batch) == most_rows or (batch and (len(batch) + 1) * lengths[row] > most_tokens):
            yield batch
            batch = []
        batch.append(row)
    yield from filter(None, [batch])


def rows_sha256(rows: Sequence[Continuation]) -> str:
    return digest([(tokens_sha256(row.tokens), row.scored) for row in rows])


def split_by_rows(table: np.ndarray, rows: Sequence[Continuation]) -> list[np.ndarray]:
    """`table` has a column for each label."""
    return np.split(table, list(accumulate(row.scored for row in rows))[:-1], axis=1)


def _common(ids: torch.Tensor) -> int:
    """The first tokens that several rows have in common, such as a template's. One row of them is enough to run."""
    return int((ids == ids[0]).all(0).cumprod(0).sum()) if len(ids) > 1 else 0


def _greedy(rows: Sequence[int], texts: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(-1)


class Reader:
    """It reads a context only when the store lacks a result. A longer context takes up where the last one ended."""

    def __init__(self, scorer: Scorer, store: ResultCache) -> None:
        self.scorer, self.store = scorer, store
        self._tokens, self._cache = torch.zeros(0, dtype=torch.long), None

    @cached_property
    def _rope_switch(self) -> float:
        """LongRoPE reads a text anew once it is longer than this, which a stock cache would miss."""
        config = self.scorer.model.config
        switch = getattr(config, "rope_switch", None) or rope_switch_of(getattr(config, "rope_parameters", None))
        return switch or float("inf")

    def _read(self, tokens: torch.Tensor) -> Any:
        seen = len(self._tokens)
        if common_length(tokens, self._tokens) < seen or seen <= self._rope_switch < len(tokens):
            self._cache, seen = None, 0
        if len(tokens) > seen:
            _, self._cache = self.scorer.continued(tokens[None, seen:], self._cache)
        self._tokens = tokens
        return self._cache

    def _opened(self, context: torch.Tensor, opening: torch.Tensor) -> Any:
        """A new cache, of `context` and then `opening`."""
        cache = copy.deepcopy(self._read(context))
        return self.scorer.continued(opening[None], cache)[1] if len(opening) else cache

    def _key(self, kind: str, context: torch.Tensor, *parts: object) -> tuple[str, ...]:
        return kind, tokens_sha256(context), digest(*parts), self.scorer.key

    @torch.no_grad()
    def states(self, context: torch.Tensor, rows: Sequence[Continuation]) -> torch.Tensor:
        """The final hidden states that predict the rows' labels, one row after another."""
        found, lengths = dict[int, torch.Tensor](), [len(row.tokens) - 1 for row in rows]
        most = 1 if len(context) <= self._rope_switch < len(context) + max(lengths) else MOST_ROWS
        for batch in batches(lengths, most, _MOST_FORCED):
            ids = pad_sequence([rows[row].tokens[:-1] for row in batch], batch_first=True)
            if len(context) <= self._rope_switch < len(context) + ids.shape[1]:
                skipped, states = 0, self.scorer.states(torch.cat([context, ids[0]]))[None, len(context) :]
            else:
                skipped = min(_common(ids), *(lengths[row] - rows[row].scored for row in batch))
                cache = self._opened(context, ids[0, :skipped]) if skipped else self._read(context)
                states = self.scorer.forked(ids[:, skipped:], cache, len(context) + skipped)
            for row, row_states in zip(batch, states, strict=True):
                end = lengths[row] - skipped
                found[row] = row_states[end - rows[row].scored : end]
        return torch.cat([found[row] for row in range(len(rows))])

    def stored_states(self, context: torch.Tensor, rows: Sequence[Continuation]) -> torch.Tensor:
        """As `states`, for a reference, whose side serves every plan."""
        key = self._key("forced", context, rows_sha256(rows))
        return self.scorer.remembered(self.store, key, lambda: self.states(context, rows), is_small=True)

    def scores(self, context: torch.Tensor, rows: Sequence[Continuation]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each row's labels: their log-probabilities, and whether they are the likeliest."""

        def score() -> np.ndarray:
            states = self.stored_states if len(context) else self.states  # no plan is compared with blind rows
            blocks = log_probabilities(self.scorer.head, states(context, rows))
            pairs = zip(blocks, torch.cat([row.labels for row in rows]).split(LOGIT_BLOCK), strict=True)
            return np.hstack([[-label_losses(block, ids), block.argmax(-1).cpu() == ids] for block, ids in pairs])

        if not rows:
            return []
        table = self.store.remember(self._key("labels", context, rows_sha256(rows)), score, is_small=True)
        return [(part[0], part[1] > 0) for part in split_by_rows(table, rows)]

    def _decode(self, context: torch.Tensor, drafts: dict[int, Draft], choose: Choose) -> None:
        """The rows advance in step. One with a longer prompt is given its next token in place of choosing one."""
        rows, shortest = list(drafts), min(len(draft.question.tokens) for draft in drafts.values())
        texts = torch.stack([draft.question.tokens[:shortest] for draft in drafts.values()])
        seen = max(min(_common(texts), shortest - 1), len(context))
        seen = len(context) if len(context) <= self._rope_switch < seen else seen
        cache = self._opened(context, texts[0, len(context) : seen])
        cache = repeat_rows(cache, len(rows), room=shortest - seen + _SPREAD + REPLY_TOKENS)
        while True:
            length = texts.shape[1]
            if seen <= self._rope_switch < length:
                cache, seen = None, 0
            logits, cache = self.scorer.next_logits(texts[:, seen:], cache)
            tokens = choose(rows, texts, logits).tolist()
            for place, draft in enumerate(drafts[row] for row in rows):
                if length < len(draft.question.tokens):
                    tokens[place] = int(draft.question.tokens[length])
                elif not draft.is_done:
                    draft.add(tokens[place])
            texts, seen = torch.cat([texts, torch.tensor(tokens)[:, None]], dim=1), length
            if not (going := [place for place, row in enumerate(rows) if not drafts[row].is_done]):
                return
            if 4 * len(going) <= 3 * len(rows):  # dropping rows copies the cache
                cache.reorder_cache(torch.tensor(going))
                rows, texts = [rows[place] for place in going], texts[going]

    @torch.no_grad()
    def replies(self, context: Context, grader: Grader, choose: Choose = _greedy) -> list[np.ndarray]:
        """The new tokens for each of the context's questions. By default always the likeliest, whatever sampling or
        penalty the generation config names. Any other `choose` needs a `repr` that says all that it depends on.
        """
        questions = context.questions

        def decode() -> np.ndarray:
            drafts = [Draft(question, grader) for question in questions]
            longest = max(len(question.tokens) + question.max_new_tokens for question in questions)
            most = min(self.scorer.most_rows(longest), MOST_ROWS)
            for batch in batches([len(question.tokens) - context.shared for question in questions], most, _MOST_FORCED):
                self._decode(context.tokens, {row: drafts[row] for row in batch}, choose)
            return np.concatenate([[len(draft.tokens) for draft in drafts], *(draft.tokens for draft in drafts)])

        if not questions:
            return []
        limits = [
            (q.sha256, q.max_new_tokens, q.thinking_tokens, q.stops, sorted(q.markers.openers | q.markers.closers))
            for q in questions
        ]
        key = self._key("replies", context.tokens, limits, sorted(grader.ends), choose is _greedy or repr(choose))
        lengths, tokens = np.split(self.store.remember(key, decode, is_small=True), [len(questions)])
        return np.split(tokens, list(accumulate(lengths))[:-1])
