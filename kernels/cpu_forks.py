"""Many continuations of one context on the CPU kernels, which read its cache in place, and once for several of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from strata.backend_strata import CPU_LAYERS, Backend, Request
from strata.cache_strata import StrataCache
from strata.kernels.cpu_backend import LayersBackend
from strata.kernels.cpu_weights import UnsupportedError
from strata.plan_strata import Plan
from strata.step_strata import Step


class _Forks(Backend):
    """The model is called with no cache, and this puts its rows behind the context."""

    name = CPU_LAYERS

    def __init__(self, cache: StrataCache) -> None:
        super().__init__()
        self._cache = cache

    def begin(self, request: Request) -> None:
        step = cast(Step, request.step)
        step = replace(step, starts=self._cache.history.counts * len(step.starts))
        found = LayersBackend.for_step(request._replace(step=step, cache=self._cache))
        if isinstance(found, str):
            raise UnsupportedError(found)
        self._layers = cast(LayersBackend, found)

    def run_layers(self, on_input: Callable[[torch.Tensor], None] | None) -> torch.Tensor:
        return self._layers.run_forks()


def forked_states(decoder: Any, plan: Plan, ids: torch.Tensor, cache: StrataCache) -> torch.Tensor | None:
    """The states of `[rows, tokens]` after a cache of one row, which stays as it is. None if the kernels cannot."""
    if decoder.stock is not None or decoder.tally is not None or cache.graphs:
        return None
    positions = cache.history.counts[0] + torch.arange(ids.shape[1])[None]
    try:
        return decoder(ids, position_ids=positions, use_cache=False, plan=plan, backend=_Forks(cache)).last_hidden_state
    except UnsupportedError:
        return None
