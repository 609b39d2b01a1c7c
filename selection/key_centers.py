"""The keys' centers: one vector for each KV head, which a quantized cache takes from its keys before it rounds them.

They come from calibration text and are stored. Centers that were taken from the prompt would leak the future.
"""

from collections.abc import Sequence

import numpy as np
import torch

from strata.configuration_strata import write_centers
from strata.corpus import Window
from strata.errors_strata import StrataError
from strata.eval.runner import Runner
from strata.eval.scoring import StrataScorer
from strata.step_strata import at_least_float32

CENTER_DOCUMENTS = 4  # a mean over thousands of tokens settles early


def calibrate_centers(dense: StrataScorer, windows: Sequence[Window], runner: Runner) -> str:
    """Each head's mean key, as the config stores it. The sinks are left out, since they are never packed."""
    model, sinks = dense.model, dense.model.config.sink_tokens

    @torch.no_grad()
    def measure(tokens: torch.Tensor) -> np.ndarray:
        with model.using_head_modes(None), model.using_compression():
            model.model(tokens[None].to(model.device), cache=(cache := model.new_cache()))
        keys = [layer.stores[0][0].states[0][0, :, sinks : len(tokens)] for layer in cache.layers]
        return np.stack([at_least_float32(own).mean(1).cpu().numpy() for own in keys])

    def job(index: int) -> np.ndarray:
        window = windows[index]
        key = ["centers", window.tokens_sha256, dense.key, str(sinks)]
        return runner.store.remember(key, lambda: measure(window.tokens))

    if not np.isfinite(centers := np.mean(runner.map(job, len(windows), "Centering keys"), axis=0)).all():
        raise StrataError(f"The model's keys are not finite in {model.dtype}. Try --dtype float32.")
    return write_centers(torch.from_numpy(centers))
