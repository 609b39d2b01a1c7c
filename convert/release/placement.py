"""From a checkpoint's names and shapes, and what its files state, to a config and a place for each tensor."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from strata.configuration_strata import StrataConfig
from strata.convert.families import Shape, expected_shapes
from strata.convert.release import layout, names
from strata.convert.release.names import Reading
from strata.convert.release.plans import entries, words
from strata.errors_strata import StrataError
from strata.plan_strata import GLOBAL, LOCAL, LOCAL_GRAPH


@dataclass(frozen=True)
class Stored:
    """A tensor as the file has it. `name` is its whole path through the file's containers."""

    name: str
    shape: Shape
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)}"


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


def _statements(name: str, sources: Mapping[str, Any]) -> Iterator[tuple[int, Setting]]:
    """With a rank: what a model's own section says goes before what another section does."""
    kind, spelling = _SPELLINGS[name]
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
                    f'{origin} is {stated!r}, which is no {name}. Set that under "config" in a --key-map.'
                )


def _stated(sources: Mapping[str, Any], plan: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Setting]:
    allowed = [entry.name for entry in fields(StrataConfig) if entry.name not in _NOT_SETTINGS]
    if unknown := sorted(set(given) - set(allowed)):
        raise StrataError(f'The key map\'s "config" cannot set {unknown}. It takes the fields of StrataConfig.')
    stated = {name: Setting(value, "the key map or a flag") for name, value in given.items()}
    for name in [name for name in _SPELLINGS if name not in given]:
        # In a plan, "heads" counts those that were selected.
        found = list(_statements(name, plan)) if name in _PLAN_FIELDS else []
        if not any(rank == 0 for rank, _ in found):  # a plan's own window is the one that it was made for
            found += _statements(name, sources)
        best = [setting for rank, setting in found if rank == min(rank for rank, _ in found)]
        if len({setting.value for setting in best}) > 1:
            told = "; ".join(f"{setting.origin} is {setting.value!r}" for setting in best)
            raise StrataError(f'{name} is ambiguous: {told}. Set it under "config" in a --key-map.')
        if best:
            stated[name] = best[0]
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
    for name, value in _measured(candidates).items():
        if name in settings and settings[name].value != value and name not in given:
            raise StrataError(
                f"the tensors give {name} {value}, but {settings[name].origin} is {settings[name].value}. Are "
                'tensors missing? If that entry means something else, set the field under "config" in a --key-map.'
            )
        if name not in given:
            settings[name] = Setting(value, "the tensors")
    assumptions = []

    def assume(name: str, value: Any, why: str, is_described: bool = False) -> None:
        if name not in settings:
            settings[name] = Setting(value, why if is_described else "assumed")
            if not is_described:
                assumptions.append(f"{name} is {value}: {why}.")

    described = "the release's description"
    width = settings["head_dim"].value if "head_dim" in settings else None
    if type(width) is int and width > 0:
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
        config = StrataConfig(**{name: setting.value for name, setting in settings.items()})
    except (StrictDataclassError, TypeError) as error:
        raise StrataError(f"the settings make no model: {' '.join(str(error).split())}") from error
    if not 0 <= config.norm_eps < 1:
        raise StrataError(f"norm_eps must be a small number; {settings['norm_eps'].origin} is {config.norm_eps}.")
    return config, settings, assumptions


Indices = Mapping[tuple[int | None, str], list[int]]  # (layer, group) -> the heads that its projections hold, in order

_GROUP_MODES = {"global": GLOBAL, "local": LOCAL, "graph": LOCAL_GRAPH}


@dataclass(frozen=True)
class Piece:
    """The part of a stored tensor that goes into one of the model's."""

    stored: Stored
    reading: Reading
    role: str
    heads: tuple[int, ...] | None  # the KV heads that it holds, in its order; None outside attention


@dataclass(frozen=True)
class Row:
    """Where one stored tensor goes, in words."""

    name: str
    shape: list[int]
    status: str  # placed, read, left out, unplaced, ambiguous or misfit
    to: str


@dataclass
class Placement:
    rows: list[Row] = field(default_factory=list)
    pieces: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))  # by the model's tensor
    problems: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)

    def add(self, stored: Stored, status: str, to: str) -> None:
        self.rows.append(Row(stored.name, list(stored.shape), status, to))
        if status not in ("placed", "read", "left out"):
            self.problems.append(f"{status}: {stored}{f' {to}' if to else ''}")


def head_width(config: StrataConfig, role: str) -> int:
    """The rows of a projection that belong to one KV head; of o_proj, the columns."""
    return config.head_size * (config.num_attention_heads // config.kv_heads if role in ("q_proj", "o_proj") else 1)


class _Placer:
    def __init__(self, candidates: Candidates, config: StrataConfig, indices: Indices) -> None:
        self.candidates, self.config, self.indices = candidates, config, indices
        self.shapes, self.modes = expected_shapes(config), config.plan.head_modes
        self.result = Placement()
        every = [reading for readings in candidates.values() for reading in readings]
        self.graph_parts = {(r.layer, role) for r in every if "graph" in (r.heads or ()) for role in r.roles}

    def heads(self, reading: Reading) -> tuple[int, ...] | None:
        role = reading.roles[0]
        if role not in names.HEAD_ROLES or (role, reading.kind) == ("o_proj", "bias") or reading.layer is None:
            return None
        heads: list[int] = []
        for group in reading.heads or ("all",):
            wanted = set(_GROUP_MODES.values()) if group == "all" else {_GROUP_MODES[group]}
            if group == "local" and (reading.layer, role) not in self.graph_parts:
                wanted.add(LOCAL_GRAPH)
            planned = [head for head, mode in enumerate(self.modes[reading.layer]) if mode in wanted]
            stored = self.indices.get((reading.layer, group), [])
            if group == "local" and LOCAL_GRAPH in wanted and sorted(stored) != planned:
                stored = stored + self.indices.get((reading.layer, "graph"), [])
            heads += stored if sorted(stored) == planned else planned
        return tuple(heads)

    def wanted_shape(self, reading: Reading) -> Shape | None:
        """What the stored tensor must look like under this reading. None if the model has no such place."""
        targets = [reading.target(role) for role in reading.roles]
        if not all(target in self.shapes for target in targets):
            return None
        first, heads = self.shapes[targets[0]], self.heads(reading)
        if heads is None:
            shape = (sum(self.shapes[target][0] for target in targets), *first[1:])
        else:
            width = len(heads) * sum(head_width(self.config, role) for role in reading.roles)
            shape = (first[0], width) if reading.roles == ("o_proj",) else (width, *first[1:])
        return shape[::-1] if reading.transposed else shape

    def fits(self, stored: Stored, reading: Reading) -> bool:
        wanted = self.wanted_shape(reading)
        # A table of positions is often stored with a batch axis.
        return wanted is not None and stored.shape in (wanted, (1, *wanted))

    def describe(self, reading: Reading) -> str:
        text = " + ".join(reading.target(role) for role in reading.roles)
        if reading.heads not in (None, ("all",)) and (heads := self.heads(reading)) is not None:
            text += f", heads {list(heads)}"
        return ", ".join([text, *(flag for flag in ("interleaved", "transposed") if getattr(reading, flag))])

    def place(self, stored: Stored, readings: list[Reading]) -> None:
        result = self.result
        fitting = [reading for reading in readings if self.fits(stored, reading)]
        if any(reading.roles == ("gate_proj",) for reading in fitting):  # w1 is the sole input only with no gate
            fitting = [reading for reading in fitting if reading.roles != ("up_proj",)]
        if len(fitting) > 1:
            return result.add(stored, "ambiguous", f"fits {' and '.join(map(self.describe, fitting))}")
        if not fitting:
            shaped = [(reading, shape) for reading in readings if (shape := self.wanted_shape(reading)) is not None]
            if not shaped:
                return result.add(stored, "unplaced", "")
            wanted = " or ".join(f"{list(shape)} as {self.describe(reading)}" for reading, shape in shaped)
            hint = " (is it transposed?)" if any(shape[::-1] == stored.shape for _, shape in shaped) else ""
            return result.add(stored, "misfit", f"should be {wanted}{hint}")
        if not stored.dtype.is_floating_point or stored.dtype.itemsize < 2:
            return result.add(stored, "misfit", f"is {stored.dtype}, and quantized weights cannot be imported")
        (reading,) = fitting
        if reading.note and reading.note not in result.assumptions:
            result.assumptions.append(reading.note)
        for role in reading.roles:
            result.pieces[reading.target(role)].append(Piece(stored, reading, role, self.heads(reading)))
        return result.add(stored, "placed", self.describe(reading))

    def check_whole(self) -> None:
        """Each of the model's tensors, and each head of it, comes from exactly one place."""
        for target, shape in self.shapes.items():
            pieces = self.result.pieces.get(target, [])
            heads = [head for piece in pieces for head in piece.heads or ()]
            by_heads = bool(pieces) and pieces[0].heads is not None
            if len(heads) > len(set(heads)) or (len(pieces) > 1 and not by_heads):
                claims = " and ".join(str(piece.stored) for piece in pieces)
                self.result.problems.append(f"ambiguous: {claims} each claim {target}")
            elif not pieces:
                self.result.problems.append(f"missing: {target} {list(shape)}")
            elif by_heads and (absent := sorted(set(range(self.config.kv_heads)) - set(heads))):
                self.result.problems.append(f"missing: heads {absent} of {target} {list(shape)}")


def place(candidates: Candidates, config: StrataConfig, indices: Indices) -> Placement:
    """`config` has the plan that the checkpoint was exported under."""
    placer = _Placer(candidates, config, indices)
    for stored, readings in candidates.items():
        if readings and not readings[0].roles:
            placer.result.add(stored, "left out", readings[0].note or "")
        elif readings and readings[0].roles[0] in (names.INDEX, names.MODES):
            placer.result.add(stored, "read", "as part of the plan")
        else:
            placer.place(stored, readings)
    placer.check_whole()
    return placer.result
