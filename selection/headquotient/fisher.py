"""The gradient audit: what localizing any set of heads costs, and each head's part in recall.

Each KV head `h` gets a gate at each position `t`: `output = global + g[h, t] * (local - global)`. With labels
sampled from the model itself, `a[h, t]` is the gradient of their log-likelihood at `g = 0`, and `F` is the mean of
`a aᵀ` over the positions beyond the window, each block of them summed first. Localizing the set `x` then costs about
`½ xᵀ F x` of KL per token. That takes one backward pass per window.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from strata.corpus import Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.eval.tasks.catalogue import CALIBRATION
from strata.eval.tasks.planted import Planter
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import Plan
from strata.runtime.forecast import Cost, describe_lengths
from strata.runtime.passes import (
    Backward,
    Labels,
    check_finite,
    flipped,
    rope_key,
    sample_labels,
)
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import digest
from strata.selection.calibration_set import CalibrationSet
from strata.selection.estimator import Estimator, estimating_cost
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivities import CHECKS, RECALL
from strata.selection.sensitivity_probe import POSITION_BLOCK
from strata.step_strata import at_least_float32

# The audit's cost grows with the square of its length, and a few windows' worth already shows who reads far back.
_AUDIT_CONTEXT = 4096
_AUDIT_WINDOWS = 4


def audit_length(plan: Plan, context: int) -> int:
    return min(context, max(_AUDIT_CONTEXT, _AUDIT_WINDOWS * plan.local_window + plan.sinks))


def audit_key(kind: str, dense: StrataScorer, tokens: torch.Tensor, *more: object) -> list[str]:
    """Names a result in the store. The dense model's own key leaves out the window, on which an audit depends."""
    return [kind, tokens_sha256(tokens), dense.key, digest(dense.plan.local_window, dense.plan.sinks, *more)]


def scored_key(window: Window) -> list[str]:
    """What a conversation adds to a key."""
    return [] if window.scored is None else [tokens_sha256(window.scored)]


def token_weights(windows: Sequence[Window], start: int, end: int | None = None) -> np.ndarray:
    """Each window's positions from `start` to `end` whose labels count, over the mean of that."""
    counts = np.array([int(window.predicting[start:end].sum()) for window in windows])
    if not counts.any():
        raise StrataError(f"No calibration chat has an answer between its tokens {start} and {end}. Give other chats.")
    return counts / counts.mean()


def flip_gradients(
    model: StrataForCausalLM,
    plan: Plan,
    tokens: torch.Tensor,
    labels: Labels,
    counted: torch.Tensor | None = None,
) -> torch.Tensor:
    """How the labels' log-likelihood rises as each gate moves toward its head's other mode: `[heads, tokens]`.

    `plan` has one window and no compression. `counted` marks the positions whose labels count, by default all.
    """
    backward, gates = Backward(model), dict[int, torch.Tensor]()

    def tap(router: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        # `receive` outlives the layer's activations, so it must hold none of them.
        step, others, layer = args[2], args[3:], router.layer_idx

        def receive(gradient: torch.Tensor, attended: torch.Tensor, query: torch.Tensor, *states: torch.Tensor) -> None:
            change = at_least_float32(router.forward(query, list(states), flipped(step, layer), *others)) - attended
            by_head = (change * gradient).sum(-1)[0].unflatten(0, (states[0].shape[1], -1)).sum(1)
            gates[layer] = gates.get(layer, 0) + by_head.cpu()

        return backward.tap(receive, output, args[0], *args[1])

    localizable = model.config.localizable
    with ExitStack() as hooks:
        for router in filter(None, model.strata_model.routers):
            if any(localizable[router.layer_idx]):  # a layer that reads another's keys has that layer's gates
                hooks.enter_context(router.register_forward_hook(tap))
        # No gate that does anything comes before the labels of these first positions.
        backward.run(plan, tokens, labels, first=plan.local_slots, counted=counted)
    return torch.cat([gates[layer] for layer in sorted(gates)])


def gate_gradients(
    dense: StrataScorer, tokens: torch.Tensor, generator: torch.Generator, counted: torch.Tensor | None = None
) -> torch.Tensor:
    """`a[h, t]` for one window, around the all-global model."""
    return flip_gradients(
        dense.model, dense.plan, tokens, lambda log_probs, _: sample_labels(log_probs, generator), counted=counted
    )


def estimate_fisher(dense: StrataScorer, windows: Sequence[Window], runner: Runner, seed: int = 0) -> np.ndarray:
    """`F` for the window and sinks of the scorer's plan: `[heads, heads]`, a layer's heads side by side.

    Each window's labels depend on the seed and on that window alone, so any process can do it, in any order.
    """
    model, unaffected = dense.model, dense.plan.local_slots
    context = max(len(window.tokens) for window in windows)
    length = audit_length(dense.plan, context)
    if length <= unaffected:
        raise StrataError(f"The audit needs text longer than the window and sinks together, {unaffected} tokens.")

    weights = token_weights(windows, unaffected, length)

    def measure(tokens: torch.Tensor, counted: torch.Tensor) -> np.ndarray:
        generator = torch.Generator().manual_seed(int(digest(seed, tokens_sha256(tokens))[:15], 16))
        gates = gate_gradients(dense, tokens, generator, counted)[:, unaffected:].double()
        blocks = torch.stack([block.sum(1) for block in gates.split(POSITION_BLOCK, dim=1)], dim=1)
        return check_finite((blocks @ blocks.T / max(int(counted[unaffected:].sum()), 1)).numpy(), model)

    def job(index: int) -> np.ndarray:
        window = windows[index]
        tokens = window.tokens[:length]
        key = audit_key("fisher", dense, tokens, seed, *scored_key(window), *rope_key(model.config, context))
        with naming(window.origin), model.using_rope_context(context):
            return weights[index] * runner.store.remember(key, lambda: measure(tokens, window.predicting[:length]))

    return np.sum(runner.map(job, len(windows), "Auditing heads"), axis=0) / len(windows)


@dataclass(frozen=True)
class RecallAudit:
    probes: int
    tokens: int
    reference: float  # the dense model's accuracy on random tokens
    parts: list[float] | None  # one for each head, with a sum of 1. None if the model has no recall to lose.


def _copies(plan: Plan, windows: Sequence[Window], vocabulary: np.ndarray, probes: int, seed: int) -> CalibrationSet:
    """So many contexts in a round, with nothing in them but what is to be copied."""
    context = max(window.context or len(window.tokens) for window in windows)
    shape: dict[str, Any] = {"context": context, "window": plan.local_window, "sinks": plan.sinks}
    planter = Planter(tokenizer=None, vocabulary=vocabulary, windows=windows, purpose=CALIBRATION, seed=seed, **shape)
    return CalibrationSet(planter, 2 * probes)


def audit_recall(
    dense: StrataScorer, windows: Sequence[Window], vocabulary: np.ndarray, runner: Runner, probes: int, seed: int = 0
) -> RecallAudit:
    """One round of the estimator, at the dense model."""
    data = _copies(dense.plan, windows, vocabulary, probes, seed)
    space, allowed = SearchSpace.of_one_window(dense.plan, data.planter.length), np.ones(len(CHECKS))
    estimator = Estimator(
        dense=dense, space=space, data=data, runner=runner, allowed=allowed, fisher=np.eye(0), checks=[RECALL]
    )
    estimator.estimate_around(space.source)
    (hits, tokens), lost = estimator.recalled, estimator.sensitivities.dropped[RECALL, space.can_be_local, 0]
    return RecallAudit(probes, tokens, hits / tokens, (lost / lost.sum()).tolist() if lost.sum() > 0 else None)


def audit_costs(plan: Plan, windows: Sequence[Window], probes: int) -> list[Cost]:
    lengths = [len(window.tokens) for window in windows]
    lengths = [min(length, audit_length(plan, max(lengths))) for length in lengths]
    recall = estimating_cost(plan, _copies(plan, windows, np.arange(1), probes, 0), rounds=1, with_text=False)
    return [Cost(words=f"audit the heads on {describe_lengths(lengths)}", backward=lengths), recall]
