"""Each head's part in recall, as the integrated gradient of its gate.

At `g = 0` recall is saturated, so the gradient there says little. Here all gates move together from 0, where the model
recalls, to 1, where it cannot. Each head's gradient is summed along the way, so the parts add up to the whole loss.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from strata.attention_strata import fused_attention
from strata.cache_strata import States
from strata.configuration_strata import is_visible
from strata.corpus import Window
from strata.eval.planting import AUDITING, Probe, ProbeGrid
from strata.eval.retrieval import MIN_REFERENCE
from strata.eval.runner import Runner, naming
from strata.eval.scoring import StrataScorer
from strata.quotient.gradients import audit_key, check_finite, frozen
from strata.step_strata import at_least_float32

_STEPS = 3  # points on the path for each probe. The probes' points interleave.
# Well below what a verdict needs, since a confirmation may find the model a little better than these probes do.
_LEAST_REFERENCE = MIN_REFERENCE / 2


@dataclass(frozen=True)
class RecallAudit:
    probes: int
    tokens: int
    reference: float  # the dense model's accuracy
    parts: list[float] | None  # one for each head, with a sum of 1. None if the model has no recall to lose.


class Replay:
    """A probe's repeats, run again with gates. All other tokens keep their keys and values from one dense pass.

    The repeats are a small part of a long context, so a point on the path costs far less than a pass.
    """

    def __init__(self, dense: StrataScorer, probe: Probe) -> None:
        self.model, self.probe, self.kept = dense.model, probe, list[States]()
        self.routers = [layer.self_attn.router for layer in self.model.model.layers]
        with ExitStack() as hooks:
            for router in self.routers:
                hooks.enter_context(router.register_forward_pre_hook(lambda _, args: self.kept.append(args[1])))
            self.hits = dense.predictions(probe.tokens, probe.scored) == probe.tokens[probe.scored].numpy()

    def _attend(self, layer: int, query: torch.Tensor, own: States, gates: torch.Tensor) -> torch.Tensor:
        repeats, layout = self.probe.repeats.to(query.device), self.model.config.layout
        states = [kept.index_copy(2, repeats.flatten(), new) for kept, new in zip(self.kept[layer], own, strict=True)]
        gates = gates.to(query).repeat_interleave(query.shape[1] // len(gates))[:, None, None]
        outputs = []
        for rows, queries in zip(repeats[:, :, None], query.split(repeats.shape[1], dim=2), strict=True):
            keys = torch.arange(int(rows[-1]) + 1, device=query.device)
            near = is_visible(rows, keys, layout.window, layout.sinks)
            band = near.any(0)
            whole = fused_attention(queries, [s[:, :, : len(keys)] for s in states], 0.0, is_visible(rows, keys)[None])
            local = fused_attention(queries, [s[:, :, keys[band]] for s in states], 0.0, near[None, :, band])
            outputs.append(whole + gates * (local - whole))
        return torch.cat(outputs, dim=2)

    def margins(self, gates: torch.Tensor) -> torch.Tensor:
        """For each scored token in turn, its logit less the best other one. `gates` is `[layers, kv_heads]`."""
        model, probe, positions = self.model, self.probe, self.probe.repeats.flatten()

        def gated(router: Any, args: tuple[Any, ...], _: torch.Tensor) -> torch.Tensor:
            return self._attend(router.layer_idx, args[0], args[1], gates[router.layer_idx])

        with ExitStack() as hooks, model.using_head_modes(None), model.using_compression():
            for router in self.routers:
                hooks.enter_context(router.register_forward_hook(gated))
            ids, position_ids = (row[None].to(model.device) for row in (probe.tokens[positions], positions))
            states = model.model(ids, position_ids=position_ids, use_cache=False).last_hidden_state[0]
        logits = at_least_float32(model.lm_head(states[torch.isin(positions + 1, probe.scored).to(states.device)]))
        labels = probe.tokens[probe.scored.sort().values, None].to(logits.device)
        return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).max(1).values

    def lost(self, point: float) -> np.ndarray:
        """What each head takes from the smoothed count of hits, where every gate stands at `point`."""
        config = self.model.config
        gates = torch.full((config.num_hidden_layers, config.kv_heads), point, dtype=torch.float64, requires_grad=True)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(self.margins(gates).sigmoid().sum(), gates)
        return -gradient.flatten().numpy()


def audit_recall(
    dense: StrataScorer, windows: Sequence[Window], vocabulary: np.ndarray, runner: Runner, probes: int, seed: int = 0
) -> RecallAudit:
    model = dense.model
    grid = ProbeGrid(len(windows[0].tokens), model.config.local_window, model.config.sink_tokens)

    def measure(probe: Probe, points: list[float]) -> np.ndarray:
        with frozen(model):
            replay = Replay(dense, probe)
            lost = np.mean([replay.lost(point) for point in points], axis=0)
        return check_finite(np.array([replay.hits.sum(), len(replay.hits), *lost]), model)

    def job(index: int) -> np.ndarray:
        probe = grid.probe(windows, index, vocabulary, seed, AUDITING)
        points = [(step + (index + 0.5) / probes) / _STEPS for step in range(_STEPS)]
        key = audit_key("recall", dense, probe.tokens, probe.scored.tolist(), points)
        with naming(windows[index % len(windows)].origin):
            return runner.store.remember(key, lambda: measure(probe, points))

    hits, tokens, *lost = np.sum(runner.map(job, probes, "Auditing recall"), axis=0).tolist()
    total = sum(lost)
    can_lose = hits / tokens >= _LEAST_REFERENCE and total > 0
    return RecallAudit(probes, int(tokens), hits / tokens, [part / total for part in lost] if can_lose else None)
