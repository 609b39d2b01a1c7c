"""Real ablation: the KL that making a set of heads local causes on one window."""

from collections.abc import Collection
from dataclasses import replace

import torch

from strata.eval.scoring import log_probabilities
from strata.modeling_strata import StrataForCausalLM
from strata.quotient.gradients import layer_calls


class Ablator:
    """Each set starts from the lowest layer in which it differs from the set before, so give like sets in a row."""

    @torch.no_grad()
    def __init__(self, model: StrataForCausalLM, tokens: torch.Tensor) -> None:
        calls, final = layer_calls(model, tokens)
        self.model, self.keywords = model, calls[0][1]
        self.states = [hidden_states for hidden_states, _ in calls] + [final]  # each layer's input, then the output
        self.layout = self.keywords["step"].layout
        self.dense = list(log_probabilities(model.lm_head, self._affected()))

    def _affected(self) -> torch.Tensor:
        return self.model.model.norm(self.states[-1][0, self.layout.local_slots :])

    @torch.no_grad()
    def kl(self, heads: Collection[int]) -> float:
        """Mean KL(dense ‖ localized) over the positions beyond the window."""
        layers, width = self.model.model.layers, self.model.config.kv_heads
        local = tuple(tuple(layer * width + head in heads for head in range(width)) for layer in range(len(layers)))
        lowest = next((layer for layer, row in enumerate(local) if row != self.layout.local[layer]), len(layers))
        self.layout = self.layout._replace(local=local)
        keywords = self.keywords | {"step": replace(self.keywords["step"], layout=self.layout)}
        for layer in range(lowest, len(layers)):
            self.states[layer + 1] = layers[layer](self.states[layer], **keywords)
        affected, total = self._affected(), 0.0
        for dense, localized in zip(self.dense, log_probabilities(self.model.lm_head, affected), strict=True):
            # Equal to the usual sum, but rounding cancels in it. Many heads cost less than float32's last digit.
            change = localized.sub_(dense).clamp_(max=80)
            total += float(change.expm1().sub_(change).mul_(dense.exp()).sum())
        return total / len(affected)
