"""The semantic confirmation: does the model answer from the typed graph, and only from the right part of it?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from strata.configuration_strata import StrataConfig
from strata.convert.weights import on_installed_code
from strata.corpus import Data, WindowMaker, tokens_sha256
from strata.display.parts import Metric, Plot, Rows, Table, interval_text
from strata.errors_strata import StrataError
from strata.eval.checks.base import Comparison, Findings
from strata.eval.retention import FAILED, PASSED, UNDECIDED, more_needed, outcome_of, worst
from strata.eval.statistics import ratio_of_sums, share_interval
from strata.eval.tasks.planted import ordinary_tokens
from strata.eval.texts import text_context
from strata.graph.cases import NEW_WORDING, STANDARD, TWO_STEP, CaseSource, Pack, Spacing
from strata.graph.generated import GeneratedCases
from strata.graph.scoring import CONTROLS, LOSS, RIGHT, TOP1, score_pack
from strata.plan_strata import Plan
from strata.runtime.forecast import Cost
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer, evaluating
from strata.runtime.store import digest

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_TYPED = 0.99
MAX_WRONG = 0.01
_TYPED, _OFF = CONTROLS.index("typed"), CONTROLS.index("graph_off")
_WORDS = {name: name.replace("_", " ") for name in CONTROLS} | {"top1": "typed, whole vocabulary"}

CASES_PER_WINDOW = 250
_SIDE_SHARE = 4  # the rows beside the verdict's get a quarter as many cases
_STREAM = 14


@dataclass(frozen=True, kw_only=True)
class Counts:
    """How many of `cases` were right under each control. `intervals` has each count's share, at 95%."""

    cases: int = 0
    typed: int = 0
    untyped: int = 0
    wrong_role: int = 0
    wrong_event: int = 0
    graph_off: int = 0
    top1: int = 0  # typed, and first in the whole vocabulary
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, scores: Sequence[np.ndarray]) -> "Counts":
        """From each window's `score_pack`."""
        joined = np.concatenate(scores, axis=1)
        counts = {name: int(row[:, RIGHT].sum()) for name, row in zip(CONTROLS, joined, strict=True)}
        counts["top1"], cases = int(joined[_TYPED, :, TOP1].sum()), joined.shape[1]
        return cls(cases=cases, intervals={name: share_interval(n, cases) for name, n in counts.items()}, **counts)

    @property
    def _outcomes(self) -> dict[str, str]:
        """Of the three counts that have a limit."""
        outcomes = {"typed": outcome_of(self.intervals["typed"], MIN_TYPED)}
        for name in ("wrong_role", "wrong_event"):
            low, high = self.intervals[name]
            outcomes[name] = outcome_of((1 - high, 1 - low), 1 - MAX_WRONG)
        return outcomes

    @property
    def reasons(self) -> list[str]:
        reasons = []
        for name, outcome in self._outcomes.items():
            count, may_be = f"{getattr(self, name)} of {self.cases}", "" if outcome == FAILED else "which may be "
            if outcome != PASSED and name == "typed":
                reasons.append(f"{count} typed cases are right, {may_be}below {MIN_TYPED:.0%}.")
            elif outcome != PASSED:
                wrong = name.replace("_", " ")
                reasons.append(f"{count} cases stay right with the {wrong}, {may_be}above {MAX_WRONG:.0%}.")
        return reasons

    def count_text(self, name: str) -> str:
        return f"{getattr(self, name)}/{self.cases} ({interval_text(self.intervals[name], '.2%')})"

    @property
    def counts_text(self) -> str:
        others = ", ".join(f"{_WORDS[name]} {getattr(self, name)}" for name in CONTROLS[1:])
        return f"typed {self.count_text('typed')}; {others}; whole vocabulary {self.top1}"


@dataclass(frozen=True, kw_only=True)
class SemanticResult(Counts):
    """The counts are of one-step programs in trained wordings. They alone decide `passed`."""

    requested: int
    passed: bool | None = None
    not_run: str | None = None  # the reason, if there are no cases
    windows: int = 0
    distance: int | None = None  # the fewest tokens between a filler and its question's last token
    chance: float | None = None  # of guessing among the asked event's arguments
    coverage: float | None = None  # real graphs: the share of their edges that a one-step program reads
    nodes: int = 0  # in the largest window
    graph_bytes: int = 0  # of those nodes' states
    two_step: Counts | None = None
    new_wording: Counts | None = None

    @property
    def outcome(self) -> str | None:
        """None where no case was run."""
        if self.passed is None:
            return None
        return PASSED if self.passed else worst(self._outcomes.values())

    @property
    def advice(self) -> list[str]:
        if self.outcome == UNDECIDED:
            errors = max(self.cases - self.typed, self.wrong_role, self.wrong_event) / self.cases
            gap = max(abs(MAX_WRONG - errors), 1e-4)
            return [more_needed(self.cases, 4 * MAX_WRONG / gap**2 / self.cases, "--semantic-examples")]
        return ["An adapter for this plan and this kind of text: `strata graph train`, with more --training-examples."]

    @property
    def _side_counts(self) -> dict[str, Counts]:
        kinds = {"Two steps": self.two_step, "New wording": self.new_wording}
        return {label: counts for label, counts in kinds.items() if counts}

    @property
    def brief(self) -> str:
        if self.not_run is not None:
            return f"not run: {self.not_run}"
        return f"typed {self.count_text('typed')}; wrong role {self.wrong_role}, wrong event {self.wrong_event}"

    def rows(self) -> Rows:
        if self.not_run is not None:
            return [("Semantic", self.brief)]
        kind = "generated events" if self.coverage is None else f"real graphs, {self.coverage:.1%} of whose edges fit"
        asked = f"{self.cases:,} cases ({kind}), asked {self.distance} or more tokens after the filler"
        return [
            ("Semantic", f"{asked}; right answers, with 95% intervals:"),
            ("Typed", f"{self.count_text('typed')}, needs {MIN_TYPED:.0%}"),
            ("Untyped", f"{self.count_text('untyped')}; a guess among the event's roles gets {self.chance:.1%}"),
            ("Wrong role", f"{self.count_text('wrong_role')}, at most {MAX_WRONG:.0%}"),
            ("Wrong event", f"{self.count_text('wrong_event')}, at most {MAX_WRONG:.0%}"),
            ("Graph off", self.count_text("graph_off")),
            ("Top 1", f"{self.count_text('top1')} typed, over the whole vocabulary"),
            *((label, counts.counts_text) for label, counts in self._side_counts.items()),
        ]

    def tables(self) -> list[Table]:
        columns = {"Cases": self, **self._side_counts}
        rows = [[words, *(counts.count_text(name) for counts in columns.values())] for name, words in _WORDS.items()]
        return [Table("Semantic cases", ["Control", *columns], rows)]

    def plots(self) -> list[Plot]:
        return [Plot("semantic_by_control.png", "Semantic cases under each control", self._draw_by_control)]

    def metrics(self) -> list[Metric]:
        return [
            Metric(f"semantic_{name}", f"Semantic cases right, {_WORDS[name]}", getattr(self, name) / self.cases)
            for name in CONTROLS
        ]

    def _draw_by_control(self, axes: "Axes") -> None:
        names, places = [_WORDS[name] for name in CONTROLS], np.arange(len(CONTROLS))
        for number, (label, counts) in enumerate({"Cases": self, **self._side_counts}.items()):
            shares = np.array([getattr(counts, name) / counts.cases for name in CONTROLS])
            errors = np.abs(np.array([counts.intervals[name] for name in CONTROLS]).T - shares)
            axes.errorbar(places + 0.15 * (number - 1), shares, errors, fmt="os^"[number], capsize=3, label=label)
        axes.set(xticks=places, xticklabels=names, ylabel="Share right, with its 95% interval", ylim=(-0.04, 1.04))


@dataclass(frozen=True)
class GraphEffect:
    """What the graph gains on each model, and the candidate's gain minus H0's, with its 95% interval."""

    candidate: float
    dense: float
    difference: float
    interval: tuple[float, float]

    def text(self, unit: str) -> str:
        return (
            f"the graph gains {self.candidate:.4f} {unit} here and {self.dense:.4f} on H0; difference "
            f"{self.difference:+.4f}, 95% interval {interval_text(self.interval, '+.4f')}"
        )


@dataclass(frozen=True)
class Attribution:
    """H0 has the same weights, programs and adapter training, and every head global."""

    dense: Counts
    windows: int
    accuracy: GraphEffect  # typed minus graph off
    loss: GraphEffect  # of the answer, in nats: graph off minus typed

    def rows(self) -> Rows:
        return [
            ("Dense H0", self.dense.counts_text),
            ("Attribution", f"{self.accuracy.text('in accuracy')}; {self.loss.text('nats an answer')}"),
        ]


def attribute(candidate: Sequence[np.ndarray], dense: Sequence[np.ndarray], seed: int = 0) -> Attribution:
    """From the two models' scores on the same windows, which are resampled whole and in pairs."""
    cases = [scores.shape[1] for scores in candidate]

    def effect(column: int, sign: int) -> GraphEffect:
        ours, theirs = (
            sign * np.array([(row[_TYPED, :, column] - row[_OFF, :, column]).sum(dtype=np.float64) for row in scores])
            for scores in (candidate, dense)
        )
        difference, interval = ratio_of_sums(ours - theirs, cases, seed)
        return GraphEffect(float(ours.sum() / sum(cases)), float(theirs.sum() / sum(cases)), difference, interval)

    return Attribution(Counts.of(dense), len(cases), effect(RIGHT, 1), effect(LOSS, -1))


def check_adapter(config: StrataConfig, name: str) -> None:
    if not getattr(config, "programs", None):
        raise StrataError(f"{name} has no graph adapter, so it cannot answer cases. `strata graph train` makes one.")


@dataclass(frozen=True)
class CaseSet:
    """The windows of one confirmation. They need no weights, so bad input shows before those are read."""

    requested: int
    main: list[Pack]
    two_step: list[Pack]
    new_wording: list[Pack]
    coverage: float | None

    @classmethod
    def make(cls, source: CaseSource, plan: Plan, context: int, cases: int, seed: int) -> "CaseSet":
        spacings, side = [Spacing.beyond_window(plan, context, CASES_PER_WINDOW)], -(-cases // _SIDE_SHARE)
        kind = STANDARD if STANDARD.asks(source.programs) else TWO_STEP
        if not (main := source.make(kind, spacings, cases, seed)):
            raise StrataError("The graphs give no case: fewer than two sentences have an edge that a program reads.")
        two_step = source.make(TWO_STEP, spacings, side, seed, optional=True) if kind is STANDARD else []
        return cls(
            cases, main, two_step, source.make(NEW_WORDING, spacings, side, seed, optional=True), source.coverage
        )


def score_packs(
    scorer: StrataScorer, packs: Sequence[Pack], runner: Runner, seed: int, description: str
) -> list[np.ndarray]:
    """`score_pack` of each window."""
    key = scorer.key if runner.store.folder is not None else ""

    def score(index: int) -> np.ndarray:
        pack, entropy = packs[index], [seed, _STREAM, index]
        name = ["semantic", tokens_sha256(pack.tokens), digest(pack.graph.to_dict(), pack.cases, entropy), key]
        with naming(pack.origin):
            return runner.store.remember(name, lambda: score_pack(scorer, pack, np.random.default_rng(entropy)))

    return runner.map(score, len(packs), description) if packs else []


def confirm_semantic(
    scorer: StrataScorer, cases: CaseSet, runner: Runner | None = None, *, seed: int = 0
) -> tuple[SemanticResult, list[np.ndarray]]:
    """Returns the result, and the scores behind its verdict."""
    runner, model = runner or Runner(), scorer.model
    scores, two_step, new_wording = (
        score_packs(scorer, packs, runner, seed, description)
        for packs, description in (
            (cases.main, "Confirming semantic cases"),
            (cases.two_step, "Two-step programs"),
            (cases.new_wording, "New wordings"),
        )
    )
    asked = [
        (pack.graph, scope.event, case)
        for pack in cases.main
        for scope, case in zip(pack.graph.scopes, pack.cases, strict=True)
    ]
    counts, nodes = Counts.of(scores), max(len(set(pack.graph.anchors.values())) for pack in cases.main)
    result = SemanticResult(
        **vars(counts),
        requested=cases.requested,
        passed=not counts.reasons,
        windows=len(scores),
        distance=min(
            case.reader - graph.anchors[node]
            for graph, event, case in asked
            for node in graph.follow(event, case.program)
        ),
        chance=float(np.mean([1 / len(graph.events_by_id[event].roles) for graph, event, _ in asked])),
        coverage=cases.coverage,
        nodes=nodes,
        graph_bytes=nodes * model.config.graph_state_size * model.dtype.itemsize,
        two_step=Counts.of(two_step) if two_step else None,
        new_wording=Counts.of(new_wording) if new_wording else None,
    )
    return result, scores


def _notes(result: SemanticResult, config: StrataConfig) -> list[str]:
    notes = []
    if result.cases < result.requested:
        notes.append(f"The graphs gave {result.cases} of the {result.requested} semantic cases asked for.")
    if result.outcome == FAILED and not config.tie_word_embeddings:
        notes.append(
            "This model's input and output embeddings are not tied. A read can name a token only as far as a linear "
            "map links the two, and more training does not mend that."
        )
    return notes


@dataclass(frozen=True, eq=False)
class SemanticCheck:
    """Of the candidate alone."""

    cases: CaseSet
    node_bytes: int  # in the dtype that the model is stored in, as the token KV beside it is
    dense_scores: Sequence[np.ndarray] | None = None  # H0's, to attribute the graph's effect

    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        candidate, seed = comparison.pair.candidate, comparison.seed
        result, scores = confirm_semantic(candidate, self.cases, comparison.runner, seed=seed)
        sections: dict[str, Any] = {"semantic": replace(result, graph_bytes=result.nodes * self.node_bytes)}
        if self.dense_scores is not None:
            sections["attribution"] = attribute(scores, self.dense_scores, seed)
        return Findings(sections, _notes(result, candidate.model.config))

    def costs(self, comparison: Comparison) -> list[Cost]:
        packs = [*self.cases.main, *self.cases.two_step, *self.cases.new_wording]
        cases = sum(len(pack.cases) for pack in packs)
        lengths = [len(pack.tokens) for pack in packs]
        return [Cost(words=f"ask {cases:,} semantic cases", planned=lengths, logits=len(CONTROLS) * cases)]


def confirm_on_texts(
    model: Any, tokenizer: Any, texts: Sequence[str], cases: int, context: int | None = None, seed: int = 0
) -> SemanticResult:
    """Generated cases for a loaded model, which is left in the mode that it had."""
    model = on_installed_code(model)
    config = model.config
    check_adapter(config, "The model")
    for name, value, least in (("cases", cases, 1), ("seed", seed, 0)):
        if type(value) is not int or value < least:
            raise StrataError(f"{name} must be a whole number of at least {least}; got {value!r}.")
    context = text_context(model, context)
    windows = WindowMaker(tokenizer, context, config.vocab_size).take(Data(texts), len(texts), 1, "cases need one")
    source = GeneratedCases(tokenizer, config.programs, windows, ordinary_tokens(tokenizer, config), held_out=True)
    with evaluating(model):
        made = CaseSet.make(source, config.plan, context, cases, seed)
        return confirm_semantic(StrataScorer(model, config.plan), made, seed=seed)[0]
