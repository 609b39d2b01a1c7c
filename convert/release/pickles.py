"""A `torch.save` file, read without running any of it and without holding it in memory."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import torch
from torch.torch_version import TorchVersion

from strata.convert.shapes import Shape
from strata.errors_strata import StrataError

# What training scripts store beside their weights, and what building does nothing but hold values.
_INERT: list[Any] = [
    argparse.Namespace,
    TorchVersion,
    *((PurePosixPath, f"{module}.{PosixPath.__name__}") for module in ("pathlib", "pathlib._local")),
]
_MAX_DEPTH = 16
_MAX_ENTRIES = 2_000_000


@dataclass(frozen=True)
class Stored:
    """A tensor as the file has it. `name` is its whole path through the file's containers."""

    name: str
    shape: Shape
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"


def _load(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            if file.read(40).startswith(b"version https://git-lfs"):
                raise StrataError(f"{path} is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
        raise StrataError(f"{path} is not a whole `torch.save` archive, so it was not opened. Download it again.")
    try:
        with torch.serialization.safe_globals(_INERT), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"would run {named[1]}" if named else "takes more than tensors and plain values"
        raise StrataError(
            f"{path} is refused: loading it {cause}. None of it was run. If you trust the file, save its state_dict "
            "alone with the code that made it."
        ) from error
    except Exception as error:  # a damaged archive fails in many ways
        raise StrataError(f"{path} cannot be read as a checkpoint: {str(error).partition('. ')[0]}.") from error


def _leaves(content: Any, path: Path) -> Iterator[tuple[str, Any]]:
    """Tensors and plain values by their dotted paths. A list stays whole unless it holds tensors."""
    visits = 0

    def walk(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        nonlocal visits
        if len(keys) > _MAX_DEPTH or (visits := visits + 1) > _MAX_ENTRIES:
            raise StrataError(f"{path} is nested too deeply for a checkpoint, or contains itself.")
        value = vars(value) if isinstance(value, argparse.Namespace) else value
        if not isinstance(value, Mapping | list | tuple):
            yield ".".join(keys), value
            return
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        below = [leaf for key, item in items for leaf in walk(item, (*keys, str(key)))]
        yield from below if any(torch.is_tensor(item) for _, item in below) else [(".".join(keys), value)]

    return walk(content, ())


class Pickle:
    """What a file holds: `tensors` by name, and the plain `values` beside them.

    Each `open` maps the file anew. Its pages leave the process's memory when the result is dropped.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self.values: dict[str, Any] = {}
        for name, value in _leaves(_load(path), path):
            if not torch.is_tensor(value):
                self.values[name] = value
            elif name in self.tensors:
                raise StrataError(f"{path} has two tensors at {name}.")
            elif value.layout != torch.strided or value.is_meta:
                raise StrataError(f"{path}: {name} {list(value.shape)} is sparse, or has no values.")
            else:
                self.tensors[name] = Stored(name, tuple(value.shape), value.dtype)
        if not self.tensors:
            raise StrataError(f"{path} holds no tensors.")

    def open(self) -> dict[str, torch.Tensor]:
        return {name: value.detach() for name, value in _leaves(_load(self.path), self.path) if name in self.tensors}
