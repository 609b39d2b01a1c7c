"""What the check of absolute perplexity sees when a real model's tensors are misread.

    python benchmarks/wrong_mappings.py openai-community/gpt2 wiki-calibrate.jsonl.gz

It prints each loss as a share of the loss that token frequencies alone give. `confirm --release` fails from LOSS_SHARE.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import typer

from strata.convert.source import load_converted, open_source
from strata.corpus import Data, WindowMaker
from strata.eval.checks.release import LOSS_SHARE, unigram_perplexity
from strata.runtime.scoring import scorer_for

Layer = dict[str, torch.Tensor]  # one layer's tensors, by their names within it


def _swap(first: str, second: str) -> Callable[[Layer, int], Layer]:
    def swapped(layer: Layer, _: int) -> Layer:
        pairs = [(name, name.replace(first, second)) for name in layer if first in name]
        return {a: layer[b] for pair in pairs for a, b in (pair, pair[::-1])}

    return swapped


def _interleave(layer: Layer, head_dim: int) -> Layer:
    """Queries, keys and values that lie one after another, read as if they alternated by head."""
    changed: Layer = {}
    for kind in ("weight", "bias"):
        if (names := [f"self_attn.{role}_proj.{kind}" for role in "qkv"])[0] in layer:
            heads = len(layer[names[1]]) // head_dim
            fused = torch.cat([layer[name] for name in names]).unflatten(0, (heads, -1))
            parts = fused.split([len(layer[name]) // heads for name in names], dim=1)
            changed |= {name: part.flatten(0, 1) for name, part in zip(names, parts, strict=True)}
    return changed


_OUT = "self_attn.o_proj.weight"
MISTAKES: dict[str, Callable[[Layer, int], Layer]] = {
    "none": lambda layer, _: {},
    "keys and values swapped": _swap("k_proj", "v_proj"),
    "q, k and v read as interleaved": _interleave,
    "output heads out of order": lambda layer, head_dim: {_OUT: layer[_OUT].roll(head_dim, 1)},
    "output matrix transposed": lambda layer, _: {_OUT: layer[_OUT].T},
    "the two norms swapped": _swap("input_layernorm", "post_attention_layernorm"),
    "gate and up swapped": _swap("gate_proj", "up_proj"),
}


def main(model: str, data: str, context: int = 1024, documents: int = 8) -> None:
    source = open_source(model)
    network, config = load_converted(source, torch.float32).model, source.config
    windows = WindowMaker(source.tokenizer, context, config.vocab_size).take(Data(data), documents, 1, "one is needed")
    unigram = unigram_perplexity(windows)
    print(f"Unigram perplexity {unigram:.0f}, so the ceiling is {unigram**LOSS_SHARE:.0f}.")
    layers = [(layer, layer.state_dict()) for layer in network.model.layers]
    for label, mistake in MISTAKES.items():
        if label != "none" and not mistake(layers[0][1], config.head_size):
            continue  # the model has no such part
        for layer, right in layers:
            layer.load_state_dict(right | mistake(right, config.head_size), assign=True)
        loss = float(np.mean([scorer_for(network).losses(window.tokens) for window in windows]))
        print(f"{label:<32} perplexity {math.exp(loss):>12,.1f}   share {loss / math.log(unigram):.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
