"""Opening a model, from a folder or the Hub, as itself or as a Strata model that is checked by its logits."""

import copy
import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from strata.configuration_strata import CALIBRATION_FILE, StrataConfig, max_context
from strata.convert.families import (
    STALE_BUFFERS,
    OwnDecoderError,
    as_stock,
    convert_config,
    convert_tensors,
    family_of,
    spelled_out,
)
from strata.convert.formats import read_json
from strata.convert.hosting import (
    OWN_CODE,
    check_own_code,
    host_under,
    hosted_config,
    other_towers,
    stock_class,
    text_decoder,
    unhosted,
)
from strata.convert.hub import HubError, NotCachedError, expand, explain, find_on_hub, is_folder, using_hub
from strata.convert.plan import read_calibration
from strata.convert.precision import HALF_PRECISION, check_precision, check_weights, sample_ids
from strata.convert.proof import Probe, all_global, check_logits, take_probe, take_probes
from strata.convert.tokenizer import read_tekken, split_as_tekken
from strata.convert.weights import MERGE_FIRST, borrow, check_in_memory, is_quantized, keep_unpacked
from strata.errors_strata import StrataError
from strata.modeling_strata import StrataForCausalLM

MAX_DEFAULT_CONTEXT = 8192
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")
# transformers goes on without these when the Hub fails to deliver them.
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
_WEIGHT_FILES = tuple(
    f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
)
_UNREADABLE = (
    *(OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError, EOFError),
    *(SafetensorError, StrictDataclassError, pickle.UnpicklingError),
)
ADAPTER_CONFIG = "adapter_config.json"  # PEFT's
IN_MEMORY = "the model in memory"


@contextmanager
def reading(part: str, location: str) -> Iterator[None]:
    """Turn the many ways in which transformers refuses a folder into one message."""
    try:
        yield
    except HubError:
        raise
    except StrataError as error:
        raise type(error)(f"{location}: {error}") from error
    except Exception as error:
        if message := explain(error, location):
            raise HubError(message) from error
        if not isinstance(error, _UNREADABLE):
            raise
        raise StrataError(f"Cannot read the {part} of {location}: {' '.join(str(error).split())}") from error


def _find_config(location: str, revision: str | None) -> Path:
    missing = StrataError(
        f"{location} has no config.json. Give a folder written by `save_pretrained`. The published release needs "
        f"`strata convert` first. {MERGE_FIRST}"
    )
    if is_folder(location):
        if not Path(location, "config.json").is_file():
            raise missing
        return Path(location, "config.json")
    try:
        with using_hub(location, revision):
            return Path(hf_hub_download(location, "config.json", revision=revision))
    except EntryNotFoundError as error:
        raise missing from error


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


def _find_origin(model: PreTrainedModel) -> Path | None:
    """The config.json that a model in memory was loaded with, if that is still at hand."""
    if not (name := model.name_or_path):
        return None
    if (path := Path(name, "config.json")).is_file():
        return path
    with suppress(HFValidationError):
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            return Path(cached)
    return None


@dataclass(frozen=True)
class Pretrained:
    """A model that has been found. Its parts are read on demand.

    One in memory gives its own config and weights. Its other files are those of where it was loaded from, if any.
    """

    location: str
    revision: str | None
    config_file: Path | None  # None only for a model in memory that has no files
    trust_remote_code: bool = False
    in_memory: PreTrainedModel | None = None  # the caller's, which is never changed

    @classmethod
    def find(cls, location: Any, revision: str | None = None, trust_remote_code: bool = False) -> "Pretrained":
        if isinstance(location, str | os.PathLike):
            location = expand(Path(location) if not isinstance(location, str) else location)
            return cls(location, revision, _find_config(location, revision), trust_remote_code)
        model = check_in_memory(location)
        if revision is not None:
            raise StrataError("A model in memory has no revision. Leave that out, or give the model's Hub id.")
        origin = _find_origin(model)
        return cls(str(model.name_or_path) if origin else IN_MEMORY, None, origin, trust_remote_code, model)

    @property
    def commit(self) -> str | None:
        """None for a folder or a file. In the Hub's cache, a snapshot's folder is named after its commit."""
        return None if self.config_file is None or Path(self.location).exists() else self.config_file.parent.name

    @property
    def name(self) -> str:
        """A name for reports. They get published, so it leaves out the user's folders."""
        if self.config_file is None:
            return type(self.in_memory).__name__
        return self.location if self.commit else Path(self.location).resolve().name

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def find_file(self, name: str) -> Path | None:
        """None only for a file that the model is known not to have. If the Hub cannot say, that is a HubError."""
        if self.config_file is None:
            return None
        if self.commit is not None:
            return find_on_hub(self.location, self.commit, name)
        return path if (path := Path(self.location, name)).is_file() else None

    def find_files(self, names: Sequence[str]) -> tuple[dict[str, Path], list[str]]:
        """For files that a job can do without: those that there are, and those that are unknown while offline."""
        found, unknown = {}, []
        for name in names:
            try:
                if path := self.find_file(name):
                    found[name] = path
            except NotCachedError:
                unknown.append(name)
        return found, unknown

    def _fetch_extras(self, names: Sequence[str]) -> None:
        if unknown := self.find_files(names)[1]:
            warnings.warn(
                f"HF_HUB_OFFLINE is set, so if {self.location} has {' or '.join(unknown)}, that is not used.",
                stacklevel=2,
            )

    def read_config(self) -> Any:
        if self.in_memory is not None:
            return copy.deepcopy(self.in_memory.config)
        with reading("config", self.location):
            return AutoConfig.from_pretrained(self.location, **self._options)

    def read_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Always one that `save_pretrained` writes in transformers' own form, whatever else is installed."""
        found, unknown = self.find_files(_TOKENIZER_FILES)
        if not found:  # AutoTokenizer would build an empty tokenizer, with no error
            if unknown:
                raise NotCachedError.of(self.location, unknown[0])
            return None
        self._fetch_extras(_TOKENIZER_EXTRAS)
        with reading("tokenizer", self.location):
            if (tekken := found.get("tekken.json")) and "tokenizer.json" not in found:
                return read_tekken(tekken)
            tokenizer = AutoTokenizer.from_pretrained(self.location, **self._options, mistral_format=False)
            if tekken:
                split_as_tekken(tokenizer, tekken)
        return tokenizer

    def read_model(
        self, dtype: torch.dtype | None, allow_unused: bool = False, kind: Any = AutoModelForCausalLM, **settings: Any
    ) -> Any:
        """A model that is ours to change, in `dtype` or as stored. No weight is left to random initialisation."""
        model = self._load(kind, dtype, allow_unused, settings) if self.in_memory is None else self._borrow(dtype)
        keep_unpacked(model)
        return model

    def _borrow(self, dtype: torch.dtype | None) -> Any:
        assert self.in_memory is not None
        model = borrow(self.in_memory)
        if dtype in (None, model.dtype):
            return model
        if is_quantized(model):
            raise StrataError(f"Quantized weights cannot be cast. Leave out dtype, or load the model in {dtype}.")
        for parameter in model.parameters():  # `to` would also round the rotary frequencies
            parameter.data = parameter.data.to(dtype)
        return model

    def _load(self, kind: Any, dtype: torch.dtype | None, allow_unused: bool, settings: dict[str, Any]) -> Any:
        self._fetch_extras(["generation_config.json"])
        for name in _WEIGHT_FILES:  # transformers takes one that the Hub fails to deliver for absent
            if self.find_files([name])[0]:
                break
        with reading("weights", self.location):
            loaded: Any = kind.from_pretrained(
                self.location,
                dtype=dtype or "auto",
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and refused by name below
                **self._options,
                **settings,
            )
            model, info = loaded
            for fault in ("missing", "mismatched") if allow_unused else ("missing", "unexpected", "mismatched"):
                keys = (key if isinstance(key, str) else key[0] for key in info[f"{fault}_keys"])
                if names := sorted(key for key in keys if not STALE_BUFFERS.fullmatch(key)):
                    raise StrataError(
                        f"the weights do not fit the config; {len(names)} {fault} tensors, such as "
                        f"{', '.join(names[:3])}."
                    )
        return model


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
    _dtypes: dict[str, torch.dtype] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._dtypes.update({name: tensor.dtype for name, tensor in self._tensors()}, **{"": self.model.dtype})

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [*self.model.named_parameters(), *self.model.named_buffers()]

    def restore(self) -> None:
        """Back to the CPU, each tensor in the dtype that it was loaded in: some families keep a few in float32."""
        if not is_quantized(self.model):
            self.model.to("cpu")
            for name, tensor in self._tensors():
                tensor.data = tensor.data.to(self._dtypes.get(name, self._dtypes[""]))


def _check_model_type(content: dict[str, Any]) -> None:
    if (model_type := content.get("model_type")) is None:
        raise StrataError('a config is a JSON object with a "model_type", such as "strata" or "llama".')
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        if content.get("auto_map"):
            raise StrataError(f"model_type {model_type!r} needs model code of its own (auto_map). {OWN_CODE}")
        raise StrataError(f"model_type {model_type!r} is not supported by this version of transformers. Upgrade that.")


def read_plain_config(found: Pretrained) -> Any:
    """The checkpoint's own config. No code that comes with it is run."""
    with reading("config", found.location):
        if found.in_memory is not None:
            return found.read_config()
        _check_model_type(PreTrainedConfig.get_config_dict(str(found.config_file))[0])
        return AutoConfig.from_pretrained(str(found.config_file), trust_remote_code=False)


def own_config(config: Any) -> StrataConfig | None:
    """The config that a stock model has on our own decoder. None if that lacks its family, or one of its features."""
    with suppress(OwnDecoderError):
        return convert_config(config) if family_of(config.model_type) else None
    return None


def _load_calibration(found: Pretrained, config: StrataConfig) -> None:
    """A config file has only its hash."""
    if config.calibration is None or hasattr(config.calibration, "tensors"):
        return
    is_local = found.config_file is not None and found.commit is None  # `location` may be a bare config file
    path = found.config_file.with_name(CALIBRATION_FILE) if found.config_file and is_local else None
    config.calibration = read_calibration(path or found.find_file(CALIBRATION_FILE), config.calibration, config)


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
            check_own_code(config)
            ours = own_config(config)
            if hosted or ours is None or (found.in_memory is not None and is_quantized(found.in_memory)):
                stock_config, ours = config, hosted_config(config)
            ours.dtype, config = config.dtype, ours
    return Source(**vars(found), model_type=model_type, config=config, tokenizer=None, stock_config=stock_config)


def open_source(location: Any, revision: str | None = None, hosted: bool = False, tokenizer: Any = None) -> Source:
    """Read the config and the tokenizer, and refuse what cannot convert before any weights are fetched.

    `location` is a folder, a Hub id or a model in memory. A `tokenizer` replaces the one that is stored with it.
    `hosted` hosts even a model that our own decoder could run.
    """
    if tokenizer is not None and not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise StrataError(f"tokenizer must be one that `AutoTokenizer` gives; got a {type(tokenizer).__name__}.")
    found = Pretrained.find(location, revision)
    source = _source_of(found, read_plain_config(found), hosted)
    return replace(source, tokenizer=found.read_tokenizer() if tokenizer is None else copy.deepcopy(tokenizer))


def open_config(found: Pretrained, hosted: bool = False) -> Source:
    """A source of which only the config is wanted. People write those by hand, so any encoding will do."""
    assert found.config_file is not None
    content = read_json(found.config_file)
    with reading("config", found.location):
        _check_model_type(content if isinstance(content, dict) else {})
        is_strata = content["model_type"] == StrataConfig.model_type
        config = StrataConfig.from_dict(content) if is_strata else AutoConfig.for_model(**content)
    return _source_of(found, config, hosted)


Prober = Callable[[Any], list[Probe]]
Loaded = tuple[StrataForCausalLM, list[Probe]]


def _load_strata(source: Source, dtype: torch.dtype | None, probe: Prober) -> Loaded:
    model = source.read_model(dtype)
    if not source.config.is_hosted:
        model.config = model.strata_model.config = source.config
        with all_global(model):
            return model, probe(model)
    with model.as_stock() as stock:
        probes, stock.generation_config = probe(stock), model.generation_config
    source.config.dtype = model.dtype
    return StrataForCausalLM(source.config, stock).eval(), probes


def _load_hosted(source: Source, dtype: torch.dtype | None, probe: Prober) -> Loaded:
    """Only eager attention computes all of a family: sdpa leaves out Gemma 2's softcap."""
    config = source.stock_config  # a class that serves several families would read the file as its own
    whole = source.read_model(dtype, kind=stock_class(config), config=config, attn_implementation="eager")
    with reading("weights", source.location):
        whole.set_attn_implementation("eager")
        probes = probe(whole)
        return host_under(source.config, text_decoder(whole)), probes


def _load_own(source: Source, dtype: torch.dtype | None, probe: Prober) -> Loaded:
    original, config = source.read_model(dtype, **spelled_out(source.model_type, source.config)), source.config
    # transformers unties a checkpoint whose two matrices differ, whatever its config says.
    config.tie_word_embeddings = original.lm_head.weight is original.get_input_embeddings().weight
    with torch.device("meta"):
        model = StrataForCausalLM(config)
    model.load_state_dict(dict(convert_tensors(source.model_type, original.state_dict())), assign=True)
    model.tie_weights()
    model.generation_config = original.generation_config
    return model.eval(), probe(original)


def _settle_generation(model: StrataForCausalLM) -> None:
    if stock_cache := model.generation_config.cache_implementation:
        warnings.warn(
            f"cache_implementation={stock_cache!r} is left out of the generation config: Strata has its own cache.",
            stacklevel=3,
        )
        model.generation_config.cache_implementation = None
    # Otherwise transformers may rebuild the settings from our config, which does not hold them.
    model.generation_config._from_model_config = False


def _load(source: Source, dtype: torch.dtype | None, probe: Prober) -> Loaded:
    load = _load_strata if source.is_strata else _load_hosted if source.config.is_hosted else _load_own
    return load(source, dtype, probe)


def _reference_of(model: StrataForCausalLM, source: Source, dtype: torch.dtype) -> Probe:
    """What `model` must compute once it is in `dtype`."""
    check_weights(model, dtype)
    with all_global(model):
        return take_probe(model, sample_ids(source.config, source.tokenizer))


def _reference_before_cast(source: Source, dtype: torch.dtype | None) -> Probe | None:
    """None unless `dtype` rounds the source to 16 bits. What that loses shows only against the weights as stored."""
    stored_dtype = (source.in_memory or source.config).dtype
    if dtype is None or dtype not in HALF_PRECISION or dtype == stored_dtype:
        return None
    stored, *_ = _load(source, None, probe=lambda _: [])
    return _reference_of(stored, source, dtype)


def load_converted(source: Source, dtype: torch.dtype | None = None) -> Converted:
    """Load the weights, in `dtype` or as stored, and check the result against the source's logits.

    A model in 16 bits must also work in them, since it is used so even where a job measures it in float32.
    """
    # transformers would load an adapter on top of the weights.
    if source.in_memory is None and source.find_files([ADAPTER_CONFIG])[0]:
        raise StrataError(f"{source.location} holds {ADAPTER_CONFIG} beside its weights. {MERGE_FIRST}")
    is_hosted = source.config.is_hosted
    reference = _reference_before_cast(source, dtype)
    model, probes = _load(source, dtype, take_probes)
    if not source.is_strata:
        _settle_generation(model)
    if is_hosted or not source.is_strata:  # a hosted folder's layers are those of whichever transformers is installed
        check_logits(model, probes, thorough=is_hosted)
    if reference is None and model.dtype in HALF_PRECISION and not is_quantized(model):
        reference = _reference_of(model, source, model.dtype)
    if reference is not None:
        with all_global(model):
            check_precision(model, reference)
    return Converted(model, source.tokenizer, probes, reference)


def stock_twin(model: StrataForCausalLM, preferred: str) -> Any:
    """A stock model that computes what `model` does with every head global. None if no family fits."""
    if model.stock is not None:
        return unhosted(model)
    if (twin := None if is_quantized(model) else as_stock(model, preferred)) is not None:
        check_logits(model, take_probes(twin))
    return twin
