"""One checkpoint of the release, with a place for each of its tensors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from strata.configuration_strata import LOCAL_GRAPH, StrataConfig
from strata.convert.files import Files, read_json
from strata.convert.release import layout, names, plans
from strata.convert.release.heads import Grid
from strata.convert.release.keymap import KeyMap
from strata.convert.release.names import Reading
from strata.convert.release.pickles import Pickle, Stored
from strata.convert.release.placement import Placement, place
from strata.convert.release.settings import Setting, make_config
from strata.errors_strata import StrataError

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
    modes = config.resolve_modes(config.head_modes)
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
        return {given.name: read_json(given)}
    if len(found := layout.plans_for(files, name)) > 1:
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
