"""One checkpoint of the release: its pickle, read without running any of it, and its weights under our names."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from pathlib import Path, PosixPath, PurePosixPath
from typing import Any

import torch
from torch.torch_version import TorchVersion

from strata.configuration_strata import StrataConfig
from strata.convert.families import EMBEDDING, LM_HEAD, expected_shapes
from strata.convert.formats import read_json
from strata.convert.hub import Files
from strata.convert.release import layout, names, plans
from strata.convert.release.names import KeyMap, Reading
from strata.convert.release.placement import Piece, Placement, Setting, Stored, head_width, make_config, place
from strata.convert.release.plans import Grid
from strata.errors_strata import StrataError
from strata.modeling_strata import StrataForCausalLM
from strata.plan_strata import LOCAL_GRAPH

# What training scripts store beside their weights, and what building does nothing but hold values.
_INERT: list[Any] = [
    argparse.Namespace,
    TorchVersion,
    *((PurePosixPath, f"{module}.{PosixPath.__name__}") for module in ("pathlib", "pathlib._local")),
]
_MAX_DEPTH = 16
_MAX_ENTRIES = 2_000_000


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


_SHOWN = 24
_WIRING = (
    "Each block normalizes its input, attention is scaled by 1 / sqrt(head_dim), embeddings are not scaled, and the "
    "window includes the current token."
)


@dataclass(frozen=True)
class Checkpoint:
    """If `placement.problems` is not empty, it can be shown but not read, and `config` may be None."""

    name: str
    pickle: Pickle
    placement: Placement
    config: StrataConfig | None
    settings: dict[str, Setting]
    plan_origins: list[str]

    def require_placed(self) -> StrataConfig:
        if (problems := self.placement.problems) or self.config is None:
            more = [f"and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
            raise StrataError(
                "\n  ".join([f"{self.name} cannot be imported:", *problems[:_SHOWN], *more])
                + "\n`strata convert --dry-run` lists every tensor, and --key-map places those that it does not know."
            )
        return self.config


def _is_derived(tensor: torch.Tensor) -> bool:
    """Whether a buffer is a plain causal mask, or the positions in order."""
    tensor = tensor.squeeze()
    if tensor.ndim == 1:
        return torch.equal(tensor, torch.arange(len(tensor)).to(tensor.dtype))
    if tensor.ndim != 2 or len(tensor) != tensor.shape[1] or len(tensor) < 2:
        return False
    seen = torch.ones(tensor.shape, dtype=torch.bool).tril()
    return torch.equal(tensor == tensor[0, 0], seen)


def _candidates(pickle: Pickle, key_map: KeyMap) -> dict[Stored, list[Reading]]:
    candidates = {stored: key_map.readings(stored.name) for stored in pickle.tensors.values()}
    for stored, readings in candidates.items():
        if any(reading.roles == (names.DERIVED,) for reading in readings):
            is_derived = _is_derived(pickle.open()[stored.name])
            readings[:] = [Reading((), "the model derives it")] if is_derived else []
    return candidates


def _buffers(pickle: Pickle, candidates: Mapping[Stored, list[Reading]]) -> tuple[dict[str, Any], dict[Any, list[int]]]:
    """The modes that are stored as tensors, and the heads of each split projection."""
    modes: dict[str, Any] = defaultdict(dict)
    indices, tensors = {}, pickle.open()
    for stored, readings in candidates.items():
        for reading in readings:
            if reading.roles == (names.MODES,) and reading.layer is None:
                modes[f"{stored.name}.head_modes"] = tensors[stored.name].tolist()
            elif reading.roles == (names.MODES,):
                modes["head_modes_by_layer"][reading.layer] = tensors[stored.name].flatten().tolist()
            elif reading.roles == (names.INDEX,):
                tensor = tensors[stored.name].flatten()
                tensor = tensor.nonzero().flatten() if tensor.dtype == torch.bool else tensor.long()
                indices[reading.layer, "+".join(reading.heads or ())] = tensor.tolist()
    return modes, indices


def _check_indices(indices: Mapping[Any, list[int]], config: StrataConfig, placement: Placement) -> None:
    modes = config.plan.head_modes
    for (layer, group), heads in indices.items():
        row = modes[layer] if layer < len(modes) else []
        options = {"global": [["GLOBAL"]], "local": [["LOCAL"], ["LOCAL", LOCAL_GRAPH]], "graph": [[LOCAL_GRAPH]]}
        planned = [[head for head, mode in enumerate(row) if mode in option] for option in options.get(group, [row])]
        if sorted(heads) not in planned:
            placement.problems.append(
                f"misfit: layer {layer} stores {group} heads {heads}, but the plan has {planned[-1]}"
            )


def _plan_file(files: Files, name: str, given: Path | None) -> dict[str, Any]:
    """The plan's content by its name, or nothing."""
    if given is not None:
        return {"--plan": read_json(given)}  # a report names it, and gets published
    found = layout.plans_for(files, name)
    if len(found) > 1:
        raise StrataError(f"Several plans may describe {name}: {', '.join(found)}. Pass the right one as --plan.")
    return {plan: read_json(files.fetch(plan)) for plan in found}


def _read_modes(name: str, plan: dict[str, Any], inner: dict[str, Any], grid: Grid) -> list[plans.Statement]:
    said = [statement for source, tree in plan.items() for statement in plans.statements(tree, source, grid)]
    for source, tree in plan.items():
        if not any(statement.is_complete for statement in said):
            held = f"Its keys are {list(tree)[:12]}" if isinstance(tree, dict) else "It holds neither keys nor a list"
            raise StrataError(
                f"{source} does not say which heads are local in a form that is known. {held}. Pass a --plan with "
                '"head_modes" as a matrix, or with "local_heads" and "graph_heads" as records or flat indices.'
            )
    if name == layout.DENSE:  # whatever it remembers of a selection, its heads are global
        return said
    said += plans.statements(inner, name, grid)
    if not any(statement.is_complete for statement in said):
        raise StrataError(f"Neither {name} nor a plan beside it says which heads are local. Pass its plan as --plan.")
    return said


def open_checkpoint(
    files: Files, name: str, key_map: KeyMap, plan_file: Path | None = None, given: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Work out the config, the plan and each tensor's place. No weight is read.

    `given` has settings that overrule the release's and the key map's.
    """
    # The small files first, since a mistake in them should not wait for a download.
    plan = _plan_file(files, name, plan_file)
    sources = {layout.SETTINGS: read_json(files.fetch(layout.SETTINGS))} if files.has(layout.SETTINGS) else {}
    pickle = Pickle(files.fetch(name))
    values = {key: value for key, value in pickle.values.items() if not key_map.leaves_out(key)}
    candidates = _candidates(pickle, key_map)
    try:
        config, settings, assumptions = make_config(
            candidates, {**sources, name: values}, plan, {**key_map.config, **(given or {})}
        )
    except StrataError as error:
        placement = Placement(problems=[str(error)])
        for stored, readings in candidates.items():
            roles = " or ".join(" + ".join(reading.roles) for reading in readings)
            placement.add(stored, "read" if roles else "left out" if readings else "unplaced", roles and f"as {roles}")
        return Checkpoint(name, pickle, placement, None, {}, [])

    stored_modes, indices = _buffers(pickle, candidates)
    grid = Grid(config.num_hidden_layers, config.kv_heads)
    said = _read_modes(name, plan, values | stored_modes, grid)
    config.head_modes = plans.agree(said, grid)
    placement = place(candidates, config, indices)
    if name != layout.DENSE:
        _check_indices(indices, config, placement)
    of_plan = [statement.assumption for statement in said if statement.assumption]
    placement.assumptions[:] = [_WIRING, *assumptions, *of_plan, *placement.assumptions]
    return Checkpoint(name, pickle, placement, config, settings, [statement.origin for statement in said])


_LAYERS = "model.layers."


class Weights:
    """Reads a layer at a time, so that only what the caller keeps stays in memory."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.require_placed()
        self.pieces = checkpoint.placement.pieces
        if LM_HEAD in self.pieces and torch.equal(*(tensor for _, tensor in self.read([EMBEDDING, LM_HEAD]))):
            self.config.tie_word_embeddings = True

    @property
    def names(self) -> list[str]:
        return list(expected_shapes(self.config))

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that holds every stored tensor exactly."""
        return reduce(torch.promote_types, {piece.stored.dtype for found in self.pieces.values() for piece in found})

    def _part(self, piece: Piece, stored: torch.Tensor) -> torch.Tensor:
        """The piece's rows. In attention: `[heads, rows of a head, ...]`, with o_proj's columns as rows."""
        reading = piece.reading
        tensor = stored[0] if stored.ndim == (3 if reading.kind == "weight" else 2) else stored
        tensor = tensor.t() if reading.transposed else tensor
        index = reading.roles.index(piece.role)
        if piece.heads is None:
            return tensor.chunk(len(reading.roles))[index]
        tensor = tensor.t() if piece.role == "o_proj" else tensor
        count, widths = len(piece.heads), [head_width(self.config, role) for role in reading.roles]
        if reading.interleaved:
            return tensor.unflatten(0, (count, sum(widths))).split(widths, dim=1)[index]
        return tensor.split([count * width for width in widths])[index].unflatten(0, (count, widths[index]))

    def _assemble(self, name: str, stored: dict[str, torch.Tensor]) -> torch.Tensor:
        pieces = self.pieces[name if name in self.pieces else EMBEDDING]  # a tied head is the embedding
        parts = [self._part(piece, stored[piece.stored.name]) for piece in pieces]
        if pieces[0].heads is None:
            return parts[0].flatten() if "norm" in pieces[0].role else parts[0]
        order = [head for piece in pieces for head in piece.heads or ()]
        is_in_order = len(parts) == 1 and order == sorted(order)
        rows = (parts[0] if is_in_order else torch.cat(parts)[torch.tensor(order).argsort()]).flatten(0, 1)
        return rows.t() if pieces[0].role == "o_proj" else rows

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """In their stored dtype. They may be views of the file."""
        for _, group in groupby(names, lambda name: name.split(".")[:3]):
            stored = self.checkpoint.pickle.open()
            for name in group:
                yield name, self._assemble(name, stored)

    def read_as(self, names: Iterable[str], dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Contiguous, and known to be finite."""
        for name, stored in self.read(names):
            tensor = stored.to(dtype).contiguous()
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                cause = (
                    "is damaged" if not stored.isfinite().all() else f"is too large for {dtype}. Use another --dtype"
                )
                source = self.pieces[name][0].stored
                raise StrataError(f"{self.checkpoint.name}: {source} has values that are not finite, so it {cause}.")
            yield name, tensor

    def _model_with(self, names: Iterable[str], dtype: torch.dtype) -> StrataForCausalLM:
        """Its other tensors are on the meta device."""
        with torch.device("meta"):
            model = StrataForCausalLM(self.config)
        state = dict(self.read_as(names, dtype))
        model.load_state_dict({LM_HEAD: state[EMBEDDING]} | state, assign=True, strict=False)
        model.tie_weights()
        return model.eval()

    def build_model(self, dtype: torch.dtype | None = None) -> StrataForCausalLM:
        return self._model_with(self.names, dtype or self.dtype)

    def stream_model(self, dtype: torch.dtype) -> StrataForCausalLM:
        """A model for plain torch that holds each layer's weights only while that layer runs."""
        model = self._model_with([name for name in self.names if not name.startswith(_LAYERS)], dtype)

        def read(prefix: str, layer: torch.nn.Module, *_: Any) -> None:
            tensors = self.read_as([name for name in self.names if name.startswith(prefix)], dtype)
            layer.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in tensors}, assign=True)

        def free(layer: torch.nn.Module, *_: Any) -> None:
            layer.to("meta")

        for index, layer in enumerate(model.model.layers):
            layer.register_forward_pre_hook(partial(read, f"{_LAYERS}{index}."))
            layer.register_forward_hook(free)
        return model
