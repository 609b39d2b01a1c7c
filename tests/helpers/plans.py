"""A model's dense scorer, and the bytes that the real stores take, which a plan's formula is held against."""

import torch

from strata.cache_strata import StrataCache
from strata.runtime.scoring import StrataScorer
from strata.stores_strata import Form, store_forms


def dense_scorer(model, weights=None):
    return StrataScorer(model, model.config.plan.dense(), weights)


def planned_bytes(config, tokens, dtype):
    """For one row of `tokens`: the bytes that its keys and values need, and those allocated for such a prompt."""
    cache, needed = StrataCache(config), 0
    for layer, shape in zip(cache.layers, config.attention_layers, strict=True):
        for part in layer.parts:
            exact = Form(1, len(part.group.heads), shape.head_dim, dtype, torch.device("meta"))  # takes no memory
            tiers = store_forms(cache.plan, part.group, tokens, exact)
            for store, (count, forms) in zip(part.stores, tiers, strict=True):
                needed += sum(state[:, :, :count].nbytes for state in store.reserve(count, forms))
    return needed, cache.nbytes
