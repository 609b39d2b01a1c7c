"""Safetensors files, written a shard at a time and inspected by their headers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from strata.convert.folder import write_json
from strata.convert.shapes import Shape
from strata.errors_strata import StrataError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 500_000_000  # what a conversion holds in memory at once

Tensors = Iterable[tuple[str, torch.Tensor]]


def write_shards(
    shapes: Mapping[str, Shape], dtype: torch.dtype, read: Callable[[list[str]], Tensors], folder: Path
) -> dict[str, str]:
    """Save what `read` gives for each shard's names. Returns each tensor's file."""
    split = split_state_dict_into_shards_factory(
        dict(shapes),
        get_storage_size=lambda shape: math.prod(shape) * dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        # Copies, since safetensors refuses views of one storage. Each frees the pages that it was read from.
        save_file({name: tensor.clone() for name, tensor in read(names)}, folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    return split.tensor_to_filename


def read_tensors(folder: Path, files: Mapping[str, str], names: Iterable[str]) -> Iterator[torch.Tensor]:
    """One at a time, each from a mapping of its own."""
    for name in names:
        with safe_open(folder / files[name], "pt") as file:
            yield file.get_tensor(name)


def read_header(path: Path) -> dict[str, tuple[Shape, str]]:
    """Each tensor's shape and type. safetensors also checks that the file is as long as its header says."""
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except SafetensorError as error:
        raise StrataError(f"is not a whole safetensors file ({error}).") from error
