"""The model families that convert, each as a row of data."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedConfig

from strata.configuration_strata import StrataConfig
from strata.errors_strata import StrataError


@dataclass(frozen=True)
class Rule:
    """Where a source tensor goes. With several targets it is split evenly along its outputs."""

    pattern: str
    targets: tuple[str, ...]
    transposed: bool = False  # GPT-2 stores its matrices as [in, out]


@dataclass(frozen=True)
class Family:
    fields: Mapping[str, str]  # StrataConfig field -> the source's name for it
    constants: Mapping[str, Any]
    rules: tuple[Rule, ...] = (Rule(r"(.*)", (r"\1",)),)
    unsupported: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)  # feature -> does a config use it?


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _slides(config: Any) -> bool:
    """A window as long as the context hides nothing."""
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = config.sliding_window
    return window is not None and window < config.max_position_embeddings and "sliding_attention" in layers


_COMMON = _same(
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "tie_word_embeddings",
    "initializer_range",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)
_COMMON_UNSUPPORTED: dict[str, Callable[[Any], bool]] = {
    "quantization_config (quantized weights)": lambda c: getattr(c, "quantization_config", None) is not None,
    "auto_map (its own model code)": lambda c: "AutoModelForCausalLM" in (getattr(c, "auto_map", None) or {}),
    "is_causal=False": lambda c: getattr(c, "is_causal", True) is False,
    "per_layer_config (layers of different shapes)": lambda c: bool(getattr(c, "is_heterogeneous", False)),
}
_ROTARY = _COMMON | {"norm_eps": "rms_norm_eps"}
_ROTARY |= _same(
    "intermediate_size", "num_key_value_heads", "head_dim", "hidden_act", "rope_parameters", "attention_dropout"
)
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
_SLIDING = {"sliding_window (its heads are already local, with a window of their own)": _slides}
_LAYER = r"transformer\.h\.(\d+)\."

FAMILIES = {
    "gpt2": Family(
        fields=_COMMON
        | {
            "intermediate_size": "n_inner",
            "hidden_act": "activation_function",
            "norm_eps": "layer_norm_epsilon",
            "attention_dropout": "attn_pdrop",
            "embedding_dropout": "embd_pdrop",
            "residual_dropout": "resid_pdrop",
        },
        constants={"norm_type": "layer", "gated_mlp": False, "qkv_bias": True, "output_bias": True, "mlp_bias": True},
        rules=(
            Rule(r"transformer\.wte\.weight", ("model.embed_tokens.weight",)),
            Rule(r"transformer\.wpe\.weight", ("model.embed_positions.weight",)),
            Rule(r"transformer\.ln_f\.(\w+)", (r"model.norm.\1",)),
            Rule(r"lm_head\.weight", ("lm_head.weight",)),
            Rule(_LAYER + r"ln_1\.(\w+)", (r"model.layers.\1.input_layernorm.\2",)),
            Rule(_LAYER + r"ln_2\.(\w+)", (r"model.layers.\1.post_attention_layernorm.\2",)),
            Rule(
                _LAYER + r"attn\.c_attn\.(\w+)", tuple(rf"model.layers.\1.self_attn.{x}_proj.\2" for x in "qkv"), True
            ),
            Rule(_LAYER + r"attn\.c_proj\.(\w+)", (r"model.layers.\1.self_attn.o_proj.\2",), True),
            Rule(_LAYER + r"mlp\.c_fc\.(\w+)", (r"model.layers.\1.mlp.up_proj.\2",), True),
            Rule(_LAYER + r"mlp\.c_proj\.(\w+)", (r"model.layers.\1.mlp.down_proj.\2",), True),
        ),
        unsupported={
            "add_cross_attention": lambda c: c.add_cross_attention,
            "scale_attn_by_inverse_layer_idx": lambda c: c.scale_attn_by_inverse_layer_idx,
            "scale_attn_weights=False": lambda c: not c.scale_attn_weights,
        },
    ),
    "llama": Family(_ROTARY | _ATTENTION_BIAS | _same("mlp_bias"), {"position_embedding": "rotary"}),
    "mistral": Family(_ROTARY, {"position_embedding": "rotary"}, unsupported=_SLIDING),
    "qwen2": Family(_ROTARY, {"position_embedding": "rotary", "qkv_bias": True}, unsupported=_SLIDING),
    "qwen3": Family(_ROTARY | _ATTENTION_BIAS, {"position_embedding": "rotary", "qk_norm": True}, unsupported=_SLIDING),
}


def convert_config(source: PreTrainedConfig) -> StrataConfig:
    """The all-global StrataConfig that computes what `source` does, or an error naming what it cannot."""
    family = FAMILIES[source.model_type]
    if used := [name for name, uses in {**_COMMON_UNSUPPORTED, **family.unsupported}.items() if uses(source)]:
        raise StrataError(f"Strata cannot reproduce {' and '.join(used)}. Use a checkpoint without it.")
    settings: dict[str, Any] = {"intermediate_size": 4 * source.hidden_size}  # what GPT-2 means by no `n_inner`
    for ours, theirs in family.fields.items():
        if (value := getattr(source, theirs, None)) is not None:
            settings[ours] = value
    return StrataConfig(**settings, **family.constants)


def convert_tensors(model_type: str, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors under Strata's names, in the source's head order. Those that keep their form are not copied."""
    for name, tensor in tensors.items():
        for rule in FAMILIES[model_type].rules:
            if match := re.fullmatch(rule.pattern, name):
                break
        else:
            raise StrataError(f"The tensor {name} {tuple(tensor.shape)} has no place in a Strata model.")
        if not rule.transposed:
            yield match.expand(rule.targets[0]), tensor
            continue
        for target, part in zip(rule.targets, tensor.t().chunk(len(rule.targets)), strict=True):
            yield match.expand(target), part.clone(memory_format=torch.contiguous_format)
