"""The model as transformers knows it, on either backbone: its settings, its forward call and its LM head."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import nn
from transformers import CompileConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .attention_strata import HeadRouter
from .backbone_strata import Backbone, Inputs, Pass
from .backend_strata import (
    FLEX,
    TRITON,
    Backend,
    BackendReport,
    Dispatcher,
    triton_backends,
)
from .cache_strata import UNKNOWN_TOKEN, StaticStrataCache, StrataCache, check_cache, passed_cache
from .configuration_strata import StrataConfig
from .decoder_strata import LAYER_CLASSES, NativeBackbone, add_native_modules
from .errors_strata import StrataError
from .generation_strata import CACHE_KEY, StrataGenerationMixin, compiled_for_static_steps
from .graph_adapter_strata import GraphAdapter, Memories, admit
from .graph_strata import PredicateGraph
from .hosted_strata import HUB_KEYS, HostedBackbone, StockHost, adopt, build_stock, describe, load_stock, peek_config
from .plan_strata import Plan
from .quantization_strata import load_calibration
from .saving_strata import CardMixin
from .step_strata import (
    BOUNDARY_KEYS,
    CapturedStep,
    StaticStep,
    Step,
    Tally,
    check_inputs,
    is_captured,
)

_Model = TypeVar("_Model", bound="StrataPreTrainedModel")  # Python 3.10 has no `typing.Self`


def _setting(name: str, given: Any, config: StrataConfig, default: Any = None) -> Any:
    """As in stock models, an argument that is not given comes from the config."""
    return getattr(config, name, default) if given is None else given


def _refuse_unsupported(config: StrataConfig, kwargs: dict[str, Any]) -> None:
    """Like stock models, ours skip unknown keywords, but not those that a stock model would act on."""
    if _setting("output_attentions", kwargs.get("output_attentions"), config):
        raise StrataError("output_attentions is not supported: fused attention never forms the weights.")
    if _setting("is_causal", kwargs.get("is_causal"), config) is False:
        raise StrataError("is_causal=False is not supported: a head's window lies before the token.")
    if kwargs.get("debug_io"):
        raise StrataError("debug_io is not supported. Use transformers' `model_addition_debugger_context` instead.")
    if kwargs.get("encoder_hidden_states") is not None:
        raise StrataError("encoder_hidden_states is not supported: the model has no cross-attention.")
    if (token_types := kwargs.get("token_type_ids")) is not None:
        message = "token_type_ids other than 0 are not supported: the model has no segment embeddings."
        if torch.jit.is_tracing():
            raise StrataError("torch.jit.trace cannot check token_type_ids, which must be 0. Leave them out.")
        if torch.compiler.is_compiling() or is_captured():
            torch._assert_async(~token_types.bool().any(), message)
        elif token_types.any():
            raise StrataError(message)


def _read_inputs(backbone: Backbone, input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor | None) -> Inputs:
    if input_ids is not None and inputs_embeds is None:
        inputs = backbone.embed(input_ids)
    elif input_ids is None and inputs_embeds is not None:
        inputs = Inputs.of_embeds(inputs_embeds)
    else:
        raise StrataError("Pass exactly one of input_ids and inputs_embeds.")
    if inputs.states.ndim != 3 or not inputs.states.numel():
        shape = tuple(inputs.states.shape[:-1])
        raise StrataError(f"The input must be [batch, tokens] with at least one token; got {shape}.")
    return inputs


def _check_packable(needs_cache: bool, has_graph: bool) -> None:
    if needs_cache or has_graph:
        raise StrataError(
            "These are packed sequences, as position_ids that restart say, and a row has only one cache and "
            "one graph. Pass `use_cache=False` and no graph, or give each sequence its own row."
        )


class _HiddenStates:
    """Collects the states that `output_hidden_states` asks for: all, or those at some indices and None for the rest."""

    def __init__(self, asked: bool | int | Sequence[int], count: int, is_tied: bool) -> None:
        indices = range(count) if asked is True else [asked] if isinstance(asked, int) else asked
        self._kept, self.is_tied = {index % count for index in indices if -count <= index < count}, is_tied
        self._states: list[torch.Tensor | None] = []

    @classmethod
    def if_asked(cls, config: StrataConfig, given: Any, keywords: dict[str, Any]) -> "_HiddenStates | None":
        asked = _setting("output_hidden_states", given, config)
        if not asked:
            return None
        is_tied = _setting("tie_last_hidden_states", keywords.get("tie_last_hidden_states"), config) is not False
        return cls(asked, config.num_hidden_layers + 1, is_tied)

    def add(self, states: torch.Tensor) -> None:
        self._states.append(states if len(self._states) in self._kept else None)

    def finish(self, final: torch.Tensor, last: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        self.add(final if self.is_tied else last)
        return tuple(self._states)


@contextmanager
def _assigning(owner: object, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _restoring(config: StrataConfig, *names: str) -> Iterator[None]:
    before = {name: getattr(config, name) for name in names}
    try:
        yield
    finally:
        config.update(before)


class StrataPreTrainedModel(CardMixin, PreTrainedModel):
    config: StrataConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["StrataDecoderLayer", "GraphAdapter"]
    _skip_keys_device_placement = ["cache", "past_key_values", "layer_cache", "step", "graph", "memories", "plan"]
    _supports_sdpa = True
    _supports_flex_attn = True

    @property
    def strata_model(self) -> "StrataModel":
        """The decoder, whichever backbone it has."""
        raise NotImplementedError

    @property
    def stock(self) -> Any:
        """For a hosted backbone, the stock causal LM whose modules these are. None for our own decoder."""
        host = self.strata_model.stock_host
        return None if host is None else host.stock

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """A hosted backbone is loaded by its stock class, which knows its tensors' names and how to quantize them."""
        if (found := peek_config(pretrained_model_name_or_path, kwargs)) is None:
            loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
            model, *loading_info = loaded if isinstance(loaded, tuple) else (loaded,)
        else:
            stock, *loading_info = load_stock(pretrained_model_name_or_path, *found)
            model = cls(found[0], stock).eval()
        load_calibration(model.config, **{key: kwargs[key] for key in HUB_KEYS if key in kwargs})
        return (model, *loading_info) if loading_info else model

    @wraps(PreTrainedModel.save_pretrained)
    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        if (host := self.strata_model.stock_host) is not None:
            host.write_config(self.config)
        if getattr(getattr(self, "hf_quantizer", None), "pre_quantized", False):
            kwargs.setdefault("save_original_format", False)  # transformers cannot undo its reading of such weights
        super().save_pretrained(*args, **kwargs)

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        if requested_attention != TRITON:
            return super().get_correct_attn_implementation(requested_attention, is_init_check)
        triton_backends()
        return TRITON

    @classmethod
    def _can_set_attn_implementation(cls) -> bool:
        """An engine that finds this true puts its own attention in the layers, which would ignore the plan."""
        return False

    def set_attn_implementation(self, attn_implementation: str | dict, *args: Any, **kwargs: Any) -> None:
        """transformers' own would leave our config as it is, and reach into a hosted backbone's layers."""
        if attn_implementation in ("eager", "sdpa", FLEX, TRITON):
            self.config._attn_implementation = self.get_correct_attn_implementation(cast(str, attn_implementation))
        else:
            super().set_attn_implementation(attn_implementation, *args, **kwargs)

    def train(self: _Model, mode: bool = True) -> _Model:
        for outside in (self.strata_model, self.stock, getattr(self.stock, "base_model", None)):
            if outside is not None:  # these hold a hosted model's modules, and are not among them
                outside.training = mode
        return super().train(mode)

    def get_input_embeddings(self) -> Any:
        return super().get_input_embeddings() if self.stock is None else self.stock.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        (super().set_input_embeddings if self.stock is None else self.stock.set_input_embeddings)(value)

    def set_head_windows(self: _Model, head_windows: Sequence[Sequence[int | None]] | None) -> _Model:
        """Give local heads windows of their own. None gives them all `local_window`."""
        self.config.set_plan_fields(head_windows=head_windows)
        return self

    def set_head_modes(self: _Model, head_modes: Sequence[Sequence[str]] | None) -> _Model:
        """Run the same weights under another plan. None makes every head global."""
        self.config.set_plan_fields(head_modes=head_modes)
        return self

    @contextmanager
    def using_head_modes(self: _Model, head_modes: Sequence[Sequence[str]] | None) -> Iterator[_Model]:
        """`set_head_modes` for the length of a `with` block."""
        with _restoring(self.config, "head_modes"):
            yield self.set_head_modes(head_modes)

    def set_compression(
        self: _Model,
        key_bits: int | None = None,
        value_bits: int | None = None,
        exact_window: int | None = None,
        sparse_v_threshold: float = 0.0,
        head_bits: Any = None,
        cache_dtype: str | None = None,
    ) -> _Model:
        """Set these fields of the config. With no argument, all compression is off."""
        self.config.set_plan_fields(
            key_bits=key_bits,
            value_bits=value_bits,
            exact_window=exact_window,
            sparse_v_threshold=sparse_v_threshold,
            head_bits=head_bits,
            cache_dtype=cache_dtype,
        )
        return self

    @contextmanager
    def using_compression(self: _Model, *settings: Any, **named: Any) -> Iterator[_Model]:
        """`set_compression` for the length of a `with` block."""
        names = "key_bits", "value_bits", "exact_window", "sparse_v_threshold", "head_bits", "cache_dtype"
        with _restoring(self.config, *names):
            yield self.set_compression(*settings, **named)

    @contextmanager
    def counting_sparse_v(self) -> Iterator[Tally]:
        """Count what sparse V leaves out in a `with` block. It waits for the device, so do not compile then."""
        tally = Tally()
        with _assigning(self.strata_model, "tally", tally):
            yield tally

    @contextmanager
    def using_plain_torch(self: _Model) -> Iterator[_Model]:
        """Keep this model off the CPU kernels for the length of a `with` block."""
        with _assigning(self.strata_model, "uses_kernels", False):
            yield self

    def explain_backend(self) -> BackendReport:
        """The backend that ran the last step, and the reason of each faster one that stepped aside. Print it."""
        layers = sum(layer.kv_heads > 0 for layer in self.config.attention_layers)
        return self.strata_model.dispatcher.explain(layers)

    @contextmanager
    def using_rope_context(self: _Model, tokens: int) -> Iterator[_Model]:
        """For the length of a `with` block, a shorter text takes the rotary frequencies of one of so many `tokens`.

        Only LongRoPE's depend on that.
        """
        with _assigning(self.strata_model, "rope_context", tokens):
            yield self

    def new_cache(
        self, max_cache_len: int | None = None, *, static: bool = False, plan: Plan | None = None
    ) -> StrataCache:
        """An empty cache for `plan`, by default the config's. On a `static` one, a decoding step compiles whole."""
        cache = (StaticStrataCache if static else StrataCache)(self.config, max_cache_len, plan)
        if not torch.compiler.is_compiling():
            cache.note_author(self.strata_model)
        return cache

    def load_cache(
        self,
        path: str | os.PathLike[str],
        max_cache_len: int | None = None,
        *,
        static: bool = False,
        plan: Plan | None = None,
    ) -> StrataCache:
        """The cache that `cache.save` wrote. It is refused unless these weights filled it, under this plan."""
        cache = self.new_cache(max_cache_len, static=static, plan=plan)
        cache.load(path, self.strata_model)
        return cache

    @staticmethod
    def anchor_graph(graph: Any, text: str, tokenizer: Any, **options: Any) -> PredicateGraph:
        """`graph`, in any of its forms, with its character spans turned into tokens of `tokenizer(text, **options)`."""
        return PredicateGraph.of(graph).anchored(text, tokenizer, **options)


class StrataModel(StrataPreTrainedModel):
    """The decoder, up to its final hidden states: our own layers, or those of a `stock` causal LM."""

    layer_classes = LAYER_CLASSES  # for the CPU kernels

    def __init__(self, config: StrataConfig, stock: Any = None) -> None:
        config.check()
        super().__init__(config)
        self.uses_kernels, self.dispatcher = True, Dispatcher()
        self.rope_context = 0
        self.tally: Tally | None = None
        self.stock_host = StockHost(stock or build_stock(config), config) if config.is_hosted else None
        if self.stock_host is None:
            add_native_modules(self, config)
            self.post_init()
            return
        adopt(self, self.stock.base_model)
        if "graph_adapter" not in self._modules:
            like = self.get_input_embeddings().weight
            self.graph_adapter = GraphAdapter(config).to(like.device, like.dtype) if config.programs else None

    @property
    def strata_model(self) -> "StrataModel":
        return self

    @property
    def backbone(self) -> Backbone:
        return NativeBackbone(self) if self.stock_host is None else HostedBackbone(self)

    @property
    def decoder_layers(self) -> Sequence[nn.Module]:
        return self.backbone.layers

    @property
    def routers(self) -> Sequence[HeadRouter | None]:
        return self.backbone.routers

    @can_return_tuple
    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: StrataCache | None = None,
        inputs_embeds: torch.Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | int | Sequence[int] | None = None,
        past_key_values: StrataCache | None = None,
        draft_tokens: int | None = None,
        graph: Any = None,
        plan: Plan | None = None,
        backend: Backend | None = None,
        final_norm: bool = True,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Padding may stand anywhere in a row, and by default positions count real tokens only.

        Where `position_ids` restart, a new sequence begins, which sees nothing of the one before.
        `past_key_values` is another name for `cache`. `draft_tokens` tells a recording cache how many of the last
        tokens may be taken back. `graph` has one PredicateGraph, or its JSON form, for each row. A cache keeps it,
        and a later call's graph adds to it. `plan` stands in for the config's, and `backend` for the fastest one.
        Without `final_norm`, the last hidden state is as the graph adapter left it.
        """
        config, backbone = self.config, self.backbone
        _refuse_unsupported(config, kwargs)
        inputs, plan = _read_inputs(backbone, input_ids, inputs_embeds), config.plan_for(plan)
        passed = passed_cache(cache, past_key_values)
        collected = _HiddenStates.if_asked(config, output_hidden_states, kwargs)

        # Whatever can be refused is, before the cache is written.
        cache = self._choose_cache(passed, use_cache, plan)
        step = self._make_step(plan, inputs, cache, attention_mask, position_ids, graph, kwargs)
        if step.breaks:
            _check_packable(needs_cache=passed is not None or bool(use_cache), has_graph=graph is not None)
            cache = None
        positions = step.positions(position_ids, self._position_limit())
        backbone.check(step, cache, kwargs)
        rope_context = self._follow_rope_switch(cache, step, positions, kwargs.get("rope_context", self.rope_context))
        memories = self._admit_graph(graph, cache, step, is_whole_text=passed is None)

        if passed is not None and not torch.compiler.is_compiling():
            passed.note_author(self)
        if cache is not None:
            cache.begin(step, draft_tokens)
        call = Pass(
            inputs=inputs,
            positions=positions,
            step=step,
            cache=cache,
            backend=backend,
            on_input=collected.add if collected else None,
            is_tied=collected is None or collected.is_tied,
            rope_context=rope_context,
        )
        states, last = backbone.run(call)
        self._count_queries(step)
        if memories:
            states, memories = self._read_graph(states, inputs, step, memories)
        if cache is not None:
            tokens = positions.new_full(inputs.states.shape[:2], UNKNOWN_TOKEN) if inputs.ids is None else inputs.ids
            cache.commit(step, tokens, inputs.dtype, memories)

        states = backbone.final_norm(states) if final_norm else states
        outputs: dict[str, Any] = {CACHE_KEY: cache, "hidden_states": collected and collected.finish(states, last)}
        return BaseModelOutputWithPast(last_hidden_state=cast(Any, states), **outputs)

    def _admit_graph(
        self, graph: Any, cache: StrataCache | None, step: Step | StaticStep, is_whole_text: bool
    ) -> Memories:
        """Each row's memory, with `graph` added. Unless this is the whole text, a graph may reach beyond it."""
        if isinstance(step, StaticStep):
            return ()
        held, lengths = () if cache is None else cache.graphs, step.ends if is_whole_text else None
        memories = admit(graph, held, self.config, step.starts, lengths)
        if memories and (self.graph_adapter is None or self.graph_adapter.programs != self.config.programs):
            raise StrataError("graph_programs has changed since this model and its adapter were built. Set it back.")
        return memories

    def _read_graph(
        self, states: torch.Tensor, inputs: Inputs, step: Step | StaticStep, memories: Memories
    ) -> tuple[torch.Tensor, Memories]:
        assert self.graph_adapter is not None
        embeds = self.get_input_embeddings()(inputs.ids) if inputs.embeds is None else inputs.embeds
        return self.graph_adapter(states, embeds, step=step, memories=memories)

    def _count_queries(self, step: Step | StaticStep) -> None:
        if self.tally is not None and isinstance(step, Step):
            heads = sum(layer.heads for layer in step.plan.layers)
            self.tally.queries += (sum(step.ends) - sum(step.starts)) * heads

    def _position_limit(self) -> int | None:
        """Under a limit, padding gets position 0. So it never counts toward LongRoPE's switch."""
        if self.config.position_embedding == "learned":
            return self.config.max_position_embeddings
        return None if self.config.rope_switch is None else sys.maxsize

    def _follow_rope_switch(
        self, cache: StrataCache | None, step: Step | StaticStep, positions: torch.Tensor, context: int
    ) -> int:
        """The length of text whose frequencies LongRoPE takes. A cache that was turned by others is read again."""
        if cache is None or isinstance(step, StaticStep) or self.config.rope_switch is None:
            return context
        config, history = self.config, cache.history
        context = max(context, *step.ends, int(positions.max()) + 1)
        if history.seen and config.is_past_rope_switch(history.rope_context) != config.is_past_rope_switch(context):
            real = history.mask().to(step.device)
            ids = history.tokens.to(step.device) * real
            is_in_place = (step.compact(positions) == step.index) | ~step.is_real
            if (ids == UNKNOWN_TOKEN).any() or not is_in_place.all():
                raise StrataError(
                    f"Beyond {config.rope_switch} tokens LongRoPE takes other frequencies, which outdates this cache. "
                    "Its text came as inputs_embeds or with other than the default positions, so it cannot be read "
                    "again. Read the whole text into a new cache."
                )
            graphs = [row and row.graph for row in cache.graphs] or None
            settings: dict[str, Any] = {"graph": graphs, "draft_tokens": history.rollback, "rope_context": context}
            cache.refill(config, lambda fresh: self.forward(ids, real, cache=fresh, plan=step.plan, **settings))
        cache.history.rope_context = context
        return context

    def _choose_cache(self, cache: StrataCache | None, use_cache: bool | None, plan: Plan) -> StrataCache | None:
        learns = self.training and torch.is_grad_enabled()
        recomputes = learns and any(getattr(module, "gradient_checkpointing", False) for module in self.modules())
        if cache is None:
            wanted = (self.config.use_cache and not is_captured()) if use_cache is None else use_cache
            return self.new_cache(plan=plan) if wanted and not recomputes else None
        check_cache(cache, plan)
        if recomputes:
            raise StrataError("Gradient checkpointing runs each layer twice, so it cannot write a cache. Pass none.")
        return cache

    def _make_step(
        self,
        plan: Plan,
        inputs: Inputs,
        cache: StrataCache | None,
        attention_mask: torch.Tensor | None,
        position_ids: torch.Tensor | None,
        graph: Any,
        keywords: dict[str, Any],
    ) -> Step | StaticStep:
        shape, device = inputs.states.shape, inputs.states.device
        batch, width, _ = map(int, shape) if torch.jit.is_tracing() else shape
        has_boundaries = any(keywords.get(key) is not None for key in BOUNDARY_KEYS)
        needs_host = graph is not None or has_boundaries or self.tally is not None
        if cache is not None and not needs_host and cache.takes_static_step(width, inputs.dtype):
            return StaticStep(plan, *cast(StaticStrataCache, cache).next_column(batch, attention_mask))

        seen = 0 if cache is None else cache.get_seq_length()
        check_inputs(attention_mask, position_ids, batch, seen, width)
        if _hides_inputs(attention_mask, position_ids, needs_host or cache is not None):
            mask = None if attention_mask is None else attention_mask.to(device, torch.bool)
            return CapturedStep(plan, starts=(0,) * batch, width=width, real=None, device=device, mask=mask)
        mask = None if attention_mask is None else attention_mask.to("cpu", torch.bool)
        real = None if mask is None or mask[:, seen:].all() else mask[:, seen:].clone()
        starts = (0,) * batch if cache is None else cache.starts(batch, mask)
        step = Step(plan, starts=starts, width=width, real=real, device=device, tally=self.tally)
        return step.with_sequences(position_ids, keywords)


def _hides_inputs(attention_mask: torch.Tensor | None, position_ids: torch.Tensor | None, needs_host: bool) -> bool:
    """Whether the step must do without the values of its inputs, since torch is making a graph of it.

    What the host would read from them is never built into a graph: the capture is refused, or compilation breaks.
    """
    if is_captured():
        if needs_host:
            raise StrataError(
                "torch.export and tracing cannot capture a growing cache, graph=, cu_seq_lens_q or seq_idx, which are "
                "read in Python. Pass `use_cache=False`, or capture one token's step on `new_cache(N, static=True)`."
            )
        if position_ids is not None and torch.jit.is_tracing():
            raise StrataError("torch.jit.trace cannot check position_ids. Leave them out, or use torch.export.")
        return True
    if not torch.compiler.is_compiling() or (attention_mask is None and position_ids is None):
        return False
    if needs_host or position_ids is not None:
        torch._dynamo.graph_break(
            "Strata reads position_ids in Python, and with a growing cache attention_mask too. For fullgraph=True, "
            "pass use_cache=False and no position_ids, or compile one token's step on new_cache(N, static=True)."
        )
        return False
    return True


def _kept_columns(states: torch.Tensor, kept: int | slice | torch.Tensor) -> torch.Tensor:
    if isinstance(kept, int):
        return states[:, -kept:]
    if isinstance(kept, slice) or kept.ndim == 1:
        return states[:, kept]
    kept = kept.to(states.device)
    return states[kept] if kept.dtype == torch.bool else states.take_along_dim(kept[..., None], dim=1)


class StrataForCausalLM(StrataPreTrainedModel, StrataGenerationMixin):
    """The decoder with its language-model head."""

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: StrataConfig, stock: Any = None) -> None:
        super().__init__(config)
        if config.is_hosted:
            # Outside the tree of modules, where every tensor has the source's name.
            vars(self)["_hosted_model"] = StrataModel(config, stock)
            adopt(self, self.stock)
            self._is_stateful = config.has_recurrent_layers  # so that `generate` refuses drafts
            return
        self.model = StrataModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def host(cls, stock: PreTrainedModel, **fields: Any) -> "StrataForCausalLM":
        """Take over a stock causal LM, whose layers then run under our attention and cache. `fields` are the plan's."""
        return cls(StrataConfig(**describe(stock) | fields), stock).train(stock.training)

    @property
    def strata_model(self) -> StrataModel:
        return self._hosted_model if self.config.is_hosted else self.model  # type: ignore[return-value]

    def as_stock(self) -> AbstractContextManager[Any]:
        """For the length of a `with` block, a hosted model's `stock` runs its own eager attention."""
        if (host := self.strata_model.stock_host) is None:
            raise StrataError("This model has Strata's own decoder, and no stock model inside.")
        return host.as_stock()

    def get_output_embeddings(self) -> Any:
        return super().get_output_embeddings() if self.stock is None else self.stock.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        (super().set_output_embeddings if self.stock is None else self.stock.set_output_embeddings)(new_embeddings)

    def logits_of(self, states: torch.Tensor) -> torch.Tensor:
        """From final hidden states, `[..., hidden]`, with whatever cap or scale the family puts on its logits."""
        return self.strata_model.backbone.logits(self, states)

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
        output_hidden_states: bool | int | Sequence[int] | None = None,
        past_key_values: StrataCache | None = None,
        graph: Any = None,
        plan: Plan | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`logits_to_keep` counts the last columns to score (0 is all), or is a tensor that lists or marks them."""
        if isinstance(logits_to_keep, int):
            # Only a token whose logits the caller sees can be a draft that it rejects.
            kwargs.setdefault("draft_tokens", logits_to_keep or None)
        elif not isinstance(logits_to_keep, slice) and getattr(logits_to_keep, "ndim", None) not in (1, 2):
            raise StrataError("logits_to_keep must be a count, or a tensor of columns for all rows or for each.")
        outputs = self.strata_model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            past_key_values=past_key_values,
            graph=graph,
            plan=plan,
            return_dict=True,
            **kwargs,
        )
        logits = self.logits_of(_kept_columns(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE_KEY: outputs.get(CACHE_KEY)}
        )


StrataModel.register_for_auto_class("AutoModel")
StrataForCausalLM.register_for_auto_class("AutoModelForCausalLM")
