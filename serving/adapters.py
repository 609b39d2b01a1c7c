"""LoRA: what the engine asks of the outermost model, answered from the backbone."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.utils import WeightsMapper

from strata.errors_strata import StrataError


def take_adapters(model: Any, config: Any) -> None:
    """An adapter names its layers as the backbone does."""
    backbone: Any = model.backbone
    if not getattr(backbone, "supports_lora", False):
        raise StrataError(
            f"vLLM's {type(backbone).__name__} takes no LoRA adapter. Merge the adapter into the weights, and start "
            "without --enable-lora."
        )
    for name in SupportsLoRA.__annotations__:
        setattr(model, name, getattr(backbone, name, getattr(SupportsLoRA, name, None)))
    renaming = getattr(backbone, "hf_to_vllm_mapper", WeightsMapper())
    model.hf_to_vllm_mapper = renaming | WeightsMapper(orig_to_new_prefix={"": "backbone."})
    model.config = getattr(backbone, "config", config)


def _with_empty_slot(stacked: torch.Tensor) -> torch.Tensor:
    return torch.cat([stacked, torch.zeros_like(stacked[:1])]) if stacked.is_cpu else stacked


def add_empty_slot(layers: list[nn.Module]) -> None:
    """A request with no adapter has the slot -1. vLLM's CPU operators take that for the last, and apply its adapter."""
    for layer in layers:
        stacked: Any = layer.lora_b_stacked
        padded: Any = tuple(map(_with_empty_slot, stacked)) if isinstance(stacked, tuple) else _with_empty_slot(stacked)
        layer.lora_b_stacked = padded
