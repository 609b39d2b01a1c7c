"""Pricing heads on questions and on recall, around a plan as it grows.

Parts that were taken at the dense model do not add up to the loss of a large plan. So each round reads its contexts
under the plan so far, and gates only the question and its answer. The gates move along two legs: from the dense model
to the plan, and from there to every head local. A head's part is its gradient, summed along the leg on which it moves.
The local heads' parts then add up to what the plan loses, and the others' to what it still has.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from strata.attention_strata import Scoring
from strata.cache_strata import States
from strata.configuration_strata import HeadModes, is_visible
from strata.convert.plan import Plan
from strata.corpus import Window, tokens_sha256
from strata.eval.recall import AUDITING, SEARCHING, ProbeGrid, probe_hits
from strata.eval.runner import Runner, naming
from strata.eval.scoring import StrataScorer, plain_logits
from strata.eval.tasks.answering import Answerer, Context, Question, end_tokens
from strata.eval.tasks.grading import MIN_RIGHT, find_answer
from strata.selection.audit import Audit
from strata.selection.estimate import Replay, audit_key, check_finite, masked_attention
from strata.selection.passes import around_layers, final_states, frozen, lossless, recomputing
from strata.selection.select import Constraints, also_chosen_on
from strata.selection.shape import Shape
from strata.selection.solve import greedy_plan
from strata.step_strata import at_least_float32

_LEAST_GATED, _MOST_GATED = 24, 128  # of a prompt's last tokens
_TOKENS_AT_ONCE = 512  # whose activations a backward pass holds
_LATE_STEPS = 2  # points on the second leg, where most of the loss comes


class Answered(NamedTuple):
    """A question, and the dense model's own reply up to the end of its right answer."""

    question: Question
    reply: torch.Tensor
    first: int  # the answer's first token in it

    @classmethod
    def of(cls, question: Question, reply: np.ndarray, answerer: Answerer) -> "Answered | None":
        def holds(start: int, end: int) -> bool:
            return find_answer(answerer.text(reply[start:end]), question.answers)

        if not holds(0, len(reply)):
            return None
        end = next(end for end in range(1, len(reply) + 1) if holds(0, end))
        return cls(question, torch.tensor(reply[:end]), max(start for start in range(end) if holds(start, end)))


class AnswerReplay:
    """Questions and their answers, run with gates. The `shared` tokens keep their keys and values from one pass.

    A recurrent layer's state cannot skip tokens, so a model with such layers reads them again, for one question.
    """

    def __init__(self, model: Any, head_modes: HeadModes, shared: torch.Tensor) -> None:
        self.model, self.head_modes, self.shared, self.kept = model, head_modes, len(shared), dict[Any, States]()
        self.shape, self.is_whole = Shape.of(model.config, len(shared)), model.config.has_recurrent_layers
        self.routers = model.strata_model.routers
        if not self.is_whole:
            with torch.no_grad(), lossless(model, head_modes), ExitStack() as hooks:
                for router in filter(None, self.routers):
                    hooks.enter_context(router.register_forward_pre_hook(self._keep))
                final_states(model, shared)

    def _keep(self, router: Any, args: tuple[Any, ...]) -> None:
        self.kept[router] = args[1]

    def _attend(
        self, query: torch.Tensor, states: States, width: int, layer: int, gates: torch.Tensor, scoring: Scoring | None
    ) -> torch.Tensor:
        """Rows of `width` tokens stand one after another, so that they all read one copy of the context."""
        index = torch.arange(-self.shared, query.shape[2], device=query.device)
        positions, rows = self.shared + torch.where(index < 0, index, index % width), index // width
        queries, is_own = positions[self.shared :, None], (index < 0) | (rows[self.shared :, None] == rows)
        source_window = self.shape.row(layer).window
        rule = (self.shape.local_window, self.shape.sink_tokens) if source_window is None else (source_window, 0)
        band = (near := is_own & is_visible(queries, positions, *rule)).any(0)
        local = masked_attention(query, [state[:, :, band] for state in states], near[:, band], scoring)
        if source_window is not None:
            return local
        whole = masked_attention(query, states, is_own & is_visible(queries, positions), scoring)
        return whole + gates.to(query).repeat_interleave(query.shape[1] // len(gates))[:, None, None] * (local - whole)

    def margins(self, answered: Sequence[Answered], gates: torch.Tensor) -> list[torch.Tensor]:
        """For each answer, its tokens' logits less the best other ones. `gates` has one for each head."""
        model, first = self.model, 0 if self.is_whole else self.shared
        by_layer = gates.split([self.shape.row(layer).localizable for layer in range(self.shape.layers)])
        rows = [torch.cat([own.question.tokens[first:], own.reply[:-1]]) for own in answered]
        ids = pad_sequence(rows, batch_first=True).to(model.device)  # nothing that is scored sees the padding
        positions = (first + torch.arange(ids.shape[1], device=model.device)).expand_as(ids)

        def attend(router: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
            query, own, _, _, scoring = args
            rest = ids.shape[1], router.layer_idx, by_layer[router.layer_idx], scoring
            if self.is_whole:
                return torch.cat([output[:, :, : self.shared], self._attend(query[:, :, self.shared :], own, *rest)], 2)
            query, *own = (tensor.transpose(0, 1).flatten(1, 2)[None] for tensor in (query, *own))
            states = [torch.cat(both, dim=2) for both in zip(self.kept[router], own, strict=True)]
            return self._attend(query, states, *rest)[0].unflatten(1, ids.shape).transpose(0, 1)

        def gated(layer: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with nullcontext() if (router := self.routers[layer]) is None else router.register_forward_hook(attend):
                return forward(*args, **kwargs)

        plan = lossless(model, self.head_modes if self.is_whole else None)
        with plan, around_layers(model, gated), recomputing(model) if self.is_whole else nullcontext():
            states = model.strata_model(ids, position_ids=positions, use_cache=False).last_hidden_state
        labels = [own.reply[own.first :] for own in answered]
        scored = [own[len(row) - len(label) : len(row)] for own, row, label in zip(states, rows, labels, strict=True)]
        logits = at_least_float32(plain_logits(model, torch.cat(scored)))
        right = torch.cat(labels)[:, None].to(logits.device)
        margins = logits.gather(1, right)[:, 0] - logits.scatter(1, right, -torch.inf).max(1).values
        return list(margins.split([len(label) for label in labels]))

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
    """What each head takes from `score`, on the way through the plan `local`. `offset` places the points."""
    late = [(step + offset) / _LATE_STEPS for step in range(_LATE_STEPS)]
    legs = [(offset * local, local * 1.0)] + [(local + point * ~local, ~local / _LATE_STEPS) for point in late]
    lost = np.zeros(len(local))
    for point, weights in legs:
        gates = torch.tensor(point, dtype=model.dtype, requires_grad=True)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(score(gates), gates)
        lost -= weights * gradient.double().numpy()
    return check_finite(lost, model)


def _batches(context: Context, answered: Sequence[Answered]) -> list[tuple[int, Sequence[Answered]]]:
    """The tokens to keep, and the questions that follow them. One that leaves the context early is read on its own."""
    close = [own for own in answered if len(own.question.tokens) - context.shared <= _MOST_GATED]
    cuts = [(min(context.shared, *(len(own.question.tokens) - _LEAST_GATED for own in close)), close)] if close else []
    alone = [own for own in answered if len(own.question.tokens) - context.shared > _MOST_GATED]
    cuts += [(len(own.question.tokens) - _MOST_GATED, [own]) for own in alone]
    return [(max(cut, 1), batch) for cut, batch in cuts]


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

    def __post_init__(self) -> None:
        config = self.dense.model.config
        self._grid = ProbeGrid.over(self.windows, config.local_window, config.sink_tokens)
        self._shape = Shape.of(config, len(self.windows[0].tokens))
        self._answered: list[tuple[int, Sequence[Answered]]] = []
        if self.contexts and self.tokenizer is not None:
            answerer = Answerer(self.dense, self.tokenizer, end_tokens(self.dense.model, self.tokenizer))
            replies = answerer.replies(self.contexts, self.runner, "Asking calibration questions")
            for context in self.contexts:
                found = (Answered.of(question, replies[question], answerer) for question in context.questions)
                self._answered += _batches(context, [own for own in found if own is not None])
        if self.questions < MIN_RIGHT:
            self._answered = []
        elif config.has_recurrent_layers:  # each question costs a whole pass there
            self._answered = [(cut, [batch[i % len(batch)]]) for i, (cut, batch) in enumerate(self._answered)]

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
            key = audit_key("answers", planned, batch[0].question.tokens[:cut], asked, offset)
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

            key = audit_key("recall around", planned, probe.tokens, probe.scored.tolist(), offset)
            with frozen(model):
                return self.runner.store.remember(key, measure)

        return np.sum(self.runner.map(job, probes, "Pricing heads on recall"), axis=0)

    def reprice(self, audit: Audit, constraints: Constraints, rounds: int) -> Audit:
        """`audit` with parts that hold around the plan asked for: the mean of those in answers and those in recall.

        The plan grows from half of its size. Each round counts as much as all those before it.
        """
        count, possible = constraints.count(audit.shape), constraints.counts(audit.shape)
        parts = {} if audit.recall.parts is None else {"recall": np.array(audit.recall.parts)}
        steps = np.linspace(count, max(count // 2, possible[0]), rounds) / possible.step
        for number, size in enumerate(steps.round().astype(int)[::-1] * possible.step):
            asked = constraints if size == count else replace(constraints, kv_saved=None)
            self.runner.say(f"Round {number + 1} of {rounds}: pricing heads around a plan of {size} local ones.")
            (local, _), shift, found = greedy_plan(asked.problem(audit, int(size))), (number + 0.5) / rounds, {}
            if self._answered:
                found["answers"] = self.answer_parts(local, shift)
            if "recall" in parts:
                found["recall"] = self.recall_parts(local, shift, number)
            for name, lost in found.items():
                if lost.sum() > 0:
                    parts[name] = (lost / lost.sum() + parts.get(name, lost / lost.sum())) / 2
            if parts:
                audit = replace(audit, recall=replace(audit.recall, parts=np.mean([*parts.values()], axis=0).tolist()))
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
        selection = also_chosen_on(plan, self.windows).selection
        assert selection is not None
        asked = [question.sha256 for context in self.contexts for question in context.questions]
        questions = f" on {self.questions} questions" if self.questions else ""
        selection = replace(
            selection,
            method=f"{selection.method}; heads priced{questions} in {rounds} round{'s' * (rounds > 1)} around the plan",
            document_hashes=selection.document_hashes + asked,
            estimated_recall=None if audit.recall.parts is None else self._recall_under(plan),
            min_recall=None,
        )
        return replace(plan, selection=selection)
