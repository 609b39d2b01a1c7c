"""Decoding after a long prompt: a hosted model under a plan against its stock model, taking turns at every step.

    python benchmarks/hosted_decode.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q75.json

The stock model is loaded on its own, with transformers' default attention and cache.
"""

import copy
import statistics
import time
from pathlib import Path

import torch
import typer
from transformers import AutoModelForCausalLM

from strata.convert.plan import read_plan
from strata.eval.speed.profiler import time_prefill
from strata.eval.speed.variants import STOCK, make_variants
from strata.generation_strata import CACHE_KEY
from strata.modeling_strata import StrataForCausalLM


@torch.no_grad()
def main(source: str, plan: Path, prefix: int = 8160, batch: list[int] = [1], new_tokens: int = 32) -> None:  # noqa: B006
    """Print each model's median call of `forward`, and the hosted one's gain in the same turn."""
    stock = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    hosted = StrataForCausalLM.host(copy.deepcopy(stock))
    first, *_, last = make_variants(hosted, stock, {"hosted": read_plan(plan, hosted.config.plan)}, prefix + new_tokens)
    generator, vocabulary = torch.Generator().manual_seed(0), stock.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (1, prefix), generator=generator)
    prompts = [(variant, *time_prefill(variant, ids, new_tokens)) for variant in (first, last)]
    print(f"{source}, {prefix} tokens, float32, {torch.get_num_threads()} threads, {1 - last.kv.ratio:.1%} of KV saved")
    print("Prefill, once: " + ", ".join(f"{variant.name} {speed:.0f} tokens/s" for variant, speed, _ in prompts))
    print("| Batch | Stock step | Hosted step | Gain (quartiles) |\n|---|---|---|---|")
    for rows in batch:
        caches = [(variant, prompted.repeated(rows).cache) for variant, _, prompted in prompts]
        times: dict[str, list[float]] = {variant.name: [] for variant, _ in caches}
        for turn, tokens in enumerate(torch.randint(vocabulary, (new_tokens, rows, 1), generator=generator)):
            for variant, cache in caches[:: -1 if turn % 2 else 1]:
                with variant.active():
                    start = time.perf_counter()
                    variant.model(tokens, **{CACHE_KEY: cache}, **variant.options)
                    times[variant.name].append(time.perf_counter() - start)
        low, middle, high = statistics.quantiles(a / b for a, b in zip(times[STOCK], times[last.name], strict=True))
        steps = " | ".join(f"{statistics.median(own) * 1e3:.1f} ms" for own in times.values())
        print(f"| {rows} | {steps} | {middle:.2f} ({low:.2f} to {high:.2f}) |")


if __name__ == "__main__":
    typer.run(main)
