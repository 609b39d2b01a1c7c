"""Measuring a plan on calibration text, as it will really run. Counts are smoothed, so that few samples suffice."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from strata.corpus import tokens_sha256
from strata.eval.checks.recall import Probe
from strata.eval.tasks.answering import Context
from strata.generation_strata import CACHE_KEY
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer, log_probabilities
from strata.selection.estimator import CalibrationBatch
from strata.selection.prefix_cache import margins_of
from strata.step_strata import at_least_float32

KL_TOKENS = 1024  # of each probe


def _text_positions(probe: Probe) -> torch.Tensor:
    every = torch.arange(len(probe.tokens) - 1, 0, -max(len(probe.tokens) // KL_TOKENS, 1))
    return every[~torch.isin(every, probe.repeats)]


def share_lost(tasks: Sequence[str], right: np.ndarray, kept: np.ndarray) -> float:
    """As in a verdict, no task's gain makes up for another's loss."""
    lost = np.bincount(np.unique(tasks, return_inverse=True)[1], right - kept)
    return float(np.maximum(lost, 0).sum() / right.sum())


@dataclass(frozen=True, eq=False)
class Trial:
    dense: StrataScorer
    probes: Sequence[Probe]
    questions: Sequence[CalibrationBatch]
    runner: Runner

    def _states(self, scorer: StrataScorer, probe: Probe) -> tuple[torch.Tensor, ...]:
        """Those that predict the repeats, and those of some text."""
        positions = torch.cat([probe.scored - 1, _text_positions(probe)])
        key = ["states", tokens_sha256(probe.tokens), tokens_sha256(positions), scorer.key]
        stored = self.runner.store.remember(key, lambda: scorer.states(probe.tokens).cpu()[positions].float().numpy())
        return torch.from_numpy(stored).to(scorer.model.device, scorer.model.dtype).tensor_split([len(probe.scored)])

    def _probe(self, planned: StrataScorer, probe: Probe) -> list[float]:
        head, (repeats, text) = (
            self.dense.head,
            zip(*(self._states(s, probe) for s in (self.dense, planned)), strict=True),
        )
        pairs = zip(*(log_probabilities(head, own) for own in text), strict=True)
        kl = sum(float((dense.exp() * (dense - own)).sum()) for dense, own in pairs) / len(text[0])
        margins = (margins_of(at_least_float32(head(own)), probe.tokens[probe.scored]) for own in repeats)
        return [kl, *(float(own.sigmoid().sum()) for own in margins)]

    @torch.no_grad()
    def _right(self, scorer: StrataScorer, material: CalibrationBatch) -> np.ndarray:
        """For each answer."""

        def logits(ids: torch.Tensor, count: int, cache: object) -> torch.Tensor:
            output = scorer.forward(ids[None], logits_to_keep=count, **{CACHE_KEY: cache})
            return at_least_float32(output.logits[0])

        def measure() -> np.ndarray:
            right, cache = [], scorer.model.new_cache(plan=scorer.plan)
            logits(material.tokens, 1, cache)
            for own in material.excerpts:
                for row, label in zip(own.rows, own.labels, strict=True):
                    found = logits(row, len(label), copy.deepcopy(cache))
                    right.append(float(own._replace(rows=[row], labels=[label]).right(found)))
            return np.array(right)

        return self.runner.store.remember(["each right", material.sha256, scorer.key], measure)

    def answers_lost(self, planned: StrataScorer) -> float:
        """As a share."""

        def job(index: int) -> np.ndarray:
            return np.stack([self._right(scorer, self.questions[index]) for scorer in (self.dense, planned)])

        right, kept = np.hstack(self.runner.map(job, len(self.questions), "Measuring its answers"))
        return share_lost([task for own in self.questions for task in own.tasks], right, kept)

    def losses(self, planned: StrataScorer) -> np.ndarray:
        """KL, and the shares of recall and of answers that are lost."""
        found = self.runner.map(lambda i: self._probe(planned, self.probes[i]), len(self.probes), "Measuring the plan")
        kl, recalled, still = np.mean(found, axis=0)
        answers = self.answers_lost(planned) if self.questions else 0
        return np.array([max(kl, 0), 1 - still / max(recalled, 1e-30), answers])


def validation_cost(which: str, lengths: Sequence[int], contexts: Sequence[Context], plans: int) -> Cost:
    """The dense model reads each text once, and every plan once."""
    lengths = [*lengths, *(context.shared for context in contexts)]
    logits = (plans + 1) * sum(min(length, KL_TOKENS) for length in lengths)
    return Cost(words=f"measure {which}", dense=lengths, planned=lengths * plans, logits=logits, caches=2)
