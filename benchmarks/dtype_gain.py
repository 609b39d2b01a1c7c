"""Long steps in bfloat16 against float32, taking turns: prefill under a plan, and one window of the audit.

    python benchmarks/dtype_gain.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q75.json TEXT

Both have the same weights, so the KL between them is the price of bfloat16, on the kernels and in plain torch.
"""

import copy
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer

from strata.convert.source import load_converted
from strata.corpus import Data, WindowMaker
from strata.eval.speed.report import Spread
from strata.runtime.scoring import StrataScorer
from strata.selection.headquotient.fisher import gate_gradients
from strata.workflows.loading import open_planned
from strata.workflows.options import TextOptions

_SHORT = 256  # tokens


def seconds(work: Callable[[Any], object], model: Any) -> float:
    start = time.perf_counter()
    work(model)
    return time.perf_counter() - start


def prefill(tokens: torch.Tensor, model: Any) -> None:
    model(tokens[None], cache=model.new_cache(), logits_to_keep=1)


def audit(tokens: torch.Tensor, model: Any) -> None:
    gate_gradients(StrataScorer(model, model.config.plan.dense()), tokens, torch.Generator())


def kl(exact: Any, model: Any, tokens: torch.Tensor) -> float:
    expected, found = (own(tokens[None]).logits.float().log_softmax(-1) for own in (exact, model))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@torch.no_grad()
def main(
    source: str,
    plan: Path,
    data: str,
    prefix: list[int] = [128, 2048, 8128],  # noqa: B006
    audited: int = 2048,
    repeats: int = 3,
) -> None:
    """Print tokens a second, and their ratio within a round."""
    opened, chosen = open_planned(TextOptions(source), plan)
    narrow = load_converted(opened, torch.bfloat16).model
    narrow.config.set_plan(chosen)
    wide, maker = (
        copy.deepcopy(narrow).float(),
        WindowMaker(opened.tokenizer, max(*prefix, audited), narrow.config.vocab_size, ()),
    )
    tokens = maker.take(Data(data), 1, 1, "the benchmark needs one")[0].tokens
    on_kernels = kl(wide, narrow, tokens[:_SHORT])  # which also compiles them
    with narrow.using_plain_torch():
        print(
            f"KL from float32: {on_kernels:.1e} on the kernels, {kl(wide, narrow, tokens[:_SHORT]):.1e} in plain torch"
        )
    print("| Step | Tokens | float32 | bfloat16 | Gain (range) |\n|---|---|---|---|---|")
    for work, length in [*((prefill, own) for own in prefix), (audit, audited)]:
        rounds = [
            [length / seconds(partial(work, tokens[:length]), own) for own in (wide, narrow)] for _ in range(repeats)
        ]
        slow, quick = map(list, zip(*rounds, strict=True))
        gain = Spread.of_ratios(quick, slow)
        speeds = f"{Spread.of(slow).median:.0f} | {Spread.of(quick).median:.0f}"
        print(f"| {work.__name__} | {length} | {speeds} | {gain.median:.2f} ({gain.low:.2f} to {gain.high:.2f}) |")


if __name__ == "__main__":
    typer.run(main)
