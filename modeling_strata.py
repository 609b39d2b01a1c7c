"""StrataModel and StrataForCausalLM."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn import functional as F
from transformers import CompileConfig, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.utils import can_return_tuple

from .attention_strata import HeadRouter
from .cache_strata import StaticStrataCache, StrataCache, StrataCacheLayer, check_cache
from .card_strata import CardMixin
from .configuration_strata import Compression, StrataConfig, check_threshold
from .errors_strata import StrataError
from .generation_strata import CACHE_KEY, StrataGenerationMixin, compiled_for_static_steps
from .graph_adapter_strata import GraphAdapter, Memories, admit
from .graph_strata import PredicateGraph
from .kernels_strata import LayerClasses, run_layers, run_linear
from .step_strata import Rotation, StaticStep, Step, Tally, at_least_float32, read_mask

_Model = TypeVar("_Model", bound="StrataPreTrainedModel")  # Python 3.10 has no `typing.Self`


class StrataRMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        normed = F.rms_norm(at_least_float32(hidden_states), hidden_states.shape[-1:], eps=self.eps)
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
            self.frequencies = frequencies = frequencies.to(positions.device)
        angles = positions[:, None, :, None].to(torch.promote_types(dtype, torch.float32)) * frequencies
        return (angles.cos() * self.scale).to(dtype), (angles.sin() * self.scale).to(dtype)


def _rotate(states: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    cos, sin = rotation
    first, second = states.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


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
            query, keys = _rotate(query, rotation), _rotate(keys, rotation)
        output = self.router(query, [keys, values], step, layer_cache)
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


_CLASSES = LayerClasses(StrataDecoderLayer, StrataAttention, StrataMLP, StrataRMSNorm)


def _refuse_unsupported(kwargs: dict[str, Any]) -> None:
    """Like stock models, ours pass over unknown keywords, but not those that would change the result."""
    if kwargs.get("output_attentions"):
        raise StrataError("output_attentions is not supported: fused attention never forms the weights.")
    if (token_types := kwargs.get("token_type_ids")) is not None and token_types.any():
        raise StrataError("token_type_ids other than 0 are not supported: the model has no segment embeddings.")


class StrataPreTrainedModel(CardMixin, PreTrainedModel):
    config: StrataConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["StrataDecoderLayer", "GraphAdapter"]
    _skip_keys_device_placement = ["cache", "past_key_values", "layer_cache", "step", "graph", "memories"]
    _supports_sdpa = True
    _supports_flex_attn = True

    def set_head_modes(self: _Model, head_modes: Sequence[Sequence[str]] | None) -> _Model:
        """Run the same weights under another plan. None makes every head global."""
        self.config.head_modes = self.config.resolve_modes(head_modes)
        return self

    @contextmanager
    def using_head_modes(self: _Model, head_modes: Sequence[Sequence[str]] | None) -> Iterator[_Model]:
        """`set_head_modes` for the length of a `with` block."""
        before = self.config.head_modes
        try:
            yield self.set_head_modes(head_modes)
        finally:
            self.config.head_modes = before

    def set_compression(
        self: _Model,
        key_bits: int | None = None,
        value_bits: int | None = None,
        exact_window: int | None = None,
        sparse_v_threshold: float = 0.0,
    ) -> _Model:
        """Set these four fields of the config. With no argument, the low-bit cache and sparse V are both off."""
        self.config.compress(Compression(key_bits, value_bits, exact_window, sparse_v_threshold))
        return self

    @contextmanager
    def using_compression(self: _Model, *settings: Any, **named: Any) -> Iterator[_Model]:
        """`set_compression` for the length of a `with` block."""
        before = self.config.compression
        try:
            yield self.set_compression(*settings, **named)
        finally:
            self.config.compress(before)

    @contextmanager
    def counting_sparse_v(self) -> Iterator[Tally]:
        """Count what sparse V leaves out in a `with` block. It waits for the device, so do not compile then."""
        decoder: Any = self.base_model
        before, decoder.tally = decoder.tally, Tally()
        try:
            yield decoder.tally
        finally:
            decoder.tally = before

    @contextmanager
    def using_plain_torch(self: _Model) -> Iterator[_Model]:
        """Keep this model off the CPU kernels for the length of a `with` block."""
        decoder: Any = self.base_model
        before, decoder.uses_kernels = decoder.uses_kernels, False
        try:
            yield self
        finally:
            decoder.uses_kernels = before

    def new_cache(self, max_cache_len: int | None = None, fixed: bool = False) -> StrataCache:
        """An empty cache for the current plan. With a `fixed` one, a decoding step can be compiled whole."""
        return (StaticStrataCache if fixed else StrataCache)(self.config, max_cache_len)

    @staticmethod
    def anchor_graph(graph: Any, text: str, tokenizer: Any, **options: Any) -> PredicateGraph:
        """`graph`, in any of its forms, with its character spans turned into tokens of `tokenizer(text, **options)`."""
        return PredicateGraph.of(graph).anchored(text, tokenizer, **options)


class StrataModel(StrataPreTrainedModel):
    """The decoder, up to its final hidden states."""

    def __init__(self, config: StrataConfig) -> None:
        config.check()
        super().__init__(config)
        learned = config.position_embedding == "learned"
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size) if learned else None
        self.rotary = None if learned else RotaryPositions(config)
        self.dropout = nn.Dropout(config.embedding_dropout)
        self.layers = nn.ModuleList(StrataDecoderLayer(config, i) for i in range(config.num_hidden_layers))
        self.graph_adapter = GraphAdapter(config) if config.programs else None
        self.norm = make_norm(config, config.hidden_size)
        self.gradient_checkpointing = False
        self.uses_kernels = True
        self.tally: Tally | None = None
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: StrataCache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        past_key_values: StrataCache | None = None,
        draft_tokens: int | None = None,
        graph: Any = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Padding may stand anywhere in a row, and by default positions count real tokens only.

        `past_key_values` is another name for `cache`. `draft_tokens` tells a recording cache how many of the last
        tokens may be taken back. `graph` has one PredicateGraph, or its JSON form, for each row. A cache keeps it,
        and a later call's graph adds to it.
        """
        _refuse_unsupported(kwargs)
        if (input_ids is None) == (inputs_embeds is None):
            raise StrataError("Pass exactly one of input_ids and inputs_embeds.")
        if cache is not None and past_key_values is not None:
            raise StrataError("`cache` and `past_key_values` name the same argument. Pass one of them.")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if inputs_embeds is None:
            inputs_embeds = self.embed_tokens(input_ids)
        passed = past_key_values if cache is None else cache
        cache = self._choose_cache(passed, use_cache)
        step = self._make_step(inputs_embeds, attention_mask, cache, has_graph=graph is not None)
        memories: Memories = ()
        if isinstance(step, Step):
            lengths = step.ends if passed is None else None  # with the caller's cache, more text may follow
            memories = admit(graph, () if cache is None else cache.graphs, self.config, step.starts, lengths)
        if memories and (self.graph_adapter is None or self.graph_adapter.programs != self.config.programs):
            raise StrataError("graph_programs has changed since this model and its adapter were built. Set it back.")

        embeds = hidden_states = step.pack(inputs_embeds)
        positions = step.positions(position_ids, None if self.rotary else self.config.max_position_embeddings)
        rotation = self.rotary(positions, hidden_states.dtype) if self.rotary else None
        if self.embed_positions is not None:
            hidden_states = hidden_states + self.embed_positions(positions).to(hidden_states.device)
        hidden_states = self.dropout(hidden_states)

        if cache is not None and isinstance(step, Step):
            cache.begin(step, draft_tokens)
        layer_inputs: list[torch.Tensor] = []
        on_input = layer_inputs.append if output_hidden_states else None
        hidden_states = self._run_layers(hidden_states, step, rotation, cache, on_input)
        if self.tally is not None and isinstance(step, Step):
            tokens = sum(step.ends) - sum(step.starts)
            self.tally.queries += tokens * self.config.num_attention_heads * len(self.layers)
        if memories and self.graph_adapter is not None:
            hidden_states, memories = self.graph_adapter(hidden_states, embeds, step=step, memories=memories)
        if isinstance(step, StaticStep):
            cast(StaticStrataCache, cache).commit_static(step)
        elif cache is not None:
            cache.commit(step, memories)

        hidden_states = step.unpack(self.norm(hidden_states))
        outputs: dict[str, Any] = {
            "last_hidden_state": hidden_states,
            CACHE_KEY: cache,
            "hidden_states": (*map(step.unpack, layer_inputs), hidden_states) if output_hidden_states else None,
        }
        return BaseModelOutputWithPast(**outputs)

    def _run_layers(
        self,
        hidden_states: torch.Tensor,
        step: Step | StaticStep,
        rotation: Rotation | None,
        cache: StrataCache | None,
        on_input: Callable[[torch.Tensor], None] | None,
    ) -> torch.Tensor:
        if self.uses_kernels and isinstance(step, Step) and not (step.flex and step.is_first):
            output = run_layers(self.layers, _CLASSES, self.config, hidden_states, step, rotation, cache, on_input)
            if output is not None:
                return output
        for layer_idx, layer in enumerate(self.layers):
            if on_input is not None:
                on_input(hidden_states)
            layer_cache = None if cache is None else cache.layers[layer_idx]
            hidden_states = layer(hidden_states, step=step, rotation=rotation, layer_cache=layer_cache)
        return hidden_states

    def _choose_cache(self, cache: StrataCache | None, use_cache: bool | None) -> StrataCache | None:
        recomputes = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None:
            wanted = self.config.use_cache if use_cache is None else use_cache
            return self.new_cache() if wanted and not recomputes else None
        if recomputes:
            raise StrataError("Gradient checkpointing runs each layer twice, so it cannot write a cache. Pass none.")
        check_cache(cache, self.config)
        return cache

    def _make_step(
        self, embeds: torch.Tensor, attention_mask: torch.Tensor | None, cache: StrataCache | None, has_graph: bool
    ) -> Step | StaticStep:
        if embeds.ndim != 3 or not embeds.numel():
            raise StrataError(
                f"The input must be [batch, tokens] with at least one token; got {tuple(embeds.shape[:-1])}."
            )
        batch, width, _ = embeds.shape
        check_threshold(threshold := self.config.sparse_v_threshold)
        if cache is not None and not has_graph and self.tally is None and cache.takes_static_step(width):
            return StaticStep(
                cache.layout, *cast(StaticStrataCache, cache).next_column(batch, attention_mask), threshold
            )
        seen = 0 if cache is None else cache.get_seq_length()
        mask = read_mask(attention_mask, batch, seen, width)
        real = None if mask is None or mask[:, seen:].all() else mask[:, seen:].clone()
        flex = self.config._attn_implementation == "flex_attention"
        layout, starts = (
            (self.config.layout, (0,) * batch) if cache is None else (cache.layout, cache.starts(batch, mask))
        )
        flex = flex and layout.quantization is None and not threshold
        return Step(layout, starts, width, real, embeds.device, flex, threshold, self.tally)


class StrataForCausalLM(StrataPreTrainedModel, StrataGenerationMixin):
    """The decoder with its language-model head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: StrataConfig) -> None:
        super().__init__(config)
        self.model = StrataModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_compiled_call(self, compile_config: CompileConfig | None) -> Callable[..., Any]:
        """For `generate`, which would also send prompts and drafts through the compiled call."""
        return compiled_for_static_steps(self, super().get_compiled_call(compile_config))

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: StrataCache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | torch.Tensor = 0,
        output_hidden_states: bool | None = None,
        past_key_values: StrataCache | None = None,
        graph: Any = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`logits_to_keep` counts the last columns to score (0 is all), or lists them in a 1D tensor."""
        if isinstance(logits_to_keep, int):
            # Only a token whose logits the caller sees can be a draft that it rejects.
            columns: slice | torch.Tensor = slice(-logits_to_keep, None)
            kwargs.setdefault("draft_tokens", logits_to_keep or None)
        elif logits_to_keep.ndim == 1:
            columns = logits_to_keep
        else:
            raise StrataError("logits_to_keep must be a count or a 1D tensor of columns.")
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            past_key_values=past_key_values,
            graph=graph,
            return_dict=True,
            **kwargs,
        )
        states = outputs.last_hidden_state[:, columns]
        logits = run_linear(self.lm_head, states) if self.model.uses_kernels else self.lm_head(states)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_KEY: outputs.get(CACHE_KEY)}
        )


StrataModel.register_for_auto_class("AutoModel")
StrataForCausalLM.register_for_auto_class("AutoModelForCausalLM")
