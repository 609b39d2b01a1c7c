"""Strata's own decoder, from vLLM's parallel layers. No stock class has all its forms: none has the release's."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.activations import ACT2FN
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from strata.configuration_strata import StrataConfig
from strata.decoder_strata import RotaryPositions
from strata.serving.attention import PagedAttention, Scoring, SlabLayers

_QKV = {f".{name}_proj": (".qkv_proj", name) for name in "qkv"}
_GATE_UP = {".gate_proj": (".gate_up_proj", 0), ".up_proj": (".gate_up_proj", 1)}


class _LayerNorm(nn.LayerNorm):
    """With the signature of vLLM's RMSNorm, which can add the residual first."""

    def forward(self, states: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None:
            return super().forward(states)
        return super().forward(residual := states + residual), residual


def _norm(config: StrataConfig, size: int) -> nn.Module:
    return (RMSNorm if config.norm_type == "rms" else _LayerNorm)(size, eps=config.norm_eps)


class _Rotary(RotaryEmbedding):
    """vLLM's rotation with the model's own angles, since the two libraries read YaRN's settings differently."""

    def __init__(self, config: StrataConfig, context: int) -> None:
        size, dtype = config.head_size, torch.get_default_dtype()
        super().__init__(size, size, context, 0.0, is_neox_style=True, dtype=dtype, init_cache=False)
        cos, sin = RotaryPositions(config)(torch.arange(context)[None], dtype)
        self.register_buffer("cos_sin_cache", torch.cat([cos, sin], dim=-1)[0, 0], persistent=False)
        self.cos_sin_cache_bf16 = None


class _MLP(nn.Module):
    def __init__(self, config: StrataConfig, prefix: str, **linear: Any) -> None:
        super().__init__()
        hidden, inner, linear = config.hidden_size, config.intermediate_size, linear | {"bias": config.mlp_bias}
        self.is_gated, self.is_fused = config.gated_mlp, config.gated_mlp and config.hidden_act == "silu"
        if self.is_gated:
            self.gate_up_proj = MergedColumnParallelLinear(
                hidden, [inner] * 2, prefix=f"{prefix}.gate_up_proj", **linear
            )
        else:
            self.up_proj = ColumnParallelLinear(hidden, inner, prefix=f"{prefix}.up_proj", **linear)
        self.down_proj = RowParallelLinear(inner, hidden, prefix=f"{prefix}.down_proj", **linear)
        name = "gelu_pytorch_tanh" if config.hidden_act == "gelu_new" else config.hidden_act
        self.act_fn = SiluAndMul() if self.is_fused else ACT2FN[name]

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        inner = self.gate_up_proj(states) if self.is_gated else self.up_proj(states)
        if self.is_gated and not self.is_fused:
            gate, up = inner.chunk(2, dim=-1)
            return self.down_proj(self.act_fn(gate) * up)
        return self.down_proj(self.act_fn(inner))


class _SelfAttention(nn.Module):
    def __init__(self, config: StrataConfig, slabs: SlabLayers, layer: int, prefix: str, **linear: Any) -> None:
        super().__init__()
        hidden, heads, self.head_size = config.hidden_size, config.num_attention_heads, config.head_size
        self.qkv_proj = QKVParallelLinear(
            hidden, self.head_size, heads, config.kv_heads, config.qkv_bias, prefix=f"{prefix}.qkv_proj", **linear
        )
        self.o_proj = RowParallelLinear(
            heads * self.head_size, hidden, config.output_bias, prefix=f"{prefix}.o_proj", **linear
        )
        self.q_norm = _norm(config, self.head_size) if config.qk_norm else None
        self.k_norm = _norm(config, self.head_size) if config.qk_norm else None
        own_heads, own_kv_heads = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads  # this rank's
        self.sizes = [count * self.head_size for count in (own_heads, own_kv_heads, own_kv_heads)]
        self.attn = PagedAttention(slabs, layer, own_heads // own_kv_heads, Scoring(self.head_size**-0.5))

    def forward(self, states: torch.Tensor, positions: torch.Tensor, rotary: _Rotary | None) -> torch.Tensor:
        query, keys, values = self.qkv_proj(states).split(self.sizes, dim=-1)
        if self.q_norm is not None and self.k_norm is not None:
            query = self.q_norm(query.unflatten(-1, (-1, self.head_size))).flatten(1)
            keys = self.k_norm(keys.unflatten(-1, (-1, self.head_size))).flatten(1)
        if rotary is not None:
            query, keys = rotary(positions, query, keys)
        return self.o_proj(self.attn(query, keys, values))


class _Layer(nn.Module):
    def __init__(self, config: StrataConfig, slabs: SlabLayers, layer: int, **linear: Any) -> None:
        super().__init__()
        self.input_layernorm = _norm(config, config.hidden_size)
        self.self_attn = _SelfAttention(config, slabs, layer, f"model.layers.{layer}.self_attn", **linear)
        self.post_attention_layernorm = _norm(config, config.hidden_size)
        self.mlp = _MLP(config, f"model.layers.{layer}.mlp", **linear)

    def forward(
        self, states: torch.Tensor, residual: torch.Tensor | None, positions: torch.Tensor, rotary: _Rotary | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each norm adds the last block's output to the residual, in one kernel."""
        if residual is None:
            states, residual = self.input_layernorm(states), states
        else:
            states, residual = self.input_layernorm(states, residual)
        states, total = self.post_attention_layernorm(self.self_attn(states, positions, rotary), residual)
        return self.mlp(states), total


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0})
class _Decoder(nn.Module):
    def __init__(self, *, vllm_config: Any, prefix: str, slabs: SlabLayers) -> None:
        super().__init__()
        config, context = vllm_config.model_config.hf_config, vllm_config.model_config.max_model_len
        linear = {"quant_config": vllm_config.quant_config, "return_bias": False}
        is_learned, hidden = config.position_embedding == "learned", config.hidden_size
        self.embed_tokens = VocabParallelEmbedding(config.vocab_size, hidden, prefix=f"{prefix}.embed_tokens")
        self.embed_positions = nn.Embedding(config.max_position_embeddings, hidden) if is_learned else None
        self.rotary = None if is_learned else _Rotary(config, context)
        self.layers = nn.ModuleList(_Layer(config, slabs, layer, **linear) for layer in range(config.num_hidden_layers))
        self.norm = _norm(config, hidden)

    def forward(
        self, input_ids: torch.Tensor | None, positions: torch.Tensor, inputs_embeds: torch.Tensor | None
    ) -> torch.Tensor:
        states, residual = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds, None
        if self.embed_positions is not None:
            states = states + self.embed_positions(positions)
        for layer in self.layers:
            states, residual = layer(states, residual, positions, self.rotary)
        return self.norm(states, residual)[0]


class OwnDecoder(nn.Module):
    # For LoRA: an adapter's layers in each of the engine's joined ones, and the embeddings that it may change.
    supports_lora = True
    packed_modules_mapping: ClassVar = {
        "qkv_proj": ["q_proj", "k_proj", "v_proj"],
        "gate_up_proj": ["gate_proj", "up_proj"],
    }
    embedding_modules: ClassVar = {"embed_tokens": "input_embeddings", "lm_head": "output_embeddings"}

    def __init__(self, vllm_config: Any, slabs: SlabLayers) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self.model = _Decoder(vllm_config=vllm_config, prefix="model", slabs=slabs)
        self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size, prefix="lm_head")
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.model.embed_tokens)
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self._names = WeightsMapper(orig_to_new_stacked=_QKV | (_GATE_UP if config.gated_mlp else {}))

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self.model(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=self._names)
