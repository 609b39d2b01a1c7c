"""The estimator: rounds of sensitivities on text, recall probes and questions, each around the plan so far.

Text is priced at the source's windows, by the Fisher information. Recall and answers are saturated there, so their
heads move along two legs: from the source to the plan, and on to ever shorter windows.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.corpus import Window, tokens_sha256
from strata.eval.checks.recall import AUDITING, DISTANCES, MIN_REFERENCE, Probe, ProbeGrid
from strata.eval.tasks.answering import Context, count_questions
from strata.plan_strata import HeadGroup, Plan, Quantizer
from strata.quantization_strata import Calibration, find_coder
from strata.runtime.forecast import Cost
from strata.runtime.passes import frozen
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import digest
from strata.selection.prefix_cache import PrefilledContext
from strata.selection.questions import Answered
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivities import CHECKS, KL, RECALL, TASKS, Sensitivities
from strata.selection.sensitivity_probe import POSITION_BLOCK, Continuation, SensitivityProbe, excerpt_bytes

TEXT_RUNS, _TEXT_RUN = 6, 128  # of each probe, and the most tokens of each
_TOKENS_AT_ONCE = 256
_QUESTION_TOKENS = 24  # that are continued for the mean question, since only right answers count
_SECOND_LEG = 0.6  # how far a round goes along it. Beyond, heads fail together, which says little of the next one.
_LOST_A_NAT = 0.35  # right predictions that rounding loses, for each nat of KL that it puts on them
_RANK = 16  # of the pair terms
_TRUSTED = 0.5  # of the pair terms. The solver would otherwise chase their noise.


class CalibrationBatch(NamedTuple):
    """A context, with the excerpts that a check scores in it."""

    tokens: torch.Tensor
    excerpts: Sequence[Continuation]
    tasks: Sequence[str] = ()  # of their rows, if those are answers

    @property
    def sha256(self) -> str:
        parts = [(own.shared, *map(tokens_sha256, (*own.rows, *own.labels))) for own in self.excerpts]
        return digest(tokens_sha256(self.tokens), parts)


def repeats_of(probe: Probe, cue: int) -> CalibrationBatch:
    runs = [(int(run[0]), probe.tokens[run]) for run in probe.repeats]
    return CalibrationBatch(probe.tokens, [Continuation(start, [run[:-1]], [run[cue:]]) for start, run in runs])


def text_length(context: int) -> int:
    return min(max(context // 16, 2), _TEXT_RUN)


def text_of(probe: Probe, rng: np.random.Generator) -> CalibrationBatch:
    """Runs from all along the probe, clear of its repeats."""
    tokens, length = probe.tokens, text_length(len(probe.tokens))
    planted = np.isin(np.arange(len(tokens)), probe.repeats.numpy()).cumsum()
    clear = 1 + np.flatnonzero(planted[length + 1 :] == planted[: -length - 1])
    starts = [int(rng.choice(part)) for part in np.array_split(clear, TEXT_RUNS) if len(part)]
    return CalibrationBatch(
        tokens, [Continuation(i, [tokens[i : i + length]], [tokens[i + 1 : i + length + 1]]) for i in starts]
    )


def answers_of(shared: int, answered: Sequence[Answered]) -> CalibrationBatch:
    rows, labels = [own.row(shared) for own in answered], [own.label for own in answered]
    step = max(_TOKENS_AT_ONCE // max(map(len, rows)), 1)
    excerpts = [Continuation(shared, rows[i : i + step], labels[i : i + step], True) for i in range(0, len(rows), step)]
    return CalibrationBatch(answered[0].question.tokens[:shared], excerpts, [own.question.task for own in answered])


def _falling(costs: np.ndarray) -> np.ndarray:
    """A shorter window never costs less, and none gains: an estimate that says otherwise is mostly noise."""
    return np.maximum.accumulate(costs[..., ::-1], axis=-1)[..., ::-1]


@dataclass(eq=False)
class Estimator:
    """Sums are kept as `[heads, windows, 4]`: the cost of dropping, of rounding keys and values, and their divisor."""

    dense: StrataScorer
    choices: SearchSpace
    calibration: Calibration | None
    windows: Sequence[Window]
    vocabulary: np.ndarray
    probes: int  # of each round
    runner: Runner
    seed: int
    allowed: np.ndarray
    questions: Sequence[CalibrationBatch] = ()
    can_copy: bool = True
    fisher: np.ndarray | None = None  # an audit's, in place of the estimate on text
    first_probe: int = 0  # those before it were an audit's
    rounds: int = 0
    recalled: tuple[float, int] = (0.0, 0)  # in the first round: the smoothed count of hits, and the tokens
    _text: list[np.ndarray] = field(default_factory=list)  # each probe's sums, and then its blocks' changes
    _parts: dict[int, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.grid = ProbeGrid(self.choices.context, self.choices.windows[0], self.choices.sinks)

    def start_from(self, recall_parts: Sequence[float] | None, probes: int) -> None:
        """From an audit of so many probes, in place of a round at the source. It has a part for each local head."""
        self.can_copy, self.first_probe = recall_parts is not None, probes
        if recall_parts is not None:
            self._parts[RECALL] = np.zeros((self.choices.heads, 2, 3))
            self._parts[RECALL][self.choices.can_be_local, 0, 0] = recall_parts

    def _codecs(self, layer: int) -> Sequence[Any]:
        model, row = self.dense.model, self.choices.rows[layer]
        quantizer = Quantizer(str(self.calibration), None, model.config.centers_shape)
        device = next(model.strata_model.decoder_layers[layer].parameters()).device
        group = HeadGroup(tuple(range(row.kv_heads)), None, 0, 1, (8, 8))
        return find_coder(quantizer, self.calibration, row.head_dim, device, model.dtype).codecs(layer, group)

    def _mixture(self, windows: np.ndarray) -> np.ndarray:
        return np.eye(len(self.choices.windows) + 1)[windows]

    def _price_text(self, instruments: Iterable[SensitivityProbe], generator: torch.Generator) -> np.ndarray:
        source = self._mixture(self.choices.window_of(self.choices.source))
        sums, blocks = np.zeros((*source.shape, 4)), []
        for instrument in instruments:
            changes, variances, _ = instrument.of_predictions(source, generator)
            blocks.append(np.add.reduceat(changes, np.arange(0, changes.shape[2], POSITION_BLOCK), axis=2))
            sums += np.dstack(
                [np.square(blocks[-1]).sum(2) / 2, variances / 2, np.full(source.shape, changes.shape[2])]
            )
        return np.dstack([sums, *blocks]).astype(np.float32)

    def _price_right(
        self, instruments: Iterable[tuple[SensitivityProbe, float]], windows: np.ndarray, generator: torch.Generator
    ) -> np.ndarray:
        """Each excerpt comes with its point on the legs, from 0 to 1."""
        source, plan = self._mixture(self.choices.window_of(self.choices.source)), self._mixture(windows)
        shortest, sums = self._mixture(np.zeros_like(windows)), np.zeros((*plan.shape, 4))
        is_shorter = np.arange(plan.shape[1]) < windows[:, None]
        for instrument, point in instruments:
            if self.calibration:
                _, variances, right = instrument.of_predictions(plan, generator)
            else:
                variances, right = np.zeros((*plan.shape, 2)), instrument.right(plan)
            if (plan == source).all():
                legs = [instrument.of_right(plan + own / 2 * (shortest - plan)) for own in (point, 1 + point)]
                lost = -np.mean(legs, axis=0)
            else:
                first = -instrument.of_right(source + point * (plan - source))
                second = -instrument.of_right(plan + _SECOND_LEG * point * (shortest - plan))
                lost = np.where(is_shorter, second + ((first - second) * plan).sum(1, keepdims=True), first)
            sums += np.dstack([lost, _LOST_A_NAT * variances / 2, np.full(plan.shape, right)])
        return sums

    def _price(
        self, materials: dict[int, CalibrationBatch], windows: np.ndarray, offset: float
    ) -> dict[int, np.ndarray]:
        """For checks that share one context, which is read under `windows` unless the store has all of them."""
        model, tokens = self.dense.model, next(iter(materials.values())).tokens
        plan = self.choices.plan(windows * len(self.choices.bits))
        reading = cache(lambda: PrefilledContext(model, plan, tokens))
        setting = digest(self.dense.key, self.choices, str(self.calibration), windows.tolist(), offset, self.seed)

        def measure(check: int, material: CalibrationBatch) -> np.ndarray:
            codecs = self._codecs if self.calibration else None
            instruments = (SensitivityProbe(reading(), own, self.choices, codecs) for own in material.excerpts)
            generator = torch.Generator().manual_seed(int(digest(self.seed, material.sha256)[:15], 16))
            if check == KL:
                return self._price_text(instruments, generator)
            points = (offset + np.arange(count := len(material.excerpts)) / count) % 1
            return self._price_right(zip(instruments, points, strict=True), windows, generator)

        keys = {check: ["prices", str(check), own.sha256, setting] for check, own in materials.items()}
        with frozen(model):
            return {c: self.runner.store.remember(key, partial(measure, c, materials[c])) for c, key in keys.items()}

    def _add(self, check: int, found: Sequence[np.ndarray]) -> None:
        """A round counts as much as all those before it."""
        if (sums := np.sum(found, axis=0))[0, 0, 3] > 0:
            parts = sums[..., :3] / sums[0, 0, 3]
            self._parts[check] = (parts + self._parts.get(check, parts)) / 2

    def probe_around(self, chosen: np.ndarray) -> None:
        """On probes that no earlier round took. The first round finds whether the model has recall to lose."""
        windows, first = self.choices.window_of(chosen), self.first_probe + self.rounds * self.probes
        if not self.can_copy and self.fisher is not None:
            return

        def job(index: int) -> tuple[dict[int, np.ndarray], int]:
            probe = self.grid.probe(self.windows, first + index, self.vocabulary, self.seed, AUDITING)
            rng = np.random.default_rng([self.seed, first + index])
            materials = {KL: text_of(probe, rng)} if self.fisher is None else {}
            materials |= {RECALL: repeats_of(probe, self.grid.cue)} if self.can_copy else {}
            return self._price(materials, windows, (index + 0.5) / (self.probes * len(probe.repeats))), len(
                probe.scored
            )

        found, tokens = zip(*self.runner.map(job, self.probes, "Pricing text and recall"), strict=True)
        self._text += [sums[KL] for sums in found if KL in sums]
        if RECALL not in self._parts and self.can_copy:
            self.recalled = float(sum(sums[RECALL][0, 0, 3] for sums in found)), sum(tokens)
            # Well below what a verdict needs, since that may find the model a little better than these probes do.
            self.can_copy = self.recalled[0] >= MIN_REFERENCE / 2 * self.recalled[1]
        if self.can_copy:
            self._add(RECALL, [own[RECALL] for own in found])

    def ask_around(self, chosen: np.ndarray) -> None:
        """On half of the contexts, in turn. It ends the round."""
        asked = self.questions[self.rounds % 2 :: 2] or self.questions

        def job(index: int) -> np.ndarray:
            return self._price({TASKS: asked[index]}, self.choices.window_of(chosen), (index + 0.5) / len(asked))[TASKS]

        if asked:
            self._add(TASKS, self.runner.map(job, len(asked), "Pricing answers"))
        self.rounds += 1

    @property
    def prices(self) -> Sensitivities:
        if self.fisher is not None:
            nothing = np.zeros((self.choices.heads, 2, 3))
            table = np.stack([self._parts.get(check, nothing) for check in CHECKS])
            dropped, rounded = _falling(table[..., 0]), table[..., 1:]
            return Sensitivities(self.choices, dropped, rounded, nothing[..., :0], self.allowed, self.fisher)
        sums = np.sum([own[..., :4] for own in self._text], axis=0, dtype=float)
        blocks = np.dstack([own[..., 4:] for own in self._text]) / (2 * sums[0, 0, 3]) ** 0.5
        parts = self._parts | {KL: sums[..., :3] / sums[0, 0, 3]}
        table = np.stack([parts.get(check, np.zeros_like(parts[KL])) for check in CHECKS])
        # Each head's blocks count alike in the choice of directions, or the few dearest heads would take them all.
        flat = blocks.reshape(-1, blocks.shape[2])
        even = flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(min=1e-30)
        directions = np.linalg.eigh(even.T @ even)[1][:, -_RANK:]
        return Sensitivities(
            self.choices, _falling(table[..., 0]), table[..., 1:], _TRUSTED**0.5 * blocks @ directions, self.allowed
        )


def estimating_cost(
    plan: Plan, space: SearchSpace, probes: int, contexts: Sequence[Context], rounds: int, with_text: bool
) -> Cost:
    """A round reads its probes and half of the contexts, and then runs their continuations up to three times."""
    grid = ProbeGrid(space.context, space.windows[0], space.sinks)
    lengths = [space.context] * probes + [context.shared for context in contexts[::2]]
    continued = 3 * (probes * DISTANCES * grid.run + _QUESTION_TOKENS * count_questions(contexts[::2]))
    continued += probes * TEXT_RUNS * text_length(space.context) if with_text else 0
    kinds = ["text"] if with_text else []
    kinds += [f"{probes} recall probes", *([f"{count_questions(contexts)} questions"] if contexts else [])]
    queries = _TOKENS_AT_ONCE if contexts else text_length(space.context)
    return Cost(
        words=f"estimate the heads' sensitivities on {', '.join(kinds)}" + (f", {rounds} times" if rounds > 1 else ""),
        dense=lengths,
        planned=lengths * (rounds - 1),
        continued=rounds * continued,
        caches=2,
        token_bytes=excerpt_bytes(plan, space.context, queries),
    )
