"""StrataConfig: the backbone's shape and the mode of every KV head."""

from collections.abc import Iterable
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from .compression_strata import Compression, read_centers
from .errors_strata import StrataError
from .layout_strata import GLOBAL, HeadLayout, Packing, check_head_modes, check_window

STRATA_FORMAT = 1
MAX_PROGRAM_STEPS = 2
QUESTION_TOKENS = 32  # the latest tokens of its own scope that a reader's gate sees, itself included

# The other types change their frequencies with the length, which would outdate the keys in a cache.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")

_AUTO_MAP = {
    "AutoConfig": "configuration_strata.StrataConfig",
    "AutoModel": "modeling_strata.StrataModel",
    "AutoModelForCausalLM": "modeling_strata.StrataForCausalLM",
}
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
        sink_tokens: First real tokens of each row that a local head also keeps.
        key_bits, value_bits: 3, 4 or 8, for a low-bit cache. With only one given, keys get 8 and values the keys'.
        exact_window: The latest tokens that a low-bit cache keeps exact, beside the sinks. By default 128, or
            `local_window` if that is less.
        key_centers: A calibrated vector for each KV head, which a low-bit cache takes from its keys.
        sparse_v_threshold: A value is skipped if its attention weight is below this share of the query's largest.
        graph_programs: For each query head of the final layer, a path of one or two roles, or None. With any
            program, the model has a graph adapter.
        graph_state_size: The width of a node's state.
        graph_gate_size: The inner width of the gate that weighs the graph heads.
        strata_format: Version of the checkpoint format.
        position_embedding: "learned" or "rotary". The latter is set by `rope_parameters`.
        norm_type: "rms" or "layer".
        gated_mlp: Whether the feed-forward block is gated, as in SwiGLU.
        qk_norm: Whether each head's queries and keys are normalized before the rotation.
    """

    model_type = "strata"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]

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
    strata_format: int = STRATA_FORMAT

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
        return super().from_dict(config_dict, **kwargs)

    def validate_rope(self) -> None:
        # transformers fills in `rope_parameters` for learned positions too, and would refuse an odd head size.
        if self.position_embedding == "rotary":
            super().validate_rope()

    @property
    def kv_heads(self) -> int:
        """KV heads in one layer."""
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def layout(self) -> HeadLayout:
        """The plan as it stands now, checked: fields can be assigned at any time."""
        check_window(self.local_window, self.sink_tokens)
        local = tuple(tuple(mode != GLOBAL for mode in row) for row in self.resolve_modes(self.head_modes))
        key_bits, value_bits, exact_window, _ = self.compression.resolved(self.local_window)
        packing = None
        if key_bits and value_bits and exact_window:
            packing = Packing(key_bits, value_bits, exact_window, self.key_centers, self.centers_shape)
        return HeadLayout(local, self.local_window, self.sink_tokens, packing)

    @property
    def compression(self) -> Compression:
        """As it was set, with no default spelled out."""
        return Compression(self.key_bits, self.value_bits, self.exact_window, self.sparse_v_threshold)

    def compress(self, compression: Compression) -> None:
        compression.check()
        self.key_bits, self.value_bits, self.exact_window, self.sparse_v_threshold = compression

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
        if head_modes is None:
            return [[GLOBAL] * self.kv_heads for _ in range(self.num_hidden_layers)]
        check_head_modes(head_modes, self.num_hidden_layers, self.kv_heads)
        return [list(row) for row in head_modes]

    def check(self) -> None:
        """Refuse a config that no model can be built from. Overrides in `from_pretrained` bypass the constructor."""
        _check_format(self.strata_format)
        for name in _SIZES:
            if (size := getattr(self, name)) is not None and size < 1:
                raise StrataError(f"{name} must be at least 1; got {size}.")
        if self.num_attention_heads % self.kv_heads:
            raise StrataError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.kv_heads})."
            )
        self._check_choice("position_embedding", self.position_embedding, ("learned", "rotary"))
        self._check_choice("norm_type", self.norm_type, ("rms", "layer"))
        # Activations with weights of their own have no place in the checkpoint format.
        self._check_choice("hidden_act", self.hidden_act, tuple(sorted(set(ACT2FN) - {"prelu", "xielu"})))
        if self.position_embedding == "rotary":
            self._check_rope()
        check_window(self.local_window, self.sink_tokens)
        self.head_modes = self.resolve_modes(self.head_modes)
        self.compression.check()
        if self.key_centers is not None:
            read_centers(self.key_centers, self.centers_shape)
        self._check_programs()

    @staticmethod
    def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
        if value not in choices:
            raise StrataError(f"{name} {value!r} is not supported. Supported: {', '.join(choices)}.")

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
