"""The perplexity confirmation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from strata.corpus import Window
from strata.eval.progress import track
from strata.eval.scoring import LOGIT_BLOCK, check_can_fail, log_probabilities, paired_states
from strata.eval.statistics import perplexity_ratio
from strata.modeling_strata import StrataForCausalLM

DEFAULT_MARGIN = 1.03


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
    margin: float
    passed: bool


def _token_losses(model: StrataForCausalLM, states: torch.Tensor, tokens: torch.Tensor) -> np.ndarray:
    """The negative log-likelihood of every token but the first, in float64."""
    blocks = zip(log_probabilities(model, states[:-1]), tokens[1:].split(LOGIT_BLOCK), strict=True)
    losses = [-block.gather(1, labels[:, None].to(block.device))[:, 0] for block, labels in blocks]
    return torch.cat(losses).cpu().double().numpy()


@torch.no_grad()
def confirm_perplexity(
    model: StrataForCausalLM,
    windows: Sequence[Window],
    *,
    selection_hashes: Collection[str] = (),
    margin: float = DEFAULT_MARGIN,
    seed: int = 0,
    progress: bool = False,
) -> PerplexityResult:
    """Compare the model's plan with the same weights all global, on one window of each document."""
    check_can_fail(model, windows, selection_hashes)
    rows = []
    for window in track(windows, "Confirming perplexity", progress):
        reference, candidate = (
            _token_losses(model, states, window.tokens) for states in paired_states(model, window.tokens)
        )
        late = (candidate - reference)[len(reference) // 2 :]
        rows.append((reference.sum(), candidate.sum(), len(reference), late.sum(), len(late)))
    reference, candidate, tokens, late_loss, late_tokens = np.array(rows).reshape(-1, 5).T
    ratio, interval = perplexity_ratio(reference, candidate, tokens, seed)
    return PerplexityResult(
        documents=len(windows),
        tokens=int(tokens.sum()),
        reference=float(np.exp(reference.sum() / tokens.sum())),
        candidate=float(np.exp(candidate.sum() / tokens.sum())),
        ratio=ratio,
        interval=interval,
        second_half_ratio=float(np.exp(late_loss.sum() / late_tokens.sum())),
        margin=margin,
        passed=interval[1] < margin,
    )
