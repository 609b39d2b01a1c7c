"""Prefill and decode speed of a Strata folder beside its stock source, through plain `generate`.

    python benchmarks/decode.py HuggingFaceTB/SmolLM2-135M smollm2-q25

The models take turns, and each ratio is taken within a round, since a machine's speed drifts between rounds.
"""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM
from transformers.generation import BaseStreamer

from strata import StrataCache, StrataForCausalLM
from strata.generation_strata import CACHE_KEY


class Clock(BaseStreamer):
    """Notes when the prompt and each new token arrive. They arrive on the host, so a GPU has finished them."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@dataclass(frozen=True)
class Run:
    prefill: float  # tokens a second
    decode: float
    cache_bytes: int


def measure(model: Any, ids: torch.Tensor, new_tokens: int) -> Run:
    clock = Clock()
    cache = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=new_tokens,
        max_new_tokens=new_tokens,
        do_sample=False,
        pad_token_id=0,
        streamer=clock,
        return_dict_in_generate=True,
    )[CACHE_KEY]
    start, first, *_, last = clock.times
    if isinstance(cache, StrataCache):
        size = cache.nbytes
    else:
        size = sum(state.untyped_storage().nbytes() for layer in cache.layers for state in (layer.keys, layer.values))
    return Run(ids.numel() / (first - start), len(ids) * (new_tokens - 1) / (last - first), size)


def main(
    source: str,
    folder: str,
    prefix: int = 8160,
    new_tokens: int = 32,
    batch: int = 1,
    repeats: int = 5,
    device: str = "cpu",
    dtype: str = "float32",
) -> None:
    """Print each model's median ratio to the stock model, the ratio's range, and the median speed."""
    models: dict[str, Any] = {
        "stock": AutoModelForCausalLM.from_pretrained(source, dtype=dtype),
        "all global": StrataForCausalLM.from_pretrained(folder, dtype=dtype, head_modes=None),
        "plan": StrataForCausalLM.from_pretrained(folder, dtype=dtype),
    }
    torch.manual_seed(0)
    ids = torch.randint(models["stock"].config.vocab_size, (batch, prefix), device=device)
    for model in models.values():
        # An accelerator prepares its kernels for each new shape, so it warms up at the full length.
        measure(model.to(device), ids[:, :64] if ids.is_cpu else ids, new_tokens)
    rounds = [{name: measure(model, ids, new_tokens) for name, model in models.items()} for _ in range(repeats)]

    def speed(name: str, phase: str) -> str:
        own, stock = ([getattr(runs[key], phase) for runs in rounds] for key in (name, "stock"))
        ratios = [ours / theirs for ours, theirs in zip(own, stock, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        return f"{statistics.median(ratios):.2f}x ({spread}), {statistics.median(own):,.1f} tokens/s"

    print("| Model | Prefill | Decode | Cache |\n|---|---|---|---|")
    for name, run in rounds[-1].items():
        size = f"{run.cache_bytes / rounds[-1]['stock'].cache_bytes:.3f}x, {run.cache_bytes / 2**20:.1f} MiB"
        print(f"| {name} | {speed(name, 'prefill')} | {speed(name, 'decode')} | {size} |")


if __name__ == "__main__":
    typer.run(main)
