"""The oracle for a low-bit cache and sparse V: both rules spelled out over whole matrices, apart from the product's."""

import base64
import math
import random
from contextlib import ExitStack

import torch

from strata.plan_strata import WIDTHS, read_centers
from strata.quantization_strata import Calibration, integer_levels, lloyd_max_levels, rotation_matrix
from strata.step_strata import Tally

from helpers.tiny import head_windows


def write_centers(centers: torch.Tensor) -> str:
    """`[layers, kv_heads, head_dim]` as base64 of little-endian bfloat16. Strata 0.1.0 wrote them so."""
    words = centers.cpu().to(torch.bfloat16).view(torch.int16).numpy()
    return base64.b64encode(words.astype("<i2").tobytes()).decode()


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


def random_bits(config, seed=0):
    """Some heads get none."""
    rng = random.Random(seed)
    pairs = [None, *([rng.choice(WIDTHS), rng.choice(WIDTHS)] for _ in range(3))]
    rows = [[rng.choice(pairs) for _ in row] for row in config.head_modes]
    next(filter(None, rows))[0] = pairs[1]
    return rows


def with_calibration(model, seed=0):
    """Random bases and means. The last channel does not turn, nor for an even width the one before it."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for index, (heads, _, size, *_) in enumerate(model.config.attention_layers):
        if heads:
            frequencies = 0.6 ** torch.arange((size - 1) // 2).repeat(2)
            tensors[f"{index}.frequencies"] = torch.cat([frequencies, torch.zeros(size - len(frequencies))])
            tensors[f"{index}.key_means"] = 0.5 * torch.randn(heads, 2, size, generator=generator)
            tensors[f"{index}.value_means"] = 0.5 * torch.randn(heads, size, generator=generator)
            for name in ("key_bases", "value_bases"):
                turned = torch.linalg.qr(torch.randn(heads, size, size, generator=generator))[0]
                tensors[f"{index}.{name}"] = ((0.5 + torch.rand(heads, size, 1, generator=generator)) * turned).half()
    model.config.calibration = Calibration.of(tensors)
    return model


def rounded_by_calibration(vectors, mean, basis, bits):
    numbers, unit = integer_levels(bits)
    rows, levels = (vectors - mean) @ basis.double(), torch.cat([numbers, -numbers]).double() * unit / len(basis) ** 0.5
    length = rows.norm(dim=-1, keepdim=True)
    chosen = levels[((rows / length)[..., None] - levels).abs().argmin(-1)]
    return chosen * (length / chosen.norm(dim=-1, keepdim=True)).bfloat16() @ basis.double().inverse() + mean


def coarse_states(config, layer, head, key, value, bits):
    if config.calibration is None:
        center = read_centers(config.key_centers, config.centers_shape)[layer, head, : key.shape[1]]
        return rounded(key - center, bits[0]) + center, rounded(value, bits[1])
    tensors = {name.split(".")[1]: t for name, t in config.calibration.tensors.items() if name.startswith(f"{layer}.")}
    frequencies = (tensors["frequencies"].double() / math.tau * 2**32).round() * math.tau / 2**32
    angles = torch.arange(len(key))[:, None] * frequencies
    turning = tensors["key_means"][head, 0] * angles.cos() + tensors["key_means"][head, 1] * angles.sin()
    return (
        rounded_by_calibration(key, turning, tensors["key_bases"][head], bits[0]),
        rounded_by_calibration(value, tensors["value_means"][head], tensors["value_bases"][head], bits[1]),
    )


def attention(config, layer, query, keys, values, tally):
    key_bits, value_bits = config.key_bits or (config.value_bits and 8), config.value_bits or config.key_bits
    exact_window, tau = config.exact_window or min(128, config.local_window), config.sparse_v_threshold
    head_bits, cache_dtype = config.head_bits, config.cache_dtype
    if cache_dtype:
        largest = torch.finfo(dtype := getattr(torch, cache_dtype)).max
        keys, values = (state.clamp(-largest, largest).to(dtype).double() for state in (keys, values))
    i = torch.arange(query.shape[2])[:, None]
    j, group = i.T, query.shape[1] // keys.shape[1]
    is_sink, outputs, windows = j < config.sink_tokens, [], head_windows(config, layer)
    for head, mode in enumerate(config.head_modes[layer]):
        queries, key, value = query[0, head * group : (head + 1) * group], keys[0, head], values[0, head]
        visible, exact, coarse = (j <= i) & ((mode == "GLOBAL") | (i - j < windows[head]) | is_sink), j <= i, key
        coarse_value = value
        if bits := (head_bits and head_bits[layer][head]) or (key_bits and (key_bits, value_bits)):
            exact = (i - j < exact_window) | is_sink
            coarse, coarse_value = coarse_states(config, layer, head, key, value, bits)
        scores = torch.where(exact, queries @ key.T, queries @ coarse.T) / key.shape[-1] ** 0.5
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        skipped = weights < tau * weights.amax(-1, keepdim=True)
        if tau:
            tally.add(int(visible.sum()), int((visible & skipped.all(0)).sum()), float(weights[skipped].sum()))
        tally.queries += skipped[..., 0].numel()
        kept = weights * ~skipped
        outputs.append((kept * exact) @ value + (kept * ~exact) @ coarse_value)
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
