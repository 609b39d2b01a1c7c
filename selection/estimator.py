"""The estimator: rounds of sensitivities on text, copies, answers and replies, each around the plan so far.

KL is estimated at the source's windows, by the Fisher information. The other checks are saturated there, so their
gradients are integrated along a path in two parts: from the source to the plan, and on to ever shorter windows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from strata.eval.reader import Reader
from strata.eval.tasks.answering import Grader
from strata.eval.tasks.supply import reading_cost
from strata.plan_strata import HeadGroup, Plan, Quantizer
from strata.quantization_strata import Calibration, find_coder
from strata.runtime.forecast import Cost
from strata.runtime.passes import no_weight_grad
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import digest
from strata.selection.calibration_set import CalibrationSet
from strata.selection.prefix_cache import PrefilledContext
from strata.selection.samples import (
    COPIES,
    LEAST_RECALL,
    TEXT_RUNS,
    TOKENS_AT_ONCE,
    Sample,
    SampleMaker,
    text_length,
    text_sample,
)
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivities import CHECKS, KL, PROSE, RECALL, Sensitivities
from strata.selection.sensitivity_probe import POSITION_BLOCK, SensitivityProbe, probing_bytes

_SECOND_LEG = 0.6  # how far a round goes along it. Beyond, heads fail together, which says little of the next one.
_LOST_A_NAT = 0.35  # right predictions that rounding loses, for each nat of KL that it puts on them
# Of answers on a system prompt. A window that helps with one wording harms with another, so either change is a loss.
_SYSTEM_CHANGE = 0.5
_SYSTEM_BIAS = 4.0  # they have about an eighth of all answers' score, and twice their margin
_RANK = 16  # of the pair terms
_TRUSTED = 0.5  # of the pair terms. The solver would otherwise chase their noise.
_LEAST_RIGHT = 1.5  # the dense model's score on a round's items, below which they say nothing
_GOLDEN = 0.618  # steps of this spread any number of points evenly from 0 to 1

# Sums are kept as `[heads, windows, 4]`: the cost of dropping, of rounding keys and values, and their divisor.
# Those of a score have two more: the cost of the bias of that rounding.
_COSTS, _DIVISOR, _BIASES = slice(3), 3, slice(4, 6)


def _falling(costs: np.ndarray) -> np.ndarray:
    """A shorter window never costs less, and none gains: an estimate that says otherwise is mostly noise."""
    return np.maximum.accumulate(costs[..., ::-1], axis=-1)[..., ::-1]


def _harmful(biases: np.ndarray) -> np.ndarray:
    """No head is trusted to gain from rounding. The others share what all of them lose together."""
    losses = biases.clip(min=0)
    return losses * biases.sum(0).clip(min=0) / losses.sum(0).clip(min=1e-30)


@dataclass(eq=False, kw_only=True)
class Estimator:
    dense: StrataScorer
    space: SearchSpace
    data: CalibrationSet
    runner: Runner
    allowed: np.ndarray
    calibration: Calibration | None = None  # the quantizer's, where heads can have bits
    fisher: np.ndarray | None = None  # an audit's, in place of the estimate on text
    checks: Sequence[int] = CHECKS
    can_copy: bool = True  # random tokens or prose. Otherwise nothing more is planted.
    first_context: int = 0  # those before it were an audit's
    rounds: int = 0
    recalled: tuple[int, int] = (0, 0)  # in the first round: the dense model's hits, and the tokens
    _text: list[np.ndarray] = field(default_factory=list)  # each document's sums, and then its blocks' changes
    _parts: dict[int, np.ndarray] = field(default_factory=dict)

    def start_from(self, recall_parts: Sequence[float] | None, contexts: int) -> None:
        """From an audit of so many contexts, in place of a round at the source. It has a part for each local head."""
        self.can_copy, self.first_context = recall_parts is not None, contexts
        if recall_parts is not None:
            self._parts[RECALL] = np.zeros((self.space.heads, 2, 3))
            self._parts[RECALL][self.space.can_be_local, 0, 0] = recall_parts

    def _codecs(self, layer: int) -> Sequence[Any]:
        model, row = self.dense.model, self.space.rows[layer]
        quantizer = Quantizer(str(self.calibration), None, model.config.centers_shape)
        device = next(model.strata_model.decoder_layers[layer].parameters()).device
        group = HeadGroup(tuple(range(row.kv_heads)), None, 0, 1, (8, 8))
        return find_coder(quantizer, self.calibration, row.head_dim, device, model.dtype).codecs(layer, group)

    def _mixture(self, windows: np.ndarray) -> np.ndarray:
        return np.eye(len(self.space.windows) + 1)[windows]

    def _text_sums(self, probes: Sequence[SensitivityProbe], generator: torch.Generator) -> np.ndarray:
        source = self._mixture(self.space.window_of(self.space.source))
        sums, blocks = np.zeros((*source.shape, 4)), []
        for probe in probes:
            changes, variances, *_ = probe.of_predictions(source, generator)
            blocks.append(np.add.reduceat(changes, np.arange(0, changes.shape[2], POSITION_BLOCK), axis=2))
            dropped, tokens = np.square(blocks[-1]).sum(2) / 2, np.full(source.shape, changes.shape[2])
            sums += np.dstack([dropped, variances / 2, tokens])
        return np.dstack([sums, *blocks]).astype(np.float32)

    def _score_sums(
        self, probes: Sequence[SensitivityProbe], offset: float, windows: np.ndarray, generator: torch.Generator
    ) -> np.ndarray:
        """Rounding's noise varies little between batches, so one stands for all. `offset`, from 0 to 1, picks it."""
        ends, reference = (
            np.cumsum([len(probe.rows.inputs) for probe in probes]),
            sum(probe.rows.reference for probe in probes),
        )
        points = np.split((offset + np.arange(ends[-1]) / ends[-1]) % 1, ends[:-1])
        lost, biases = map(
            sum, zip(*(self._lost(*pair, windows) for pair in zip(probes, points, strict=True)), strict=True)
        )
        variances = np.zeros_like(biases)
        if self.calibration:
            number = int(np.searchsorted(ends, offset * ends[-1], side="right"))
            share = len(probes[number].rows.inputs) / ends[-1]
            variances = probes[number].of_predictions(self._mixture(windows), generator).variances / share
        return np.dstack([lost, _LOST_A_NAT * variances / 2, np.full(np.shape(lost), reference), biases])

    def _lost(self, probe: SensitivityProbe, points: np.ndarray, windows: np.ndarray) -> tuple[Any, Any]:
        """Of the score: by each window, and for a copy or a system prompt by the bias of rounding.

        `points`, from 0 to 1, say where on each leg each row's gradient is taken.
        """
        source, plan = self._mixture(self.space.window_of(self.space.source)), self._mixture(windows)
        shortest, is_shorter = self._mixture(np.zeros_like(windows)), np.arange(plan.shape[1]) < windows[:, None]
        point = points[:, None, None]
        if is_source := (plan == source).all():
            mixtures = [plan + part / 2 * (shortest - plan) for part in (point, 1 + point)]
        else:
            mixtures = [source + point * (plan - source), plan + _SECOND_LEG * point * (shortest - plan)]
        near = probe.of_score(mixtures[0], rounds=probe.rows.is_copy or probe.rows.asks_system_prompt)
        first = -near.changes.sum(2)
        if probe.rows.asks_system_prompt:
            return _SYSTEM_CHANGE * np.abs(first), -_SYSTEM_BIAS * near.shifts
        second = -probe.of_score(mixtures[1]).changes.sum(2)
        if is_source:
            return (first + second) / 2, -near.shifts
        dropped = np.where(is_shorter, second + ((first - second) * plan).sum(1, keepdims=True), first)
        return dropped, -near.shifts

    def _estimate(self, sample: Sample, windows: np.ndarray, offset: float) -> dict[int, np.ndarray]:
        """Each check's sums. The sample is read under `windows`, unless the store has all of them."""
        model, seed = self.dense.model, self.data.planter.seed
        context = cache(
            partial(PrefilledContext, model, self.space.plan(windows * len(self.space.bits)), sample.tokens)
        )
        setting = digest(self.dense.key, self.space, str(self.calibration), windows.tolist(), offset, seed)

        def measure(check: int) -> np.ndarray:
            codecs = self._codecs if self.calibration else None
            probes = [SensitivityProbe(context(), rows, self.space, codecs) for rows in sample.batches[check]]
            generator = torch.Generator().manual_seed(int(digest(seed, sample.sha256(check))[:15], 16))
            if check == KL:
                return self._text_sums(probes, generator)
            return self._score_sums(probes, offset, windows, generator)

        keys = {check: ["sensitivities", str(check), sample.sha256(check), setting] for check in sample.batches}
        with no_weight_grad(model):
            remember = self.runner.store.remember
            return {
                check: remember(key, partial(measure, check)) for check, key in keys.items() if check in self.checks
            }

    def _add(self, check: int, found: Sequence[np.ndarray]) -> None:
        """A round counts as much as all those before it."""
        if found and (sums := np.sum(found, axis=0))[0, 0, _DIVISOR] >= _LEAST_RIGHT:
            sums[..., 1:_DIVISOR] += _harmful(sums[..., _BIASES])
            parts = sums[..., _COSTS] / sums[0, 0, _DIVISOR]
            self._parts[check] = (parts + self._parts.get(check, parts)) / 2

    def estimate_around(self, chosen: np.ndarray) -> None:
        """One round, on contexts that no earlier one took. The first finds whether the model has recall to lose."""
        windows, data = self.space.window_of(chosen), self.data
        jobs, tokenizer = data.round(self.rounds, self.first_context, self.can_copy), data.planter.tokenizer
        documents = 0 if self.fisher is not None else data.documents_per_round

        def job(index: int) -> tuple[list[dict[int, np.ndarray]], list[int]]:
            grader = None if tokenizer is None else Grader.of(self.dense.model, tokenizer)
            maker = SampleMaker(Reader(self.dense, self.runner.store), grader, self.space.windows[0], [0, 0])
            if index < len(jobs):
                samples = [sample for context in jobs[index]() for sample in maker.samples(context)]
            else:
                number = self.rounds * documents + index - len(jobs)
                rng = np.random.default_rng([data.planter.seed, number])
                samples = [text_sample(data.windows[number % len(data.windows)], rng)]
            offset, hits = (0.5 + _GOLDEN * (index + self.rounds * len(jobs))) % 1, maker.hits
            del maker  # with its cache
            return [self._estimate(sample, windows, offset) for sample in samples], hits

        done = self.runner.map(job, len(jobs) + documents, "Estimating sensitivities")
        found = [sums for samples, _ in done for sums in samples]
        is_first = not self.rounds and RECALL not in self._parts
        if is_first:
            self.recalled = sum(hits for _, (hits, _) in done), sum(tokens for _, (_, tokens) in done)
        if self.recalled[0] < LEAST_RECALL * self.recalled[1]:
            self.checks = [check for check in self.checks if check != RECALL]
        self._text += [sums[KL] for sums in found if KL in sums]
        for check in set(self.checks) - {KL}:
            self._add(check, [sums[check] for sums in found if check in sums])
        if is_first:
            self.can_copy = RECALL in self._parts or PROSE in self._parts
        self.rounds += 1

    @property
    def sensitivities(self) -> Sensitivities:
        if self.fisher is not None:
            nothing = np.zeros((self.space.heads, 2, 3))
            table = np.stack([self._parts.get(check, nothing) for check in CHECKS])
            dropped, rounded = _falling(table[..., 0]), table[..., 1:]
            return Sensitivities(self.space, dropped, rounded, nothing[..., :0], self.allowed, self.fisher)
        sums = np.sum([document[..., :4] for document in self._text], axis=0, dtype=float)
        tokens = sums[0, 0, _DIVISOR]
        blocks = np.dstack([document[..., 4:] for document in self._text]) / (2 * tokens) ** 0.5
        parts = self._parts | {KL: sums[..., _COSTS] / tokens}
        table = np.stack([parts.get(check, np.zeros_like(parts[KL])) for check in CHECKS])
        # Each head's blocks count alike in the choice of directions, or the few dearest heads would take them all.
        flat = blocks.reshape(-1, blocks.shape[2])
        even = flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(min=1e-30)
        factors = _TRUSTED**0.5 * blocks @ np.linalg.eigh(even.T @ even)[1][:, -_RANK:]
        return Sensitivities(self.space, _falling(table[..., 0]), table[..., 1:], factors, self.allowed)


def estimating_cost(plan: Plan, data: CalibrationSet, rounds: int, with_text: bool) -> Cost:
    """In a round the dense model answers, and what it got right is differentiated under the plan."""
    contexts, length = [context for job in data.round(0) for context in job()], data.planter.length
    asked = [row.continuation for context in contexts for row in context.clozes if row.text]
    continued = 2 * COPIES * data.planter.run * data.per_round + sum(len(row.tokens) for row in asked) // 4
    continued += 24 * sum(len(context.questions) for context in contexts)
    documents = [length] * data.documents_per_round if with_text else []
    words = f"estimate the heads' sensitivities on {len(contexts)} contexts" + (
        f", {rounds} times" if rounds > 1 else ""
    )
    dense = reading_cost(words, contexts)
    continued = 5 * continued // 2 + len(documents) * TEXT_RUNS * text_length(length)
    return replace(
        dense,
        dense=list(dense.dense) * rounds,
        planned=[*(context.shared for context in contexts), *documents] * rounds,
        decoded=dense.decoded * rounds,
        logits=dense.logits * rounds // 2,
        continued=rounds * continued,
        pairs=rounds * (dense.pairs + 4 * continued * length),
        token_bytes=probing_bytes(plan, length, TOKENS_AT_ONCE),
    )
