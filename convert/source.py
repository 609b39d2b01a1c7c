"""Opening a source model, from a folder or the Hub, as a Strata model."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from strata.configuration_strata import StrataConfig
from strata.convert.equivalence import check_logits, probe_logits
from strata.convert.families import FAMILIES, convert_config, convert_tensors
from strata.convert.files import read_json
from strata.convert.pretrained import Pretrained, choose_context, reading
from strata.errors_strata import StrataError
from strata.modeling_strata import StrataForCausalLM


@dataclass(frozen=True, kw_only=True)
class Source(Pretrained):
    """A model whose config is known to convert. Its weights have not been read yet."""

    model_type: str
    config: StrataConfig
    tokenizer: PreTrainedTokenizerBase | None

    @property
    def is_strata(self) -> bool:
        return self.model_type == StrataConfig.model_type

    def choose_context(self, context: int | None) -> int:
        return choose_context(self.config, context, self.location)


@dataclass(frozen=True)
class Converted:
    model: StrataForCausalLM
    tokenizer: PreTrainedTokenizerBase | None
    source_logits: torch.Tensor


def _unsupported(model_type: object) -> StrataError:
    return StrataError(f"model_type {model_type!r} is not supported. Supported: {', '.join(FAMILIES)}.")


def read_source_config(config_file: Path, location: str) -> tuple[str, StrataConfig]:
    """The source's model type, and the config that it has as a Strata model."""
    with reading("config", location):
        model_type = PreTrainedConfig.get_config_dict(config_file)[0].get("model_type")
        if model_type == StrataConfig.model_type:
            return model_type, StrataConfig.from_pretrained(config_file)
        if model_type in FAMILIES:
            return model_type, convert_config(AutoConfig.from_pretrained(config_file, trust_remote_code=False))
        raise _unsupported(model_type)


def open_source(location: str | Path, revision: str | None = None) -> Source:
    """Read the config and the tokenizer, and refuse what cannot convert before any weights are fetched."""
    found = Pretrained.find(location, revision)
    model_type, config = read_source_config(found.config_file, found.location)
    return Source(**vars(found), model_type=model_type, config=config, tokenizer=found.read_tokenizer())


def open_config(found: Pretrained) -> Source:
    """A source of which only the config is wanted. People write those by hand, so any encoding will do."""
    content = read_json(found.config_file)
    with reading("config", found.location):
        if not isinstance(content, dict) or "model_type" not in content:
            raise StrataError('a config is a JSON object with a "model_type", such as "strata" or "llama".')
        if (model_type := content["model_type"]) == StrataConfig.model_type:
            config = StrataConfig.from_dict(content)
        elif model_type in FAMILIES:
            config = convert_config(stock := AutoConfig.for_model(**content))
            config.dtype = stock.dtype
        else:
            raise _unsupported(model_type)
    return Source(**vars(found), model_type=model_type, config=config, tokenizer=None)


def load_converted(source: Source, dtype: torch.dtype | None = None) -> Converted:
    """Load the weights on the CPU, in `dtype` or as stored, and check the result against the source's logits."""
    original = source.read_model(dtype)
    if isinstance(original, StrataForCausalLM):
        original.config = original.model.config = source.config
        with original.using_head_modes(None), original.using_compression():
            return Converted(original, source.tokenizer, probe_logits(original))

    config = source.config
    # transformers unties a checkpoint whose two matrices differ, whatever its config says.
    config.tie_word_embeddings = original.lm_head.weight is original.get_input_embeddings().weight
    with torch.device("meta"):
        model = StrataForCausalLM(config)
    model.load_state_dict(dict(convert_tensors(source.model_type, original.state_dict())), assign=True)
    model.tie_weights()
    model.eval()
    model.generation_config = copy.deepcopy(original.generation_config)
    model.generation_config.cache_implementation = None  # no stock cache can hold two kinds of head
    # Otherwise transformers may rebuild the settings from our config, which does not hold them.
    model.generation_config._from_model_config = False
    converted = Converted(model, source.tokenizer, probe_logits(original))
    check_logits(model, converted.source_logits)
    return converted
