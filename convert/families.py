"""What is particular to Strata's own decoder: the families that convert to it and back, and its tensors."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

from strata.configuration_strata import StrataConfig, max_context
from strata.errors_strata import StrataError
from strata.graph_adapter_strata import GraphAdapter
from strata.modeling_strata import StrataForCausalLM


class NativeDecoderError(StrataError):
    """Our own decoder lacks a feature of the source, whose own layers can be hosted instead."""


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
    settled: tuple[str, ...] = ()  # the config's other fields: `unsupported` reads them, or they change no result


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _slides(config: Any) -> bool:
    """A window as long as the context hides nothing. The stock cache obeys one in any family's config."""
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None)
    return window is not None and window < max_context(config) and "sliding_attention" in layers


_COMMON = _same(
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
    "tie_word_embeddings",
    "initializer_range",
    "use_cache",
    "output_hidden_states",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
)
_COMMON_UNSUPPORTED: dict[str, Callable[[Any], bool]] = {
    "quantization_config (quantized weights)": lambda c: getattr(c, "quantization_config", None) is not None,
    "per_layer_config (layers of different shapes)": lambda c: bool(getattr(c, "is_heterogeneous", False)),
    "sliding_window": _slides,
    "attention_chunk_size": lambda c: getattr(c, "attention_chunk_size", None) is not None,
}
# No backbone has these.
_REFUSED = {
    "is_causal": False,
    "return_dict": False,
    "output_attentions": True,
    "is_encoder_decoder": True,
    "add_cross_attention": True,
}
# They describe the file, serve other heads than the language model's, or are read by none of these families.
_COMMON_SETTLED = (
    *("transformers_version", "architectures", "dtype"),
    *("id2label", "label2id", "problem_type", "chunk_size_feed_forward"),
)
_ROTARY = _COMMON | {"norm_eps": "rms_norm_eps"}
_ROTARY |= _same(
    "intermediate_size", "num_key_value_heads", "head_dim", "hidden_act", "rope_parameters", "attention_dropout"
)
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
_WINDOW = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_LAYER = r"transformer\.h\.(\d+)\."
# What older versions of transformers, and other trainers, saved beside the weights. A model derives each by itself.
STALE_BUFFERS = re.compile(
    r"(?:.*\.)?(?:attn\.(?:masked_)?bias|rotary_emb\.(?:(?:original_)?inv_freq|(?:cos|sin)_cached)|position_ids"
    r"|causal_mask)"
)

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
            "scale_attn_by_inverse_layer_idx": lambda c: c.scale_attn_by_inverse_layer_idx,
            "scale_attn_weights=False": lambda c: not c.scale_attn_weights,
        },
        settled=(
            *("add_cross_attention", "scale_attn_by_inverse_layer_idx", "scale_attn_weights"),
            "reorder_and_upcast_attn",  # a matter of rounding in eager attention
            *(f"summary_{name}" for name in ("type", "use_proj", "activation", "proj_to_labels", "first_dropout")),
        ),
    ),
    "llama": Family(
        _ROTARY | _ATTENTION_BIAS | _same("mlp_bias"), {"position_embedding": "rotary"}, settled=("pretraining_tp",)
    ),
    "mistral": Family(_ROTARY, {"position_embedding": "rotary"}, settled=_WINDOW),
    "qwen2": Family(_ROTARY, {"position_embedding": "rotary", "qkv_bias": True}, settled=_WINDOW),
    "qwen3": Family(_ROTARY | _ATTENTION_BIAS, {"position_embedding": "rotary", "qk_norm": True}, settled=_WINDOW),
}


def family_of(model_type: object) -> str | None:
    """transformers takes a Mistral config that lists `layer_types` for a Ministral one. Their layers are the same."""
    name = "mistral" if model_type == "ministral" else str(model_type)
    return name if name in FAMILIES else None


def spelled_out(model_type: str, config: StrataConfig) -> dict[str, Any]:
    """Settings to load a source with. transformers' Ministral fails on a null that its Mistral accepts."""
    return {"sliding_window": config.max_context, "head_dim": config.head_size} if model_type == "mistral" else {}


def _unknown_settings(source: PreTrainedConfig, family: Family) -> list[str]:
    """The fields that are set and that `family` does not account for, such as one that a later transformers added."""
    known = {source.attribute_map.get(name, name) for name in family.fields.values()}
    known |= {*family.settled, *_COMMON_SETTLED}
    return [
        f"{entry.name}={value!r}"
        for entry in fields(source)
        if entry.name not in known and (value := getattr(source, entry.name)) not in (None, entry.default)
    ]


def convert_config(source: PreTrainedConfig) -> StrataConfig:
    """The all-global StrataConfig that computes what `source` does, or an error naming what it cannot."""
    family = FAMILIES[family_of(source.model_type) or source.model_type]
    if refused := [f"{name}={value}" for name, value in _REFUSED.items() if getattr(source, name, None) is value]:
        raise StrataError(f"Strata cannot reproduce {' and '.join(refused)}. Use a checkpoint without it.")
    used = [name for name, uses in {**_COMMON_UNSUPPORTED, **family.unsupported}.items() if uses(source)]
    if used := used + _unknown_settings(source, family):
        raise NativeDecoderError(f"Strata's own decoder cannot reproduce {' and '.join(used)}.")
    settings: dict[str, Any] = {"intermediate_size": 4 * source.hidden_size}  # what GPT-2 means by no `n_inner`
    for ours, theirs in family.fields.items():
        if (value := getattr(source, theirs, None)) is not None:
            settings[ours] = value
    if prefix := getattr(source, "prefix", None):  # `pipeline` puts it before every prompt
        settings["prefix"] = prefix
    try:
        return StrataConfig(**settings, **family.constants)
    except StrataError as error:
        raise NativeDecoderError(str(error)) from error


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


def as_stock(model: StrataForCausalLM, preferred: str) -> Any:
    """A stock model with these weights, of the `preferred` family if that fits. None if no family fits."""
    for model_type in sorted(FAMILIES, key=lambda name: name != preferred):
        if (config := _stock_config(model.config, model_type)) is not None:
            break
    else:
        return None
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        names = list(kind(config).state_dict())
    tensors = dict(_stock_tensors(model_type, names, model.state_dict()))
    return kind.from_pretrained(None, config=config, state_dict=tensors, dtype=model.dtype).to(model.device)


Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
ADAPTER = "model.graph_adapter"


def expected_shapes(config: StrataConfig) -> dict[str, Shape]:
    """What a checkpoint stores, in the model's order. A tied head is not stored."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    shapes: dict[str, Shape] = {}

    def add(name: str, shape: Shape, bias: bool = False) -> None:
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    def add_norm(name: str, size: int) -> None:
        add(name, (size,), config.norm_type == "layer")

    add("model.embed_tokens", (config.vocab_size, hidden))
    if config.position_embedding == "learned":
        add("model.embed_positions", (config.max_position_embeddings, hidden))
    for layer in (f"model.layers.{index}" for index in range(config.num_hidden_layers)):
        add_norm(f"{layer}.input_layernorm", hidden)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            add(f"{layer}.self_attn.{name}_proj", (rows, hidden), config.qkv_bias)
        add(f"{layer}.self_attn.o_proj", (hidden, queries), config.output_bias)
        for name in "qk" if config.qk_norm else "":
            add_norm(f"{layer}.self_attn.{name}_norm", config.head_size)
        add_norm(f"{layer}.post_attention_layernorm", hidden)
        for name in ("gate", "up") if config.gated_mlp else ("up",):
            add(f"{layer}.mlp.{name}_proj", (inner, hidden), config.mlp_bias)
        add(f"{layer}.mlp.down_proj", (hidden, inner), config.mlp_bias)
    if config.programs:
        with torch.device("meta"):
            shapes |= {f"{ADAPTER}.{name}": tuple(p.shape) for name, p in GraphAdapter(config).named_parameters()}
    add_norm("model.norm", hidden)
    if not config.tie_word_embeddings:
        add("lm_head", (config.vocab_size, hidden))
    return shapes
