"""Opening a source model, from a folder or the Hub, as a Strata model."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import cached_file

from strata.configuration_strata import StrataConfig
from strata.convert.equivalence import check_logits, probe_logits
from strata.convert.families import FAMILIES, convert_config, convert_tensors
from strata.errors_strata import StrataError
from strata.modeling_strata import StrataForCausalLM

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


@dataclass(frozen=True)
class Source:
    """A model whose config is known to convert. Its weights have not been read yet."""

    location: str
    revision: str | None
    commit: str | None  # None for a folder
    model_type: str
    config: StrataConfig
    tokenizer: PreTrainedTokenizerBase | None

    @property
    def is_strata(self) -> bool:
        return self.model_type == StrataConfig.model_type

    @property
    def name(self) -> str:
        """A name for reports. They get published, so it leaves out the user's folders."""
        return self.location if self.commit else Path(self.location).resolve().name


@dataclass(frozen=True)
class Converted:
    model: StrataForCausalLM
    tokenizer: PreTrainedTokenizerBase | None
    source_logits: torch.Tensor


@contextmanager
def _reading(part: str, location: str) -> Iterator[None]:
    """Turn the many ways in which transformers refuses a folder into one message."""
    try:
        yield
    except StrataError as error:
        raise type(error)(f"{location}: {error}") from error
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RuntimeError,
        ImportError,
        EOFError,
        SafetensorError,
        StrictDataclassError,
        pickle.UnpicklingError,
    ) as error:
        raise StrataError(f"Cannot read the {part} of {location}: {' '.join(str(error).split())}") from error


def _find_config(location: str, revision: str | None) -> Path:
    path = Path(location)
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise StrataError(f"{location} has no config.json. Give a folder written by `save_pretrained`.")
        return path / "config.json"
    if path.exists():
        raise StrataError(f"{location} is a file. Give the model's folder, or a Hub id.")
    if path.is_absolute() or location.startswith(".") or location.count("/") > 1:
        raise StrataError(f"The model folder {location} does not exist.")
    try:
        return Path(str(cached_file(location, "config.json", revision=revision)))
    except (OSError, ValueError) as error:
        raise StrataError(
            f"{location} is not a folder, and the Hub gave no such model ({str(error).splitlines()[0].strip()}). "
            "Check the name and the connection; a private or gated model needs `hf auth login`."
        ) from error


def open_source(location: str | Path, revision: str | None = None) -> Source:
    """Read the config and the tokenizer, and refuse what cannot convert before any weights are fetched."""
    location = str(Path(location).expanduser()) if str(location).startswith("~") else str(location)
    config_file = _find_config(location, revision)
    # In the Hub's cache, a snapshot's folder is named after its commit.
    commit = None if Path(location).is_dir() else config_file.parent.name
    with _reading("config", location):
        model_type = PreTrainedConfig.get_config_dict(config_file)[0].get("model_type")
        if model_type == StrataConfig.model_type:
            config = StrataConfig.from_pretrained(config_file)
        elif model_type in FAMILIES:
            config = convert_config(AutoConfig.from_pretrained(config_file, trust_remote_code=False))
        else:
            raise StrataError(f"model_type {model_type!r} is not supported. Supported: {', '.join(FAMILIES)}.")
    with _reading("tokenizer", location):
        tokenizer = None
        # Without these files AutoTokenizer builds an empty tokenizer, with no error.
        if any(
            cached_file(location, name, revision=revision, _raise_exceptions_for_missing_entries=False)
            for name in _TOKENIZER_FILES
        ):
            tokenizer = AutoTokenizer.from_pretrained(location, revision=revision, trust_remote_code=False)
    return Source(location, revision, commit, model_type, config, tokenizer)


def load_converted(source: Source, dtype: torch.dtype | None = None) -> Converted:
    """Load the weights on the CPU, in `dtype` or as stored, and check the result against the source's logits."""
    with _reading("weights", source.location):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source.location,
            revision=source.revision,
            dtype=dtype or "auto",
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are listed, and refused by name below
        )
        original, info = loaded
        for kind in ("missing", "unexpected", "mismatched"):
            if names := sorted(key if isinstance(key, str) else key[0] for key in info[f"{kind}_keys"]):
                raise StrataError(
                    f"the weights do not fit the config; {len(names)} {kind} tensors, such as {', '.join(names[:3])}."
                )
    if isinstance(original, StrataForCausalLM):
        original.config = original.model.config = source.config
        with original.using_head_modes(None):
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
