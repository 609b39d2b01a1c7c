"""The way back: a stock transformers model that computes what a Strata model does with every head global."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from strata.configuration_strata import StrataConfig
from strata.convert.equivalence import check_logits, probe_logits
from strata.convert.families import FAMILIES, convert_config
from strata.modeling_strata import StrataForCausalLM

# What a family may fix, whatever it is told.
_ARCHITECTURE = (
    *("position_embedding", "norm_type", "gated_mlp", "qk_norm", "qkv_bias", "output_bias", "mlp_bias"),
    *("kv_heads", "head_size"),
)


def _stock_config(config: StrataConfig, model_type: str) -> PreTrainedConfig | None:
    settings = {theirs: getattr(config, ours) for ours, theirs in FAMILIES[model_type].fields.items()}
    try:
        stock = AutoConfig.for_model(model_type, **settings, sliding_window=None)
        back = convert_config(stock)
    except (ValueError, StrictDataclassError):  # the family cannot have these sizes
        return None
    return stock if all(getattr(back, name) == getattr(config, name) for name in _ARCHITECTURE) else None


def _stock_tensors(
    model_type: str, names: list[str], tensors: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """`convert_tensors` in reverse."""
    for name in names:
        rule, match = next((rule, m) for rule in FAMILIES[model_type].rules if (m := re.fullmatch(rule.pattern, name)))
        parts = [tensors[match.expand(target)] for target in rule.targets]
        yield name, torch.cat(parts).t().contiguous() if rule.transposed else parts[0]


def stock_twin(model: StrataForCausalLM, preferred: str) -> Any:
    """The twin, of the `preferred` family if that fits, and checked by its logits. None if no family fits."""
    for model_type in sorted(FAMILIES, key=lambda name: name != preferred):
        if (config := _stock_config(model.config, model_type)) is not None:
            break
    else:
        return None
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        names = list(kind(config).state_dict())
    tensors = dict(_stock_tensors(model_type, names, model.state_dict()))
    twin = kind.from_pretrained(None, config=config, state_dict=tensors, dtype=model.dtype).to(model.device)
    check_logits(model, probe_logits(twin))
    return twin
