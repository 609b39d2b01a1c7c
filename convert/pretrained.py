"""Opening any causal model, from a folder or the Hub, with errors that name the cause."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, StrictDataclassError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase
from transformers.utils import cached_file

from strata.convert.files import expand, is_folder
from strata.convert.hub import using_hub
from strata.errors_strata import StrataError

MAX_DEFAULT_CONTEXT = 8192
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json")


@contextmanager
def reading(part: str, location: str) -> Iterator[None]:
    """Turn the many ways in which transformers refuses a folder into one message."""
    try:
        with using_hub(location):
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
    missing = StrataError(
        f"{location} has no config.json. Give a folder written by `save_pretrained`. The published release needs "
        "`strata convert` first."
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
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0  # recurrent models have none
    if context is not None and 0 < limit < context:
        raise StrataError(
            f"--context {context} is past the {limit} positions of {name} (max_position_embeddings). "
            f"Use at most {limit}."
        )
    return context or (min(limit, MAX_DEFAULT_CONTEXT) if limit > 0 else MAX_DEFAULT_CONTEXT)


@dataclass(frozen=True)
class Pretrained:
    """A model that has been found. Its parts are read on demand."""

    location: str
    revision: str | None
    config_file: Path
    trust_remote_code: bool = False

    @classmethod
    def find(cls, location: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> "Pretrained":
        location = expand(location)
        return cls(location, revision, _find_config(location, revision), trust_remote_code)

    @property
    def commit(self) -> str | None:
        """None for a folder or a file. In the Hub's cache, a snapshot's folder is named after its commit."""
        return None if Path(self.location).exists() else self.config_file.parent.name

    @property
    def name(self) -> str:
        """A name for reports. They get published, so it leaves out the user's folders."""
        return self.location if self.commit else Path(self.location).resolve().name

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def find_file(self, name: str) -> Path | None:
        with using_hub(self.location, self.revision):
            path = cached_file(self.location, name, revision=self.revision, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def read_config(self) -> Any:
        with reading("config", self.location):
            return AutoConfig.from_pretrained(self.location, **self._options)

    def read_tokenizer(self) -> PreTrainedTokenizerBase | None:
        with reading("tokenizer", self.location):
            # Without these files AutoTokenizer builds an empty tokenizer, with no error.
            if not any(self.find_file(name) for name in _TOKENIZER_FILES):
                return None
            return AutoTokenizer.from_pretrained(self.location, **self._options)

    def read_model(self, dtype: torch.dtype | None, allow_unused: bool = False) -> Any:
        """The model on the CPU, in `dtype` or as stored. No weight is left to random initialisation."""
        with reading("weights", self.location):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.location,
                dtype=dtype or "auto",
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, and refused by name below
                **self._options,
            )
            model, info = loaded
            for kind in ("missing", "mismatched") if allow_unused else ("missing", "unexpected", "mismatched"):
                if names := sorted(key if isinstance(key, str) else key[0] for key in info[f"{kind}_keys"]):
                    raise StrataError(
                        f"the weights do not fit the config; {len(names)} {kind} tensors, such as "
                        f"{', '.join(names[:3])}."
                    )
        return model
