"""A plan's gain in decoding, with the models taking turns at every step.

    python benchmarks/plan_gain.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q{25,50}.json

`strata profile` holds one cache at a time, so its turns last seconds, and a shared machine's speed changes within
them. This holds all the caches at once, and so needs the memory for that.
"""

import statistics
import time
from pathlib import Path

import torch
import typer

from strata.convert.plan import read_plan
from strata.convert.source import load_converted, open_source
from strata.eval.speed.profiler import time_prefill
from strata.eval.speed.variants import DENSE, PLAIN, make_variants


@torch.no_grad()
def main(source: str, plans: list[Path], prefix: int = 8160, batch: int = 16, new_tokens: int = 32) -> None:
    """Print each model's median call of `forward`, and its gain in the same turn.

    That is over the dense model, or for a step of compression over the model without it.
    """
    model = load_converted(open_source(source), torch.float32).model
    named = {plan.stem: read_plan(plan, model.config.plan) for plan in plans}
    variants = [v for v in make_variants(model, None, named, prefix + new_tokens) if v.name != PLAIN]
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, prefix), generator=generator)
    caches = [time_prefill(variant, ids, new_tokens)[1].repeated(batch).cache for variant in variants]
    times: dict[str, list[float]] = {variant.name: [] for variant in variants}
    for tokens in torch.randint(model.config.vocab_size, (new_tokens, batch, 1), generator=generator):
        for variant, cache in zip(variants, caches, strict=True):
            with variant.active():
                start = time.perf_counter()
                model(tokens, cache=cache, plan=variant.plan)
                times[variant.name].append(time.perf_counter() - start)
    print("| Model | Median step | Over | Gain (quartiles) |\n|---|---|---|---|")
    for variant in variants:
        own, base = times[variant.name], variant.uncompressed or DENSE
        low, middle, high = statistics.quantiles(other / step for other, step in zip(times[base], own, strict=True))
        gain = f"{middle:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {variant.name} | {statistics.median(own) * 1e3:.0f} ms | {base} | {gain} |")


if __name__ == "__main__":
    typer.run(main)
