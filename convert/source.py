"""Opening a model as a Strata model, which is checked by its logits."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from strata.configuration_strata import CALIBRATION_FILE, StrataConfig, max_context
from strata.convert.dropped import dropped_notes, find_dropped, remove_additions
from strata.convert.families import (
    NativeDecoderError,
    as_stock,
    convert_config,
    convert_tensors,
    family_of,
    spelled_out,
)
from strata.convert.formats import read_json
from strata.convert.hosting import (
    NO_REMOTE_CODE,
    check_remote_code,
    host_under,
    hosted_config,
    other_towers,
    stock_class,
    text_decoder,
    unhosted,
)
from strata.convert.parity import Probe, check_logits, take_probe, take_probes
from strata.convert.plan import read_calibration
from strata.convert.precision import HALF_PRECISION, check_precision, check_weights, sample_ids
from strata.convert.pretrained import Pretrained, reading
from strata.convert.spreading import connect, disconnect
from strata.convert.weights import MERGE_FIRST, is_quantized
from strata.errors_strata import StrataError
from strata.modeling_strata import StrataForCausalLM

MAX_DEFAULT_CONTEXT = 8192
ADAPTER_CONFIG = "adapter_config.json"  # PEFT's


def choose_context(config: Any, context: int | None, name: str) -> int:
    """`context`, if the model has that many positions. By default all that it has, up to MAX_DEFAULT_CONTEXT."""
    config = config.get_text_config()
    limit = max_context(config) if getattr(config, "max_position_embeddings", None) else 0  # recurrent models have none
    if context is not None and 0 < limit < context:
        origin = "max_position_embeddings" if limit == config.max_position_embeddings else "with YaRN's factor"
        raise StrataError(
            f"--context {context} is past the {limit} positions of {name} ({origin}). Use at most {limit}."
        )
    return context or (min(limit, MAX_DEFAULT_CONTEXT) if limit > 0 else MAX_DEFAULT_CONTEXT)


@dataclass(frozen=True, kw_only=True)
class Source(Pretrained):
    """A model whose config is known to convert. Its weights have not been read yet."""

    model_type: str
    config: StrataConfig
    tokenizer: PreTrainedTokenizerBase | None
    stock_config: Any = None  # the checkpoint's own, if it is to be hosted

    @property
    def is_strata(self) -> bool:
        return self.model_type == StrataConfig.model_type

    @property
    def other_towers(self) -> list[str]:
        """Those of a multimodal source that are left out."""
        return [] if self.stock_config is None else other_towers(self.stock_config)

    def choose_context(self, context: int | None) -> int:
        return choose_context(self.config, context, self.location)

    def check_savable(self) -> None:
        """For a job that ends by writing the weights."""
        if (model := self.in_memory) is None or not is_quantized(model):
            return
        if (quantizer := getattr(model, "hf_quantizer", None)) is None or not quantizer.is_serializable():
            raise StrataError(
                "transformers cannot save these quantized weights, as after torchao's `quantize_`. Load the model with "
                "`quantization_config=` instead, or run the job before quantizing it."
            )


@dataclass(frozen=True)
class Converted:
    model: StrataForCausalLM
    tokenizer: PreTrainedTokenizerBase | None
    probes: list[Probe]  # of the source
    reference: Probe | None  # for a model in 16 bits: its weights as the source stores them, computed in float32
    notes: list[str]  # on what of the source it lacks
    _dtypes: dict[str, torch.dtype] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._dtypes.update({name: tensor.dtype for name, tensor in self._tensors()}, **{"": self.model.dtype})

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [*self.model.named_parameters(), *self.model.named_buffers()]

    def restore(self) -> None:
        """Back to the CPU, each tensor in the dtype that it was loaded in: some families keep a few in float32."""
        if not is_quantized(self.model):
            disconnect(self.model)
            self.model.to("cpu")
            for name, tensor in self._tensors():
                tensor.data = tensor.data.to(self._dtypes.get(name, self._dtypes[""]))


def _check_model_type(content: dict[str, Any]) -> None:
    if (model_type := content.get("model_type")) is None:
        raise StrataError('a config is a JSON object with a "model_type", such as "strata" or "llama".')
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        if content.get("auto_map"):
            raise StrataError(f"model_type {model_type!r} needs model code of its own (auto_map). {NO_REMOTE_CODE}")
        raise StrataError(f"model_type {model_type!r} is not supported by this version of transformers. Upgrade that.")


def read_plain_config(found: Pretrained) -> Any:
    """The checkpoint's own config. No code that comes with it is run."""
    with reading("config", found.location):
        if found.in_memory is not None:
            return found.read_config()
        _check_model_type(PreTrainedConfig.get_config_dict(str(found.config_file))[0])
        return AutoConfig.from_pretrained(str(found.config_file), trust_remote_code=False)


def native_config(config: Any) -> StrataConfig | None:
    """The config that a stock model has on our own decoder. None if that lacks its family, or one of its features."""
    with suppress(NativeDecoderError):
        return convert_config(config) if family_of(config.model_type) else None
    return None


def _load_calibration(found: Pretrained, config: StrataConfig) -> None:
    """A config file has only its hash."""
    if not isinstance(config.calibration, str):
        return
    is_local = found.config_file is not None and found.commit is None  # `location` may be a bare config file
    path = found.config_file.with_name(CALIBRATION_FILE) if found.config_file and is_local else None
    config.calibration = read_calibration(
        path or found.find_file(CALIBRATION_FILE), config.calibration, config.attention_layers
    )


def _source_of(found: Pretrained, config: Any, hosted: bool) -> Source:
    """Chooses the backbone."""
    with reading("config", found.location):
        stock_config, model_type = None, family_of(config.model_type) or config.model_type
        if model_type == StrataConfig.model_type:
            if hosted and not config.is_hosted:
                raise StrataError(
                    "--hosted applies to a stock model, and this one is on Strata's own decoder. Run `strata export`, "
                    "and give its folder with --hosted and its plan.json as --plan."
                )
            _load_calibration(found, config)
        else:
            check_remote_code(config)
            ours = native_config(config)
            if hosted or ours is None or (found.in_memory is not None and is_quantized(found.in_memory)):
                stock_config, ours = config, hosted_config(config)
            ours.dtype, config = config.dtype, ours
    given = {entry.name: getattr(found, entry.name) for entry in fields(Pretrained)}
    return Source(**given, model_type=model_type, config=config, tokenizer=None, stock_config=stock_config)


def open_source(location: Any, revision: str | None = None, hosted: bool = False, tokenizer: Any = None) -> Source:
    """Read the config and the tokenizer, and refuse what cannot convert before any weights are fetched.

    `location` is a folder, a Hub id or a model in memory. A `tokenizer` replaces the one that is stored with it.
    `hosted` hosts even a model that our own decoder could run.
    """
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise StrataError(f"tokenizer must be one that `AutoTokenizer` gives; got a {type(tokenizer).__name__}.")
    found = Pretrained.find(location, revision)
    source = _source_of(found, read_plain_config(found), hosted)
    return replace(
        source, tokenizer=found.read_tokenizer() if tokenizer is None else found.complete_tokenizer(tokenizer)
    )


def open_config(found: Pretrained, hosted: bool = False) -> Source:
    """A source of which only the config is wanted. People write those by hand, so any encoding will do."""
    assert found.config_file is not None
    content = read_json(found.config_file)
    with reading("config", found.location):
        _check_model_type(content if isinstance(content, dict) else {})
        is_strata = content["model_type"] == StrataConfig.model_type
        config = StrataConfig.from_dict(content) if is_strata else AutoConfig.for_model(**content)
    return _source_of(found, config, hosted)


def _read_original(source: Source, dtype: torch.dtype | None, device: torch.device | None) -> Any:
    """The source as its own class. Only eager attention computes all of a family: sdpa leaves out Gemma 2's softcap."""
    if source.is_strata:
        model = source.read_model(dtype, device)
        if source.is_dequantized(dtype):
            vars(source.config).pop("quantization_config", None)
        if not source.config.is_hosted:
            model.config = model.strata_model.config = source.config
        return model
    if not source.config.is_hosted:
        return source.read_model(dtype, device, **spelled_out(source.model_type, source.config))
    config = source.stock_config  # a class that serves several families would read the file as its own
    whole = source.read_model(dtype, device, kind=stock_class(config), config=config, attn_implementation="eager")
    whole.set_attn_implementation("eager")
    return whole


def _probe_original(source: Source, original: Any) -> list[Probe]:
    if not source.is_strata:
        return take_probes(original)
    if not source.config.is_hosted:
        return take_probes(original)
    with original.as_stock() as stock:
        return take_probes(stock)


def _on_native_decoder(source: Source, original: Any) -> StrataForCausalLM:
    # transformers unties a checkpoint whose two matrices differ, whatever its config says.
    source.config.tie_word_embeddings = original.lm_head.weight is original.get_input_embeddings().weight
    with torch.device("meta"):
        model = StrataForCausalLM(source.config)
    model.load_state_dict(dict(convert_tensors(source.model_type, original.state_dict())), assign=True)
    model.tie_weights()
    model.generation_config = original.generation_config
    return model.eval()


def _as_strata(source: Source, original: Any) -> StrataForCausalLM:
    """It takes over the weights of `original`."""
    if not source.config.is_hosted:
        model = original if source.is_strata else _on_native_decoder(source, original)
    elif not source.is_strata:
        model = host_under(source.config, text_decoder(original))
    else:
        original.stock.generation_config, source.config.dtype = original.generation_config, original.dtype
        model = StrataForCausalLM(source.config, original.stock).eval()
    disconnect(original)
    return connect(model)


def _shed(source: Source, original: Any) -> list[str]:
    """Returns the names of the source's tensors that a Strata model lacks. Added heads are taken from `original`."""
    in_memory = source.in_memory is not None
    added = remove_additions(original) if in_memory else []
    return added + find_dropped(original, source.tensor_names(), source.quantized is not None, in_memory)


def _settle_generation(model: StrataForCausalLM) -> None:
    if stock_cache := model.generation_config.cache_implementation:
        warnings.warn(
            f"cache_implementation={stock_cache!r} is left out of the generation config: Strata has its own cache.",
            stacklevel=3,
        )
        model.generation_config.cache_implementation = None
    # Otherwise transformers may rebuild the settings from our config, which does not hold them.
    model.generation_config._from_model_config = False


def _reference_of(model: StrataForCausalLM, source: Source, dtype: torch.dtype) -> Probe:
    """What `model` must compute once it is in `dtype`."""
    check_weights(model, dtype)
    return take_probe(model, sample_ids(source.config, source.tokenizer))


def _reference_before_cast(source: Source, dtype: torch.dtype | None, device: torch.device | None) -> Probe | None:
    """None unless `dtype` rounds the source to 16 bits. What that loses shows only against the weights as stored."""
    stored_dtype = (source.in_memory or source.config).dtype
    if dtype is None or dtype not in HALF_PRECISION or dtype == stored_dtype or source.is_dequantized(dtype):
        return None
    original = _read_original(source, None, device)
    with reading("weights", source.location):
        if source.in_memory is not None:
            remove_additions(original)
        model = _as_strata(source, original)
    return _reference_of(model, source, dtype)


def load_converted(source: Source, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Converted:
    """Load the weights, in `dtype` or as stored, and check the result against the source's logits.

    A model in 16 bits must also work in them, since it is used so even where a job measures it in float32.
    Quantized weights are loaded on `device`, by default the GPU.
    """
    # transformers would load an adapter on top of the weights.
    if source.in_memory is None and source.find_files([ADAPTER_CONFIG])[0]:
        raise StrataError(f"{source.location} holds {ADAPTER_CONFIG} beside its weights. {MERGE_FIRST}")
    is_hosted = source.config.is_hosted
    reference = _reference_before_cast(source, dtype, device)
    original = _read_original(source, dtype, device)
    with reading("weights", source.location):
        probes = _probe_original(source, original)
        notes = dropped_notes(_shed(source, original))
        model = _as_strata(source, original)
    if source.quantized is not None and source.is_dequantized(dtype):
        notes.append(f"The source's weights are quantized with {source.quantized.method}. These are dequantized.")
    if not source.is_strata:
        _settle_generation(model)
    if is_hosted or not source.is_strata:  # a hosted folder's layers are those of whichever transformers is installed
        check_logits(model, probes, thorough=is_hosted)
    if reference is None and model.dtype in HALF_PRECISION and not is_quantized(model):
        reference = _reference_of(model, source, model.dtype)
    if reference is not None:
        check_precision(model, reference)
    return Converted(model, source.tokenizer, probes, reference, notes)


def stock_twin(model: StrataForCausalLM, preferred: str) -> Any:
    """A stock model that computes what `model` does with every head global. None if no family fits."""
    if model.stock is not None:
        return unhosted(model)
    if (twin := None if is_quantized(model) else as_stock(model, preferred)) is not None:
        check_logits(model, take_probes(twin))
    return twin
