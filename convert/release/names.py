"""What a tensor's name says about its place: a table of the usual spellings, and a user's key map before it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from strata.convert.formats import check_format, read_json
from strata.errors_strata import StrataError

TOP_ROLES = {
    "embed_tokens": "model.embed_tokens",
    "embed_positions": "model.embed_positions",
    "norm": "model.norm",
    "lm_head": "lm_head",
}
LAYER_ROLES = {
    "input_layernorm": "input_layernorm",
    "post_attention_layernorm": "post_attention_layernorm",
    **{role: f"self_attn.{role}" for role in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")},
    **{role: f"mlp.{role}" for role in ("gate_proj", "up_proj", "down_proj")},
}
HEAD_ROLES = ("q_proj", "k_proj", "v_proj", "o_proj")  # those that can be stored for some heads alone
# Not weights: the heads that a split projection holds, the heads' modes, and what the model derives by itself.
INDEX, MODES, DERIVED = "head_index", "head_modes", "derived"
GROUPS = ("all", "global", "local", "graph")

ADAPTER_REASON = "the graph adapter's design is not published"


@dataclass(frozen=True)
class Reading:
    """One thing that a stored tensor may be. With no `roles` it is left out, for the reason in `note`."""

    roles: tuple[str, ...]  # several are stacked along the outputs, in this order
    note: str | None = None  # with roles: what this reading takes on trust
    interleaved: bool = False  # the roles alternate head by head
    transposed: bool = False
    heads: tuple[str, ...] | None = None  # the groups of heads that it holds, in order; None if nobody said
    layer: int | None = None
    kind: str = "weight"

    def target(self, role: str) -> str:
        module = TOP_ROLES[role] if role in TOP_ROLES else f"model.layers.{self.layer}.{LAYER_ROLES[role]}"
        return f"{module}.{self.kind}"


_ATTN, _MLP = "(?:(?:self_)?(?:attn|attention|mha)_(?:heads_)?)", "(?:(?:mlp|ffn|ff|feed_?forward|swiglu)_)"
_W, _PROJ = "(?:w_?|to_)?", "(?:_(?:proj|projection|linear))?"
_NORM, _EMBED = "(?:norm|ln|layer_?norm|rms_?norm)", "(?:emb|embed|embeddings?)"
_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_GATE_FIRST = "A fused feed-forward input holds the gate first."
_W1_GATE = "Of the feed-forward inputs, w1 (or fc1) is the gate."

# Names are matched in lower case, with "_" for ".". Where several rows fit, the tensor's shape decides.
_TOP = (
    (f"wte|(?:(?:tok|tokens?|word|input)_)?{_EMBED}|{_EMBED}_(?:tokens?|in)", Reading(("embed_tokens",))),
    (f"wpe|(?:pos|positions?|positional)(?:_{_EMBED})?|{_EMBED}_positions?", Reading(("embed_positions",))),
    (f"(?:(?:final|out|output)_)?{_NORM}|{_NORM}_(?:f|final|out)", Reading(("norm",))),
    (f"(?:lm_|output_)?head|(?:out|output|unembed){_PROJ}|embed_out", Reading(("lm_head",))),
    ("(?:head_)?mode(?:s|_codes|_ids|_matrix)", Reading((MODES,))),
    ("position_ids|(?:causal_|attn_)?mask", Reading((DERIVED,))),
)
_IN_LAYER = (
    (f"(?:input|(?:pre_)?att(?:n|ention))_{_NORM}|{_NORM}_?(?:1|attn)", Reading(("input_layernorm",))),
    (
        f"(?:post_attention|(?:pre_)?(?:ffn|mlp|ff))_{_NORM}|{_NORM}_?(?:2|ffn|mlp|ff)",
        Reading(("post_attention_layernorm",)),
    ),
    (f"{_ATTN}*{_W}(?:q|query){_PROJ}", Reading(("q_proj",))),
    (f"{_ATTN}*{_W}(?:k|key){_PROJ}", Reading(("k_proj",))),
    (f"{_ATTN}*{_W}(?:v|value){_PROJ}", Reading(("v_proj",))),
    (f"{_ATTN}*{_W}(?:o|out|output){_PROJ}|{_ATTN}+(?:proj|c_proj|dense)", Reading(("o_proj",))),
    (
        f"{_ATTN}*{_W}qkv{_PROJ}|{_ATTN}+(?:c_attn|in_proj)",
        Reading(_QKV, "A fused attention input holds all queries, then all keys, then all values."),
    ),
    (
        f"{_ATTN}*query_key_value",
        Reading(_QKV, "query_key_value holds a query, a key and a value for one head after another.", True),
    ),
    (f"{_ATTN}*{_W}kv{_PROJ}", Reading(_QKV[1:], "A fused kv projection holds all keys, then all values.")),
    (f"{_ATTN}+(?:q|query)_{_NORM}", Reading(("q_norm",))),
    (f"{_ATTN}+(?:k|key)_{_NORM}", Reading(("k_norm",))),
    (f"{_MLP}?{_W}gate{_PROJ}", Reading(("gate_proj",))),
    (f"{_MLP}?{_W}up{_PROJ}|{_MLP}(?:value{_PROJ}|(?:w|fc)[23])", Reading(("up_proj",))),
    (f"{_MLP}?{_W}down{_PROJ}|{_MLP}(?:(?:w|fc)(?:[23]|_out)|(?:o|out|output){_PROJ}|c_proj)", Reading(("down_proj",))),
    (f"{_MLP}(?:w|fc)1", Reading(("gate_proj",), _W1_GATE)),
    (f"{_MLP}(?:(?:w|fc)(?:1|_in)|c_fc)", Reading(("up_proj",))),  # with no gate
    (f"{_MLP}?{_W}gate_?up{_PROJ}|{_MLP}(?:w1[23]|(?:w|fc)(?:1|_in)|c_fc|in_proj)", Reading(_GATE_UP, _GATE_FIRST)),
    (f"{_MLP}?{_W}up_?gate{_PROJ}", Reading(_GATE_UP[::-1], "up_gate holds the gate second.")),
    (f"{_ATTN}*(?:heads?|(?:heads?_)?(?:indices|index|idx|ids))", Reading((INDEX,))),
    (f"{_ATTN}*(?:head_)?mode(?:s|_codes|_ids)", Reading((MODES,))),
    (f"{_ATTN}*(?:causal_)?mask|{_ATTN}+(?:bias|tril)|att(?:n|ention)", Reading((DERIVED,))),
)
_LEFT_OUT = (
    (
        r"(?:optimizer|optim|opt|(?:lr_)?scheduler|scaler|(?:\w+_)?rng)(?:_states?)?(?:_dict)?(?:\..*)?",
        "training state",
    ),
    (r"(?:adapter|(?:.*\.)?(?:scoped|graph|event|predicate)_\w*adapter)(?:_state)?(?:_dict)?\..*", ADAPTER_REASON),
)

_WRAPPERS = re.compile(r"(?<![^.])_(?:orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_CONTAINERS = re.compile(
    r"(?:(?:(?:model_|backbone_)?state(?:_dict)?|weights|params|tensors|checkpoint|export|model|module|net|network"
    r"|backbone|base|base_model|transformer|decoder|lm)\.)*"
)
_LAYER = re.compile(r"(?:layers?|blocks?|h)[._](\d{1,4})\.(.+)")
_KIND = re.compile(r"(.+?)(?:[._](weight|bias)|\.(scale|gamma|g|beta))")
_GROUP = re.compile(r"(?<![^_])(local_graph|global|local|graph)(?![^_])")


def unwrap(name: str) -> str:
    """The name without the containers and wrappers around a model."""
    name = _WRAPPERS.sub("", name)
    return _CONTAINERS.sub("", name, count=1)


def split_kind(name: str) -> tuple[str, str]:
    """The module's name, and "weight" or "bias"."""
    if match := _KIND.fullmatch(name):
        return match[1], "bias" if (match[2] or match[3]) in ("bias", "beta") else "weight"
    return name, "weight"


def readings(name: str) -> list[Reading]:
    """All that the table takes `name` to be."""
    name = unwrap(name).lower()
    for pattern, reason in _LEFT_OUT:
        if re.fullmatch(pattern, name):
            return [Reading((), reason)]
    name, kind = split_kind(name)
    in_layer = _LAYER.fullmatch(name)
    words = (in_layer[2] if in_layer else name).replace(".", "_").strip("_")
    heads = None
    if in_layer and (group := _GROUP.search(words)):
        heads = (group[1].removeprefix("local_"),)
        words = "_".join(filter(None, _GROUP.sub("", words, count=1).split("_")))
    found = [reading for pattern, reading in (_IN_LAYER if in_layer else _TOP) if re.fullmatch(pattern, words)]
    return [
        replace(reading, heads=heads, layer=int(in_layer[1]) if in_layer else None, kind=kind)
        for reading in found
        if (reading.roles[0] in (*HEAD_ROLES, INDEX) if heads else reading.roles != (INDEX,))
    ]


# A key map: a user's own rows for that table, and settings that the release does not state

KEY_MAP_FORMAT = "strata-key-map"
KEY_MAP_VERSION = 1
_OPTIONS = ("to", "heads", "interleaved", "transposed")
_PLACES = (*TOP_ROLES, *LAYER_ROLES, INDEX, MODES)
_ASKED = "the key map leaves it out"


@dataclass(frozen=True)
class _Row:
    text: str
    pattern: re.Pattern[str]
    reading: Reading
    kind: str | None  # None takes it from the tensor's name


@dataclass(frozen=True)
class KeyMap:
    """The first row that fits a name wins, and the table is not asked then."""

    content: dict[str, Any] = field(default_factory=dict)  # in the file's full form, for the report
    rows: tuple[_Row, ...] = ()

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.content.get("config", {}))

    def _find(self, name: str) -> tuple[_Row, re.Match[str]] | None:
        """A pattern may leave out the containers in front, and ".weight" or ".bias" at the end."""
        spellings = [spelling for whole in (name, unwrap(name)) for spelling in (whole, split_kind(whole)[0])]
        matches = ((row, row.pattern.fullmatch(spelling)) for row in self.rows for spelling in spellings)
        return next(((row, match) for row, match in matches if match), None)

    def readings(self, name: str) -> list[Reading]:
        if (found := self._find(name)) is None:
            return readings(name)
        row, match = found
        layer = int(match["layer"]) if row.reading.layer is None and match.groupdict() else row.reading.layer
        return [replace(row.reading, layer=layer, kind=row.kind or split_kind(name)[1])]

    def leaves_out(self, name: str) -> bool:
        return (found := self._find(name)) is not None and not found[0].reading.roles

    def unused(self, stored: list[str]) -> list[str]:
        used = {found[0].text for name in stored if (found := self._find(name))}
        return [row.text for row in self.rows if row.text not in used]


def _parts(value: Any, what: str) -> list[str]:
    parts = value.split("+") if isinstance(value, str) else value
    if not isinstance(parts, list) or not parts or not all(isinstance(part, str) for part in parts):
        raise StrataError(f'"{what}" must be a name, or several joined by "+"; got {value!r}.')
    return [part.strip().lower() for part in parts]


def _parse_row(text: str, value: Any) -> _Row:
    if text.count("{layer}") > 1 or text.count("*") > 4:
        raise StrataError("a pattern may hold {layer} once, and * four times.")
    pattern = re.compile(re.escape(text.strip()).replace(r"\{layer\}", r"(?P<layer>\d{1,4})").replace(r"\*", ".*?"))
    if value is None:
        return _Row(text, pattern, Reading((), _ASKED), None)
    options = value if isinstance(value, dict) else {"to": value}
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise StrataError(f"unknown keys {unknown}. A row has {', '.join(_OPTIONS)}.")
    # A role alone, such as q_proj, or a whole name, such as model.layers.{layer}.self_attn.q_proj.weight.
    targets = _parts(options.get("to"), "to")
    roles = tuple(split_kind(target)[0].rpartition(".")[2] for target in targets)
    module, kind = split_kind(targets[0])
    number = re.search(r"layers\.(\d+)\.", targets[0])
    heads = tuple(_parts(options["heads"], "heads")) if "heads" in options else None
    flags = [options.get(flag, False) for flag in ("interleaved", "transposed")]
    in_attention = set(roles) <= {*HEAD_ROLES, INDEX}
    if wrong := [role for role in roles if role not in _PLACES]:
        raise StrataError(
            f"{wrong[0]!r} is no place in the model. Use null to leave a tensor out, or one of {_PLACES}."
        )
    if len(roles) > 1 and sorted(roles) != ["gate_proj", "up_proj"] and not _is_qkv(roles):
        raise StrataError("only q_proj, k_proj and v_proj, or gate_proj and up_proj, can share a tensor.")
    if roles[0] not in (*TOP_ROLES, MODES) and not number and "{layer}" not in text:
        raise StrataError(f"{roles[0]} is in a layer, so the pattern needs {{layer}} where its number stands.")
    if not all(isinstance(flag, bool) for flag in flags) or (flags[0] and not _is_qkv(roles)):
        raise StrataError('"interleaved" and "transposed" are true or false, and the first is for q, k and v.')
    if (heads or roles == (INDEX,)) and not (in_attention and heads and set(heads) <= set(GROUPS)):
        raise StrataError(f'"heads" is for attention projections and head_index, and takes {", ".join(GROUPS)}.')
    reading = Reading(roles, None, flags[0], flags[1], heads, int(number[1]) if number else None)
    return _Row(text, pattern, reading, None if module == targets[0] else kind)


def _is_qkv(roles: tuple[str, ...]) -> bool:
    return len(set(roles)) == len(roles) and set(roles) <= set(HEAD_ROLES[:3])


def parse_key_map(content: Any, origin: str) -> KeyMap:
    """A file with rows alone may leave out the "tensors" around them."""
    try:
        if not isinstance(content, dict):
            raise StrataError('a key map is an object, such as {"tensors": {"blocks.{layer}.mix": "o_proj"}}.')
        check_format(content, KEY_MAP_FORMAT, KEY_MAP_VERSION, "key map")
        content = {key: value for key, value in content.items() if key not in ("format", "version")}
        if "tensors" not in content:
            content = {"config": content.pop("config", {}), "tensors": content}
        if unknown := sorted(set(content) - {"tensors", "config"}):
            raise StrataError(f'unknown keys {unknown}. A key map has "tensors" and "config".')
        if not all(isinstance(section, dict) for section in content.values()):
            raise StrataError('"tensors" and "config" must be objects.')
    except StrataError as error:
        raise StrataError(f"{origin}: {error}") from error
    rows = []
    for text, value in content["tensors"].items():
        try:
            rows.append(_parse_row(text, value))
        except StrataError as error:
            raise StrataError(f"{origin}, row {text!r}: {error}") from error
    return KeyMap({"format": KEY_MAP_FORMAT, "version": KEY_MAP_VERSION, **content}, tuple(rows))


def read_key_map(path: str | Path | None) -> KeyMap:
    return KeyMap() if path is None else parse_key_map(read_json(Path(path).expanduser()), str(path))
