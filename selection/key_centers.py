"""The keys' centers: one vector for each KV head, which a quantized cache takes from its keys before it rounds them.

They come from calibration text and are stored. Centers that were taken from the prompt would leak the future.
"""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from strata.configuration_strata import write_centers
from strata.corpus import Window
from strata.errors_strata import StrataError
from strata.runtime.passes import rope_key
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.step_strata import at_least_float32

CENTER_DOCUMENTS = 4  # a mean over thousands of tokens settles early


def calibrate_centers(dense: StrataScorer, windows: Sequence[Window], runner: Runner) -> str:
    """Each head's mean key, as the config stores it. The sinks are left out, since they are never packed."""
    model, sinks = dense.model, dense.plan.sinks
    context = max(len(window.tokens) for window in windows)

    @torch.no_grad()
    def measure(tokens: torch.Tensor) -> np.ndarray:
        centers = np.zeros(model.config.centers_shape, dtype=np.float64 if model.dtype == torch.float64 else np.float32)
        layers = model.config.attention_layers

        def note(layer: int, keys: torch.Tensor) -> None:
            mean = at_least_float32(keys[0, :, sinks : len(tokens)]).mean(1)
            centers[layer, : len(mean), : mean.shape[1]] = mean.cpu().numpy()

        cache = model.new_cache(plan=dense.plan)
        with model.using_rope_context(context), ExitStack() as hooks:
            for layer, router in zip(layers, model.strata_model.routers, strict=True):
                if layer.kv_heads and layer.window is not None:  # the cache keeps only the end of these keys
                    hook = router.register_forward_pre_hook(lambda own, args: note(own.layer_idx, args[1][0]))
                    hooks.enter_context(hook)
            model.strata_model(tokens[None].to(model.device), cache=cache, plan=dense.plan)
        for index, layer in enumerate(layers):
            if layer.kv_heads and layer.window is None:
                note(index, cache.layers[index].stores[0][0].states[0])
        return centers

    def job(index: int) -> np.ndarray:
        window = windows[index]
        key = ["centers", window.tokens_sha256, dense.key, str(sinks), *rope_key(model.config, context)]
        return runner.store.remember(key, lambda: measure(window.tokens))

    if not np.isfinite(centers := np.mean(runner.map(job, len(windows), "Centering keys"), axis=0)).all():
        raise StrataError(f"The model's keys are not finite in {model.dtype}. Try --dtype float32.")
    return write_centers(torch.from_numpy(centers))
