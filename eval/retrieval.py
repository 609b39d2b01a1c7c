"""The recall confirmation. Perplexity hardly moves when a model can no longer copy from far back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from strata.corpus import Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.pair import Pair
from strata.eval.planting import CONFIRMING, Probe, ProbeGrid
from strata.eval.runner import Runner, naming
from strata.eval.scoring import Scorer
from strata.eval.statistics import MIN_DOCUMENTS, ratio_of_sums
from strata.eval.store import Store

MIN_RETAINED = 0.95
MIN_REFERENCE = 0.5
MIN_TOKENS = 1000


@dataclass(frozen=True)
class DistanceResult:
    distance: int
    tokens: int
    reference: float
    candidate: float
    retained: float | None


@dataclass(frozen=True)
class RetrievalResult:
    """Top-1 accuracies on the repeats. With a reference below MIN_REFERENCE there is no verdict: `passed` is None."""

    documents: int
    tokens: int
    reference: float
    candidate: float
    retained: float | None
    interval: tuple[float, float] | None
    threshold: float
    passed: bool | None
    worst_distance: int | None
    by_distance: list[DistanceResult]


def ordinary_tokens(tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> np.ndarray:
    """The ids that a run may hold: all but special and added tokens, which text seldom or never contains."""
    if tokenizer is None:
        special = [getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad")]
        return np.setdiff1d(np.arange(config.vocab_size), np.hstack([-1, *(ids for ids in special if ids is not None)]))
    reserved = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    ids = np.array(sorted(set(tokenizer.get_vocab().values()) - reserved), dtype=np.int64)
    if ids[-1] >= config.vocab_size:
        raise StrataError(
            f"The tokenizer gives ids up to {ids[-1]}, but the model has only {config.vocab_size} embeddings. "
            "Is it another model's tokenizer?"
        )
    return ids


def probe_hits(scorer: Scorer, probe: Probe, store: Store) -> np.ndarray:
    key = ["predictions", tokens_sha256(probe.tokens), tokens_sha256(probe.scored), scorer.key]
    predictions = store.remember(key, lambda: scorer.predictions(probe.tokens, probe.scored))
    return predictions == probe.tokens[probe.scored].numpy()


def confirm_retrieval(
    pair: Pair,
    windows: Sequence[Window],
    vocabulary: np.ndarray,
    runner: Runner | None = None,
    *,
    documents: int | None = None,
    seed: int = 0,
    purpose: int = CONFIRMING,
) -> RetrievalResult:
    """Compare the pair on runs of `vocabulary`, repeated beyond the window.

    Each of the first `documents` windows (all, by default) gets one probe. While that gives fewer than MIN_TOKENS,
    probing goes on through the windows, and starts over at their end.
    """
    pair.check_can_fail(windows)
    runner, config = runner or Runner(), pair.candidate.model.config
    grid = ProbeGrid(len(windows[0].tokens), config.local_window, config.sink_tokens)
    probes = tokens = 0
    while tokens < MIN_TOKENS:
        tokens += len(grid.probe(windows, probes, vocabulary, seed, purpose).scored)
        probes += 1
    probes = max(probes, MIN_DOCUMENTS, min(documents or len(windows), len(windows)))

    def score(index: int) -> np.ndarray:
        probe, document = grid.probe(windows, index, vocabulary, seed, purpose), index % len(windows)
        with naming(windows[document].origin):
            hits = [probe_hits(scorer, probe, runner.store) for scorer in (pair.reference, pair.candidate)]
        return np.array([*hits, np.full(len(probe.scored), document), probe.distances.numpy()], dtype=np.int32)

    reference, candidate, numbers, distances = np.concatenate(runner.map(score, probes, "Confirming recall"), axis=1)
    return summarize_hits(reference, candidate, numbers, distances, seed)


def summarize_hits(
    reference: np.ndarray, candidate: np.ndarray, documents: np.ndarray, distances: np.ndarray, seed: int = 0
) -> RetrievalResult:
    """The verdict from each scored token's two hits, its document's number and its distance."""
    by_distance = []
    for distance in np.unique(distances):
        chosen = distances == distance
        dense, planned = float(reference[chosen].mean()), float(candidate[chosen].mean())
        by_distance.append(
            DistanceResult(int(distance), int(chosen.sum()), dense, planned, planned / dense if dense else None)
        )
    retained, interval, passed, worst = None, None, None, None
    if reference.mean() >= MIN_REFERENCE:
        retained, interval = ratio_of_sums(np.bincount(documents, candidate), np.bincount(documents, reference), seed)
        passed = retained >= MIN_RETAINED
        worst = min((row.retained, row.distance) for row in by_distance if row.retained is not None)[1]
    return RetrievalResult(
        documents=len(np.unique(documents)),
        tokens=len(reference),
        reference=float(reference.mean()),
        candidate=float(candidate.mean()),
        retained=retained,
        interval=interval,
        threshold=MIN_RETAINED,
        passed=passed,
        worst_distance=worst,
        by_distance=by_distance,
    )
