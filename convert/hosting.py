"""A stock model on its way to being hosted: its text decoder, its layers and its tensors, found without its weights."""

import copy
import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    DynamicCache,
    PreTrainedConfig,
    logging,
)

from strata.configuration_strata import StrataConfig
from strata.convert.families import STALE_BUFFERS, Shape, family_of
from strata.convert.weights import shallow_copy
from strata.errors_strata import StrataError
from strata.hosted_strata import describe
from strata.modeling_strata import StrataForCausalLM

NO_REMOTE_CODE = "Strata runs no code that comes with a source, and hosts only the families that transformers has."
_QUANTIZER = ("hf_quantizer", "is_quantized", "quantization_method", "is_loaded_in_4bit", "is_loaded_in_8bit")


def other_towers(config: Any) -> list[str]:
    """What a multimodal checkpoint has beside its text decoder, such as "vision". Nothing for any other."""
    parts = [name for name in config.sub_configs if getattr(config, name, None) is not None]
    if "text_config" not in parts:
        return []
    return [name.removesuffix("_config") for name in parts if name != "text_config"] or ["image"]


def stock_class(config: Any) -> Any:
    """The class that loads this checkpoint whole."""
    if other_towers(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StrataError(f"{config.model_type} cannot be hosted. It is not a causal language model of transformers.")
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _empty_decoder(config: Any) -> Any:
    """The causal LM of a checkpoint's text, on the meta device."""
    text = config.text_config if other_towers(config) else config
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        what = f"Its text decoder, {text.model_type}," if text is not config else "It"
        raise StrataError(
            f"{config.model_type} cannot be hosted. {what} is not a causal language model of transformers."
        )
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(text)]
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(text), attn_implementation="eager", dtype=torch.float32).eval()


def text_decoder(whole: Any) -> Any:
    """Of a multimodal model, a causal LM made of its very decoder and output layer. Any other model as it is."""
    if not other_towers(whole.config):
        return whole
    stock, decoder = _empty_decoder(whole.config), whole.get_decoder()
    setattr(stock, stock.base_model_prefix, decoder)
    stock.set_output_embeddings(whole.get_output_embeddings())
    if type(decoder.config) is not type(stock.config) or any(parameter.is_meta for parameter in stock.parameters()):
        raise StrataError(f"{whole.config.model_type} cannot be hosted. Its text decoder does not stand on its own.")
    stock.config, stock.generation_config = decoder.config, whole.generation_config
    stock.config.tie_word_embeddings = stock.get_output_embeddings().weight is stock.get_input_embeddings().weight
    stock.all_tied_weights_keys = stock.get_expanded_tied_weights_keys(all_submodels=True)
    vars(stock).update({name: getattr(whole, name) for name in _QUANTIZER if hasattr(whole, name)})
    if (quantization := getattr(whole.config, "quantization_config", None)) is not None:
        stock.config.quantization_config = quantization
    return stock


def _fill_with_zeros(model: nn.Module) -> None:
    """Every tensor becomes a view of one block that is never written, so a model of any size takes no memory."""
    largest = max(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    block = torch.from_numpy(np.zeros(largest, np.uint8))
    for module in model.modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None:
                zeros = block[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                setattr(module, name, nn.Parameter(zeros, False) if name in module._parameters else zeros.clone())


def check_remote_code(config: Any) -> None:
    """Many checkpoints still carry the code that their family had before transformers took it in, under its name."""
    if (theirs := (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM")) is None:
        return
    names = stock_class(config).__name__, type(config).__name__.replace("Config", "ForCausalLM")
    if family_of(config.model_type) or str(theirs).rpartition(".")[2] not in names:
        raise StrataError(f"Its auto_map names model code of its own, {theirs}. {NO_REMOTE_CODE}")
    warnings.warn(f"The source's own {theirs} is not run. transformers' {names[0]} is used.", stacklevel=2)


def _describe(stock: Any) -> dict[str, Any]:
    config = stock.config
    vars(config).pop("auto_map", None)
    fields = describe(stock)
    for layer, cached in zip(fields["backbone_layers"], DynamicCache(config=config).layers, strict=False):
        window = getattr(cached, "sliding_window", None) or fields["max_position_embeddings"]
        if layer.get("kv_heads") and not layer.get("window") and window < fields["max_position_embeddings"]:
            raise StrataError(
                f"{config.model_type} cannot be hosted. Its cache obeys a sliding_window or attention_chunk_size that "
                "its attention ignores, so it computes one thing with a cache and another without."
            )
    return fields


def hosted_config(config: PreTrainedConfig) -> StrataConfig:
    """The all-global StrataConfig that hosts this checkpoint's text decoder, or an error that says why none does."""
    stock = _empty_decoder(config)
    _fill_with_zeros(stock)
    return StrataConfig(**_describe(stock))


def host_under(config: StrataConfig, stock: Any) -> StrataForCausalLM:
    """Take `stock` over under `config`, which keeps its plan, and learns what only the loaded model can tell."""
    found = _describe(stock)
    if found["backbone_layers"] != config.backbone_layers:
        raise StrataError(f"{stock.config.model_type} cannot be hosted. Its attention changes with its weights.")
    config.update({name: found[name] for name in ("backbone_config", "tie_word_embeddings", "dtype")})
    return StrataForCausalLM(config, stock).eval()


def use_usual_attention(stock: Any) -> None:
    stock.set_attn_implementation("sdpa" if stock._supports_sdpa else "eager")


def unhosted(model: StrataForCausalLM) -> Any:
    """A stock model on a hosted one's weights, with its family's usual attention and no graph adapter."""
    stock = shallow_copy(model.stock)
    stock.base_model._modules.pop("graph_adapter", None)
    stock.generation_config = model.generation_config
    use_usual_attention(stock)
    return stock


class Misfits(NamedTuple):
    missing: dict[str, Shape]  # by the model's names, with the shapes that it needs
    unexpected: list[str]
    mismatched: list[tuple[str, Shape, Shape]]  # as stored, and as needed


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would warn of every misfit, and of each part of a quantized matrix."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


def find_misfits(kind: Any, config: Any, stored: Mapping[str, Shape]) -> Misfits:
    """What `kind.from_pretrained` would find in tensors of these shapes, renamed and joined as it would. On meta.

    Each quantizer has its own names and shapes for a matrix, so of a quantized one only the presence is checked.
    """
    config, tensors = copy.deepcopy(config), {name: torch.empty(shape, device="meta") for name, shape in stored.items()}
    quantized = vars(config).pop("quantization_config", None) is not None
    options = {"device_map": {"": "meta"}, "use_kernels": False, "ignore_mismatched_sizes": True}
    with _without_load_report():
        model, info = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True, **options
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    unexpected = sorted(name for name in info["unexpected_keys"] if not STALE_BUFFERS.fullmatch(name))
    packed = set()
    if quantized:
        matrices = {name.rpartition(".")[0] for name, shape in shapes.items() if len(shape) > 1}
        owners = {name: innermost(name, matrices) for name in unexpected}
        unexpected, packed = [name for name in unexpected if owners[name] is None], set(owners.values())

    def is_plain(name: str) -> bool:
        return len(shapes[name]) < 2 or name.rpartition(".")[0] not in packed

    return Misfits(
        {name: shapes[name] for name in sorted(info["missing_keys"]) if is_plain(name)},
        unexpected,
        sorted((name, tuple(has), tuple(needs)) for name, has, needs in info["mismatched_keys"] if is_plain(name)),
    )


def innermost(name: str, modules: Container[str]) -> str | None:
    """Of `modules`, the path of the one nearest to the tensor `name`."""
    while name := name.rpartition(".")[0]:
        if name in modules:
            return name
    return None
