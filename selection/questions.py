"""Pricing heads on questions and on recall, around a plan as it grows.

Parts that were taken at the dense model do not add up to the loss of a large plan. So each round reads its contexts
under the plan so far, and gates only the question and its answer. The gates move from the plan to every head local, and
a head's part is its mean gradient on the way. A head that is local already is priced by what it could give back.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F
from transformers import PreTrainedTokenizerBase

from strata.configuration_strata import HeadModes
from strata.convert.plan import Plan
from strata.corpus import Window, tokens_sha256
from strata.eval.checks.recall import AUDITING, SEARCHING, ProbeGrid, probe_hits
from strata.eval.tasks.answering import Answerer, Context, Question, count_questions, end_tokens, question_hashes
from strata.eval.tasks.comparison import failed_tasks, trial_of
from strata.eval.tasks.grading import ALL, ANY, MIN_RIGHT, find_answer
from strata.runtime.passes import frozen, lossless
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer
from strata.selection.headquotient.audit import Audit
from strata.selection.headquotient.fisher import Replay, audit_key, check_finite
from strata.selection.headquotient.select import Constraints, also_chosen_on
from strata.selection.headquotient.shape import Shape
from strata.selection.headquotient.solve import greedy_plan
from strata.selection.masked_attention import gated_attention
from strata.selection.prefix_cache import PrefilledContext, margins_of, seen_by

_LEAST_GATED, _MOST_GATED = 24, 128  # of a prompt's last tokens
_LONGEST_LEAD = 64  # tokens of a reply before its answer, and of that answer
_TOKENS_AT_ONCE = 512  # whose activations a backward pass holds
_FEW_RIGHT = 0.5  # of the questions
STEPS = 2  # points on the way

# From a context's number and some tasks, to that context with those alone, if it has room.
Crowded = Callable[[int, Collection[str]], Context | None]


class Answered(NamedTuple):
    """A question, and the dense model's own reply up to the end of its right answer."""

    question: Question
    reply: torch.Tensor
    first: int  # the answer's first token in it

    @classmethod
    def of(cls, question: Question, reply: np.ndarray, answerer: Answerer) -> "Answered | None":
        """A model that thinks reads the far context where it first names the answer, and later only copies that."""

        def holds(start: int, end: int) -> bool:
            match = ALL if question.match == ALL else ANY
            return find_answer(answerer.text(reply[start:end]), question.answers, match)

        if not (answerer.grade(question, reply).is_right and holds(0, len(reply))):
            return None
        end = bisect_left(range(len(reply)), True, key=lambda end: holds(0, end))
        first = bisect_left(range(end), True, lo=1, key=lambda start: not holds(start, end)) - 1
        first = max(first, end - _LONGEST_LEAD)
        if first > _LONGEST_LEAD:  # the words before it join the prompt
            tokens = torch.cat([question.tokens, torch.tensor(reply[:first])])
            return cls(replace(question, tokens=tokens), torch.tensor(reply[first:end]), 0)
        return cls(question, torch.tensor(reply[:end]), first)

    def row(self, shared: int) -> torch.Tensor:
        """The tokens after the first `shared`, whose last ones predict `label`."""
        return torch.cat([self.question.tokens[shared:], self.reply[:-1]])

    @property
    def label(self) -> torch.Tensor:
        return self.reply[self.first :]


class AnswerReplay:
    """Questions and their answers, run with gates after the `shared` tokens."""

    def __init__(self, model: Any, head_modes: HeadModes, shared: torch.Tensor) -> None:
        self.model, self.shared, self.reading = model, len(shared), PrefilledContext(model, shared, head_modes)
        self.shape, self.is_whole = Shape.of(model.config, len(shared)), self.reading.is_whole

    def margins(self, answered: Sequence[Answered], gates: torch.Tensor) -> list[torch.Tensor]:
        """For each answer, its tokens' logits less the best other ones. `gates` has one for each head."""
        rows, counts = [own.row(self.shared) for own in answered], [len(own.label) for own in answered]
        attend = partial(gated_attention, self.shape, cache(partial(seen_by, self.shared, rows)), gates)
        logits = self.reading.logits(self.shared, rows, counts, attend)
        return list(margins_of(logits, torch.cat([own.label for own in answered])).split(counts))

    def right(self, answered: Sequence[Answered], gates: torch.Tensor) -> torch.Tensor:
        """A smoothed count. An answer counts only as far as every one of its tokens wins."""
        return torch.stack([F.logsigmoid(own).sum() for own in self.margins(answered, gates)]).exp().sum()

    def lost(self, answered: Sequence[Answered], local: np.ndarray, offset: float) -> np.ndarray:
        width = max(len(own.question.tokens) + len(own.reply) - self.shared for own in answered)
        step = 1 if self.is_whole else max(_TOKENS_AT_ONCE // width, 1)
        scores = [partial(self.right, answered[start : start + step]) for start in range(0, len(answered), step)]
        return np.sum([lost_along_path(self.model, score, local, offset) for score in scores], axis=0)


def lost_along_path(
    model: Any, score: Callable[[torch.Tensor], torch.Tensor], local: np.ndarray, offset: float
) -> np.ndarray:
    """What each head takes from `score`, on the way beyond the plan `local`. `offset` places the points."""
    lost = np.zeros(len(local))
    for step in range(STEPS):
        gates = torch.tensor(local + (step + offset) / STEPS * ~local, dtype=model.dtype, requires_grad=True)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(score(gates), gates)
        lost -= gradient.double().numpy() / STEPS
    return check_finite(lost, model)


def _batches(context: Context, answered: Sequence[Answered]) -> list[tuple[int, Sequence[Answered]]]:
    """The tokens to keep, and the questions that follow them. One that leaves the context early is read on its own."""
    close = [own for own in answered if len(own.question.tokens) - context.shared <= _MOST_GATED]
    cuts = [(min(context.shared, *(len(own.question.tokens) - _LEAST_GATED for own in close)), close)] if close else []
    alone = [own for own in answered if len(own.question.tokens) - context.shared > _MOST_GATED]
    cuts += [(len(own.question.tokens) - _MOST_GATED, [own]) for own in alone]
    return [(max(cut, 1), batch) for cut, batch in cuts]


@dataclass(eq=False)
class Asking:
    """The dense model's replies to calibration questions. None is asked twice, with or without a store."""

    dense: StrataScorer
    tokenizer: PreTrainedTokenizerBase | None
    runner: Runner
    _found: dict[Question, Answered | None] = field(default_factory=dict)

    def _right(self, contexts: Sequence[Context]) -> list[list[Answered]]:
        left = [context for context in contexts if context.questions[0] not in self._found]
        if left and self.tokenizer is not None:
            answerer = Answerer(self.dense, self.tokenizer, end_tokens(self.dense.model, self.tokenizer))
            replies = answerer.replies(left, self.runner, "Asking calibration questions")
            self._found |= {question: Answered.of(question, reply, answerer) for question, reply in replies.items()}
        return [list(filter(None, map(self._found.get, context.questions))) for context in contexts]

    def where_able(self, contexts: Sequence[Context], crowded: Crowded) -> list[Context]:
        """Reading a context is most of a price, so one of mostly wrong answers is wasted.

        A model that gets few right in a trial has the later contexts crowded with the tasks that it can do.
        """
        trial = trial_of(contexts)
        right = {own.question for found in self._right(trial) for own in found}
        able = {question.task for question in right} - set(failed_tasks(trial, right.__contains__))
        if not able or len(right) >= _FEW_RIGHT * count_questions(trial):
            return list(contexts)
        return [*trial, *(crowded(i, able) or contexts[i] for i in range(len(trial), len(contexts)))]

    def batches(self, contexts: Sequence[Context], most: int | None = None) -> list[tuple[int, Sequence[Answered]]]:
        """The right answers, each batch with the count of its shared tokens. None if they are too few."""
        batches, left = [], count_questions(contexts) if most is None else most
        for context, found in zip(contexts, self._right(contexts), strict=True):
            batches += _batches(context, kept := found[:left])
            left -= len(kept)
        if sum(len(batch) for _, batch in batches) < MIN_RIGHT:
            return []
        if self.dense.model.config.has_recurrent_layers:  # each question costs a whole pass there
            return [(cut, [batch[i % len(batch)]]) for i, (cut, batch) in enumerate(batches)]
        return batches


def _with_parts(audit: Audit, kinds: dict[str, np.ndarray]) -> Audit:
    """Their mean, and none negative: the solver would collect those, and spend their credit on heads that matter."""
    shares = [own / own.sum() for own in np.maximum(list(kinds.values()), 0)]
    return replace(audit, recall=replace(audit.recall, parts=np.mean(shares, axis=0).tolist())) if kinds else audit


@dataclass(eq=False)
class Pricing:
    """Selection that goes back to the model, on calibration text and calibration questions alone."""

    dense: StrataScorer
    tokenizer: PreTrainedTokenizerBase | None
    contexts: Sequence[Context]
    windows: Sequence[Window]
    vocabulary: np.ndarray
    probes: int
    runner: Runner
    seed: int
    crowded: Crowded | None = None  # for built-in questions
    asking: Asking | None = None  # that may know their replies already

    def __post_init__(self) -> None:
        config = self.dense.model.config
        self._grid = ProbeGrid.over(self.windows, config.local_window, config.sink_tokens)
        self._shape = Shape.of(config, len(self.windows[0].tokens))
        asking, most = self.asking or Asking(self.dense, self.tokenizer, self.runner), count_questions(self.contexts)
        if self.crowded is not None:
            self.contexts = asking.where_able(self.contexts, self.crowded)
        self._answered = asking.batches(self.contexts, most)

    @property
    def questions(self) -> int:
        """Those that price the heads: the ones that the dense model gets right, if they are enough."""
        return sum(len(batch) for _, batch in self._answered)

    def _under(self, local: np.ndarray) -> StrataScorer:
        model = self.dense.model
        with lossless(model, self._shape.head_modes(local)):
            planned = StrataScorer(model, self.dense.weights)
            assert planned.key  # taken now, while the model has this plan
        return planned

    def answer_parts(self, local: np.ndarray, shift: float) -> np.ndarray:
        planned, model = self._under(local), self.dense.model

        def job(index: int) -> np.ndarray:
            (cut, batch), offset = self._answered[index], (index + shift) / len(self._answered)

            def measure() -> np.ndarray:
                replay = AnswerReplay(model, self._shape.head_modes(local), batch[0].question.tokens[:cut])
                return replay.lost(batch, local, offset)

            asked = [(own.question.sha256, tokens_sha256(own.reply), own.first) for own in batch]
            key = audit_key("answers beyond", planned, batch[0].question.tokens[:cut], asked, offset)
            with naming(batch[0].question.origin), frozen(model):
                return self.runner.store.remember(key, measure)

        return np.sum(self.runner.map(job, len(self._answered), "Pricing heads on questions"), axis=0)

    def recall_parts(self, local: np.ndarray, shift: float, earlier: int) -> np.ndarray:
        """A round takes half as many probes as an audit, and none that the audit or the `earlier` rounds took."""
        planned, model, probes = self._under(local), self.dense.model, -(-self.probes // 2)
        first = self.probes + earlier * probes

        def job(index: int) -> np.ndarray:
            probe = self._grid.probe(self.windows, first + index, self.vocabulary, self.seed, AUDITING)
            offset = (index + shift) / probes

            def measure() -> np.ndarray:
                replay = Replay(planned, probe)
                return lost_along_path(model, lambda gates: replay.margins(gates).sigmoid().sum(), local, offset)

            key = audit_key("recall beyond", planned, probe.tokens, probe.scored.tolist(), offset)
            with frozen(model):
                return self.runner.store.remember(key, measure)

        return np.sum(self.runner.map(job, probes, "Pricing heads on recall"), axis=0)

    def reprice(self, audit: Audit, constraints: Constraints, rounds: int, count: int) -> Audit:
        """`audit` with parts that hold around a plan of `count` local heads: the mean of answers' and recall's.

        The plan grows from half of its size. Each round counts as much as all those before it.
        """
        possible = constraints.counts(audit.shape)
        parts = {} if audit.recall.parts is None else {"recall": np.array(audit.recall.parts)}
        audit = _with_parts(audit, parts)
        steps = np.linspace(count, max(count // 2, possible[0]), rounds) / possible.step
        for number, size in enumerate(steps.round().astype(int)[::-1] * possible.step):
            asked = constraints if size == count else replace(constraints, kv_saved=None, spare_kl=0)
            self.runner.say(f"Round {number + 1} of {rounds}: pricing heads around a plan of {size} local ones.")
            (local, _), shift, found = greedy_plan(asked.problem(audit, int(size))), (number + 0.5) / rounds, {}
            if self._answered:
                found["answers"] = self.answer_parts(local, shift)
            if "recall" in parts:
                found["recall"] = self.recall_parts(local, shift, number)
            for name, lost in found.items():
                if lost.sum() > 0:
                    parts[name] = (lost / lost.sum() + parts.get(name, lost / lost.sum())) / 2
            audit = _with_parts(audit, parts)
        return audit

    def _recall_under(self, plan: Plan) -> float | None:
        """On probes that chose nothing."""
        sides = self.dense, self._under(self._shape.local(plan.head_modes))

        def job(index: int) -> list[int]:
            probe = self._grid.probe(self.windows, index, self.vocabulary, self.seed, SEARCHING)
            return [probe_hits(scorer, probe, self.runner.store).sum() for scorer in sides]

        dense, planned = np.sum(self.runner.map(job, self.probes, "Estimating recall"), axis=0)
        return round(float(planned / dense), 6) if dense else None

    def record(self, plan: Plan, audit: Audit, rounds: int) -> Plan:
        """Say how `plan` was chosen and on what, with an estimate of recall that is taken at the plan itself."""
        selection = also_chosen_on(plan, self.windows, question_hashes(self.contexts)).selection
        assert selection is not None
        questions = f" on {self.questions} questions" if self.questions else ""
        selection = replace(
            selection,
            method=f"{selection.method}; heads priced{questions} in {rounds} round{'s' * (rounds > 1)} around the plan",
            estimated_recall=None if audit.recall.parts is None else self._recall_under(plan),
            min_recall=None,
        )
        return replace(plan, selection=selection)
