"""The config of a release checkpoint: sizes from its tensors, and the rest from what its files state."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from strata.configuration_strata import StrataConfig
from strata.convert.release import layout, names
from strata.convert.release.names import Reading
from strata.convert.release.pickles import Stored
from strata.convert.release.trees import entries, words
from strata.convert.shapes import Shape
from strata.errors_strata import StrataError

Candidates = Mapping[Stored, list[Reading]]

_COUNT = "(?:n|num)_?"
_SPELLINGS = {
    "hidden_size": (int, "hidden_(?:size|dim)|d_model|model_(?:dim|width)|n_embd|embed_dim|width|dim"),
    "num_hidden_layers": (int, f"{_COUNT}(?:hidden_)?(?:layers?|blocks)|layers|depth"),
    "num_attention_heads": (int, f"(?:{_COUNT})?(?:(?:attention|query|q)_)?heads|n_head"),
    "num_key_value_heads": (int, f"(?:{_COUNT})?(?:kv|key_value)_heads?"),
    "head_dim": (int, "head_(?:dim|size)|d_head"),
    "local_window": (int, "(?:(?:local|sliding|attention)_)?window(?:_size|_tokens)?|local_attention_window"),
    "sink_tokens": (int, f"(?:{_COUNT})?(?:attention_)?sink(?:s|_tokens|_size)"),
    "norm_eps": (float, "(?:(?:rms|layer)_?)?norm_eps(?:ilon)?|rms_eps"),
    "hidden_act": (str, "(?:hidden|ffn|mlp)_act(?:ivation)?|activation(?:_function)?"),
    "norm_type": (str, "norm(?:_type|alization)?"),
    "tie_word_embeddings": (bool, "tied?_(?:word_)?embeddings?|tie_weights|weight_tying"),
}
_MEANINGS = {"swiglu": "silu", "swish": "silu", "rmsnorm": "rms", "layernorm": "layer"}
_MODEL_SECTION = re.compile("(?:model|backbone|architecture|arch)(?:_(?:config|cfg|args))?|config|cfg|args")
_FOREIGN_SECTION = re.compile(".*(?:adapter|graph|optim|scheduler|tokenizer|semantic).*")
_PLAN_FIELDS = ("local_window", "sink_tokens")
_GRAPH_FIELDS = ("graph_programs", "graph_state_size", "graph_gate_size")
_NOT_SETTINGS = ("head_modes", *_GRAPH_FIELDS, "strata_format", "rope_parameters", "position_embedding")


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str


def _as(kind: type, value: Any) -> Any:
    """`value` as a `kind`, also from 1024.0 or "1e-5". None if it is not one."""
    if kind is str:
        return _MEANINGS.get(words(value).replace("_", ""), value.lower()) if isinstance(value, str) else None
    if kind is bool or isinstance(value, bool):
        return {"true": True, "false": False}.get(str(value).lower()) if kind is bool else None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return kind(number) if math.isfinite(number) and kind(number) == number else None


def _statements(field: str, sources: Mapping[str, Any]) -> Iterator[tuple[int, Setting]]:
    """With a rank: what a model's own section says goes before what another section does."""
    kind, spelling = _SPELLINGS[field]
    for source, tree in sources.items():
        for path, stated in entries(tree):
            *sections, key = [words(part) for part in path] or [""]
            if not re.fullmatch(spelling, key) or any(map(_FOREIGN_SECTION.fullmatch, sections)):
                continue
            is_models, origin = not sections or _MODEL_SECTION.fullmatch(sections[-1]), f"{source}: {'.'.join(path)}"
            if (value := _as(kind, stated)) is not None:
                yield 0 if is_models else 1, Setting(value, origin)
            elif is_models and type(stated) in (str, float):  # null states nothing, and a list is something else
                raise StrataError(
                    f'{origin} is {stated!r}, which is no {field}. Set that under "config" in a --key-map.'
                )


def _stated(sources: Mapping[str, Any], plan: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Setting]:
    allowed = [field.name for field in fields(StrataConfig) if field.name not in _NOT_SETTINGS]
    if unknown := sorted(set(given) - set(allowed)):
        raise StrataError(f'The key map\'s "config" cannot set {unknown}. It takes the fields of StrataConfig.')
    stated = {field: Setting(value, "the key map or a flag") for field, value in given.items()}
    for field in [field for field in _SPELLINGS if field not in given]:
        # In a plan, "heads" counts those that were selected.
        found = list(_statements(field, plan)) if field in _PLAN_FIELDS else []
        if not any(rank == 0 for rank, _ in found):  # a plan's own window is the one that it was made for
            found += _statements(field, sources)
        best = [setting for rank, setting in found if rank == min(rank for rank, _ in found)]
        if len({setting.value for setting in best}) > 1:
            told = "; ".join(f"{setting.origin} is {setting.value!r}" for setting in best)
            raise StrataError(f'{field} is ambiguous: {told}. Set it under "config" in a --key-map.')
        if best:
            stated[field] = best[0]
    return stated


def _shapes(candidates: Candidates, role: str, kind: str = "weight") -> list[Shape]:
    """Of the tensors that may be `role`, or hold it."""
    return [
        stored.shape[::-1] if reading.transposed else stored.shape
        for stored, readings in candidates.items()
        for reading in readings
        if role in reading.roles and reading.kind == kind
    ]


def _measured(candidates: Candidates) -> dict[str, Any]:
    """What the tensors alone settle."""

    def size(role: str, axis: int, hidden: int | None = None) -> int:
        matrices = [shape[-2:] for shape in _shapes(candidates, role) if len(shape) >= 2]
        if hidden is not None:  # w2 is the down projection only where it ends in the model's width
            matrices = [shape for shape in matrices if shape[0] == hidden] or matrices
        if not matrices:
            raise StrataError(f"missing: no tensor is known to be {role}, so the model's sizes are not known.")
        return Counter(shape[axis] for shape in matrices).most_common(1)[0][0]

    def has_bias(*roles: str) -> bool:
        return any(_shapes(candidates, role, "bias") for role in roles)

    hidden = size("embed_tokens", 1)
    layers = [reading.layer for readings in candidates.values() for reading in readings if reading.layer is not None]
    return {
        "vocab_size": size("embed_tokens", 0),
        "hidden_size": hidden,
        "max_position_embeddings": size("embed_positions", 0),
        "intermediate_size": size("down_proj", 1, hidden),
        "num_hidden_layers": max(layers) + 1,
        "qkv_bias": has_bias(*names.HEAD_ROLES[:3]),
        "output_bias": has_bias("o_proj"),
        "mlp_bias": has_bias("gate_proj", "up_proj", "down_proj"),
        "qk_norm": bool(_shapes(candidates, "q_norm")),
    }


def make_config(
    candidates: Candidates, sources: Mapping[str, Any], plan: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[StrataConfig, dict[str, Setting], list[str]]:
    """The all-global config, the origin of each of its settings, and what was assumed.

    `sources` and `plan` map a file's name to its content. `given` overrules them.
    """
    settings = _stated(sources, plan, given)
    for field, value in _measured(candidates).items():
        if field in settings and settings[field].value != value and field not in given:
            raise StrataError(
                f"the tensors give {field} {value}, but {settings[field].origin} is {settings[field].value}. Are "
                'tensors missing? If that entry means something else, set the field under "config" in a --key-map.'
            )
        if field not in given:
            settings[field] = Setting(value, "the tensors")
    assumptions = []

    def assume(field: str, value: Any, why: str, is_described: bool = False) -> None:
        if field not in settings:
            settings[field] = Setting(value, why if is_described else "assumed")
            if not is_described:
                assumptions.append(f"{field} is {value}: {why}.")

    described = "the release's description"
    if "head_dim" in settings and type(width := settings["head_dim"].value) is int and width > 0:
        assume("num_attention_heads", settings["hidden_size"].value // width, "hidden_size / head_dim", True)
    assume("num_attention_heads", layout.HEADS, f"no file states it, and {described} does")
    assume("local_window", layout.WINDOW, f"no file states it, and {described} does")
    assume("sink_tokens", 0, f"{described} mentions none")
    assume("norm_eps", StrataConfig.norm_eps, "no file states it, and this is the usual value")
    assume("norm_type", "rms", described, True)
    assume("hidden_act", "silu", described, True)
    is_gated = settings["hidden_act"].value == "silu" or any(
        len(readings) == 1 and "gate_proj" in readings[0].roles for readings in candidates.values()
    )
    assume("gated_mlp", is_gated, "the activation and the tensors", True)
    if _shapes(candidates, "lm_head"):
        settings["tie_word_embeddings"] = Setting(False, "the tensors")  # until their values turn out to be equal
    assume("tie_word_embeddings", True, "the checkpoint has no output matrix")
    try:
        config = StrataConfig(**{field: setting.value for field, setting in settings.items()})
    except (StrictDataclassError, TypeError) as error:
        raise StrataError(f"the settings make no model: {' '.join(str(error).split())}") from error
    if not 0 <= config.norm_eps < 1:
        raise StrataError(f"norm_eps must be a small number; {settings['norm_eps'].origin} is {config.norm_eps}.")
    return config, settings, assumptions
