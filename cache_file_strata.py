"""A cache on disk: one safetensors file, tied to the weights and the plan that filled it."""

import hashlib
import json
import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from .configuration_strata import HeadLayout
from .errors_strata import StrataError
from .graph_strata import written_whole

CACHE_FORMAT = "strata-cache"
CACHE_VERSION = 1

Tensors = dict[str, torch.Tensor]

# What changes keys and values, but shows neither in the tensors' names and shapes nor in the plan.
_ARITHMETIC = ("head_size", "position_embedding", "norm_type", "norm_eps", "hidden_act", "programs")


def _digest(settings: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in sorted(tensors, key=lambda named: named[0]):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _weights_digest(decoder: Any) -> str:
    if any(weight.is_meta for weight in decoder.parameters()):
        raise StrataError("A saved cache is tied to a hash of the weights, and some of this model's are offloaded.")
    settings = {name: getattr(decoder.config, name) for name in _ARITHMETIC}
    if settings["position_embedding"] == "rotary":
        settings["rope_parameters"] = decoder.config.rope_parameters
    return _digest(settings, decoder.state_dict().items())


def _stamp(decoder: nn.Module) -> list[tuple[int, int]]:
    """Changes when a weight is replaced or written. It is taken for every prompt, where a hash would be too slow."""
    modules: list[Any] = [decoder]
    for module in modules:
        modules += [part for part in module._modules.values() if part is not None]
    weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
    return [(id(weight), 0 if weight.is_inference() else weight._version) for weight in weights]


class Author:
    """The model that fills a cache, which does not keep it alive. Copies of a cache share it, and a pickle drops it."""

    def __init__(self, decoder: nn.Module | None = None) -> None:
        self._decoder = None if decoder is None else weakref.ref(decoder)
        self._stamp = None if decoder is None else _stamp(decoder)

    def __deepcopy__(self, memo: Any) -> "Author":
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Author, ()

    def is_model(self, decoder: nn.Module) -> bool:
        return self._decoder is not None and self._decoder() is decoder

    def digest(self) -> str:
        decoder = None if self._decoder is None else self._decoder()
        if decoder is None:
            raise StrataError(
                "This cache cannot be saved, since it is not known which weights filled it. Make it with "
                "`model.new_cache()`, fill it with that one model, and save it while the model exists."
            )
        if _stamp(decoder) != self._stamp:
            raise StrataError("The weights have changed since they filled this cache. Read the prompt again.")
        return _weights_digest(decoder)


def write_cache(
    path: str | os.PathLike[str], author: Author, layout: HeadLayout, fields: Mapping[str, Any], tensors: Tensors
) -> None:
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {
        "format": CACHE_FORMAT,
        "version": str(CACHE_VERSION),
        "weights": author.digest(),
        "plan": json.dumps(layout),
        "fields": json.dumps(fields),
    }
    try:
        with written_whole(path) as partial:
            save_file(tensors, partial, metadata | {"sha256": _digest(metadata, tensors.items())})
    except SafetensorError as error:
        raise StrataError(f"{path} cannot be written: {error}.") from error


def _check_header(path: str | os.PathLike[str], metadata: Mapping[str, str], decoder: Any) -> None:
    if metadata.get("format") != CACHE_FORMAT:
        raise StrataError(f"{path} is no saved cache. `cache.save` writes one.")
    if metadata.get("version") != str(CACHE_VERSION):
        raise StrataError(
            f"{path} has version {metadata.get('version')!r:.20}, but this code reads {CACHE_VERSION}. "
            "Upgrade strata-headquotient."
        )
    if metadata.get("plan") != json.dumps(decoder.config.layout):
        raise StrataError(
            f"{path} was filled under another plan: other head modes, window, sinks or low-bit settings. "
            "Set that plan, or read the prompt again."
        )
    if metadata.get("weights") != _weights_digest(decoder):
        raise StrataError(
            f"{path} was filled by other weights, or by these in another dtype. Load that model, or read the "
            "prompt again."
        )


def read_cache(path: str | os.PathLike[str], decoder: Any) -> tuple[dict[str, Any], Tensors]:
    """The fields and tensors that `write_cache` was given, if they belong to this model."""
    try:
        with safe_open(Path(path).expanduser(), framework="pt") as file:
            _check_header(path, metadata := file.metadata() or {}, decoder)
            # Copies, since the file may be replaced while the cache lives.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise StrataError(f"{path} cannot be read as a saved cache: {error}.") from error
    if metadata.pop("sha256", None) != _digest(metadata, tensors.items()):
        raise StrataError(f"{path} is damaged: its content does not match its hash. Read the prompt again.")
    return json.loads(metadata["fields"]), {name: tensor.to(decoder.device) for name, tensor in tensors.items()}
