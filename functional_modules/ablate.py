"""The causal check: what the model loses without a module, beside random sets of its size."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from strata.corpus import Window
from strata.defaults import RANDOM_SETS
from strata.eval.statistics import ratio_of_sums
from strata.functional_modules.atoms import LOCAL_GATE, Atoms
from strata.runtime.passes import Rerun, no_weight_grad
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import LOGIT_BLOCK, StrataScorer, label_losses, log_probabilities
from strata.selection.headquotient.fisher import audit_key
from strata.selection.shape import HeadIndex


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
        self.model, self.head, self.atoms, self.tokens = dense.model, dense.head, atoms, tokens
        self.plan, self.rerun = dense.plan, Rerun(dense.model, tokens)

    @cached_property
    def _dense(self) -> torch.Tensor:
        return self.rerun.states(self.plan)

    def _final(self, chosen: Sequence[int]) -> torch.Tensor:
        final, atoms = self._dense, self.atoms
        if not chosen:
            return final
        closed, lowest = atoms.by_layer(np.isin(np.arange(len(atoms)), chosen)), atoms.place(min(chosen))[0]
        if atoms.gate == LOCAL_GATE:
            shape, places = HeadIndex.of(self.plan, len(self.tokens)), set(map(atoms.place, chosen))
            head_modes = shape.head_modes(np.array([place in places for place in shape.places]))
            return self.rerun.states(self.plan.with_modes(head_modes), lowest, remember=False)

        def silence(layer: int, coefficients: torch.Tensor) -> torch.Tensor:
            silenced = coefficients.clone()
            atoms.by_atom(layer, silenced)[atoms.first :, torch.from_numpy(closed[atoms.owners[layer]])] = 0
            return silenced

        with atoms.hooked(self.model, silence):
            return self.rerun.states(self.plan, lowest, remember=False)

    @torch.no_grad()
    def loss(self, chosen: Sequence[int]) -> np.ndarray:
        """Summed over the predictions made where gates act."""
        first = self.atoms.first
        with no_weight_grad(self.model):
            blocks = log_probabilities(self.head, self._final(chosen)[first:-1])
            labels = self.tokens[first + 1 :].split(LOGIT_BLOCK)
            return np.array(sum(label_losses(*pair).sum(dtype=np.float64) for pair in zip(blocks, labels, strict=True)))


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
            *ratio_of_sums(of_module, tokens, seed),
            *ratio_of_sums(random, tokens, seed),
            *ratio_of_sums(of_module - random, tokens, seed),
        )
        for number, (of_module, random) in enumerate(zip(*np.split(sums[1:] - sums[0], 2), strict=True))
    ]
    return CausalResult(len(windows), int(tokens.sum()), random_sets, float(sums[0].sum() / tokens.sum()), effects)
