"""The oracle for a low-bit cache and sparse V: both rules spelled out over whole matrices, apart from the product's."""

from contextlib import ExitStack

import torch

from strata.configuration_strata import read_centers, write_centers
from strata.quantization_strata import lloyd_max_levels, rotation_matrix
from strata.step_strata import Tally

from helpers.tiny import head_windows


def with_centers(model, seed=0):
    centers = torch.randn(model.config.centers_shape, generator=torch.Generator().manual_seed(seed))
    model.config.key_centers = write_centers(0.5 * centers)
    return model


def rounded(vectors, bits):
    """Into the rotated basis, to the nearest level, and back."""
    rotation, positive = rotation_matrix(vectors.shape[-1]), lloyd_max_levels(bits)
    levels, length = torch.cat([positive, -positive]) / len(rotation) ** 0.5, vectors.norm(dim=-1, keepdim=True)
    chosen = levels[((vectors @ rotation / length)[..., None] - levels).abs().argmin(-1)]
    return chosen * (length / chosen.norm(dim=-1, keepdim=True)).bfloat16() @ rotation.T


def attention(config, layer, query, keys, values, tally):
    key_bits, value_bits, exact_window, tau = config.compression.resolved(config.local_window)
    i = torch.arange(query.shape[2])[:, None]
    j, group = i.T, query.shape[1] // keys.shape[1]
    is_sink, outputs, windows = j < config.sink_tokens, [], head_windows(config, layer)
    for head, mode in enumerate(config.head_modes[layer]):
        own, key, value = query[0, head * group : (head + 1) * group], keys[0, head], values[0, head]
        visible, exact, coarse = (j <= i) & ((mode == "GLOBAL") | (i - j < windows[head]) | is_sink), j <= i, key
        if key_bits:
            center = read_centers(config.key_centers, config.centers_shape)[layer, head]
            exact, coarse = (i - j < exact_window) | is_sink, rounded(key - center, key_bits) + center
        scores = torch.where(exact, own @ key.T, own @ coarse.T) / key.shape[-1] ** 0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        skipped = weights < tau * weights.amax(-1, keepdim=True)
        if tau:
            tally.add(int(visible.sum()), int((visible & skipped.all(0)).sum()), float(weights[skipped].sum()))
        tally.queries += skipped[..., 0].numel()
        kept = weights * ~skipped
        outputs.append((kept * exact) @ value + (kept * ~exact) @ (rounded(value, value_bits) if key_bits else value))
    return torch.cat(outputs)[None]


@torch.no_grad()
def compressed_logits(model, row, tally=None):
    """For one unpadded row of a float64 model."""
    tally = Tally() if tally is None else tally

    def replace(router, args, output):
        return attention(model.config, router.layer_idx, args[0], *args[1], tally)

    with ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.self_attn.router.register_forward_hook(replace))
        return model(row[None], use_cache=False).logits[0]
