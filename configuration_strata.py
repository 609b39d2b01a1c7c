"""StrataConfig: a backbone's sizes, and the stored spelling of a plan."""

import copy
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN

from .errors_strata import StrataError
from .integration_strata import introduce_to_peft, introduce_to_server
from .plan_strata import AttentionLayer, Plan, PlanFields, as_lists, centers_shape, graph_layer_of, read_centers

CALIBRATION_FILE = "calibration.safetensors"
STRATA_FORMAT = 3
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
_LAYER_FIELDS = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "backbone_layers")
_PLAN_INPUTS = (*PlanFields._fields, *_LAYER_FIELDS)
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
        verdict_reach: The longest length that the folder's verdict speaks for. `generate` says when it goes beyond.
        strata_format: Version of the checkpoint format.
        backbone_config: For a hosted backbone, the source's config whole. The sizes below then only repeat it, and
            "learned" positions mean that there are no more than `max_position_embeddings`.
        backbone_layers: And the fields of an `AttentionLayer` for each of its layers, as `host` found them.
        position_embedding: "learned" or "rotary". The latter is set by `rope_parameters`.
        norm_type: "rms" or "layer".
        gated_mlp: Whether the feed-forward block is gated, as in SwiGLU.
        qk_norm: Whether each head's queries and keys are normalized before the rotation.
    """

    __slots__ = ("_known_plan",)  # outside `vars(self)`, all of which transformers saves and compares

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
    strata_format: int = STRATA_FORMAT
    head_windows: list | tuple | None = None
    backbone_config: dict | None = None
    backbone_layers: list | None = None
    head_bits: list | tuple | None = None
    calibration: Any = None
    cache_dtype: str | None = None
    verdict_reach: int | None = None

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
        introduce_to_server()
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        # PEFT asks for this just before it looks the model type up, whenever it was imported.
        introduce_to_peft((self.backbone_config or {}).get("model_type", "llama"))
        fields = super().to_dict() | {"strata_format": STRATA_FORMAT}
        fields["calibration"] = self.calibration and str(self.calibration)
        unused = _DECODER_FIELDS if self.is_hosted else ()
        return {name: value for name, value in fields.items() if name not in unused}

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """The calibration first, so that no config names a file that is not there."""
        if not isinstance(self.calibration, str | None) and not os.path.isfile(save_directory):
            os.makedirs(save_directory, exist_ok=True)
            self.calibration.write(os.path.join(save_directory, CALIBRATION_FILE))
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
        return graph_layer_of(self.attention_layers)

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
    def plan(self) -> Plan:
        """What the fields say now. They can be assigned or edited at any time, so each call compares those few."""
        fields = vars(self)
        inputs = [fields[name] for name in _PLAN_INPUTS]
        known = getattr(self, "_known_plan", None)
        if known is not None and known[0] == inputs:
            return known[1]
        plan = Plan(self.attention_layers, PlanFields(*inputs[: len(PlanFields._fields)]))
        if not torch.compiler.is_compiling():
            self._known_plan = copy.deepcopy(inputs), plan
        return plan

    def reach_warning(self, tokens: int) -> str | None:
        """What to say of a request with so many tokens, if its length was never confirmed."""
        if self.verdict_reach is None or tokens <= self.verdict_reach or self.plan.is_dense:
            return None
        return (
            f"A request has gone beyond {self.verdict_reach} tokens, the longest that this model's smaller KV cache "
            "was checked at, so it may be answered worse. `strata confirm --context` checks a longer one."
        )

    def plan_for(self, plan: Plan | None) -> Plan:
        """The config's if `plan` is None, and otherwise `plan` for these layers. Refuses one that does not fit them."""
        if plan is None:
            return self.plan
        layers = self.plan.layers
        return plan if plan.layers == layers else replace(plan, layers=layers)

    def set_plan_fields(self, **fields: Any) -> None:
        """Assign some of the plan's fields, or none if the plan would then be refused."""
        spelled = PlanFields(*[fields.get(name, getattr(self, name)) for name in PlanFields._fields])
        checked = Plan(self.attention_layers, spelled).fields
        for name, value in fields.items():
            # A global head keeps its window here, for when it is made local.
            setattr(self, name, as_lists(value if name == "head_windows" else getattr(checked, name)))

    def set_plan(self, plan: Plan) -> None:
        self.set_plan_fields(**plan.fields._asdict())

    @property
    def centers_shape(self) -> tuple[int, int, int]:
        return centers_shape(self.attention_layers)

    @property
    def programs(self) -> list[tuple[str, ...]]:
        """The programs of the heads that have one, in the heads' order. Empty for a model with no adapter."""
        return [tuple(program) for program in self.graph_programs or () if program]

    @property
    def graph_roles(self) -> list[str]:
        """The roles that a graph may use: those of the programs."""
        return roles_of(self.programs)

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
        self.set_plan_fields(head_modes=self.head_modes, head_windows=self.head_windows, head_bits=self.head_bits)
        if not (isinstance(self.calibration, str | None) or hasattr(self.calibration, "sha256")):
            raise StrataError(f"calibration must be a Calibration, its SHA-256 or None; got {self.calibration!r:.40}.")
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
