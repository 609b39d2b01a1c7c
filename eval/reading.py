"""A pair's reading of contexts: the same continuations forced through both models, and compared token by token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus import tokens_sha256
from strata.eval.reader import Reader, rows_sha256, split_by_rows
from strata.eval.tasks.answering import Grader
from strata.eval.tasks.prompts import Continuation
from strata.runtime.scoring import LOGIT_BLOCK, divergence, label_losses, log_probabilities


class TokenScores(NamedTuple):
    """For each label of a continuation. All but the last two are `[2, labels]`: the reference, and the candidate."""

    probabilities: np.ndarray
    likeliest: np.ndarray  # tokens
    hits: np.ndarray  # whether the label is the likeliest
    kl: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True, eq=False)
class Reading:
    reference: Reader
    candidate: Reader
    tokenizer: PreTrainedTokenizerBase | None = None

    @cached_property
    def grader(self) -> Grader:
        assert self.tokenizer is not None
        return Grader.of(self.candidate.scorer.model, self.tokenizer)

    @property
    def intact_tokens(self) -> int:
        """The candidate sees a text of so many whole."""
        return int(getattr(self.candidate.scorer, "intact_tokens", 0))

    def _score(self, context: torch.Tensor, rows: Sequence[Continuation]) -> np.ndarray:
        blocks = zip(
            log_probabilities(self.reference.scorer.head, self.reference.stored_states(context, rows)),
            log_probabilities(self.candidate.scorer.head, self.candidate.states(context, rows)),
            torch.cat([row.labels for row in rows]).split(LOGIT_BLOCK),
            strict=True,
        )
        columns = []
        for *sides, labels in blocks:
            losses = [label_losses(side, labels) for side in sides]
            likeliest = [side.argmax(-1).cpu().numpy() for side in sides]
            columns.append(np.array([*losses, *likeliest, divergence(*sides)], dtype=float))
        return np.hstack(columns)

    def compare(self, context: torch.Tensor, rows: Sequence[Continuation]) -> list[TokenScores]:
        if not rows:
            return []
        key = (
            "compared",
            tokens_sha256(context),
            rows_sha256(rows),
            self.reference.scorer.key,
            self.candidate.scorer.key,
        )
        table = self.reference.store.remember(key, lambda: self._score(context, rows), is_small=True)
        found = []
        for row, part in zip(rows, split_by_rows(table, rows), strict=True):
            likeliest, labels = part[2:4].astype(int), row.labels.numpy()
            found.append(TokenScores(np.exp(-part[:2]), likeliest, likeliest == labels, part[4], labels))
        return found
