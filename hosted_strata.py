"""A stock model's own layers, unpatched, under our attention and cache.

transformers lets a model name its attention function and its mask function. Ours make no mask: what the layers hand
down in its place is the `Call`, with the step and the cache. So models share nothing, and a layer that runs again, as
under gradient checkpointing, finds its own step. No code here is for one family.
"""

import copy
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    DynamicCache,
    PreTrainedConfig,
)

from .attention_strata import HeadRouter, Scoring
from .backbone_strata import Backbone, Inputs, Pass
from .backend_strata import Request, patch_linear
from .cache_strata import StrataCache
from .configuration_strata import StrataConfig, max_context
from .errors_strata import StrataError
from .generation_strata import CACHE_KEY
from .graph_adapter_strata import GraphAdapter
from .plan_strata import AttentionLayer, is_visible
from .restore_points_strata import recurrent_states
from .step_strata import CapturedStep, StaticStep, Step

# Each copy of this file, as remote code makes them, registers its own functions.
ATTENTION = f"strata{zlib.crc32(__name__.encode())}"

_HONOURED = {"scaling", "dropout", "softcap", "s_aux", "sliding_window"}
# What a model passes down for other kinds of attention, or for itself.
_WITHOUT_EFFECT = {"position_ids", "use_cache", "cache_position", "return_dict", "deterministic", "logits_to_keep"}
_TRIAL_TOKENS = 5
_CUSTOM_MASK = "It makes or applies its own attention mask or bias, which the head modes cannot be applied under."
# What transformers, accelerate and the quantizers keep on a model about its modules.
_ADOPTED = (
    *("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "base_model_prefix", "name_or_path"),
    *("all_tied_weights_keys", "_tied_weights_keys", "_keys_to_ignore_on_save", "_weight_conversions"),
    *("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict", "_no_split_modules", "hf_device_map"),
    *("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit"),
    *("_hf_peft_config_loaded", "peft_config", "generation_config"),
)
HUB_KEYS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

_thread = threading.local()  # a call waits here until the model asks for its mask


class _InPlaceOfMask:
    def __getitem__(self, index: Any) -> Any:
        """A model may cut its mask down to the queries that it keeps. The trial sees to it that it keeps all."""
        return self


class Call(_InPlaceOfMask):
    """One forward call on its way through the stock layers."""

    def __init__(self, routers: list[HeadRouter | None], step: Step | StaticStep, cache: StrataCache | None) -> None:
        self.routers, self.step, self.cache = routers, step, cache

    def mask(self, **settings: Any) -> Any:
        return self

    def attend(self, module: Any, query: torch.Tensor, states: list[torch.Tensor], **given: Any) -> torch.Tensor:
        router = self.routers[module.layer_idx]
        assert router is not None
        scaling, softcap, sink_logits = (given.get(name) for name in ("scaling", "softcap", "s_aux"))
        if scaling is not None and abs((factor := scaling * query.shape[-1] ** 0.5) - 1) > 1e-12:
            query = query * factor
        scoring = Scoring(softcap, sink_logits) if softcap or sink_logits is not None else None
        cache = None if self.cache is None else self.cache.layers[router.layer_idx]
        if not query.dtype == states[0].dtype == states[1].dtype:  # under autocast, a rotation widens some
            query, *states = (tensor.to(states[1].dtype) for tensor in (query, *states))
        return router(query, states, self.step, cache, scoring, dropout=given.get("dropout") or 0.0)


def _current_call() -> Any:
    if (call := getattr(_thread, "call", None)) is None:
        raise StrataError("These layers run under Strata's attention. Call the Strata model, or use its `as_stock()`.")
    return call


@contextmanager
def _calling(call: Any) -> Iterator[None]:
    before, _thread.call = getattr(_thread, "call", None), call
    try:
        yield
    finally:
        _thread.call = before


def _mask(**settings: Any) -> Any:
    return _current_call().mask(**settings)


def _attention(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **given: Any
) -> tuple[torch.Tensor, None]:
    if isinstance(attention_mask, torch.Tensor):
        raise StrataError(_CUSTOM_MASK)
    call = _current_call() if attention_mask is None else attention_mask
    return call.attend(module, query, [key, value], **given).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, _mask)


def _mend_prefix(stock: Any) -> None:
    """Some classes inherit a `base_model_prefix` that they do not use."""
    if stock.base_model is stock and hasattr(stock, "model"):
        stock.base_model_prefix = "model"


def _set_attention(stock: nn.Module, name: str) -> None:
    for module in stock.modules():
        config = vars(module).get("config")
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation = name


class _Trial(_InPlaceOfMask):
    """Stands in for a `Call` in a short pass, and notes what each layer asks of its attention."""

    def __init__(self, count: int, context: int) -> None:
        self.count, self.context = count, context
        self.layers: dict[int, AttentionLayer] = {}
        self.keys: dict[int, torch.Tensor] = {}
        self.asked: dict[str, Any] | None = None  # of the mask, in the copy that stands for it

    def mask(self, **settings: Any) -> "_Trial":
        mask = copy.copy(self)
        mask.asked = settings
        return mask

    def _window(self, given: Mapping[str, Any]) -> int | None:
        """The mask decides, as it does in eager attention."""
        window = given.get("sliding_window") if self.asked is None else self.asked.get("local_size")
        if self.asked is not None:
            device, edges = self.asked.get("device"), (0, window or 0, 2 * (window or 0))
            index = torch.tensor([edge + near for edge in edges for near in range(3)], device=device)
            seen = self.asked["mask_function"](index[0], index[0], index[:, None], index)
            if not (seen == is_visible(index[:, None], index, window)).all():
                raise StrataError("Its attention is neither causal nor a sliding window, but chunked or two-sided.")
        return window if window and window < self.context else None

    def attend(self, module: Any, query: torch.Tensor, states: list[torch.Tensor], **given: Any) -> torch.Tensor:
        (keys, values), index = states, getattr(module, "layer_idx", -1)
        used = {name for name, value in given.items() if value is not None and not name.startswith("output_")}
        if given.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise StrataError("Its attention is not causal.")
        if unknown := sorted(used - _HONOURED - _WITHOUT_EFFECT - {"is_causal"}):
            raise StrataError(f"Its attention takes {', '.join(unknown)}, which Strata's does not implement.")
        if index not in range(self.count) or index in self.layers:
            raise StrataError("It does not have one numbered attention for each layer, which a plan could refer to.")
        if keys.shape != values.shape or keys.shape[2:] != query.shape[2:] or keys.shape[2] != _TRIAL_TOKENS:
            raise StrataError("Its attention does not take one key and one value, of equal widths, for each token.")
        owner = next((earlier for earlier, held in self.keys.items() if held.data_ptr() == keys.data_ptr()), None)
        kv_heads = keys.shape[1] if owner is None else 0
        self.layers[index] = AttentionLayer(kv_heads, query.shape[1], keys.shape[3], self._window(given), owner)
        self.keys[index] = keys
        return torch.zeros_like(query)


def _find_layers(stock: Any, context: int) -> list[AttentionLayer]:
    config, before = stock.config, stock.config._attn_implementation
    if getattr(config, "kv_lora_rank", None):
        raise StrataError("It has latent attention, with one cached vector for all heads: a local head frees nothing.")
    trial, cache = _Trial(config.num_hidden_layers, context), DynamicCache(config=config)
    device = stock.get_input_embeddings().weight.device
    positions = torch.arange(_TRIAL_TOKENS, device="cpu" if device.type == "meta" else device)[None]
    _set_attention(stock, ATTENTION)
    try:
        with _calling(trial), torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = stock.base_model(input_ids=positions, position_ids=positions, use_cache=True, **{CACHE_KEY: cache})
            _Head(stock)(output.last_hidden_state)
    finally:
        _set_attention(stock, before)
    if not trial.layers:
        raise StrataError("It has no attention, or computes it outside transformers' attention interface.")
    cached = dict(enumerate(cache.layers))
    for index, layer in trial.layers.items():
        held: Any = getattr(cached.get(index), "keys", None)
        if layer.kv_heads and held is None:
            raise StrataError("It keeps its keys outside transformers' cache, or keeps none.")
        if layer.kv_heads and (held.shape[1], held.shape[3]) != (layer.kv_heads, layer.head_dim):
            raise StrataError("It caches fewer keys than its heads read, so a local head would free nothing.")
    return [
        trial.layers.get(index, AttentionLayer())._replace(is_recurrent=bool(recurrent_states(cached.get(index))))
        for index in range(config.num_hidden_layers)
    ]


def _config_fields(stock: Any) -> dict[str, Any]:
    fields = stock.config.to_dict() | {"dtype": str(stock.dtype).removeprefix("torch.")}
    return {name: value for name, value in fields.items() if name not in ("_name_or_path", "transformers_version")}


def _without_defaults(layer: AttentionLayer) -> dict[str, Any]:
    return {name: value for name, value in layer._asdict().items() if value != layer._field_defaults[name]}


def describe(stock: Any) -> dict[str, Any]:
    """The fields of the StrataConfig that hosts this causal LM, found by a short pass. It is left as it was."""
    config = stock.config
    try:
        _mend_prefix(stock)
        if MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) is not type(stock) or stock.base_model is stock:
            raise StrataError(f"{type(stock).__name__} is not one of transformers' own causal language models.")
        if config.get_text_config(decoder=True) is not config and not config.is_encoder_decoder:
            raise StrataError("It has several towers, of which only the text decoder can be hosted.")
        context = max_context(config) if (getattr(config, "max_position_embeddings", None) or 0) > 0 else sys.maxsize
        layers = _find_layers(stock, context)
        if context == sys.maxsize:
            raise StrataError("It states no context length (max_position_embeddings).")
    except StrataError as error:
        raise StrataError(f"{config.model_type} cannot be hosted. {error}") from None
    except Exception as error:  # a stock model can fail in any way, on inputs that it does not expect
        if _Trial.__name__ in str(error):  # it took the call for a tensor
            raise StrataError(f"{config.model_type} cannot be hosted. {_CUSTOM_MASK}") from error
        raise StrataError(
            f"{config.model_type} cannot be hosted. It does not run as a plain decoder under another attention "
            f"function ({type(error).__name__}: {str(error)[:200]})."
        ) from error
    # Dynamic scaling changes the frequencies at every token beyond the context, so there it ends as learned ones do.
    rope = getattr(config, "rope_parameters", None)
    tokens = {name: getattr(config, name, None) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
    return tokens | {
        "backbone_config": _config_fields(stock),
        "backbone_layers": [_without_defaults(layer) for layer in layers],
        "vocab_size": stock.get_input_embeddings().weight.shape[0],
        "hidden_size": config.hidden_size,
        "num_hidden_layers": len(layers),
        "num_attention_heads": max(layer.heads for layer in layers),
        "num_key_value_heads": max(layer.kv_heads for layer in layers),
        "head_dim": max(layer.head_dim for layer in layers),
        "max_position_embeddings": context,
        "position_embedding": "rotary" if rope and "'dynamic'" not in str(rope) else "learned",
        "tie_word_embeddings": bool(getattr(config, "tie_word_embeddings", False)),
        "use_cache": getattr(config, "use_cache", True) is not False,
        "dtype": stock.dtype,
        "name_or_path": config.name_or_path,
    }


def stock_config_of(config: StrataConfig) -> Any:
    fields = copy.deepcopy(config.backbone_config or {})
    try:
        kind = type(AutoConfig.for_model(fields.get("model_type", "")))
    except ValueError:
        raise StrataError(
            f"This checkpoint hosts a {fields.get('model_type')!r:.40} model, which this version of transformers does "
            "not have. Upgrade transformers."
        ) from None
    return kind.from_dict(fields | {"dtype": config.dtype or fields.get("dtype")})


def _causal_lm_of(stock_config: PreTrainedConfig) -> Any:
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(stock_config)]


def build_stock(config: StrataConfig) -> Any:
    """The stock causal LM of a hosted config, with fresh weights."""
    stock_config = stock_config_of(config)
    return _causal_lm_of(stock_config)._from_config(stock_config, attn_implementation="eager")


def peek_config(path: Any, given: Mapping[str, Any]) -> tuple[StrataConfig, dict[str, Any]] | None:
    """If these arguments of `from_pretrained` name a hosted model: its config, and the keywords that are not fields."""
    keywords = dict(given)
    config = keywords.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return (copy.deepcopy(config), keywords) if getattr(config, "backbone_config", None) else None  # type: ignore[return-value]
    if (config or path) is None:
        return None
    try:
        fields, _ = StrataConfig.get_config_dict(
            config or path, **{key: given[key] for key in HUB_KEYS if key in given}
        )
    except OSError:  # `from_pretrained` says it better, and knows folders that hold only an adapter
        return None
    if not fields.get("backbone_config"):
        return None
    ours = [name for name in keywords if name in StrataConfig.__dataclass_fields__ and name != "dtype"]
    return StrataConfig.from_dict(fields | {name: keywords.pop(name) for name in ours}), keywords


def load_stock(path: Any, config: StrataConfig, keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The stock causal LM of a hosted checkpoint, with any graph adapter, and then any loading info asked for."""
    config.check()
    stock_config = stock_config_of(config)
    kind = loader = _causal_lm_of(stock_config)
    if config.programs:

        def with_adapter(self: Any, *args: Any) -> None:
            kind.__init__(self, *args)
            _mend_prefix(self)
            self.base_model.graph_adapter = GraphAdapter(config)

        loader = type(kind.__name__, (kind,), {"__init__": with_adapter, "__module__": kind.__module__})
    if "attn_implementation" in keywords:
        config._attn_implementation = keywords["attn_implementation"]
    loaded = loader.from_pretrained(path, config=stock_config, **keywords | {"attn_implementation": "eager"})
    stock, *loading_info = loaded if isinstance(loaded, tuple) else (loaded,)
    stock.__class__, config.dtype, config.name_or_path = kind, stock.dtype, path
    return stock, *loading_info


def adopt(outer: nn.Module, inner: nn.Module) -> None:
    """Give `outer` the very modules of `inner`, under the same names. What is replaced in one is so in the other."""
    vars(outer).update({name: getattr(inner, name) for name in _ADOPTED if hasattr(inner, name)})


class _Finished:
    """Stands for a decoder that has run already, and for its output: the states that it is given as embeddings."""

    def __init__(self, last_hidden_state: torch.Tensor | None = None, decoder: nn.Module | None = None) -> None:
        self.last_hidden_state, self._decoder = last_hidden_state, decoder

    def __call__(self, *args: Any, inputs_embeds: torch.Tensor, **kwargs: Any) -> "_Finished":
        return _Finished(inputs_embeds)

    def __getitem__(self, index: int) -> torch.Tensor | None:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self if name == "decoder" else getattr(self._decoder, name, None)  # such as a scale for the logits


class _Head:
    """The stock `forward` without its decoder: the output layer, and whatever the family does before and after it."""

    def __init__(self, stock: Any) -> None:
        self._shell = object.__new__(type(stock))
        vars(self._shell).update(vars(stock) | {stock.base_model_prefix: _Finished(decoder=stock.base_model)})

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        rows = states.reshape(1, -1, states.shape[-1])
        logits = type(self._shell).forward(self._shell, inputs_embeds=rows, return_dict=True).logits
        return logits.reshape(*states.shape[:-1], logits.shape[-1])


class _RecurrentCache(DynamicCache):
    """A stock cache that keeps the states of recurrent layers, and hands keys and values straight on."""

    seen = 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return keys, values

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen


def _is_rotary(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in module._buffers)


@contextmanager
def _rotating_beyond(switch: int, rotaries: list[nn.Module]) -> Iterator[None]:
    """Stock LongRoPE goes by the largest position. So this thread's call shows it one more, past its `switch`."""
    call = _current_call()

    def add_position(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(_thread, "call", None) is not call:
            return None
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": F.pad(kwargs["position_ids"], (0, 1), value=switch)}
        return (args[0], F.pad(args[1], (0, 1), value=switch), *args[2:]), kwargs

    def drop_position(module: nn.Module, args: tuple[Any, ...], angles: tuple[torch.Tensor, ...]) -> Any:
        return tuple(part[:, :-1] for part in angles) if getattr(_thread, "call", None) is call else None

    with ExitStack() as hooks:
        for rotary in rotaries:
            hooks.enter_context(rotary.register_forward_pre_hook(add_position, with_kwargs=True))
            hooks.enter_context(rotary.register_forward_hook(drop_position))
        yield


class StockHost:
    """The stock causal LM inside a hosted model, and a router for each of its layers that has attention."""

    def __init__(self, stock: Any, config: StrataConfig) -> None:
        _mend_prefix(stock)
        self.stock, self.logits_of = stock, _Head(stock)
        self.routers = [
            HeadRouter(index if layer.shares is None else layer.shares, 0.0, index) if layer.heads else None
            for index, layer in enumerate(config.attention_layers)
        ]
        self.is_recurrent, self._rope_switch = config.has_recurrent_layers, config.rope_switch
        self.write_config(config)
        self._rotaries = [name for name, module in stock.base_model.named_modules() if _is_rotary(module)]
        _set_attention(stock, ATTENTION)

    def write_config(self, config: StrataConfig) -> None:
        """Bring the stock config in `config` up to date: loading may quantize, and training may add tokens."""
        if self.stock.get_input_embeddings().weight.shape[0] == config.vocab_size:
            self.stock.config.vocab_size = config.vocab_size
        config.backbone_config = _config_fields(self.stock)
        if (quantization := getattr(self.stock.config, "quantization_config", None)) is not None:
            config.quantization_config = quantization

    @contextmanager
    def as_stock(self) -> Iterator[Any]:
        _set_attention(self.stock, "eager")
        try:
            yield self.stock
        finally:
            _set_attention(self.stock, ATTENTION)

    def run(self, call: Pass) -> tuple[torch.Tensor, torch.Tensor]:
        """As a backbone's, for a step that has its backend."""
        if self.stock.config._attn_implementation != ATTENTION:  # `set_attn_implementation` reaches into any model
            _set_attention(self.stock, ATTENTION)
        (ids, embeds, given, _), step, cache, on_input = call.inputs, call.step, call.cache, call.on_input
        inputs: dict[str, Any] = {"inputs_embeds": embeds} if ids is None else {"input_ids": ids}
        inputs |= {"position_ids": call.positions.expand(given.shape[0], -1), "use_cache": False}
        if on_input is not None:
            inputs |= {"output_hidden_states": True} | ({} if call.is_tied else {"tie_last_hidden_states": False})
        if self.is_recurrent and isinstance(step, Step):
            inputs |= self._recurrent_inputs(step, cache)
        with _calling(Call(self.routers, step, cache)), self._rotating_for(call.rope_context):
            output = self.stock.base_model(**inputs, return_dict=True)
        if cache is not None and cache.recurrent is not None and isinstance(step, Step):
            # Stock layers take a step of one column for real. A row that has had only padding starts afresh.
            for row in (row for row, tokens in enumerate(step.ends) if not tokens):
                for state in (state for layer in cache.recurrent.layers for state in recurrent_states(layer)):
                    state[row] = 0
        if on_input is None:
            return output.last_hidden_state, output.last_hidden_state
        for states in output.hidden_states[:-1]:
            on_input(states)
        return output.last_hidden_state, output.hidden_states[-1]

    def _rotating_for(self, context: int) -> AbstractContextManager[None]:
        if self._rope_switch is None or context <= self._rope_switch:
            return nullcontext()
        return _rotating_beyond(self._rope_switch, list(map(self.stock.base_model.get_submodule, self._rotaries)))

    def _recurrent_inputs(self, step: Step, cache: StrataCache | None) -> dict[str, Any]:
        real = _real_columns(step, cache)
        inputs: dict[str, Any] = {"attention_mask": None if real is None else real.to(step.device, torch.long)}
        if cache is None:
            return inputs
        if cache.recurrent is None:
            cache.recurrent = _RecurrentCache(config=self.stock.config)
        cache.recurrent.seen = cache.history.seen
        return inputs | {CACHE_KEY: cache.recurrent, "use_cache": True}


class HostedBackbone(Backbone):
    """Runs the decoder's `stock_host`."""

    @property
    def layers(self) -> Sequence[nn.Module]:
        stock = self.decoder.stock_host.stock
        lists = (module for module in stock.base_model.modules() if isinstance(module, nn.ModuleList))
        if (found := next((layers for layers in lists if len(layers) == len(self.routers)), None)) is None:
            raise StrataError(f"{stock.config.model_type} does not keep its layers in one list.")
        return list(found)

    @property
    def routers(self) -> Sequence[HeadRouter | None]:
        return self.decoder.stock_host.routers

    def rotary_frequencies(self) -> list[torch.Tensor]:
        return [buffer for name, buffer in self.decoder.stock_host.stock.named_buffers() if name.endswith("inv_freq")]

    def embed(self, input_ids: torch.Tensor) -> Inputs:
        """The stock layers do that themselves, some in more than one table."""
        return Inputs(input_ids, None, input_ids[..., None], self.decoder.get_input_embeddings().weight.dtype)

    def check(self, step: Step | StaticStep, cache: StrataCache | None, keywords: Mapping[str, Any]) -> None:
        if keywords.get("output_router_logits"):
            raise StrataError("output_router_logits is not supported, nor is the auxiliary loss that needs them.")
        if isinstance(step, StaticStep) or not self.decoder.stock_host.is_recurrent:
            return
        if step.breaks or (isinstance(step, CapturedStep) and step.mask is not None):
            raise StrataError("Recurrent layers take no packed sequences, and no mask in a captured graph.")
        real = _real_columns(step, cache)
        if real is not None and (real[:, 1:] & ~real[:, :-1] & (real.cumsum(1)[:, :-1] > 0)).any():
            raise StrataError(
                "Recurrent layers cannot skip padding that stands between real tokens. Pad on the left, "
                "with padding_side='left'."
            )

    def run(self, call: Pass) -> tuple[torch.Tensor, torch.Tensor]:
        request = Request(self.decoder, call.step, call.cache, call.inputs.states, call.inputs.dtype)
        step, products = self.decoder.dispatcher.choose(request, call.backend)
        with products:
            return self.decoder.stock_host.run(call._replace(step=step))

    def logits(self, model: Any, states: torch.Tensor) -> torch.Tensor:
        with patch_linear(self.decoder, states, states.dtype):
            return self.decoder.stock_host.logits_of(states)


def _real_columns(step: Step, cache: StrataCache | None) -> torch.Tensor | None:
    """Of the cached and the new tokens together. None without padding."""
    if cache is None or not cache.history.seen:
        return step.real
    if step.real is None and cache.history.real is None:
        return None
    new = torch.ones(len(step.starts), step.width, dtype=torch.bool) if step.real is None else step.real
    return torch.cat([cache.history.mask(), new], dim=1)
