"""The stored formats: versioned JSON records, the manifest of hashes, and safetensors shards."""

import hashlib
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from strata.convert.families import Shape
from strata.convert.hub import Files
from strata.convert.output import write_json
from strata.corpus.readers import parse_json, read_text
from strata.errors_strata import StrataError
from strata.saving_strata import MANIFEST, written_whole

# In characters, after decompression. An audit holds a number for each pair of heads: this is room for about 19,000.
MAX_PLAN_SIZE, MAX_AUDIT_SIZE, MAX_JSON_SIZE = 50_000_000, 1_000_000_000, 200_000_000


def read_json(path: Path, limit: int = MAX_JSON_SIZE, noun: str = "a JSON file") -> Any:
    return parse_json(read_text(path, limit, noun), path)


def check_format(content: Mapping[str, Any], name: str, newest: int, noun: str) -> None:
    """Refuse another format, or a newer version. A file that a person wrote may leave both out."""
    if content.get("format", name) != name:
        raise StrataError(f"its format is {content['format']!r}, not {name!r}.")
    version = content.get("version", newest)
    if type(version) is not int or version < 1:
        raise StrataError(f'"version" must be a whole number such as {newest}; got {version!r}.')
    if version > newest:
        raise StrataError(
            f"the {noun} has version {version}, but this code reads up to {newest}. Upgrade strata-headquotient."
        )


@cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter

    # A dataclass takes these settings only from what holds it.
    return TypeAdapter(tuple[kind], config={"allow_inf_nan": False})


def build_record(kind: Any, value: Any, place: str) -> Any:
    """Stored JSON as the type `kind`, checked against its hints. Keys that a later release added are skipped."""
    from pydantic import ValidationError

    try:
        return _validator(kind).validate_python((value,))[0]
    except ValidationError as error:
        first = error.errors()[0]
        path = [place, *(key for key in first["loc"] if isinstance(key, str))]
        if first["type"] == "missing" and isinstance(first["loc"][-1], str):
            raise StrataError(f"{'.'.join(path[:-1])} lacks a key ({path[-1]!r}).") from None
        raise StrataError(f"{'.'.join(path)} cannot be {reprlib.repr(first['input'])}.") from None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


MANIFEST_FORMAT = "strata-manifest"
MANIFEST_VERSION = 1
OTHER_FILES = "other_files"  # in a pushed manifest: what its repository held already, and is no part of the model


def write_manifest(folder: Path) -> None:
    """An earlier manifest stays whole until the new one is."""
    names = [name for name in Files(str(folder), folder=folder).names if name != MANIFEST]
    hashes = {name: file_sha256(folder / name) for name in names}
    with written_whole(folder / MANIFEST) as partial:
        write_json(partial, {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, "sha256": hashes})


def read_manifest(path: Path) -> dict[str, str]:
    """Each file's hash. The names are as stored: nothing says yet that they stay inside the folder."""
    content = read_json(path)
    check_format(content if isinstance(content, dict) else {}, MANIFEST_FORMAT, MANIFEST_VERSION, "manifest")
    hashes = content.get("sha256") if isinstance(content, dict) else None
    if not isinstance(hashes, dict) or not all(isinstance(digest, str) for digest in hashes.values()):
        raise StrataError('a manifest needs "sha256": a map from file names to their hashes.')
    return hashes


def read_other_files(path: Path) -> list[str]:
    """Of a manifest that `read_manifest` accepts."""
    return build_record(list[str], read_json(path).get(OTHER_FILES, []), OTHER_FILES)


WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD_BYTES = 500_000_000  # what a conversion holds in memory at once

Tensors = Iterable[tuple[str, torch.Tensor]]


def write_shards(
    shapes: Mapping[str, Shape], dtype: torch.dtype, read: Callable[[list[str]], Tensors], folder: Path
) -> dict[str, Path]:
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
    return {name: folder / file for name, file in split.tensor_to_filename.items()}


def index_weights(folder: Path) -> None:
    """Make a sole file of weights a shard. Some loaders take every safetensors file that no index rules out."""
    if (folder / WEIGHTS).exists():
        shard = (folder / WEIGHTS).rename(folder / "model-00001-of-00001.safetensors")
        write_json(folder / INDEX, {"metadata": {}, "weight_map": dict.fromkeys(read_header(shard), shard.name)})


def read_tensors(files: Mapping[str, Path], names: Iterable[str]) -> Iterator[torch.Tensor]:
    """One at a time, each from a mapping of its own."""
    for name in names:
        with safe_open(files[name], "pt") as file:
            yield file.get_tensor(name)


def read_header(path: Path) -> dict[str, tuple[Shape, str]]:
    """Each tensor's shape and type. safetensors also checks that the file is as long as its header says."""
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except SafetensorError as error:
        raise StrataError(f"is not a whole safetensors file ({error}).") from error
