"""Python's time for each token of plain `generate`: all but the calls into the CPU kernels.

    python benchmarks/python_cost.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q75.json

It depends on the weights' size too, since they push the interpreter out of the processor's caches.
"""

import statistics
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import typer
from transformers import GenerationConfig
from transformers.generation import BaseStreamer

from strata.convert.plan import read_plan
from strata.convert.source import load_converted, open_source
from strata.kernels.cpu import schedule


class Clock(BaseStreamer):
    """Notes for each token the time, and how much of that the kernels had."""

    def __init__(self) -> None:
        self.native, self.marks, self._run = 0.0, list[tuple[float, float]](), schedule.run_together

    def run(self, *args: Any) -> None:
        start = time.perf_counter()
        self._run(*args)
        self.native += time.perf_counter() - start

    def put(self, value: torch.Tensor) -> None:
        self.marks.append((time.perf_counter(), self.native))

    def end(self) -> None:
        pass


def main(source: str, plans: list[Path], dtype: str = "bfloat16", prefix: int = 128, new_tokens: int = 200) -> None:
    """Print the median token under each plan."""
    model = load_converted(open_source(source), getattr(torch, dtype)).model
    model.generation_config = GenerationConfig()  # no end token, and no penalties
    ids = torch.randint(model.config.vocab_size, (1, prefix), generator=torch.Generator().manual_seed(0))
    print("| Plan | Kernels | Python (quartiles) |\n|---|---|---|")
    for path in plans:
        plan = read_plan(path, model.config.plan)
        with mock.patch.object(schedule, "run_together", (clock := Clock()).run):
            model.generate(ids, max_new_tokens=new_tokens, streamer=clock, plan=plan)
        steps = [(end[0] - start[0], end[1] - start[1]) for start, end in pairwise(clock.marks[2:])]
        low, middle, high = statistics.quantiles(1e3 * (whole - native) for whole, native in steps)
        kernels = statistics.median(1e3 * native for _, native in steps)
        print(f"| {path} | {kernels:.1f} ms | {middle:.2f} ms ({low:.2f} to {high:.2f}) |")


if __name__ == "__main__":
    typer.run(main)
