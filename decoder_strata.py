"""Strata's own decoder, in modeling_llama's order: norm, rotary positions, MLP, attention, layer and backbone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .attention_strata import HeadRouter
from .backbone_strata import Backbone, Inputs, Pass
from .backend_strata import Request, cpu_backends_for
from .cache_strata import StrataCacheLayer
from .configuration_strata import StrataConfig
from .graph_adapter_strata import GraphAdapter
from .step_strata import Rotation, StaticStep, Step, is_captured


class StrataRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        normed = F.rms_norm(hidden_states, hidden_states.shape[-1:], eps=self.eps)  # it computes in float32 at least
        return self.weight * normed.to(hidden_states.dtype)


def make_norm(config: StrataConfig, size: int) -> nn.Module:
    return StrataRMSNorm(size, config.norm_eps) if config.norm_type == "rms" else nn.LayerNorm(size, config.norm_eps)


class RotaryPositions:
    """Rotary angles. The frequencies are no buffer: loading leaves those unset, and `.to(bfloat16)` rounds them."""

    def __init__(self, config: StrataConfig) -> None:
        rope = config.rope_parameters or {}
        with torch.device("cpu"):  # `from_pretrained` builds the model on the meta device
            if rope["rope_type"] == "default":
                exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
                self.frequencies, self.scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
            else:
                self.frequencies, self.scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)

    def __call__(self, positions: torch.Tensor, dtype: torch.dtype) -> Rotation:
        if (frequencies := self.frequencies).device != positions.device:
            frequencies = frequencies.to(positions.device)
            if not is_captured() and not frequencies.is_meta:
                self.frequencies = frequencies
        angles = positions[:, None, :, None].to(torch.promote_types(dtype, torch.float32)) * frequencies
        return (angles.cos() * self.scale).to(dtype), (angles.sin() * self.scale).to(dtype)


def _for_whole_heads(rotation: Rotation) -> Rotation:
    """With the sines' signs. Under autocast, a CPU's `cat` would refuse float16."""
    cos, sin = (half.tile(2) for half in rotation)
    sin[..., : rotation[1].shape[-1]].neg_()
    return cos, sin


def _rotate(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    return states * cos + states.roll(states.shape[-1] // 2, -1) * sin


class StrataMLP(nn.Module):
    def __init__(self, config: StrataConfig) -> None:
        super().__init__()
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.gate_proj = nn.Linear(hidden, inner, bias) if config.gated_mlp else None
        self.up_proj = nn.Linear(hidden, inner, bias)
        self.down_proj = nn.Linear(inner, hidden, bias)
        # GPT-2's "gelu_new" is the same function as torch's fused one, spelled out in several slow steps.
        self.act_fn = ACT2FN["gelu_pytorch_tanh" if config.hidden_act == "gelu_new" else config.hidden_act]

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        up = self.up_proj(hidden_states)
        inner = self.act_fn(up) if self.gate_proj is None else self.act_fn(self.gate_proj(hidden_states)) * up
        return self.down_proj(inner)


class StrataAttention(nn.Module):
    def __init__(self, config: StrataConfig, layer_idx: int) -> None:
        super().__init__()
        self.head_dim = config.head_size
        query_size, kv_size = config.num_attention_heads * self.head_dim, config.kv_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_size, config.qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, kv_size, config.qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, kv_size, config.qkv_bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, config.output_bias)
        self.q_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        self.k_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        self.router = HeadRouter(layer_idx, config.attention_dropout)

    def forward(
        self,
        hidden_states: torch.Tensor,
        step: Step | StaticStep,
        rotation: Rotation | None,
        layer_cache: StrataCacheLayer | None,
    ) -> torch.Tensor:
        query, keys, values = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )  # [batch, heads or kv_heads, tokens, head_dim]
        if self.q_norm is not None and self.k_norm is not None:
            query, keys = self.q_norm(query), self.k_norm(keys)
        if rotation is not None:
            query, keys = _rotate(query, *rotation), _rotate(keys, *rotation)
        output = self.router(query, [keys, values], step, layer_cache, None)
        return self.o_proj(output.transpose(1, 2).flatten(2))


class StrataDecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: StrataConfig, layer_idx: int) -> None:
        super().__init__()
        self.input_layernorm = make_norm(config, config.hidden_size)
        self.self_attn = StrataAttention(config, layer_idx)
        self.post_attention_layernorm = make_norm(config, config.hidden_size)
        self.mlp = StrataMLP(config)
        self.dropout = nn.Dropout(config.residual_dropout)

    def forward(
        self,
        hidden_states: torch.Tensor,
        step: Step | StaticStep,
        rotation: Rotation | None,
        layer_cache: StrataCacheLayer | None,
    ) -> torch.Tensor:
        attended = self.self_attn(self.input_layernorm(hidden_states), step, rotation, layer_cache)
        hidden_states = hidden_states + self.dropout(attended)
        return hidden_states + self.dropout(self.mlp(self.post_attention_layernorm(hidden_states)))


LAYER_CLASSES = (StrataDecoderLayer, StrataAttention, HeadRouter, StrataMLP, StrataRMSNorm)


def add_native_modules(decoder: Any, config: StrataConfig) -> None:
    """They belong to the decoder itself, so that their tensors have Llama's names."""
    is_learned = config.position_embedding == "learned"
    decoder.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.padding_idx)
    decoder.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size) if is_learned else None
    decoder.rotary = None if is_learned else RotaryPositions(config)
    decoder.dropout = nn.Dropout(config.embedding_dropout)
    decoder.layers = nn.ModuleList(StrataDecoderLayer(config, index) for index in range(config.num_hidden_layers))
    decoder.graph_adapter = GraphAdapter(config) if config.programs else None
    decoder.norm = make_norm(config, config.hidden_size)
    decoder.gradient_checkpointing = False


class NativeBackbone(Backbone):
    """Runs the modules of `add_native_modules`."""

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.decoder.layers)

    @property
    def routers(self) -> Sequence[HeadRouter | None]:
        return [layer.self_attn.router for layer in self.decoder.layers]

    @property
    def norm(self) -> nn.Module | None:
        return self.decoder.norm

    def rotary_frequencies(self) -> list[torch.Tensor]:
        return [self.decoder.rotary.frequencies] if self.decoder.rotary else []

    def embed(self, input_ids: torch.Tensor) -> Inputs:
        return Inputs.of_embeds(self.decoder.embed_tokens(input_ids), input_ids)

    def run(self, call: Pass) -> tuple[torch.Tensor, torch.Tensor]:
        decoder, cache, states = self.decoder, call.cache, call.inputs.states
        rotation = decoder.rotary(call.positions, states.dtype) if decoder.rotary else None
        if decoder.embed_positions is not None:
            states = states + decoder.embed_positions(call.positions).to(states.device)
        states = decoder.dropout(states)

        request = Request(decoder, call.step, cache, states, states.dtype, rotation)
        step, products = decoder.dispatcher.choose(request, call.backend)
        if (output := step.backend.run_layers(call.on_input)) is not None:
            return output, output
        rotation = rotation and _for_whole_heads(rotation)
        with products:
            for index, layer in enumerate(decoder.layers):
                if call.on_input is not None:
                    call.on_input(states)
                layer_cache = None if cache is None else cache.layers[index]
                states = layer(states, step=step, rotation=rotation, layer_cache=layer_cache)
        return states, states

    def final_norm(self, states: torch.Tensor) -> torch.Tensor:
        kernels = cpu_backends_for(self.decoder, states.device, states.dtype)
        return self.decoder.norm(states) if isinstance(kernels, str) else kernels.run_norm(self.decoder, states)

    def logits(self, model: Any, states: torch.Tensor) -> torch.Tensor:
        kernels = cpu_backends_for(self.decoder, states.device, states.dtype)
        if isinstance(kernels, str):
            return model.lm_head(states)
        return kernels.run_head(self.decoder, model.lm_head, states)
