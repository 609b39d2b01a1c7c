"""Tiny real models, and the oracle that the fast paths are held against."""

import random
from contextlib import contextmanager

import torch

from strata import StrataConfig, StrataForCausalLM
from strata.corpus import Window, tokens_sha256

VOCAB = 97
# One layer of each kind: mixed, all local, all global, and mixed with a graph head.
MIXED = [
    ["LOCAL", "GLOBAL", "LOCAL"],
    ["LOCAL", "LOCAL", "LOCAL"],
    ["GLOBAL", "GLOBAL", "GLOBAL"],
    ["GLOBAL", "LOCAL_GRAPH", "GLOBAL"],
]
ALL_LOCAL = [["LOCAL"] * 3] * 4


def tiny_config(**overrides):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 24,
        "intermediate_size": 32,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "head_modes": MIXED,
        "local_window": 6,
        "sink_tokens": 2,
        "initializer_range": 0.2,  # large, so that one wrongly visible token moves the logits
        "tie_word_embeddings": False,
        "pad_token_id": 0,
    }
    return StrataConfig(**settings | overrides)


def tiny_model(dtype=torch.float64, seed=0, **overrides):
    torch.manual_seed(seed)
    return StrataForCausalLM(tiny_config(**overrides)).to(dtype).eval()


def random_ids(*shape, seed=0):
    return torch.randint(1, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def windows(count=8, length=64, languages=(None,)):
    return [
        Window(tokens, f"text{i}", tokens_sha256(tokens), f"document {i + 1}", languages[i % len(languages)])
        for i, tokens in enumerate(random_ids(count, length))
    ]


def random_plan(layers, kv_heads, seed):
    rng = random.Random(seed)
    return [[rng.choice(["GLOBAL", "LOCAL"]) for _ in range(kv_heads)] for _ in range(layers)]


def left_pad(rows):
    width = max(map(len, rows))
    ids = torch.stack([torch.nn.functional.pad(row, (width - len(row), 0)) for row in rows])
    return ids, torch.stack([torch.arange(width) >= width - len(row) for row in rows]).long()


def random_windows(head_modes, seed):
    rng = random.Random(seed)
    return [[rng.choice([None, 1, 3, 9]) for _ in row] for row in head_modes]


def _masks(modes, windows, sinks, tokens, device):
    """For each KV head, `[tokens, tokens]`: the rule spelled out apart from the product's."""
    i = torch.arange(tokens, device=device)[:, None]
    j = i.T
    local = [(j <= i) & ((i - j < window) | (j < sinks)) for window in windows]
    return torch.stack([j <= i if mode == "GLOBAL" else mask for mode, mask in zip(modes, local, strict=True)])


def head_windows(config, layer):
    windows = config.head_windows[layer] if config.head_windows else [None] * len(config.head_modes[layer])
    return [window or config.local_window for window in windows]


def head_masks(config, layer, tokens, device=None):
    return _masks(config.head_modes[layer], head_windows(config, layer), config.sink_tokens, tokens, device)


def masked_attention(query, keys, values, modes, window, sinks):
    """Full attention under a mask. `window` is one for all heads, or a list."""
    group, windows = query.shape[1] // keys.shape[1], window if isinstance(window, list) else [window] * len(modes)
    mask = _masks(modes, windows, sinks, query.shape[2], query.device).repeat_interleave(group, 0)
    keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
    scores = (query @ keys.mT * query.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ values


@contextmanager
def oracle_attention(model):
    """Replace every attention output by the oracle's. For unpadded input without a cache."""
    config = model.config

    def replace(router, args, output):
        query, (keys, values) = args[:2]
        modes, windows = config.head_modes[router.layer_idx], head_windows(config, router.layer_idx)
        return masked_attention(query, keys, values, modes, windows, config.sink_tokens)

    hooks = [layer.self_attn.router.register_forward_hook(replace) for layer in model.model.layers]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def oracle_logits(model, ids):
    with oracle_attention(model):
        return model(ids, use_cache=False).logits


@torch.no_grad()
def chunked_logits(model, ids, sizes, mask=None, cache=None):
    """Logits from feeding `ids` in chunks of the given sizes, repeated as often as needed."""
    cache = model.new_cache() if cache is None else cache
    logits, start = [], cache.get_seq_length()
    while start < ids.shape[1]:
        end = start + sizes[len(logits) % len(sizes)]
        chunk_mask = None if mask is None else mask[:, :end]
        logits.append(model(ids[:, start:end], attention_mask=chunk_mask, cache=cache).logits)
        start = end
    return torch.cat(logits, dim=1)


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
