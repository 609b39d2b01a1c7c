"""StrataConfig, and what it is made of: head modes, the visibility rule and the compression settings."""

import base64
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from .errors_strata import StrataError

GLOBAL = "GLOBAL"
LOCAL = "LOCAL"
LOCAL_GRAPH = "LOCAL_GRAPH"
MODES = (GLOBAL, LOCAL, LOCAL_GRAPH)

_LARGEST_WINDOW = 2**62  # an index minus it must fit 64 bits

HeadModes = list[list[str]]
Bits = tuple[int, int]  # of the keys, and of the values
HeadBits = tuple[tuple[Bits | None, ...], ...]


def is_visible(
    query_index: torch.Tensor,
    key_index: torch.Tensor,
    window: int | torch.Tensor | None = None,
    sinks: int | torch.Tensor = 0,
) -> torch.Tensor:
    """The visibility rule, for indices that count a row's real tokens from 0. A global head has no `window`."""
    causal = key_index <= query_index
    if window is None:
        return causal
    return causal & ((key_index > query_index - window) | (key_index < sinks))


class Quantization(NamedTuple):
    """What attention and the cache need of the low-bit settings."""

    key_bits: int | None
    value_bits: int | None
    exact_window: int
    centers: str | None
    shape: tuple[int, int, int]  # layers, and the most KV heads and channels of any
    head_bits: HeadBits = ()  # [layer][kv_head], if any head has widths of its own
    calibration: str | None = None  # None for the plain code

    def bits(self, layer: int, head: int) -> Bits | None:
        """None for a head that is not quantized."""
        common = (self.key_bits, self.value_bits) if self.key_bits and self.value_bits else None
        return (self.head_bits and self.head_bits[layer][head]) or common


class AttentionLayer(NamedTuple):
    """A layer as the source has it. One that is only recurrent, or that reads another's keys, has no KV heads."""

    kv_heads: int = 0
    heads: int = 0
    head_dim: int = 0
    window: int | None = None  # if it slides in the source
    shares: int | None = None  # the layer whose keys it reads
    is_recurrent: bool = False  # whether it keeps a recurrent or a convolution's state


class HeadGroup(NamedTuple):
    """The KV heads of a layer that keep the same tokens in the same bits, and so share their stores."""

    heads: tuple[int, ...]
    window: int | None  # None keeps every token
    sinks: int
    exact: int | None = None  # in a low-bit cache, the latest tokens that are not quantized
    bits: Bits | None = None  # of the others

    @property
    def exact_window(self) -> int | None:
        """The latest tokens that it reads exact, beside the sinks. None is all of them."""
        return min(filter(None, (self.window, self.exact)), default=None)

    @property
    def quantized_window(self) -> int | None:
        """The tokens before those, which it reads quantized. None is all of them."""
        if self.exact is None:
            return 0
        return None if self.window is None else max(self.window - self.exact, 0)

    @property
    def lag(self) -> int:
        """How many of a row's tokens are not quantized, once any is: the sinks and the exact window."""
        return 0 if self.exact is None else self.sinks + self.exact

    def quantized_counts(self, counts: Sequence[int]) -> tuple[int, ...]:
        """For rows of so many tokens, how many have left the exact window."""
        return tuple(max(count - self.lag, 0) for count in counts)


class HeadLayout(NamedTuple):
    """What attention and the cache need of a plan. A tuple, so that remote-code copies of the class compare equal."""

    local: tuple[tuple[bool, ...], ...]  # [layer][kv_head]
    window: int
    sinks: int
    quantization: Quantization | None = None
    windows: tuple[tuple[int | None, ...], ...] = ()  # [layer][kv_head], if any local head has one of its own
    slides: tuple[int | None, ...] = ()  # the source's window for each layer, if any has one
    cache_dtype: str | None = None

    def groups(self, layer: int) -> tuple[HeadGroup, ...]:
        """The heads that keep everything first, then by rising window, and within a window by rising bits."""
        quantization, slides = self.quantization, self.slides[layer] if self.slides else None
        sinks, exact = 0 if slides else self.sinks, quantization and quantization.exact_window
        heads: dict[tuple[int, Any], list[int]] = {}
        for head, is_local in enumerate(self.local[layer]):
            own = self.windows[layer][head] if self.windows else None
            window = slides or ((own or self.window) if is_local else 0)
            heads.setdefault((window, (quantization and quantization.bits(layer, head)) or ()), []).append(head)
        return tuple(
            HeadGroup(tuple(heads[window, bits]), window or None, sinks, exact if bits else None, bits or None)
            for window, bits in sorted(heads)
        )

    @property
    def has_local_heads(self) -> bool:
        return any(map(any, self.local))

    @property
    def local_windows(self) -> list[int]:
        """The windows of the local heads, each once and rising. With no such head, the plan's default."""
        rows = zip(self.local, self.windows, strict=False)
        used = {own or self.window for row in rows for is_local, own in zip(*row, strict=True) if is_local}
        return sorted(used) or [self.window]

    @property
    def local_slots(self) -> int:
        """The most tokens that a row can have before a local head drops one."""
        return self.local_windows[0] + self.sinks

    @property
    def lag(self) -> int:
        """As a group's, for those with sinks."""
        return self.sinks + self.quantization.exact_window if self.quantization else 0

    @property
    def intact_tokens(self) -> int | None:
        """The most tokens that a row can have before any head drops or quantizes one. None if no head ever does."""
        groups = [group for layer in range(len(self.local)) for group in self.groups(layer)]
        return min((group.exact_window + group.sinks for group in groups if group.exact_window), default=None)


def check_window(window: Any, sinks: Any) -> None:
    """Refuse a window or a number of sinks that the visibility rule cannot use."""
    if type(window) is not int or window < 1:
        raise StrataError(
            f"local_window must be a whole number of at least 1, as it includes the current token; got {window!r}."
        )
    if type(sinks) is not int or sinks < 0:
        raise StrataError(f"sink_tokens must be a whole number of at least 0; got {sinks!r}.")


def _check_shape(name: str, entry: str, rows: Any, kv_heads: Sequence[int]) -> None:
    if not isinstance(rows, list | tuple) or not all(isinstance(row, list | tuple) for row in rows):
        raise StrataError(f"{name} must hold one list per layer, with one {entry} per KV head.")
    if len(rows) != len(kv_heads):
        raise StrataError(
            f"{name} lists {len(rows)} layers, but this model has {len(kv_heads)}. Was the plan made for another model?"
        )
    for layer_idx, (row, count) in enumerate(zip(rows, kv_heads, strict=True)):
        if len(row) != count:
            raise StrataError(
                f"{name}: layer {layer_idx} lists {len(row)} heads, but this model has {count} KV heads. "
                "Was the plan made for another model?"
            )


def check_head_windows(head_windows: Any, kv_heads: Sequence[int]) -> None:
    """Refuse anything but a window or None for each of the layers' `kv_heads`."""
    _check_shape("head_windows", "window", head_windows, kv_heads)
    for layer_idx, row in enumerate(head_windows):
        for head, window in enumerate(row):
            if window is not None and (type(window) is not int or not 1 <= window <= _LARGEST_WINDOW):
                raise StrataError(
                    f"head_windows: layer {layer_idx}, head {head} has {window!r:.40}. A window is a whole number "
                    "from 1 to 2**62, or null for local_window."
                )


def check_head_modes(head_modes: Any, layers: int, kv_heads: int | Sequence[int], final: int | None = None) -> None:
    """Refuse anything but a mode for each KV head. `kv_heads` counts those of every layer, or of each.

    `final` is the layer that can read a graph, if not the last.
    """
    final = layers - 1 if final is None else final
    _check_shape("head_modes", "mode", head_modes, [kv_heads] * layers if isinstance(kv_heads, int) else kv_heads)
    for layer_idx, row in enumerate(head_modes):
        for head, mode in enumerate(row):
            if mode not in MODES:
                raise StrataError(
                    f"head_modes: layer {layer_idx}, head {head} has the unknown mode {mode!r}. "
                    f"Use one of {', '.join(MODES)}."
                )
            if mode == LOCAL_GRAPH and layer_idx != final:
                raise StrataError(
                    f"head_modes: layer {layer_idx}, head {head} is {LOCAL_GRAPH}, but only the final layer "
                    f"({final}) can read a graph. Use {LOCAL} there."
                )


WIDTHS = (2, 3, 4, 5, 6, 8)
CACHE_DTYPES = ("float8_e4m3fn", "float8_e5m2")
CALIBRATION_FILE = "calibration.safetensors"
DEFAULT_KEY_BITS = 8  # keys are far more fragile than values
DEFAULT_EXACT_WINDOW = 128


def check_threshold(threshold: Any, name: str = "sparse_v_threshold") -> None:
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold < 1:
        raise StrataError(f"{name} must be at least 0 and below 1, as in 1e-6; got {threshold!r}.")


def check_head_bits(head_bits: Any, kv_heads: Sequence[int]) -> None:
    """Refuse anything but a pair of widths or None for each of the layers' `kv_heads`."""
    _check_shape("head_bits", "pair of widths", head_bits, kv_heads)
    for layer_idx, row in enumerate(head_bits):
        for head, pair in enumerate(row):
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2
            if pair is not None and not (is_pair and all(type(bits) is int and bits in WIDTHS for bits in pair)):
                raise StrataError(
                    f"head_bits: layer {layer_idx}, head {head} has {pair!r:.40}. Give [key bits, value bits], each "
                    "2, 3, 4, 5, 6 or 8, or null for the model's setting."
                )


class Compression(NamedTuple):
    """The config's fields of these names. The defaults are lossless."""

    key_bits: int | None = None
    value_bits: int | None = None
    exact_window: int | None = None
    sparse_v_threshold: float = 0.0
    head_bits: HeadBits | None = None
    cache_dtype: str | None = None

    @property
    def is_quantized(self) -> bool:
        """Whether any head has bits."""
        return (self.key_bits, self.value_bits) != (None, None) or any(map(any, self.head_bits or ()))

    @property
    def is_compressed(self) -> bool:
        return self.is_quantized or self.sparse_v_threshold > 0 or self.cache_dtype is not None

    def check(self, spell: Callable[[str], str] = str) -> None:
        """`spell` gives a field the name that the user knows it by."""
        for name, bits in (("key_bits", self.key_bits), ("value_bits", self.value_bits)):
            if bits is not None and (type(bits) is not int or bits not in WIDTHS):
                raise StrataError(f"{spell(name)} must be 2, 3, 4, 5, 6 or 8; got {bits!r}.")
        if self.exact_window is not None and (type(self.exact_window) is not int or self.exact_window < 1):
            raise StrataError(
                f"{spell('exact_window')} must be a whole number of at least 1, as it includes the current token; "
                f"got {self.exact_window!r}."
            )
        check_threshold(self.sparse_v_threshold, spell("sparse_v_threshold"))
        if self.cache_dtype is not None and self.cache_dtype not in CACHE_DTYPES:
            raise StrataError(
                f"{spell('cache_dtype')} must be {' or '.join(CACHE_DTYPES)}; got {self.cache_dtype!r:.40}."
            )
        if self.cache_dtype is not None and self.is_quantized:
            raise StrataError(f"{spell('cache_dtype')} stores every token in FP8, so it does not go with bits.")

    def resolved(self, local_window: int) -> "Compression":
        """Checked, and with the defaults spelled out. Either width switches the low-bit cache on."""
        self.check()
        if not self.is_quantized:
            return Compression(sparse_v_threshold=float(self.sparse_v_threshold), cache_dtype=self.cache_dtype)
        return Compression(
            self.key_bits or (self.value_bits and DEFAULT_KEY_BITS),
            self.value_bits or self.key_bits,
            self.exact_window or min(DEFAULT_EXACT_WINDOW, local_window),
            float(self.sparse_v_threshold),
            self.head_bits if any(map(any, self.head_bits or ())) else None,
        )


def write_centers(centers: torch.Tensor) -> str:
    """`[layers, kv_heads, head_dim]` as base64 of little-endian bfloat16. As numbers they would swamp config.json."""
    words = centers.cpu().to(torch.bfloat16).view(torch.int16).numpy()
    return base64.b64encode(words.astype("<i2").tobytes()).decode()


def read_centers(text: Any, shape: tuple[int, int, int]) -> torch.Tensor:
    """Zeros for None."""
    if text is None:
        return torch.zeros(shape, device="cpu")
    remedy = "Calibrate them again with `strata localize`, or remove them."
    try:
        data = torch.tensor(list(base64.b64decode(text, validate=True)), dtype=torch.int32, device="cpu")
    except (TypeError, ValueError):
        raise StrataError(f"key_centers must be base64 text. {remedy}") from None
    if len(data) != 2 * shape[0] * shape[1] * shape[2]:
        raise StrataError(
            "key_centers has {} bytes, which does not fit {} layers of {} KV heads with {} channels. Were they "
            "calibrated for another model? {}".format(len(data), *shape, remedy)
        )
    if not (centers := (data[::2] << 16 | data[1::2] << 24).view(torch.float32)).isfinite().all():
        raise StrataError(f"key_centers holds a value that is not finite. {remedy}")
    return centers.view(shape)


STRATA_FORMAT = 3  # the newest. A config is written in the oldest format that has all that it uses
_FORMAT_OF_FIELD = {
    **dict.fromkeys(("head_windows", "backbone_config", "backbone_layers"), 2),
    **dict.fromkeys(("head_bits", "calibration", "cache_dtype"), 3),
}
FORMAT_1_WIDTHS = (3, 4, 8)
MAX_PROGRAM_STEPS = 2
QUESTION_TOKENS = 32  # the latest tokens of its own scope that a reader's gate sees, itself included

# The other types change their frequencies with the length, which would outdate the keys in a cache.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

_AUTO_MAP = {
    "AutoConfig": "configuration_strata.StrataConfig",
    "AutoModel": "modeling_strata.StrataModel",
    "AutoModelForCausalLM": "modeling_strata.StrataForCausalLM",
}
# A hosted backbone has its own config for these, so they are not written.
_DECODER_FIELDS = (
    *("intermediate_size", "rope_parameters", "norm_type", "norm_eps", "hidden_act", "gated_mlp", "qk_norm"),
    *("qkv_bias", "output_bias", "mlp_bias", "attention_dropout", "embedding_dropout", "residual_dropout"),
)
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "graph_state_size",
    "graph_gate_size",
)


def roles_of(programs: Iterable[Iterable[str]]) -> list[str]:
    """Each once, in the order of its first use."""
    return list(dict.fromkeys(role for program in programs for role in program))


def max_context(config: PreTrainedConfig) -> int:
    """Of a stock config too. One with YaRN often keeps its original length, and gives a factor to stretch it by."""
    length, rope = config.max_position_embeddings, getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn" or getattr(config, "position_embedding", None) == "learned":
        return length
    return max(length, int((rope.get("original_max_position_embeddings") or length) * (rope.get("factor") or 1)))


def rope_switch_of(rope_parameters: dict[str, Any] | None) -> int | None:
    """The length beyond which LongRoPE takes other frequencies. None for any other kind of positions."""
    rope = rope_parameters or {}
    for settings in (rope, *rope.values()):  # a family may have them for each type of layer
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return settings.get("original_max_position_embeddings")
    return None


def _introduce_to_peft(family: str) -> None:
    """PEFT knows an adapter's default targets by model type. Ours are those of the family whose names we have."""
    for name, table in getattr(sys.modules.get("peft.utils.constants"), "__dict__", {}).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and "llama" in table:
            table["strata"] = table.get(family, table["llama"])


def _introduce_to_server() -> None:
    """`transformers serve` looks `architectures` up among transformers' own names. The Auto class finds ours."""
    if server := sys.modules.get("transformers.cli.serving.model_manager"):
        names = server.transformers  # importing a processor puts another copy of this module in `sys.modules`
        vars(names).setdefault("StrataForCausalLM", names.AutoModelForCausalLM)


def _check_format(version: Any) -> None:
    if isinstance(version, int) and version > STRATA_FORMAT:
        raise StrataError(
            f"This checkpoint has strata_format {version}, but this code reads up to {STRATA_FORMAT}. "
            "Upgrade strata-headquotient."
        )


@strict
class StrataConfig(PreTrainedConfig):
    """A decoder in which every KV head is GLOBAL, LOCAL or LOCAL_GRAPH.

    The defaults are the backbone of the STRATA-HeadQuotient release. It does not state its feed-forward width, so
    that default is ours.

    Args:
        head_modes: One list per layer, one mode per KV head. Omitted means all global.
        local_window: Tokens that a local head sees, the current one included.
        head_windows: Shaped like `head_modes`: a local head's own window, or None for `local_window`.
        sink_tokens: First real tokens of each row that a local head also keeps.
        key_bits, value_bits: 2, 3, 4, 5, 6 or 8, for a low-bit cache. With only one given, keys get 8 and values
            the keys'.
        head_bits: Shaped like `head_modes`: a head's own `[key bits, value bits]`, or None for those above.
        calibration: For the calibrated code, the SHA-256 of `calibration.safetensors`. `from_pretrained` replaces it
            by a `Calibration`, which also has the file's tensors.
        cache_dtype: "float8_e4m3fn" or "float8_e5m2", to store every key and value as a serving engine's FP8 cache.
        exact_window: The latest tokens that a low-bit cache keeps exact, beside the sinks. By default 128, or
            `local_window` if that is less.
        key_centers: A calibrated vector for each KV head, which the plain code takes from its keys.
        sparse_v_threshold: A value is skipped if its attention weight is below this share of the query's largest.
        graph_programs: For each query head of the final layer, a path of one or two roles, or None. With any
            program, the model has a graph adapter.
        graph_state_size: The width of a node's state.
        graph_gate_size: The inner width of the gate that weighs the graph heads.
        strata_format: Version of the checkpoint format.
        backbone_config: For a hosted backbone, the source's config whole. The sizes below then only repeat it, and
            "learned" positions mean that there are no more than `max_position_embeddings`.
        backbone_layers: And the fields of an `AttentionLayer` for each of its layers, as `host` found them.
        position_embedding: "learned" or "rotary". The latter is set by `rope_parameters`.
        norm_type: "rms" or "layer".
        gated_mlp: Whether the feed-forward block is gated, as in SwiGLU.
        qk_norm: Whether each head's queries and keys are normalized before the rotation.
    """

    model_type = "strata"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]
    attribute_map = {"rms_norm_eps": "norm_eps"}  # Llama's name, like `attention_bias` below

    head_modes: list | tuple | None = None
    local_window: int = 1024
    sink_tokens: int = 0
    key_bits: int | None = None
    value_bits: int | None = None
    exact_window: int | None = None
    key_centers: str | None = None
    sparse_v_threshold: float | int = 0.0
    graph_programs: list | None = None
    graph_state_size: int = 256
    graph_gate_size: int = 128
    strata_format: int = 1
    head_windows: list | tuple | None = None
    backbone_config: dict | None = None
    backbone_layers: list | None = None
    head_bits: list | tuple | None = None
    calibration: str | None = None
    cache_dtype: str | None = None

    vocab_size: int = 48000
    hidden_size: int = 1024
    intermediate_size: int = 4096
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 8192
    position_embedding: str = "learned"
    rope_parameters: dict | None = None
    norm_type: str = "rms"
    norm_eps: float = 1e-6
    hidden_act: str = "silu"
    gated_mlp: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tie_word_embeddings: bool = True

    attention_dropout: float | int = 0.0
    embedding_dropout: float | int = 0.0
    residual_dropout: float | int = 0.0
    initializer_range: float = 0.02
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.head_dim is None and self.num_attention_heads > 0:
            self.head_dim = self.hidden_size // self.num_attention_heads
        # Saving one class would list only that one, and the folder should open with all three.
        super().__post_init__(**{**kwargs, "auto_map": _AUTO_MAP | (kwargs.get("auto_map") or {})})
        self.check()

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # First, since a newer format may also have changed the type of a field.
        _check_format(config_dict.get("strata_format"))
        _introduce_to_server()
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        # PEFT asks for this just before it looks the model type up, whenever it was imported.
        _introduce_to_peft((self.backbone_config or {}).get("model_type", "llama"))
        unused = [name for name in _FORMAT_OF_FIELD if getattr(self, name) is None]
        formats = [1, *(version for name, version in _FORMAT_OF_FIELD.items() if name not in unused)]
        formats += [3 for bits in (self.key_bits, self.value_bits) if bits and bits not in FORMAT_1_WIDTHS]
        fields = super().to_dict() | {"strata_format": max(formats)}
        unused += _DECODER_FIELDS if self.is_hosted else ()
        return {name: value for name, value in fields.items() if name not in unused}

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """The calibration first, so that no config names a file that is not there."""
        if (write := getattr(self.calibration, "write", None)) and not os.path.isfile(save_directory):
            os.makedirs(save_directory, exist_ok=True)
            write(os.path.join(save_directory, CALIBRATION_FILE))
        super().save_pretrained(save_directory, *args, **kwargs)

    def validate_rope(self) -> None:
        # transformers fills in `rope_parameters` for learned positions too, and would refuse an odd head size.
        if self.position_embedding == "rotary" and not self.is_hosted:
            super().validate_rope()

    @property
    def attention_bias(self) -> bool:
        return self.qkv_bias and self.output_bias

    @attention_bias.setter
    def attention_bias(self, value: bool) -> None:
        self.qkv_bias = self.output_bias = value

    @property
    def padding_idx(self) -> int | None:
        """The embedding that never trains. The rotary families have one, and GPT-2 has none."""
        pad = self.pad_token_id if self.position_embedding == "rotary" else None
        return pad if pad is not None and -self.vocab_size <= pad < self.vocab_size else None

    @property
    def kv_heads(self) -> int:
        """KV heads in one layer: the most, where layers differ."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def is_hosted(self) -> bool:
        return self.backbone_config is not None

    @property
    def attention_layers(self) -> tuple[AttentionLayer, ...]:
        if self.backbone_layers is None:
            return (AttentionLayer(self.kv_heads, self.num_attention_heads, self.head_size),) * self.num_hidden_layers
        return tuple(AttentionLayer(**layer) for layer in self.backbone_layers)

    @property
    def has_recurrent_layers(self) -> bool:
        return any(layer.get("is_recurrent") for layer in self.backbone_layers or ())

    @property
    def localizable(self) -> tuple[tuple[bool, ...], ...]:
        """For each KV head, whether a plan may make it local. One that slides in the source stays as it is."""
        return tuple((layer.window is None,) * layer.kv_heads for layer in self.attention_layers)

    @property
    def graph_layer(self) -> int:
        """The final layer, as graph heads count: the last whose heads can be local, or else the last with KV heads."""
        if self.backbone_layers is None:
            return self.num_hidden_layers - 1
        ranks = [(own.kv_heads > 0, own.window is None, index) for index, own in enumerate(self.attention_layers)]
        return max(ranks)[2]

    @property
    def rope_switch(self) -> int | None:
        """The length beyond which LongRoPE takes other frequencies, which outdates the keys in a cache."""
        return rope_switch_of((self.backbone_config or {}).get("rope_parameters"))

    def is_past_rope_switch(self, tokens: int) -> bool:
        """Whether a text of so many tokens takes LongRoPE's long frequencies."""
        switch = self.rope_switch
        return switch is not None and tokens > switch

    @property
    def max_context(self) -> int:
        """The most tokens that the model was made for."""
        return max_context(self)

    @property
    def layout(self) -> HeadLayout:
        """The plan as it stands now, checked: fields can be assigned at any time."""
        check_window(self.local_window, self.sink_tokens)
        local = tuple(tuple(mode != GLOBAL for mode in row) for row in self.resolve_modes(self.head_modes))
        key_bits, value_bits, exact_window, _, head_bits, cache_dtype = self.compression.resolved(self.local_window)
        quantization, centers = None, None if self.calibration else self.key_centers
        if exact_window:
            code = centers, self.centers_shape, head_bits or (), self.calibration
            quantization = Quantization(key_bits, value_bits, exact_window, *code)
        slides = tuple(layer.get("window") for layer in self.backbone_layers or ())
        windows, slides = self._own_windows(local), slides if any(slides) else ()
        return HeadLayout(local, self.local_window, self.sink_tokens, quantization, windows, slides, cache_dtype)

    def _own_windows(self, local: Sequence[Sequence[bool]]) -> tuple[tuple[int | None, ...], ...]:
        """Only those that change something, so that equal plans have equal layouts."""
        if (given := self.resolve_windows(self.head_windows)) is None:
            return ()
        windows = tuple(
            tuple(own if is_local and own != self.local_window else None for is_local, own in zip(*row, strict=True))
            for row in zip(local, given, strict=True)
        )
        return windows if any(map(any, windows)) else ()

    @property
    def compression(self) -> Compression:
        """As it was set, with no default spelled out."""
        common = self.key_bits, self.value_bits, self.exact_window, self.sparse_v_threshold
        return Compression(*common, self.resolve_bits(self.head_bits), self.cache_dtype)

    @property
    def is_quantized(self) -> bool:
        return self.compression.is_quantized

    def compress(self, compression: Compression) -> None:
        head_bits = self.resolve_bits(compression.head_bits)
        compression.check()
        self.key_bits, self.value_bits, self.exact_window, self.sparse_v_threshold, _, self.cache_dtype = compression
        self.head_bits = head_bits and [[pair and list(pair) for pair in row] for row in head_bits]

    @property
    def centers_shape(self) -> tuple[int, int, int]:
        return self.num_hidden_layers, self.kv_heads, self.head_size

    @property
    def programs(self) -> list[tuple[str, ...]]:
        """The programs of the heads that have one, in the heads' order. Empty for a model with no adapter."""
        return [tuple(program) for program in self.graph_programs or () if program]

    @property
    def graph_roles(self) -> list[str]:
        """The roles that a graph may use: those of the programs."""
        return roles_of(self.programs)

    def resolve_modes(self, head_modes: Any) -> list[list[str]]:
        """A checked copy of `head_modes`, with None spelled out as all global."""
        layers = self.attention_layers
        if head_modes is None:
            return [[GLOBAL] * layer.kv_heads for layer in layers]
        check_head_modes(head_modes, len(layers), [layer.kv_heads for layer in layers], self.graph_layer)
        for index, layer in enumerate(layers if self.is_hosted else ()):
            if layer.window is not None and set(head_modes[index]) - {GLOBAL}:
                raise StrataError(
                    f"head_modes: layer {index} slides in the source, over {layer.window} tokens, so its heads keep "
                    f"no more than that already. Leave them {GLOBAL}."
                )
        return [list(row) for row in head_modes]

    def resolve_windows(self, head_windows: Any) -> list[list[int | None]] | None:
        """A checked copy of `head_windows`."""
        if head_windows is None:
            return None
        check_head_windows(head_windows, [layer.kv_heads for layer in self.attention_layers])
        return [list(row) for row in head_windows]

    def resolve_bits(self, head_bits: Any) -> HeadBits | None:
        """A checked copy of `head_bits`. None if no head has any."""
        if head_bits is None:
            return None
        check_head_bits(head_bits, [layer.kv_heads for layer in self.attention_layers])
        rows = tuple(tuple(pair and (pair[0], pair[1]) for pair in row) for row in head_bits)
        return rows if any(map(any, rows)) else None

    def check(self) -> None:
        """Refuse a config that no model can be built from. Overrides in `from_pretrained` bypass the constructor."""
        _check_format(self.strata_format)
        for name in _SIZES:
            if (size := getattr(self, name)) is not None and size < 1:
                raise StrataError(f"{name} must be at least 1; got {size}.")
        self._check_backbone()
        if self.num_attention_heads % self.kv_heads and not self.is_hosted:
            raise StrataError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.kv_heads})."
            )
        self._check_choice("position_embedding", self.position_embedding, ("learned", "rotary"))
        self._check_choice("norm_type", self.norm_type, ("rms", "layer"))
        # Activations with weights of their own have no place in the checkpoint format.
        self._check_choice("hidden_act", self.hidden_act, tuple(sorted(set(ACT2FN) - {"prelu", "xielu"})))
        if self.position_embedding == "rotary" and not self.is_hosted:
            self._check_rope()
        check_window(self.local_window, self.sink_tokens)
        self.head_modes, self.head_windows = (
            self.resolve_modes(self.head_modes),
            self.resolve_windows(self.head_windows),
        )
        self.compress(self.compression)
        if self.key_centers is not None:
            read_centers(self.key_centers, self.centers_shape)
        self._check_programs()
        if getattr(self, "sliding_window", None) or set(getattr(self, "layer_types", None) or ()) - {"full_attention"}:
            raise StrataError("sliding_window and layer_types are not supported. Use head_modes and local_window.")

    @staticmethod
    def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
        if value not in choices:
            raise StrataError(f"{name} {value!r} is not supported. Supported: {', '.join(choices)}.")

    def _check_backbone(self) -> None:
        layers, known = self.backbone_layers or (), set(AttentionLayer._fields)
        is_described = len(layers) == self.num_hidden_layers and all(
            isinstance(layer, dict) and known.issuperset(layer) for layer in layers
        )
        if (self.is_hosted or layers) and not (self.is_hosted and is_described):
            raise StrataError(
                f"backbone_config goes with backbone_layers, which describes each of the {self.num_hidden_layers} "
                "layers. `strata convert` and `StrataForCausalLM.host` write both."
            )

    def _check_rope(self) -> None:
        rope = self.rope_parameters or {}
        self._check_choice("rope_type", rope.get("rope_type"), ROPE_TYPES)
        if rope.get("partial_rotary_factor") not in (None, 1):
            raise StrataError(
                f"partial_rotary_factor {rope['partial_rotary_factor']} is not supported: Strata rotates whole heads."
            )
        if self.head_size % 2:
            raise StrataError(f"Rotary positions need an even head_dim; got {self.head_size}.")

    def _check_programs(self) -> None:
        def is_path(program: Any) -> bool:
            is_short = isinstance(program, list | tuple) and 1 <= len(program) <= MAX_PROGRAM_STEPS
            return is_short and all(isinstance(role, str) and role for role in program)

        programs = self.graph_programs
        if programs is None:
            return
        if len(programs) != self.num_attention_heads or not all(p is None or is_path(p) for p in programs):
            raise StrataError(
                f"graph_programs must have one entry for each of the {self.num_attention_heads} query heads: "
                'a path of one or two roles, such as ["ARG0"] or ["ARG1", "ARG0"], or None.'
            )


StrataConfig.register_for_auto_class()
