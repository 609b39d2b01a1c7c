"""The recall confirmation. Perplexity hardly moves when a model can no longer copy from far back."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus import Window
from strata.errors_strata import StrataError
from strata.eval.planting import Probe, ProbeGrid
from strata.eval.progress import track
from strata.eval.scoring import check_can_fail, log_probabilities, paired_states
from strata.eval.statistics import MIN_DOCUMENTS, ratio_of_sums
from strata.modeling_strata import StrataForCausalLM

MIN_RETAINED = 0.95
MIN_REFERENCE = 0.5
MIN_TOKENS = 1000
_STREAM = 1  # joined with the seed, so that the runs are independent of what selection drew from it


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


def ordinary_tokens(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """The ids that a run may hold: all but special and added tokens, which text seldom or never contains."""
    reserved = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    return np.array(sorted(set(tokenizer.get_vocab().values()) - reserved), dtype=np.int64)


def _make_probes(windows: Sequence[Window], grid: ProbeGrid, vocabulary: np.ndarray, seed: int) -> list[Probe]:
    """Probe `i` is planted in document `i % len(windows)`."""
    rng = np.random.default_rng([seed, _STREAM])
    probes: list[Probe] = []
    while len(probes) < MIN_DOCUMENTS or sum(len(probe.scored) for probe in probes) < MIN_TOKENS:
        probes.append(grid.plant(windows[len(probes) % len(windows)].tokens, vocabulary, rng))
    return probes


def _hits(model: StrataForCausalLM, states: torch.Tensor, probe: Probe) -> np.ndarray:
    blocks = log_probabilities(model, states[(probe.scored - 1).to(states.device)])
    return (torch.cat([block.argmax(-1) for block in blocks]).cpu() == probe.tokens[probe.scored]).numpy()


@torch.no_grad()
def confirm_retrieval(
    model: StrataForCausalLM,
    windows: Sequence[Window],
    vocabulary: np.ndarray,
    *,
    selection_hashes: Collection[str] = (),
    seed: int = 0,
    progress: bool = False,
) -> RetrievalResult:
    """Compare the plan with the same weights all global, on runs of `vocabulary` repeated beyond the window."""
    check_can_fail(model, windows, selection_hashes)
    if len(windows) < MIN_DOCUMENTS:
        raise StrataError(f"A verdict on recall needs at least {MIN_DOCUMENTS} documents; got {len(windows)}.")
    context = min(len(window.tokens) for window in windows)
    grid = ProbeGrid(context, model.config.local_window, model.config.sink_tokens)
    probes = _make_probes(windows, grid, vocabulary, seed)
    hits = [
        [_hits(model, states, probe) for states in paired_states(model, probe.tokens)]
        for probe in track(probes, "Confirming recall", progress)
    ]
    reference, candidate = np.concatenate(hits, axis=1)
    documents = np.concatenate([np.full(len(probe.scored), i % len(windows)) for i, probe in enumerate(probes)])
    distances = np.concatenate([probe.distances.numpy() for probe in probes])
    return summarize_hits(reference, candidate, documents, distances, seed)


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
