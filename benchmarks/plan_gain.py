"""A plan's gain in decoding, with the models taking turns at every step.

    python benchmarks/plan_gain.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q{25,50}.json

`strata profile` holds one cache at a time, so its turns last seconds, and a shared machine's speed changes within
them. This holds all the caches at once, and so needs the memory for that.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer

from strata.convert.plan import read_plan
from strata.convert.source import load_converted, open_source
from strata.eval.speed.profiler import time_prefill
from strata.eval.speed.variants import DENSE, Variant, make_variants
from strata.generation_strata import CACHE_KEY
from strata.runtime.timing import Spread, seconds, take_turns


def time_step(variant: Variant, cache: Any, batch: int) -> float:
    tokens = torch.randint(variant.model.config.vocab_size, (batch, 1))
    with variant.active():
        return seconds(lambda: variant.model(tokens, **{CACHE_KEY: cache}))


@torch.no_grad()
def main(
    source: str, plans: list[Path], prefix: int = 8160, batch: int = 16, new_tokens: int = 32, dtype: str = "float32"
) -> None:
    """Print each model's median call of `forward`, and its gains in the same turn, with their quartiles."""
    model, context = load_converted(open_source(source), getattr(torch, dtype)).model, prefix + new_tokens
    variants = {DENSE: make_variants(model, None, {}, context)[-1]}
    for path in plans:
        variants[str(path)] = make_variants(model, None, {path.stem: read_plan(path, model.config.plan)}, context)[-1]
    torch.manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, prefix))
    steps = {}
    for name, variant in variants.items():
        _, prompted = time_prefill(variant, ids, new_tokens)
        steps[name] = partial(time_step, variant, prompted.repeated(batch).cache, batch)
    times = take_turns(steps, new_tokens)
    print("| Model | Median step | Over dense | Over the first plan |\n|---|---|---|---|")
    for name, durations in times.items():
        gains = [Spread.of_ratios(times[baseline], durations, quartiles=True) for baseline in (DENSE, str(plans[0]))]
        print(f"| {name} | {Spread.of(durations).median * 1e3:.1f} ms | {gains[0]} | {gains[1]} |")


if __name__ == "__main__":
    typer.run(main)
