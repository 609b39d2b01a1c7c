"""The tensors that a config calls for, without building its model."""

import torch

from strata.configuration_strata import StrataConfig
from strata.graph_adapter_strata import GraphAdapter

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"
ADAPTER = "model.graph_adapter"


def expected_shapes(config: StrataConfig) -> dict[str, Shape]:
    """What a checkpoint stores, in the model's order. A tied head is not stored."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    shapes: dict[str, Shape] = {}

    def add(name: str, shape: Shape, bias: bool = False) -> None:
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]

    def add_norm(name: str, size: int) -> None:
        add(name, (size,), config.norm_type == "layer")

    add("model.embed_tokens", (config.vocab_size, hidden))
    if config.position_embedding == "learned":
        add("model.embed_positions", (config.max_position_embeddings, hidden))
    for layer in (f"model.layers.{index}" for index in range(config.num_hidden_layers)):
        add_norm(f"{layer}.input_layernorm", hidden)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            add(f"{layer}.self_attn.{name}_proj", (rows, hidden), config.qkv_bias)
        add(f"{layer}.self_attn.o_proj", (hidden, queries), config.output_bias)
        for name in "qk" if config.qk_norm else "":
            add_norm(f"{layer}.self_attn.{name}_norm", config.head_size)
        add_norm(f"{layer}.post_attention_layernorm", hidden)
        for name in ("gate", "up") if config.gated_mlp else ("up",):
            add(f"{layer}.mlp.{name}_proj", (inner, hidden), config.mlp_bias)
        add(f"{layer}.mlp.down_proj", (hidden, inner), config.mlp_bias)
    if config.programs:
        with torch.device("meta"):
            shapes |= {f"{ADAPTER}.{name}": tuple(p.shape) for name, p in GraphAdapter(config).named_parameters()}
    add_norm("model.norm", hidden)
    if not config.tie_word_embeddings:
        add("lm_head", (config.vocab_size, hidden))
    return shapes
