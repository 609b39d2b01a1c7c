"""Before a long job: what it will run, about how long that takes, and the memory that it needs.

A few short passes give this machine's pace, and the model's shape scales that to the real lengths.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch

from strata.configuration_strata import GLOBAL, HeadModes
from strata.corpus import Window
from strata.defaults import KL_DOCUMENTS, MIN_DOCUMENTS, MIN_QUESTIONS
from strata.eval.checks import recall
from strata.eval.pair import Pair
from strata.eval.tasks.answering import Context, Question, count_questions
from strata.eval.tasks.planted import NoRoomError
from strata.model_card.summary import size
from strata.runtime import memory
from strata.runtime.runner import Runner
from strata.runtime.scoring import LOGIT_BLOCK, Scorer, StrataScorer, log_probabilities
from strata.selection.calibration import calibration_length, moments_bytes
from strata.selection.estimator import TEXT_RUNS, text_length
from strata.selection.headquotient.ablate import Protocol
from strata.selection.headquotient.fisher import PATH_STEPS, audit_length, gate_gradients
from strata.selection.questions import STEPS
from strata.selection.search import ROUNDS, TRIALS
from strata.selection.sensitivity_probe import excerpt_bytes
from strata.workflows.questions import TasksCheck

_PROBE = 256  # tokens: enough to keep a processor busy
_WARM_UP = 32
_REPLAYED = 40  # tokens of a question and its answer
_QUESTION_TOKENS = 256  # that are priced at once
_REPLY = 8  # tokens, since most replies end well before their limit
_LONG_REPLY = 400  # tokens, with thinking or working
_DRAFTED = 2  # steps of a reply that has a draft
clock = time.perf_counter


def duration(seconds: float) -> str:
    """No more exact than it is known."""
    if seconds < 90:
        return f"{max(round(seconds) if seconds < 10 else 5 * round(seconds / 5), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _timed(work: Callable[[int], object], tokens: int) -> float:
    """`work` brings its result to the CPU, so a GPU has finished. Its first call may compile."""
    work(min(_WARM_UP, tokens))
    start = clock()
    work(tokens)
    return clock() - start


def _likely_steps(question: Question) -> int:
    if question.has_long_reply:
        return min(question.most_tokens, _LONG_REPLY)
    return min(question.max_new_tokens, _DRAFTED if question.draft else _REPLY)


def local_share(head_modes: HeadModes | None) -> float:
    return float(np.mean([mode != GLOBAL for row in head_modes or [[GLOBAL]] for mode in row]))


def _lengths(windows: Sequence[Window]) -> np.ndarray:
    return np.array([len(window.tokens) for window in windows])


@dataclass(eq=False)
class Forecast:
    """Tell it each step of a job, and then `say` it. The probe changes no score, and touches no store."""

    dense: StrataScorer
    context: int
    runner: Runner
    steps: list[tuple[str, float]] = field(default_factory=list)  # in words, with their seconds
    optional: float = 0.0  # the seconds among them that the job may find no need for
    _rates: dict[tuple[str, int], float] = field(default_factory=dict)  # seconds for a probe of each kind
    _peak: int = 0
    _held: float = 0.0  # bytes beyond the probe's

    def __post_init__(self) -> None:
        model = self.dense.model
        self._tokens = torch.arange(min(_PROBE, self.context)) % self.dense.vocab_size
        self._state, layers = self.dense.states(self._tokens[:1]), model.config.attention_layers
        weights = sum(
            parameter.numel() for parameter in torch.nn.ModuleList(model.strata_model.decoder_layers).parameters()
        )
        # Multiplications for each token, and for each pair of tokens of which one sees the other.
        self._per_token, self._per_pair = weights, sum(2 * own.heads * own.head_dim for own in layers if not own.window)
        # Bytes for each token: of its keys and values, of each layer's input, and of what one layer's matrices give.
        hidden, item = model.get_input_embeddings().weight.shape[1], model.dtype.itemsize
        self._kv = item * sum(2 * own.kv_heads * own.head_dim for own in layers)
        activation = max(item, 4) if model.device.type == "cpu" else item  # the kernels keep float32 between operators
        self._inputs, self._layer = item * hidden * len(layers), activation * weights / (hidden * len(layers))

    def _rate(self, kind: str, scorer: Scorer, work: Callable[[int], object]) -> float:
        if (key := (kind, id(scorer))) not in self._rates:
            with memory.watching_peak(self.dense.model.device) as peak:
                self._rates[key] = _timed(work, len(self._tokens))
                self._peak = max(self._peak, peak())
        return self._rates[key]

    def _probes(self, lengths: np.ndarray, local: float = 0.0) -> float:
        """How many times the probe's arithmetic these lengths take, with a share of the heads `local`."""

        def work(tokens: np.ndarray, local: float) -> float:
            near = np.minimum(tokens / 2, self.dense.model.config.layout.local_slots)
            return float(
                np.sum(tokens * (self._per_token + self._per_pair * ((1 - local) * tokens / 2 + local * near)))
            )

        return work(lengths, local) / work(np.array([len(self._tokens)]), 0.0)

    def _hold(self, lengths: np.ndarray, per_token: float) -> None:
        self._held = max(self._held, (lengths.max() - len(self._tokens)) * per_token)

    def passes(self, lengths: np.ndarray, local: float = 0.0, scorer: Scorer | None = None) -> float:
        """Seconds for one pass over each length, up to the output embedding."""
        own = scorer or self.dense
        self._hold(lengths, self._layer)
        return self._probes(lengths, local) * self._rate("pass", own, lambda n: own.states(self._tokens[:n])[-1].cpu())

    def logits(self, tokens: float) -> float:
        """Seconds for the log-probabilities of so many tokens."""

        def work(count: int) -> object:
            return next(log_probabilities(self.dense.head, self._state.repeat(count, 1)))[0].cpu()

        return tokens / min(len(self._tokens), LOGIT_BLOCK) * self._rate("logits", self.dense, work)

    def _labels(self, lengths: np.ndarray) -> float:
        """The logits beyond the window, their gradient and a draw."""
        return 3 * self.logits(float(np.maximum(lengths - self.dense.model.config.layout.local_slots, 0).sum()))

    def _backward(self, lengths: np.ndarray) -> float:
        model, generator = self.dense.model, torch.Generator()
        seconds = self._rate("gradient", self.dense, lambda n: gate_gradients(model, self._tokens[:n], generator))
        return max(seconds - self._labels(np.array([len(self._tokens)])), seconds / 4) * self._probes(lengths)

    def gradients(self, lengths: np.ndarray) -> float:
        """Seconds for the gates' gradients over each length."""
        self._hold(lengths, self._inputs + 4 * self._layer)
        return self._backward(lengths) + self._labels(lengths)

    def add(self, words: str, seconds: float) -> None:
        self.steps.append((words, seconds / self.runner.processes.count))

    def _grid(self, windows: Sequence[Window]) -> tuple[recall.ProbeGrid, int]:
        """And the scored tokens of one probe."""
        config = self.dense.model.config
        grid = recall.ProbeGrid.over(windows, config.layout.local_windows[0], config.sink_tokens)
        return grid, len(grid.probe(windows, 0, np.arange(1), 0, recall.CONFIRMING).scored)

    def audit(self, windows: Sequence[Window], probes: int) -> None:
        lengths, (grid, scored) = _lengths(windows), self._grid(windows)
        lengths = np.minimum(lengths, audit_length(self.dense.model.config, int(lengths.max())))
        self.add(f"audit the heads on {_documents(lengths)}", self.gradients(lengths))
        # A replay goes forward and back over the repeats, too few tokens to beat the probe, and they attend to all.
        whole, attention = np.full(probes, grid.context), self._per_pair * grid.context / self._per_token
        replays = (1 + attention) * self._backward(np.full(probes * PATH_STEPS, len(self._tokens)))
        self.add(
            f"audit recall on {probes} probe{'s' * (probes > 1)}",
            self.passes(whole) + replays + self.logits(7 * probes * scored),
        )
        self._hold(whole, self._kv + self._layer)

    def centers(self, windows: Sequence[Window]) -> None:
        self.add(f"center the keys on {_documents(lengths := _lengths(windows))}", self.passes(lengths))
        self._hold(lengths, self._kv + self._layer)

    def calibration(self, windows: Sequence[Window]) -> None:
        lengths = np.minimum(_lengths(windows), calibration_length(self.dense.model.config, self.context))
        self.add(f"calibrate the code on {_documents(lengths)}", self.gradients(lengths))
        self._hold(lengths, self._inputs + 4 * self._layer + moments_bytes(self.dense.model.config))

    def refinement(self, windows: Sequence[Window]) -> None:
        self.add(f"refine the plan on {_documents(lengths := _lengths(windows))}", self.gradients(lengths))

    def pricing(self, windows: Sequence[Window], contexts: Sequence[Context], probes: int, rounds: int) -> None:
        """Each round reads the contexts again, and replays about half of the questions: those answered right."""
        (grid, scored), each = self._grid(windows), -(-probes // 2)
        seconds = self.passes(np.full(rounds * each + 2 * probes, grid.context))
        replayed = [scored] * each
        if contexts:
            seconds += self.answers(contexts) + rounds * self.passes(np.array([own.shared for own in contexts]))
            replayed += [_REPLAYED * len(own.questions) // 2 for own in contexts]
        attention = 2 * self._per_pair * grid.context / self._per_token
        seconds += (3 + attention) * self.passes(np.tile(replayed, rounds * STEPS))
        self.add(f"price the heads on {count_questions(contexts)} questions and on recall, {rounds} times", seconds)
        self.optional += self.steps[-1][1]

    def shrinking(
        self, contexts: Sequence[Context], held_out: Sequence[Context], probes: int, local: float, searches: bool
    ) -> None:
        """A round reads half of the probes and contexts. An excerpt attends to most of one, and is looked into."""
        config, each = self.dense.model.config, -(-probes // 2)
        grid = recall.ProbeGrid.of(config, self.context)
        lengths = np.array([self.context] * probes + [own.shared for own in contexts])
        replayed = each * (TEXT_RUNS * text_length(self.context) + 3 * recall.DISTANCES * grid.run)
        replayed += 3 * _REPLAYED * count_questions(contexts) // 5
        attention = 4 * self._per_pair * self.context / self._per_token
        excerpts = (3 + attention) * self.passes(np.full(-(-replayed // len(self._tokens)), len(self._tokens)))
        seconds = (self.passes(lengths) + (ROUNDS - 1) * self.passes(lengths, local)) / 2 + ROUNDS * excerpts
        words = f"price every window and width on text, recall and {count_questions(contexts)} questions"
        self.add(f"{words}, {ROUNDS} times", seconds + (self.answers(contexts) if contexts else 0))
        self._hold(lengths, 2 * self._kv + self._layer)
        queries = _QUESTION_TOKENS if contexts else text_length(self.context)
        self._hold(lengths, self._kv + self._layer + excerpt_bytes(config, self.context, queries))
        lengths = np.array([self.context] * probes + [own.shared for own in held_out or contexts])
        dense, planned = self.passes(lengths) + (self.answers(held_out) if held_out else 0), self.passes(lengths, local)
        if searches:
            self.add(f"measure 2 to {TRIALS + 1} plans", dense + (TRIALS + 0.5) * planned)
            self.optional += (TRIALS - 1) * planned
        else:
            self.add("measure a first plan", (dense + planned) / 2)

    def _recall_probes(self, windows: Sequence[Window], documents: int | None) -> np.ndarray:
        grid, scored = self._grid(windows)
        asked = min(documents or len(windows), len(windows))
        return np.full(max(math.ceil(recall.MIN_TOKENS / scored), MIN_DOCUMENTS, asked), grid.context)

    def search(self, windows: Sequence[Window], sizes: int) -> None:
        """Bisection, and the dense model once."""
        lengths, plans = _lengths(windows), sizes.bit_length()
        each = np.concatenate([lengths, self._recall_probes(windows, MIN_DOCUMENTS)])
        seconds = self.passes(each) + plans * self.passes(each, 0.5) + (plans + 1) * self.logits(lengths.sum())
        self.add(f"try about {plans} plans on {_documents(lengths)}", seconds)

    def ablations(self, windows: Sequence[Window], protocol: Protocol) -> None:
        """One repeats only the layers from its lowest head on."""
        lengths = _lengths(windows)
        lengths = np.minimum(lengths, audit_length(self.dense.model.config, int(lengths.max())))
        sets = protocol.heads + protocol.pairs + protocol.triples
        seconds = sets * (self.passes(lengths) / 2 + self.logits(lengths.sum()))
        self.add(
            f"ablate {protocol.heads} single heads, {protocol.pairs:,} pairs and {protocol.triples:,} triples "
            f"on {_documents(lengths)}",
            seconds,
        )
        self._hold(lengths, self._inputs + self._layer + 4 * self.dense.vocab_size)

    def _both(self, lengths: np.ndarray, local: float, reference: Scorer | None) -> float:
        return self.passes(lengths, scorer=reference) + self.passes(lengths, local)

    def perplexity(self, windows: Sequence[Window], local: float, reference: Scorer | None = None) -> None:
        lengths = _lengths(windows)
        seconds = self._both(lengths, local, reference) + self.logits(2 * lengths.sum() + lengths[:KL_DOCUMENTS].sum())
        self.add(f"confirm perplexity on {_documents(lengths)}", seconds)
        self._held = max(self._held, 4 * 4 * LOGIT_BLOCK * self.dense.vocab_size)  # KL's four blocks in float32

    def recall(
        self, windows: Sequence[Window], documents: int | None, local: float, reference: Scorer | None = None
    ) -> None:
        lengths = self._recall_probes(windows, documents)
        seconds = self._both(lengths, local, reference) + self.logits(2 * len(lengths) * self._grid(windows)[1])
        self.add(f"confirm recall on {len(lengths)} probes of {lengths[0]:,} tokens", seconds)

    def answers(self, contexts: Sequence[Context], local: float = 0.0) -> float:
        """Seconds for one model to read each context, and to reply to each question from a copy of its cache."""
        model, asked = self.dense.model, [(own, context.shared) for context in contexts for own in context.questions]
        weights = model.dtype.itemsize * sum(parameter.numel() for parameter in model.parameters())

        def one_token(_: int) -> object:
            return [self.dense.head(self.dense.states(self._tokens[:1]))[0, 0].cpu() for _ in range(_REPLY)]

        # A step takes as long as its bytes take to read: the weights, and the cache.
        step, lengths = self._rate("step", self.dense, one_token) / _REPLY, np.array([own.shared for own in contexts])
        cache = self._kv * (1 - local) / weights
        steps = sum((_likely_steps(own) + 1) * (1 + cache * shared) for own, shared in asked)
        self._hold(lengths, 2 * self._kv + self._layer)
        read = np.array([*lengths, *(len(own.tokens) - shared for own, shared in asked)])
        return self.passes(read, local) + step * steps

    def tasks(self, check: TasksCheck, windows: Sequence[Window], local: float, always: bool = False) -> None:
        """Unless they are asked `always`, built-in questions go only as far as the reference and the result need."""
        if check.given is not None:
            contexts = check.given.confirmation
            seconds = self.answers(contexts) + self.answers(contexts, local)
            self.add(f"ask both models {count_questions(contexts)} questions", seconds)
        elif check.count != 0 and check.source.tokenizer is not None:
            with suppress(NoRoomError):
                contexts = check.plant(windows, 2 * MIN_QUESTIONS, 0).confirmation
                count = check.most
                seconds = (self.answers(contexts) + self.answers(contexts, local)) * count / count_questions(contexts)
                words = (
                    f"{count} questions"
                    if always
                    else f"up to {count} questions, of the kinds that the reference can do"
                )
                self.add(f"ask both models {words}", seconds)
                self.optional += 0 if always else self.steps[-1][1]

    def say(self, campaigns: int = 1) -> None:
        device, seconds = self.dense.model.device, campaigns * sum(seconds for _, seconds in self.steps)
        needed, rest = int(self._peak + self._held), self._held - memory.free_bytes(device)
        span = " to ".join(dict.fromkeys(map(duration, (seconds - campaigns * self.optional, seconds))))
        times = f", for {campaigns} times these steps" if campaigns > 1 else ""
        lines = [f"This will take about {span} and {size(needed)} of memory on {device}{times}:"]
        lines += [f"  {duration(seconds):>7}  {words}" for words, seconds in self.steps]
        if self.runner.store.folder is not None:
            lines.append("Scores that are in the store already take no time.")
        if rest > 0:
            lines.append(
                f"That is {size(math.ceil(rest))} more than is free. Lower --context, or use --dtype bfloat16."
            )
        self.runner.say("\n".join(lines))


def forecast_checks(
    pair: Pair,
    windows: Sequence[Window],
    context: int,
    runner: Runner,
    *,
    perplexity: bool = False,
    recall_documents: int = 0,
    check: TasksCheck | None = None,
) -> None:
    """For the commands that confirm a given plan. With no other check, every question is asked."""
    if not (runner.progress and runner.processes.is_main):
        return
    model = pair.candidate.model
    forecast = Forecast(StrataScorer(model, pair.candidate.weights, dense=True), context, runner)
    local, other = local_share(model.config.head_modes), None if pair.reference.model is model else pair.reference
    if perplexity:
        forecast.perplexity(windows, local, other)
    if recall_documents:
        forecast.recall(windows, recall_documents, local, other)
    if check is not None:
        forecast.tasks(check, windows, local, always=not forecast.steps)
    forecast.say()


def _documents(lengths: np.ndarray) -> str:
    span = f"{lengths.min():,}" + (f" to {lengths.max():,}" if np.ptp(lengths) else "")
    return f"{len(lengths)} document{'s' * (len(lengths) > 1)} of {span} tokens"
