"""The estimate, taken again around the plan and on the text's own next tokens.

`½ xᵀ F x` is the expansion at the dense model, and a large plan lies far from there. At a plan `p` it predicts the
slopes `F p`. What the real slopes add to that becomes a linear term `c`, and `½ xᵀ F x + cᵀ x` is solved again.
"""

from collections.abc import Sequence

import numpy as np
import torch

from strata.convert.plan import Plan
from strata.corpus import Window
from strata.eval.runner import Runner, naming
from strata.eval.scoring import StrataScorer
from strata.quotient.audit import Audit
from strata.quotient.constraints import Constraints
from strata.quotient.gradients import audit_key, check_finite, flip_gradients
from strata.quotient.greedy import greedy_plan
from strata.quotient.problem import to_head_modes
from strata.quotient.selection import also_chosen_on, solved_plan

ROUND = 8  # documents measured around one plan


def loss_slopes(dense: StrataScorer, windows: Sequence[Window], local: np.ndarray, runner: Runner) -> np.ndarray:
    """The loss per token beyond the window, derived by each head's gate at the plan `local`: `[windows, heads]`."""
    model = dense.model
    head_modes = to_head_modes(local, model.config.num_hidden_layers)

    def measure(tokens: torch.Tensor) -> np.ndarray:
        def following(log_probs: torch.Tensor, start: int) -> torch.Tensor:
            return tokens[start + 1 : start + 1 + len(log_probs), None].to(log_probs.device)

        gates = flip_gradients(model, tokens[:-1], following, head_modes)[:, model.config.layout.local_slots :]
        return check_finite(np.where(local, 1, -1) * gates.double().mean(1).numpy(), model)

    def job(index: int) -> np.ndarray:
        tokens = windows[index].tokens
        with naming(windows[index].origin):
            return runner.store.remember(audit_key("slopes", dense, tokens, local.tolist()), lambda: measure(tokens))

    return np.array(runner.map(job, len(windows), "Measuring slopes"))


def shrunk_mean(rows: np.ndarray) -> np.ndarray:
    """Each column's mean, less the share of it that its standard error explains. Selection would chase that noise."""
    mean, noise = rows.mean(0), rows.var(0, ddof=1) / len(rows)
    return mean * np.divide(mean**2 - noise, mean**2, out=np.zeros(len(mean)), where=mean**2 > noise)


def refine_plan(
    audit: Audit, constraints: Constraints, dense: StrataScorer, windows: Sequence[Window], runner: Runner, seed: int
) -> Plan:
    """Each round measures new documents around the best plan so far, and `c` is the mean of all rounds."""
    problem = corrected = constraints.problem(audit, constraints.count(audit.shape))
    residuals: list[np.ndarray] = []
    for start in range(0, len(windows), ROUND):
        runner.say(f"Refining the plan: {start} of {len(windows)} documents done.")
        local, _ = greedy_plan(corrected)
        residuals += list(loss_slopes(dense, windows[start : start + ROUND], local, runner) - problem.costs @ local)
        corrected = problem.plus(shrunk_mean(np.array(residuals)))
    method = f"{audit.method()}, refined on {len(windows)} documents"
    return also_chosen_on(solved_plan(audit, constraints, corrected, seed, method), windows)
