"""Taking KL again at a plan, on calibration text alone.

`½ xᵀ F x` is the expansion at the dense model, and a large plan lies far from there. At a plan `p` it predicts the
slopes `F p`. Refinement measures the real slopes on the text's own next tokens. What they add to the prediction becomes
a linear term `c`, and `½ xᵀ F x + cᵀ x` is solved again.
"""

from collections.abc import Sequence

import numpy as np
import torch

from strata.corpus import Window
from strata.plan_strata import Plan
from strata.runtime.forecast import Cost, describe_lengths
from strata.runtime.passes import check_finite
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer
from strata.selection.headquotient.audit import Audit
from strata.selection.headquotient.fisher import audit_key, flip_gradients, scored_key, token_weights
from strata.selection.headquotient.select import Budget, also_chosen_on, solved_plan
from strata.selection.headquotient.solve import greedy_plan
from strata.selection.shape import HeadIndex

ROUND = 8  # documents measured around one plan


def loss_slopes(dense: StrataScorer, windows: Sequence[Window], local: np.ndarray, runner: Runner) -> np.ndarray:
    """The loss per token beyond the window, derived by each head's gate at the plan `local`: `[windows, heads]`."""
    model = dense.model
    plan = dense.plan.with_modes(HeadIndex.of(dense.plan, len(windows[0].tokens)).head_modes(local))

    def measure(tokens: torch.Tensor, counted: torch.Tensor) -> np.ndarray:
        def following(log_probs: torch.Tensor, start: int) -> torch.Tensor:
            return tokens[start + 1 : start + 1 + len(log_probs), None].to(log_probs.device)

        unaffected = plan.local_slots
        gates = flip_gradients(model, plan, tokens[:-1], following, counted=counted)[:, unaffected:].double()
        return check_finite(np.where(local, 1, -1) * (gates.sum(1) / counted[unaffected:-1].sum()).numpy(), model)

    def job(index: int) -> np.ndarray:
        window = windows[index]
        key = audit_key("slopes", dense, window.tokens, local.tolist(), *scored_key(window))
        with naming(window.origin):
            return runner.store.remember(key, lambda: measure(window.tokens, window.predicting))

    return np.array(runner.map(job, len(windows), "Measuring slopes"))


def shrunk_mean(rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Each column's mean, less the share of it that its standard error explains. Selection would chase that noise."""
    shares = (np.full(len(rows), 1.0) if weights is None else weights / weights.mean())[:, None]
    mean = (shares * rows).mean(0)
    noise = (shares * (rows - mean)).var(0, ddof=1) / len(rows)
    return mean * np.divide(mean**2 - noise, mean**2, out=np.zeros(len(mean)), where=mean**2 > noise)


def refine_plan(
    audit: Audit, constraints: Budget, dense: StrataScorer, windows: Sequence[Window], runner: Runner, seed: int
) -> Plan:
    """Each round measures new documents around the best plan so far, and `c` is the mean of all rounds."""
    problem = corrected = constraints.problem(audit, constraints.count(audit.shape))
    residuals: list[np.ndarray] = []
    weights = token_weights(windows, dense.plan.local_slots)
    for start in range(0, len(windows), ROUND):
        runner.say(f"Refining the plan: {start} of {len(windows)} documents done.")
        local, _ = greedy_plan(corrected)
        residuals += list(loss_slopes(dense, windows[start : start + ROUND], local, runner) - problem.costs @ local)
        corrected = problem.plus(shrunk_mean(np.array(residuals), weights[: len(residuals)]))
    method = f"{audit.method()}, refined on {len(windows)} documents"
    return also_chosen_on(solved_plan(audit, constraints, corrected, seed, method), windows)


def refinement_cost(windows: Sequence[Window]) -> Cost:
    lengths = [len(window.tokens) for window in windows]
    return Cost(words=f"refine the plan on {describe_lengths(lengths)}", backward=lengths)
