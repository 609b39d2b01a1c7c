"""Decoding with fewer bits in the cache, against a plan without them, taking turns at every step.

    python benchmarks/cache_bits.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q75.json \
        benchmarks/results/smollm2-shrunk/plan.json

The second plan is timed as it is. It also lends the first its calibration and exact window, for each of `--bits`.
"""

import statistics
import time
from pathlib import Path

import torch
import typer

from strata.convert.plan import read_plan
from strata.convert.source import load_converted, open_source
from strata.eval.speed.profiler import time_prefill
from strata.eval.speed.variants import make_variants


@torch.no_grad()
def main(
    source: str,
    plan: Path,
    shrunk: Path,
    bits: list[int] = [8, 4],  # noqa: B006
    batch: list[int] = [1, 8],  # noqa: B006
    dtype: str = "bfloat16",
    prefix: int = 8160,
    new_tokens: int = 24,
) -> None:
    """Print each cache's median call of `forward`, and its gain in the same turn."""
    model = load_converted(open_source(source), getattr(torch, dtype)).model
    base, small = (read_plan(path, model.config.plan) for path in (plan, shrunk))
    code = {"exact_window": small.exact_window, "calibration": small.fields.calibration}
    plans = {"no bits": base, "shrunk": small}
    for own in bits:
        plans[f"{own} bits"] = base.uncompressed().with_fields(key_bits=own, value_bits=own, **code)
    variants = {name: make_variants(model, None, {name: own}, prefix + new_tokens)[-1] for name, own in plans.items()}
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, prefix), generator=generator)
    for variant in variants.values():  # compiles its kernels
        time_prefill(variant, ids[:, :2], 1)
    prompts = {name: time_prefill(variant, ids, new_tokens) for name, variant in variants.items()}
    print(f"{source}, {prefix} tokens, {dtype}, {torch.get_num_threads()} threads")
    print("Prefill, once: " + ", ".join(f"{name} {speed:.0f} tokens/s" for name, (speed, _) in prompts.items()))
    print("| Batch | Cache | MiB | Median step | Gain (quartiles) |\n|---|---|---|---|---|")
    for rows in batch:
        caches = {name: prompted.repeated(rows).cache for name, (_, prompted) in prompts.items()}
        times: dict[str, list[float]] = {name: [] for name in variants}
        for tokens in torch.randint(model.config.vocab_size, (new_tokens, rows, 1), generator=generator):
            for name, variant in variants.items():
                with variant.active():
                    start = time.perf_counter()
                    model(tokens, cache=caches[name], plan=variant.plan)
                    times[name].append(time.perf_counter() - start)
        for name, steps in times.items():
            low, middle, high = statistics.quantiles(a / b for a, b in zip(times["no bits"], steps, strict=True))
            cells = f"{caches[name].nbytes / 2**20:.0f} | {statistics.median(steps) * 1e3:.1f} ms"
            print(f"| {rows} | {name} | {cells} | {middle:.2f} ({low:.2f} to {high:.2f}) |")


if __name__ == "__main__":
    typer.run(main)
