"""A model in a folder, on the Hub or in memory, whose files, tokenizer and weights are read on demand."""

import copy
import os
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import CHAT_TEMPLATE_DIR

from strata.convert.dropped import holds_weights, misfits_among, stored_names
from strata.convert.families import STALE_BUFFERS
from strata.convert.hub import (
    HubError,
    NotCachedError,
    expand,
    explain,
    find_on_hub,
    is_folder,
    list_on_hub,
    tensor_names_on_hub,
    using_hub,
)
from strata.convert.quantized import Quantized, forget_quantized_form
from strata.convert.templates import add_processor_templates, add_templates, named_template_files
from strata.convert.tokenizer import read_tekken, split_as_tekken
from strata.convert.weights import MERGE_FIRST, check_in_memory, is_quantized, keep_unpacked, shallow_copy
from strata.errors_strata import StrataError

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


def _find_origin(model: PreTrainedModel) -> Path | None:
    """The config.json that a model in memory was loaded with, if that is still at hand."""
    if not (name := model.name_or_path):
        return None
    if (path := Path(name, "config.json")).is_file():
        return path
    with suppress(HFValidationError):
        cached = try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str):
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

    @cached_property
    def _hub_files(self) -> list[str]:
        """Of its files on the Hub. Offline, those that were never downloaded may be missing. A folder has none."""
        return [] if self.commit is None else list_on_hub(self.location, self.commit)

    def _named_templates(self) -> list[str]:
        at_hand = [f"{CHAT_TEMPLATE_DIR}/{path.name}" for path in Path(self.location, CHAT_TEMPLATE_DIR).glob("*")]
        return named_template_files(at_hand if self.commit is None else self._hub_files)

    def tensor_names(self) -> set[str]:
        """Of all tensors in its files. For a model in memory, only in those that are at hand."""
        if self.config_file is None:
            return set()
        folder = self.config_file.parent
        names = stored_names(folder)
        if self.commit is not None and self.in_memory is None and not constants.HF_HUB_OFFLINE:
            for file in filter(holds_weights, self._hub_files):
                if not (folder / file).exists():
                    names.update(tensor_names_on_hub(self.location, self.commit, file))
        return names

    @cached_property
    def quantized(self) -> Quantized | None:
        """How its files are quantized."""
        return None if self.config_file is None else Quantized.read(self.config_file)

    def is_dequantized(self, dtype: torch.dtype | None) -> bool:
        return self.in_memory is None and self.quantized is not None and self.quantized.is_dequantized(dtype)

    def _fetch_extras(self, names: Sequence[str]) -> dict[str, Path]:
        found, unknown = self.find_files(names)
        if unknown:
            warnings.warn(
                f"HF_HUB_OFFLINE is set, so if {self.location} has {' or '.join(unknown)}, that is not used.",
                stacklevel=2,
            )
        return found

    def _find_extra(self, name: str) -> Path | None:
        return self._fetch_extras([name]).get(name)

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
        extras = self._fetch_extras([*_TOKENIZER_EXTRAS, *self._named_templates()])
        with reading("tokenizer", self.location):
            tokenizer: PreTrainedTokenizerBase
            if (tekken := found.get("tekken.json")) and "tokenizer.json" not in found:
                tokenizer = read_tekken(tekken)
            else:
                tokenizer = AutoTokenizer.from_pretrained(self.location, **self._options, mistral_format=False)
                if tekken:
                    split_as_tekken(tokenizer, tekken)
            add_templates(tokenizer, extras, self._find_extra)
        return tokenizer

    def complete_tokenizer(self, given: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """A copy of the caller's tokenizer. One that was loaded from here gets what `AutoTokenizer` did not read."""
        tokenizer = copy.deepcopy(given)
        if os.path.normpath(given.name_or_path) == os.path.normpath(self.location):
            with reading("tokenizer", self.location):
                add_processor_templates(tokenizer, self._find_extra)
        return tokenizer

    def read_model(
        self,
        dtype: torch.dtype | None,
        device: torch.device | None = None,
        allow_unused: bool = False,
        kind: Any = AutoModelForCausalLM,
        **settings: Any,
    ) -> Any:
        """A model that is ours to change, in `dtype` or as stored. No weight is left to random initialisation.

        Args:
            device: Where quantized files are loaded, by default the GPU. Others are loaded on the CPU.
            allow_unused: Accept even stored tensors that lie within its layers and have no place there.
        """
        if self.in_memory is not None:
            model = self._borrow(dtype)
        else:
            if self.quantized is not None:
                with reading("quantized weights", self.location):
                    settings |= self.quantized.settings(dtype, device)
            model = self._load(kind, dtype, allow_unused, settings)
            if self.is_dequantized(dtype):
                forget_quantized_form(model)
        keep_unpacked(model)
        return model

    def _borrow(self, dtype: torch.dtype | None) -> Any:
        assert self.in_memory is not None
        model = shallow_copy(self.in_memory)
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
            faults = {
                "missing": info["missing_keys"],
                "unexpected": [] if allow_unused else misfits_among(model, info["unexpected_keys"]),
                "mismatched": [name for name, *_ in info["mismatched_keys"]],
            }
            for fault, keys in faults.items():
                if names := sorted(key for key in keys if not STALE_BUFFERS.fullmatch(key)):
                    raise StrataError(
                        f"the weights do not fit the config; {len(names)} {fault} tensors, such as "
                        f"{', '.join(names[:3])}."
                    )
        return model
