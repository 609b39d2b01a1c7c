"""What is stored beside a model holds only for its weights and its plan.

A saved cache is refused by any other. A card's claims are withdrawn when another model is saved in its place.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils.sha import sha_fileobj
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import distributed, nn
from transformers import PreTrainedModel

from .errors_strata import StrataError
from .plan_strata import Plan

CACHE_FORMAT = "strata-cache"
CACHE_VERSION = 2

Tensors = dict[str, torch.Tensor]

# What changes keys and values, but shows neither in the tensors' names and shapes nor in the plan.
_ARITHMETIC = ("head_size", "position_embedding", "norm_type", "norm_eps", "hidden_act", "programs")
_INCIDENTAL = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")  # of a stock config


CARD, MANIFEST, REPORT = "README.md", "manifest.json", "report.json"
MEASUREMENTS = (MANIFEST, REPORT, "head_map.png", "frontier.png")
SUPERSEDED = ".superseded"  # hidden, so that `strata verify` and `strata push` skip it

_CLAIMS = re.compile(r"(?<=, as a Strata model\n).*?`report\.json` has the full figures.*?(?=^## Use$)", re.S | re.M)
_FIGURES = re.compile(r"^model-index:\n(?:[- ].*(?<!---)\n)*|^- The verdict speaks for .*\n", re.M)
_WITHDRAWN = """
**No confirmation was run on this model.** Its weights or its config were changed, as by fine-tuning, after Strata
wrote this card, so the figures were taken out. `config.json` has each head's mode, and `strata confirm` measures it.

"""


@contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only if the block ends well."""
    target = Path(path).expanduser().absolute()
    partial = target.parent / f".partial-{uuid.uuid4().hex}"
    try:
        yield partial
        partial.replace(target)
    except OSError as error:
        raise StrataError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def _digest(settings: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name, tensor in sorted(tensors, key=lambda named: named[0]):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _plain_parts(name: str, entry: Any) -> Iterator[tuple[str, Any]]:
    """An entry of a state dict as plain tensors and settings. A quantized weight has both."""
    if hasattr(entry, "__tensor_flatten__"):  # torchao's, and any other that wraps its integers and scales
        tensor_names, settings = entry.__tensor_flatten__()
        yield f"{name}.settings", (type(entry).__name__, settings)
        for tensor_name in tensor_names:
            yield from _plain_parts(f"{name}.{tensor_name}", getattr(entry, tensor_name))
    elif isinstance(entry, tuple):  # `torch.ao` packs a weight with its bias
        for number, part in enumerate(entry):
            yield from _plain_parts(f"{name}.{number}", part)
    elif isinstance(entry, torch.Tensor) and entry.is_quantized:
        yield name, entry.dequantize()
    else:
        yield name, entry


def _weights_digest(decoder: Any) -> str:
    if any(weight.is_meta for weight in decoder.parameters()):
        raise StrataError("A saved cache is tied to a hash of the weights, and some of this model's are offloaded.")
    settings = {name: getattr(decoder.config, name) for name in _ARITHMETIC}
    if settings["position_embedding"] == "rotary":
        settings["rope_parameters"] = decoder.config.rope_parameters
    if (backbone := decoder.config.backbone_config) is not None:
        settings["backbone"] = {name: value for name, value in backbone.items() if name not in _INCIDENTAL}
    parts = [part for named in decoder.state_dict().items() for part in _plain_parts(*named)]
    settings |= {name: repr(part) for name, part in parts if not isinstance(part, torch.Tensor)}
    return _digest(settings, [(name, part) for name, part in parts if isinstance(part, torch.Tensor)])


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


def _plan_text(plan: Plan) -> str:
    """How a saved cache names its plan. Stored files are compared with this text, so it must stay as it is."""
    is_local = [[head.window is not None for head in row] for row in plan.heads]
    windows = [[None if head.window == plan.local_window else head.window for head in row] for row in plan.heads]
    slides = [layer.window for layer in plan.layers]
    low_bit: list[Any] | None = None
    if plan.quantizer is not None:
        calibration, centers, shape = plan.quantizer
        low_bit = [*(plan.default_bits or (None, None)), plan.exact_window, centers, shape]
        if plan.fields.head_bits or calibration:
            low_bit += [plan.fields.head_bits or [], calibration]
    parts: list[Any] = [is_local, plan.local_window, plan.sinks, low_bit]
    parts += [windows if any(map(any, windows)) else [], slides if any(slides) else []]
    return json.dumps([*parts, plan.cache_dtype] if plan.cache_dtype else parts)


def write_cache(
    path: str | os.PathLike[str], author: Author, plan: Plan, fields: Mapping[str, Any], tensors: Tensors
) -> None:
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    metadata = {
        "format": CACHE_FORMAT,
        "version": str(CACHE_VERSION),
        "weights": author.digest(),
        "plan": _plan_text(plan),
        "fields": json.dumps(fields),
    }
    try:
        with written_whole(path) as partial:
            save_file(tensors, partial, metadata | {"sha256": _digest(metadata, tensors.items())})
    except SafetensorError as error:
        raise StrataError(f"{path} cannot be written: {error}.") from error


def _check_header(path: str | os.PathLike[str], metadata: Mapping[str, str], decoder: Any, plan: Plan) -> None:
    if metadata.get("format") != CACHE_FORMAT:
        raise StrataError(f"{path} is no saved cache. `cache.save` writes one.")
    if metadata.get("version") not in ("1", str(CACHE_VERSION)):
        raise StrataError(
            f"{path} has version {metadata.get('version')!r:.20}, but this code reads up to {CACHE_VERSION}. "
            "Upgrade strata-headquotient."
        )
    if metadata.get("plan") != _plan_text(plan):
        raise StrataError(
            f"{path} was filled under another plan: other head modes, window, sinks or low-bit settings. "
            "Set that plan, or read the prompt again."
        )
    if metadata.get("weights") != _weights_digest(decoder):
        raise StrataError(
            f"{path} was filled by other weights, or by these in another dtype. Load that model, or read the "
            "prompt again."
        )


def read_cache(path: str | os.PathLike[str], decoder: Any, plan: Plan) -> tuple[dict[str, Any], Tensors]:
    """The fields and tensors that `write_cache` was given, and the version, if they fit this model and this plan."""
    try:
        with safe_open(Path(path).expanduser(), framework="pt") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, decoder, plan)
            # Copies, since the file may be replaced while the cache lives.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise StrataError(f"{path} cannot be read as a saved cache: {error}.") from error
    if metadata.pop("sha256", None) != _digest(metadata, tensors.items()):
        raise StrataError(f"{path} is damaged: its content does not match its hash. Read the prompt again.")
    fields = json.loads(metadata["fields"]) | {"version": int(metadata["version"])}
    return fields, {name: tensor.to(decoder.device) for name, tensor in tensors.items()}


def without_claims(path: Path) -> str | None:
    """The card without its verdict and figures. Its use, limits and credit stay. None if it has no such claims."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    card, found = _CLAIMS.subn(_WITHDRAWN, text, count=1)
    return _FIGURES.sub("", card) if found else None


def _is_as_listed(folder: Path, manifest: Path) -> bool:
    """Whether the folder's config and weights are those of `manifest`."""

    def sha256(path: Path) -> str:
        with path.open("rb") as file:
            return sha_fileobj(file).hex()

    try:
        listed = json.loads(manifest.read_bytes())["sha256"]
        return all(
            listed[path.name] == sha256(path) for path in (folder / "config.json", *folder.glob("*.safetensors"))
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def withdraw_claims(folder: Path) -> None:
    """If a finished folder's model has changed, move what was measured, and the card as it was, to SUPERSEDED."""
    card, report = without_claims(folder / CARD), folder / REPORT
    is_finished = card is not None or (report.is_file() and b'"strata-report"' in report.read_bytes())
    if not is_finished or _is_as_listed(folder, folder / MANIFEST):
        return
    (kept := folder / SUPERSEDED).mkdir(exist_ok=True)
    if card is not None:
        shutil.copyfile(folder / CARD, kept / CARD)
        (folder / CARD).write_text(card, encoding="utf-8")
    for name in MEASUREMENTS:
        with suppress(FileNotFoundError):
            (folder / name).replace(kept / name)


class CardMixin:
    """For a `PreTrainedModel`, which saves and pushes over an earlier card without a look at it."""

    @wraps(PreTrainedModel.save_pretrained)
    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        if rank == 0 and (args[0] if args else kwargs.get("is_main_process", True)):
            withdraw_claims(Path(save_directory))

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Both ways of pushing end here, with the repository's own card copied into `working_dir`."""
        folder, is_same = Path(working_dir), False
        if (card := without_claims(folder / CARD)) is not None:
            with suppress(RemoteEntryNotFoundError):
                is_same = _is_as_listed(folder, Path(hf_hub_download(repo_id, MANIFEST, token=kwargs.get("token"))))
            if not is_same:
                (folder / CARD).write_text(card, encoding="utf-8")
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)  # type: ignore[misc]
