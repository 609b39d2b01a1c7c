"""The tensors of a source that do not reach a Strata model, such as another head or tower, and the note on them."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from strata.configuration_strata import CALIBRATION_FILE
from strata.convert.families import STALE_BUFFERS
from strata.convert.hosting import innermost, other_towers

_LISTED_IN_FULL = 64
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MTP_FIELD = re.compile(r"num_nextn_predict_layers|(?:num_)?mtp_\w*layers")
_MODEL_CODE = ("transformers.models.", "transformers_modules.", "strata.")


def holds_weights(file: str) -> bool:
    """Mistral's `consolidated` files hold the model's own tensors once more, under other names."""
    is_other = file == CALIBRATION_FILE or file.startswith((".", "consolidated")) or "/" in file
    return file.endswith(".safetensors") and not is_other


def stored_names(folder: Path) -> set[str]:
    """Of the tensors in a checkpoint's folder, also in files that no loader opens. No weights are read."""
    names: set[str] = set()
    files = [path for path in folder.iterdir() if holds_weights(path.name)]
    for path in files:
        # A loader has refused a damaged file by now, if it is one of the model's.
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            names.update(file.keys())
    if not any(path.name.startswith("model") for path in files):
        for path in folder.glob("pytorch_model*.bin"):
            names.update(torch.load(path, map_location="meta", weights_only=True))
    return names


def misfits_among(model: Any, unexpected: Iterable[str]) -> list[str]:
    """The unexpected tensors that lie within the model's own layers, and so show that its config is wrong.

    The others stand beside the layers, as a value head does, or are the further layers of multi-token prediction.
    """
    fields = (getattr(model, "stock", None) or model).config.get_text_config().to_dict()
    has_mtp = any(value for name, value in fields.items() if _MTP_FIELD.fullmatch(name))
    # A base model saves its tensors without its prefix.
    modules = dict(model.base_model.named_modules()) | dict(model.named_modules())

    def is_beside(name: str) -> bool:
        owner = modules[innermost(name, modules) or ""]
        return isinstance(owner, PreTrainedModel) or (has_mtp and isinstance(owner, nn.ModuleList))

    return [name for name in unexpected if not is_beside(name)]


def remove_additions(model: Any) -> list[str]:
    """Take from a model in memory the heads that its family lacks. Returns the names of their tensors."""
    kinds: list[Any] = [kind for kind in type(model).__mro__ if kind.__module__.startswith(_MODEL_CODE)]
    with torch.device("meta"):
        bare = (kinds[0] if kinds else type(model))._from_config(copy.deepcopy(model.config))
    modules, tensors, before = dict(bare.named_modules()), bare.state_dict(), list(model.state_dict())
    for name in before:
        path = innermost(name, modules) or ""
        if name not in tensors and isinstance(modules[path], PreTrainedModel):
            owner, addition = model.get_submodule(path), name.removeprefix(path).lstrip(".").partition(".")[0]
            if hasattr(owner, addition):
                delattr(owner, addition)
    return sorted(set(before) - set(model.state_dict()))


def _loaded_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """For each stored tensor, the name that transformers gives it in `model`."""
    tensors, loader = model.state_dict(), getattr(model, "stock", None) or model
    transforms = getattr(loader, "_weight_conversions", None) or get_model_conversion_mapping(loader)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def loaded_name(name: str) -> str:
        renamed = rename_source_key(name, renamings, converters, model.base_model_prefix, tensors)[0]
        return name if name in tensors and renamed not in tensors else renamed

    return {name: loaded_name(name) for name in stored}


def find_dropped(model: Any, stored: Iterable[str], is_quantized: bool, in_memory: bool) -> list[str]:
    """Of the `stored` tensors from which `model` was loaded, those that its text decoder does not save.

    Args:
        is_quantized: Whether they are stored in parts, such as a matrix and its scales.
        in_memory: Also name the model's own tensors that are left out, since no file need hold them.
    """
    parts = [model.get_decoder(), model.get_output_embeddings()] if other_towers(model.config) else [model]
    kept_modules = {module for part in parts for module in part.modules()}
    paths = {path for path, module in model.named_modules(remove_duplicate=False) if module in kept_modules}
    tensors = model.state_dict()
    kept = {name for name in tensors if name.rpartition(".")[0] in paths} - set(model._keys_to_ignore_on_save or ())
    packed = {name.rpartition(".")[0] for name in kept if is_quantized and tensors[name].ndim > 1}
    names = _loaded_names(model, stored)
    if in_memory:
        names |= {name: name for name in tensors.keys() - names.values()}
    return sorted(name for name, loaded in names.items() if loaded not in kept and not innermost(loaded, packed))


def _span(numbers: Collection[int]) -> str:
    first, last = min(numbers), max(numbers)
    if first == last:
        return str(first)
    is_run = len(numbers) == last - first + 1
    return f"{{{first}..{last}}}" if is_run else f"{{{','.join(map(str, sorted(numbers)))}}}"


def _listed(names: Collection[str], at_most: int) -> str:
    """Beyond `at_most` names, those that differ only in numbers are written once, as in `h.{0..11}.bias`."""
    if len(names) <= at_most:
        return ", ".join(sorted(names))
    numbers: dict[tuple[str, ...], list[list[int]]] = defaultdict(list)
    for name in sorted(names):
        numbers[tuple(_NUMBER.split(name))].append([int(number) for number in _NUMBER.findall(name)])
    patterns = []
    for words, rows in numbers.items():
        spans = [_span(set(column)) for column in zip(*rows, strict=True)]
        patterns.append("".join(word + span for word, span in zip(words, [*spans, ""], strict=True)))
    return ", ".join(patterns)


def dropped_notes(names: Iterable[str]) -> list[str]:
    dropped = set(names)
    buffers = {name for name in dropped if STALE_BUFFERS.fullmatch(name)}
    notes = []
    if weights := dropped - buffers:
        notes.append(f"These tensors of the source are left out ({len(weights)}): {_listed(weights, _LISTED_IN_FULL)}.")
    if buffers:
        notes.append(f"The source's buffers {_listed(buffers, 4)} are left out, since the model computes them.")
    return notes
