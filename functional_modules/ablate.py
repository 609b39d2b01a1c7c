"""The causal check: what the model loses without a module, beside random sets of its size."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from strata.corpus import Window
from strata.defaults import RANDOM_SETS
from strata.eval.runner import Runner, naming
from strata.eval.scoring import LOGIT_BLOCK, StrataScorer, label_losses, log_probabilities
from strata.eval.statistics import ratio_of_sums
from strata.functional_modules.measure import LOCAL_GATE, Atoms, localized
from strata.selection.estimate import LayerCall, audit_key, frozen, layer_calls


@dataclass(frozen=True)
class ModuleEffect:
    """Each figure is a rise of the loss, in nats a token, with its 95% interval."""

    module: int
    size: int
    loss: float
    interval: tuple[float, float]
    random_loss: float
    random_interval: tuple[float, float]
    excess: float  # the module's less the random sets'
    excess_interval: tuple[float, float]


@dataclass(frozen=True)
class CausalResult:
    documents: int
    tokens: int
    random_sets: int  # for each document and size
    reference_loss: float
    effects: list[ModuleEffect]


class AtomAblator:
    """One window's loss with some gates closed. The layers below the lowest of them run only once."""

    def __init__(self, dense: StrataScorer, atoms: Atoms, tokens: torch.Tensor) -> None:
        self.model, self.atoms, self.tokens = dense.model, atoms, tokens

    @cached_property
    def _dense(self) -> tuple[list[LayerCall], torch.Tensor]:
        return layer_calls(self.model, self.tokens)

    def _final(self, chosen: Sequence[int]) -> torch.Tensor:
        (calls, final), atoms = self._dense, self.atoms
        if not chosen:
            return final
        closed, lowest = atoms.mask(chosen, len(calls)), atoms.place(min(chosen))[0]

        def silence(layer: int, coefficients: torch.Tensor) -> torch.Tensor:
            silenced = coefficients.clone()
            atoms.by_atom(silenced)[:, atoms.first :, torch.from_numpy(closed[layer])] = 0
            return silenced

        hidden_states, keywords = calls[lowest]
        if atoms.gate == LOCAL_GATE:
            keywords = keywords | {"step": localized(keywords["step"], closed)}
        with nullcontext() if atoms.gate == LOCAL_GATE else atoms.hooked(self.model, silence):
            for layer in self.model.model.layers[lowest:]:
                hidden_states = layer(hidden_states, **keywords)
        return hidden_states

    @torch.no_grad()
    def loss(self, chosen: Sequence[int]) -> np.ndarray:
        """Summed over the predictions made where gates act."""
        first = self.atoms.first
        with frozen(self.model):
            blocks = log_probabilities(self.model.lm_head, self.model.model.norm(self._final(chosen)[0, first:-1]))
            labels = self.tokens[first + 1 :].split(LOGIT_BLOCK)
            return np.array(sum(label_losses(*own).sum(dtype=np.float64) for own in zip(blocks, labels, strict=True)))


def ablate_modules(
    dense: StrataScorer,
    atoms: Atoms,
    modules: Sequence[np.ndarray],
    pool: np.ndarray,
    windows: Sequence[Window],
    runner: Runner,
    random_sets: int = RANDOM_SETS,
    seed: int = 0,
) -> CausalResult:
    """Each document draws its own random sets from `pool`, so an interval over documents covers that draw too."""

    def job(index: int) -> list[float]:
        window = windows[index]
        ablator = AtomAblator(dense, atoms, window.tokens)

        def loss(members: np.ndarray) -> float:
            chosen = sorted(members.tolist())
            key = audit_key("ablated", dense, window.tokens, atoms, chosen)
            return float(runner.store.remember(key, lambda: ablator.loss(chosen)))

        def random_loss(size: int) -> float:
            rng = np.random.default_rng([seed, index, size, len(pool)])
            return float(np.mean([loss(rng.choice(pool, size, replace=False)) for _ in range(random_sets)]))

        with naming(window.origin):
            by_size = {size: random_loss(size) for size in set(map(len, modules))}
            return [loss(pool[:0]), *map(loss, modules), *(by_size[len(module)] for module in modules)]

    sums = np.array(runner.map(job, len(windows), "Ablating modules")).T
    tokens = np.array([len(window.tokens) - atoms.first - 1 for window in windows])
    effects = [
        ModuleEffect(
            number,
            len(modules[number]),
            *ratio_of_sums(own, tokens, seed),
            *ratio_of_sums(random, tokens, seed),
            *ratio_of_sums(own - random, tokens, seed),
        )
        for number, (own, random) in enumerate(zip(*np.split(sums[1:] - sums[0], 2), strict=True))
    ]
    return CausalResult(len(windows), int(tokens.sum()), random_sets, float(sums[0].sum() / tokens.sum()), effects)
