"""The perplexity confirmation: each document's losses under a pair of models, and their comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from strata.corpus import Window
from strata.defaults import DEFAULT_MARGIN, KL_DOCUMENTS, MIN_DOCUMENTS
from strata.display.parts import Metric, Plot, Rows, Table, interval_text, ratio_text, sides_text
from strata.eval.checks.base import Comparison, Findings
from strata.eval.pair import Pair
from strata.eval.retention import FAILED, UNDECIDED, more_needed
from strata.eval.statistics import Perplexities, compare_perplexity, ratio_outcome
from strata.runtime.forecast import Cost, describe_lengths
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import LOGIT_BLOCK, Scorer, divergence, label_losses, log_probabilities
from strata.runtime.store import ResultCache

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BANDS = 8
LENGTH_GROUPS = 4
UNLABELLED = "unlabelled"
_FEWEST_DOCUMENTS = 12  # where it need not take all
_COLUMNS = ["Documents", "Tokens", "Reference", "Candidate", "Ratio", "95% interval"]
_RATIO_AXIS = "Perplexity, candidate over reference"


@dataclass(frozen=True, eq=False)
class Losses:
    """One entry for every token but the first."""

    reference: np.ndarray
    candidate: np.ndarray
    kl: np.ndarray | None


def _key(kind: str, window: Window, *scorers: Scorer) -> list[str]:
    return [kind, window.tokens_sha256, *(scorer.key for scorer in scorers)]


def _with_kl(pair: Pair, window: Window, store: ResultCache) -> list[np.ndarray]:
    """KL needs the reference's logits for every new plan, so its states are stored."""
    key = _key("states", window, pair.reference)
    states = pair.reference.remembered(store, key, lambda: pair.reference.states(window.tokens))
    blocks = zip(
        log_probabilities(pair.reference.head, states[:-1]),
        log_probabilities(pair.candidate.head, pair.candidate.states(window.tokens)[:-1]),
        window.tokens[1:].split(LOGIT_BLOCK),
        strict=True,
    )
    rows = [(label_losses(p, labels), label_losses(q, labels), divergence(p, q)) for p, q, labels in blocks]
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def paired_losses(pair: Pair, window: Window, store: ResultCache, with_kl: bool) -> Losses:
    def losses(scorer: Scorer) -> np.ndarray:
        return store.remember(_key("losses", window, scorer), lambda: scorer.losses(window.tokens), is_small=True)

    kl_key = _key("kl", window, pair.reference, pair.candidate)
    kl = store.get(kl_key) if with_kl else None
    if kl is not None or not with_kl:
        return Losses(losses(pair.reference), losses(pair.candidate), kl)
    reference, candidate, kl = _with_kl(pair, window, store)
    return Losses(
        store.remember(_key("losses", window, pair.reference), lambda: reference, is_small=True),
        store.remember(_key("losses", window, pair.candidate), lambda: candidate, is_small=True),
        store.put(kl_key, kl),
    )


@dataclass(frozen=True)
class BandResult(Perplexities):
    """The tokens at the positions from `start` up to, but not including, `end`."""

    start: int
    end: int


@dataclass(frozen=True)
class LanguageResult(Perplexities):
    language: str


@dataclass(frozen=True)
class LengthResult(Perplexities):
    """The documents of `shortest` to `longest` tokens, counted up to the last scored one."""

    shortest: int
    longest: int


@dataclass(frozen=True)
class PerplexityResult:
    """`passed` means that the interval of candidate over reference ends below `margin`."""

    documents: int
    tokens: int
    reference: float
    candidate: float
    ratio: float
    interval: tuple[float, float]
    second_half_ratio: float
    second_half_interval: tuple[float, float] | None
    margin: float
    passed: bool
    kl: float | None  # mean KL(reference || candidate) in nats per token, on the first `kl_documents`
    kl_documents: int
    by_position: list[BandResult]
    by_language: list[LanguageResult]  # empty when no document has a label
    by_document: list[float]  # each document's own ratio
    conversations: int = 0  # the documents in which only the assistant's tokens are scored
    # The rest is set when some documents end before the context does.
    reach: int | None = None  # the length that MIN_DOCUMENTS of them have, and so as far as the verdict goes
    by_length: list[LengthResult] = field(default_factory=list)
    beyond_window: Perplexities | None = None  # the tokens that the local heads can change

    @property
    def outcome(self) -> str:
        return ratio_outcome(self.interval, self.margin)

    @property
    def reasons(self) -> list[str]:
        where = "not below" if self.outcome == FAILED else "which may be above or below"
        ends = interval_text(self.interval, ".5f")
        return [f"The perplexity ratio is {self.ratio:.5f} ({ends}), {where} the margin {self.margin}."]

    @property
    def advice(self) -> list[str]:
        if self.outcome != UNDECIDED:
            return []
        spread = self.interval[self.ratio < self.margin] - self.ratio
        return [more_needed(self.documents, (spread / max(abs(self.margin - self.ratio), 1e-9)) ** 2, "--documents")]

    @property
    def brief(self) -> str:
        return f"{ratio_text(self.ratio, self.interval)} (margin {self.margin})"

    def rows(self) -> Rows:
        bands = [f"{band.ratio:.4f}" for band in self.by_position]
        sides = sides_text(self.reference, self.candidate)
        rows = [
            ("Perplexity", f"{self.brief}; {sides}, on {self.documents} documents"),
            ("Second half", ratio_text(self.second_half_ratio, self.second_half_interval)),
            ("By position", f"ratio in each band: {', '.join(bands)}"),
        ]
        if self.conversations:
            rows.append(("Chats", f"{self.conversations}, scored on the assistant's tokens"))
        if self.by_length:
            groups = [
                f"{row.shortest} to {row.longest} tokens {row.ratio:.4f} ({row.documents})" for row in self.by_length
            ]
            rows.append(("By length", f"ratio (documents): {', '.join(groups)}"))
        if far := self.beyond_window:
            share = f"{far.tokens:,} of the {self.tokens:,} scored tokens lie beyond the window"
            rows.append(("Far tokens", f"{share}; there, {ratio_text(far.ratio, far.interval)}"))
        if self.kl is not None:
            rows.append(("KL", f"{self.kl:.2e} nats a token, on the first {self.kl_documents} documents"))
        if len(self.by_language) > 1:
            languages = [f"{row.language} {row.ratio:.5f} ({row.documents})" for row in self.by_language]
            rows.append(("Languages", f"ratio (documents): {', '.join(languages)}"))
        return rows

    def tables(self) -> list[Table]:
        bands = [[f"{band.start} to {band.end - 1}", *_cells(band)] for band in self.by_position]
        lengths = [[f"{row.shortest} to {row.longest}", *_cells(row)] for row in self.by_length]
        languages = [[row.language, *_cells(row)] for row in self.by_language]
        return [
            Table("Perplexity by position", ["Positions", *_COLUMNS], bands),
            Table("Perplexity by length", ["Length", *_COLUMNS], lengths),
            Table("Perplexity by language", ["Language", *_COLUMNS], languages),
        ]

    def plots(self) -> list[Plot]:
        return [
            Plot("ratio_by_position.png", "Perplexity ratio by position", self._draw_by_position, marks_window=True),
            Plot("ratio_by_document.png", "Perplexity ratio of each document", self._draw_by_document),
        ]

    def metrics(self) -> list[Metric]:
        return [
            Metric("perplexity", f"Perplexity at {self.reach or self.by_position[-1].end} tokens", self.candidate),
            Metric("perplexity_ratio", "Perplexity over the reference's", self.ratio),
            Metric("perplexity_ratio_upper", "Upper end of that ratio's 95% interval", self.interval[1]),
        ]

    def _draw_by_position(self, axes: "Axes") -> None:
        edges = [edge for band in self.by_position for edge in (band.start, band.end)]
        rows = [(band.ratio, *(band.interval or (band.ratio, band.ratio))) for band in self.by_position]
        ratio, low, high = np.repeat(rows, 2, axis=0).T
        axes.plot(edges, ratio, linewidth=2, label="Ratio")
        axes.fill_between(edges, low, high, alpha=0.25, linewidth=0, label="95% interval")
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(xlabel="Position in the document (tokens)", ylabel=_RATIO_AXIS)

    def _draw_by_document(self, axes: "Axes") -> None:
        axes.plot(np.arange(1, self.documents + 1), sorted(self.by_document), ".", label="One document")
        axes.axhline(self.ratio, color="C1", label="All documents")
        axes.axhspan(*self.interval, color="C1", alpha=0.25, linewidth=0, label="Its 95% interval")
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(xlabel="Documents, sorted by their ratio", ylabel=_RATIO_AXIS)


def _cells(row: Perplexities) -> list[str]:
    interval = interval_text(row.interval, ".5f") if row.interval else f"needs {MIN_DOCUMENTS} documents"
    perplexities = [f"{row.reference:.3f}", f"{row.candidate:.3f}"]
    return [str(row.documents), f"{row.tokens:,}", *perplexities, f"{row.ratio:.5f}", interval]


@dataclass(frozen=True, eq=False)
class _Sums:
    """All that is kept of a scored document."""

    bands: np.ndarray  # [3, bands]: the reference's loss, the candidate's, and tokens
    beyond: np.ndarray  # [3]: the same for the tokens beyond the window
    kl: float | None  # its sum
    language: str | None


def reach_of(windows: Sequence[Window]) -> int:
    """The length that enough of them have for a verdict."""
    return sorted(window.reach for window in windows)[-MIN_DOCUMENTS]


def confirm_perplexity(
    pair: Pair,
    windows: Sequence[Window],
    runner: Runner | None = None,
    *,
    margin: float = DEFAULT_MARGIN,
    kl_documents: int = KL_DOCUMENTS,
    seed: int = 0,
) -> PerplexityResult:
    """Compare the pair on one window of each document. Every scored token weighs the same."""
    pair.check_can_fail(windows)
    runner = runner or Runner()
    facts = [(window.reach, window.context or len(window.tokens), window.scored is not None) for window in windows]
    lengths, contexts, is_chat = np.array(facts).T
    edges = np.unique(np.maximum(np.arange(BANDS + 1) * lengths.max() // BANDS, 1))  # position 0 is never predicted
    plan = pair.candidate.plan

    def score(index: int) -> _Sums:
        window = windows[index]
        with naming(window.origin):
            losses = paired_losses(pair, window, runner.store, with_kl=index < kl_documents)
        counted, rows = np.flatnonzero(window.predicting[:-1]), np.zeros((3, edges[-1] - 1))
        rows[:, counted] = losses.reference[counted], losses.candidate[counted], np.ones(len(counted))
        kl = None if losses.kl is None else float(losses.kl[counted].sum(dtype=np.float64))
        beyond = rows[:, plan.local_slots if plan.has_local_heads else 0 :].sum(1)
        return _Sums(np.add.reduceat(rows, edges[:-1] - 1, axis=1), beyond, kl, window.language)

    documents = runner.map(score, len(windows), "Confirming perplexity")
    result = replace(_summarize(documents, edges, margin, seed), conversations=int(is_chat.sum()))
    if (lengths == contexts).all():
        return result
    return replace(
        result,
        reach=reach_of(windows),
        by_length=_by_length(np.stack([document.bands.sum(1) for document in documents], axis=1), lengths, seed),
        beyond_window=_compare(np.stack([document.beyond for document in documents], axis=1), seed)
        if plan.has_local_heads
        else None,
    )


def _compare(sums: np.ndarray, seed: int) -> Perplexities:
    """`sums` is `[3, documents]`. A document with no token there takes no part."""
    reference, candidate, tokens = sums[:, sums[2] > 0]
    return compare_perplexity(reference, candidate, tokens, seed)


def _by_length(totals: np.ndarray, lengths: np.ndarray, seed: int) -> list[LengthResult]:
    """Groups of about one size, large enough for an interval if there can be two such. A length is in one group."""
    parts = np.array_split(np.sort(lengths), np.clip(len(lengths) // MIN_DOCUMENTS, 2, LENGTH_GROUPS))
    starts = [part[0] for part in parts[1:]]
    groups = np.searchsorted(np.unique(starts), lengths, "right")
    return [
        LengthResult(
            **vars(_compare(totals[:, members], seed)),
            shortest=int(lengths[members].min()),
            longest=int(lengths[members].max()),
        )
        for members in (groups == group for group in np.unique(groups))
    ]


def _summarize(documents: list[_Sums], edges: np.ndarray, margin: float, seed: int) -> PerplexityResult:
    def compare(sums: np.ndarray) -> Perplexities:
        return _compare(sums, seed)

    bands = np.stack([document.bands for document in documents], axis=1)  # [3, documents, bands]
    totals = bands.sum(2)
    whole, late = compare(totals), compare(bands[:, :, edges[:-1] >= edges[-1] // 2].sum(2))
    kls = [(document.kl, document.bands[2].sum()) for document in documents if document.kl is not None]
    labels, spelling = [document.language or UNLABELLED for document in documents], dict[str, str]()
    languages = np.array([spelling.setdefault(label.casefold(), label) for label in labels])  # "EN" joins "en"
    return PerplexityResult(
        **vars(whole),
        second_half_ratio=late.ratio,
        second_half_interval=late.interval,
        margin=margin,
        passed=whole.is_below(margin),
        kl=max(float(np.divide(*np.sum(kls, axis=0))), 0.0) if kls else None,  # rounding can go below zero
        kl_documents=len(kls),
        by_position=[
            BandResult(**vars(compare(bands[:, :, band])), start=int(start), end=int(end))
            for band, (start, end) in enumerate(pairwise(edges))
            if bands[2, :, band].any()
        ],
        by_language=[
            LanguageResult(**vars(compare(totals[:, languages == language])), language=str(language))
            for language in np.unique(languages)
            if any(document.language for document in documents)
        ],
        by_document=[compare(totals[:, [index]]).ratio for index in range(len(documents))],
    )


@dataclass(frozen=True)
class PerplexityCheck:
    margin: float = DEFAULT_MARGIN
    kl_documents: int = KL_DOCUMENTS
    enough_tokens: int | None = None  # scored ones. None takes every document.

    def _windows(self, comparison: Comparison) -> Sequence[Window]:
        """The first ones, as many as hold enough tokens and reach as far as all do. No score has a say in that."""
        windows, tokens = comparison.windows, 0
        for count, window in enumerate(windows if self.enough_tokens else (), 1):
            tokens += int(window.predicting[:-1].sum())
            is_enough = count >= _FEWEST_DOCUMENTS and tokens >= (self.enough_tokens or 0)
            if is_enough and reach_of(windows[:count]) == reach_of(windows):
                return windows[:count]
        return windows

    def run(self, comparison: Comparison, earlier: Mapping[str, Any]) -> Findings:
        settings: dict[str, Any] = {"margin": self.margin, "kl_documents": self.kl_documents, "seed": comparison.seed}
        result = confirm_perplexity(comparison.pair, self._windows(comparison), comparison.runner, **settings)
        return Findings({"perplexity": result})

    def costs(self, comparison: Comparison) -> list[Cost]:
        lengths = [len(window.tokens) for window in self._windows(comparison)]
        words, logits = (
            f"confirm perplexity on {describe_lengths(lengths)}",
            sum(2 * lengths + lengths[: self.kl_documents]),
        )
        return [Cost(words=words, dense=lengths, planned=lengths, logits=logits)]
