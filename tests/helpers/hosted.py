"""Tiny stock models of families that are hosted, and their own eager attention under a plan's masks as the oracle."""

import random
import sys
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from strata import StrataForCausalLM

from helpers.tiny import VOCAB, head_masks, random_windows

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
FAMILIES = {
    "qwen2": {},
    "mistral": {"sliding_window": 7},
    "gpt_neox": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "gemma2": _SLIDING
    | {"head_dim": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 3},
    "gemma3_text": _SLIDING | {"head_dim": 8, "query_pre_attn_scalar": 20},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": _SLIDING["layer_types"] * 2,
        "sliding_window": 7,
        "num_kv_shared_layers": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 4,
    },
    "gpt_oss": _SLIDING
    | _EXPERTS
    | {"head_dim": 8, "num_local_experts": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "qwen3_moe": _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8},
    "mixtral": _EXPERTS | {"num_local_experts": 3},
    "olmo3": _SLIDING,
    "smollm3": {"no_rope_layer_interval": 2},
    "granite": {"attention_multiplier": 0.7, "logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def stock_of(family, dtype=torch.float32, seed=0, **overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, {}) | overrides)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=dtype).eval()


def with_random_plan(model, seed=0):
    """Where it can be, the first head of a layer is local, and at least one other is not."""
    rng = random.Random(seed)
    modes = [
        [
            "LOCAL" if can and (head == 0 or (head > 1 and rng.random() < 0.7)) else "GLOBAL"
            for head, can in enumerate(row)
        ]
        for row in model.config.localizable
    ]
    model.config.local_window, model.config.sink_tokens = 5, 2
    return model.set_head_modes(modes).set_head_windows(random_windows(modes, seed))


def hosted_model(family, dtype=torch.float32, seed=0, **overrides):
    return with_random_plan(StrataForCausalLM.host(stock_of(family, dtype, seed, **overrides)), seed)


def longrope(switch, short_factor=1.0):
    """Overrides for "phi3". With a `short_factor` of 9, its frequencies are the long ones at every length."""
    factors = {"short_factor": [short_factor] * 2, "long_factor": [9.0] * 2}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "attention_factor": 1.2, **factors}
    return {"rope_parameters": rope, "original_max_position_embeddings": switch}


@torch.no_grad()
def eager_logits(model, ids):
    """The stock model's, with the plan's masks added to its own in its own eager attention. For unpadded `ids`."""
    config, source = model.config, sys.modules[type(model.stock).__module__]
    eager = source.eager_attention_forward

    def masked(module, query, key, value, attention_mask, *args, **kwargs):
        shares = config.attention_layers[module.layer_idx].shares
        seen = head_masks(config, module.layer_idx if shares is None else shares, query.shape[2], query.device)
        seen = seen.repeat_interleave(query.shape[1] // len(seen), 0)
        bias = query.new_zeros(()) if attention_mask is None else attention_mask
        return eager(module, query, key, value, torch.where(seen[None], bias, -torch.inf), *args, **kwargs)

    with model.as_stock() as stock, mock.patch.object(source, "eager_attention_forward", masked):
        return stock(ids, use_cache=False).logits
