"""What vLLM loads at every start, whatever the model. The rest is imported only for a Strata model."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import vllm
from torch import nn

from strata.serving.limits import check_tensor, check_vllm_version, is_tested_vllm

ARCHITECTURE = "StrataForCausalLM"
_GPT_OSS = "gpt_oss"  # the engine takes its chat format and its MXFP4 experts by the outer config's model_type
_CALIBRATION_TENSOR = re.compile(r"\d+\.(frequencies|(key|value)_(means|bases))")


def _served(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in weights:
        check_tensor(name)
        # The engine reads every file of tensors in a folder. Without a graph, an adapter has no effect.
        if not _CALIBRATION_TENSOR.fullmatch(name) and "graph_adapter" not in name.split("."):
            yield name, tensor


class StrataForCausalLM(nn.Module):
    """Either backbone, and the slabs that hold its cache."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        check_vllm_version(vllm.__version__)  # before any of its internals is imported
        from strata.serving.adapters import take_adapters
        from strata.serving.attention import SlabLayers
        from strata.serving.decoder import OwnDecoder
        from strata.serving.hosted import build_hosted
        from strata.serving.settings import check_settings, log_cache

        check_settings(vllm_config)  # again, now that the engine has settled them all
        self.slabs = SlabLayers(vllm_config)
        log_cache(self.slabs.plan, self.slabs.layout, self.slabs.sizing)
        build = build_hosted if vllm_config.model_config.hf_config.is_hosted else OwnDecoder
        self.backbone: Any = build(vllm_config, self.slabs)
        if vllm_config.lora_config:
            take_adapters(self, vllm_config.model_config.hf_config)

    @property
    def lora_manager(self) -> Any:
        return self._lora_manager

    @lora_manager.setter
    def lora_manager(self, manager: Any) -> None:
        """The engine sets it once it has given the layers their slots for adapters."""
        from strata.serving.adapters import add_empty_slot

        self._lora_manager = manager
        if manager is not None:
            add_empty_slot(list(manager.modules.values()))

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.backbone.embed_input_ids(input_ids)

    def forward(self, input_ids: torch.Tensor | None, positions: torch.Tensor, **inputs: Any) -> torch.Tensor:
        return self.backbone(input_ids=input_ids, positions=positions, **inputs)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.backbone.compute_logits(hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str] | None:
        loaded = self.backbone.load_weights(_served(weights))
        return None if loaded is None else {f"backbone.{name}" for name in loaded}

    def process_weights_after_loading(self) -> None:
        """The engine calls this hook only on the outermost model."""
        if hasattr(self.backbone, "process_weights_after_loading"):
            self.backbone.process_weights_after_loading()


class _Hooks:
    """The engine calls these while it makes the config of a Strata model."""

    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        check_vllm_version(vllm.__version__)
        if model_config.hf_config.is_hosted:
            from strata.serving.hosted import source_model_config

            # The engine sets up its process groups for experts by this count.
            source = source_model_config(model_config)
            model_config.model_arch_config.num_experts = source.model_arch_config.num_experts
            if source.hf_config.model_type == _GPT_OSS:
                model_config.hf_config.model_type = _GPT_OSS
            if model_config.original_max_model_len in (None, -1):
                # With a longer one than the source's default, LongRoPE would take its long factors for every prompt.
                model_config.max_model_len = min(model_config.max_model_len, source.get_and_verify_max_len(None))

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        from strata.serving.settings import configure

        configure(vllm_config)
        if vllm_config.model_config.hf_config.model_type == _GPT_OSS:
            from vllm.model_executor.models.config import GptOssForCausalLMConfig

            GptOssForCausalLMConfig.verify_and_update_config(vllm_config)


def register() -> None:
    """On an unknown version it uses only the public registry, so that the model can refuse that version by name."""
    vllm.ModelRegistry.register_model(ARCHITECTURE, StrataForCausalLM)
    if is_tested_vllm(vllm.__version__):
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP

        MODELS_CONFIG_MAP[ARCHITECTURE] = _Hooks
