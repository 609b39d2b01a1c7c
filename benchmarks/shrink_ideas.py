"""What each idea of `strata shrink` adds: plans of equal bytes from one folder's prices, measured on calibration text.

python benchmarks/shrink_ideas.py MODEL FOLDER TEXT --times 10
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from strata.configuration_strata import CALIBRATION_FILE
from strata.convert.source import open_source
from strata.corpus import Data, WindowMaker
from strata.eval.checks.recall import SEARCHING, ProbeGrid
from strata.quantization_strata import Calibration
from strata.runtime.runner import Runner
from strata.selection.key_centers import calibrate_centers
from strata.selection.knapsack import Knapsack
from strata.selection.sensitivities import PRICES_FILE, Sensitivities, read_prices
from strata.selection.validation import Trial
from strata.workflows.loading import LoadedModel, choose_shape, open_store


def best_among(prices: Sensitivities, budget: int, masks: list[np.ndarray]) -> np.ndarray:
    """By the estimates, of the plans that have only the choices which one of `masks` marks."""
    sizes = [np.where(mask, prices.choices.sizes, np.inf) for mask in masks]
    plans = [Knapsack(prices, own).solve(budget) for own in sizes if own.min(1).sum() <= budget]
    return min(plans, key=lambda own: Knapsack.of(prices).shares(own).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("text")
    parser.add_argument("--times", type=float, required=True)
    parser.add_argument("--probes", type=int, default=8)
    parser.add_argument("--only", nargs="*", help="the rows to measure")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()

    prices, record, sha256 = read_prices(args.folder / PRICES_FILE)
    choices, code = prices.choices, Calibration.read(args.folder / CALIBRATION_FILE, sha256)
    source, runner, budget = open_source(args.model), Runner(open_store(True)), choices.budget(args.times)
    shape = choose_shape(source, choices.context, choices.windows[0], choices.sinks)
    maker = WindowMaker(source.tokenizer, shape.context, source.config.vocab_size, record.document_hashes)
    windows = maker.take(Data(args.text), args.probes, 1, "a probe needs one")
    subject = LoadedModel.load(source, shape, torch.device("cpu"), getattr(torch, args.dtype))
    grid = ProbeGrid(shape.context, shape.local_window, shape.sink_tokens)
    probes = [grid.probe(windows, number, subject.vocabulary, 0, SEARCHING) for number in range(args.probes)]
    trial = Trial(subject.dense, probes, [], runner)

    window, bits = np.divmod(np.arange(choices.sizes.shape[1]), len(choices.bits))
    whole, chosen = window == len(choices.windows), Knapsack.of(prices).solve(budget)
    rows = {
        "all": lambda: chosen,
        "one-window": lambda: best_among(prices, budget, [whole | (window == i) for i in range(len(choices.windows))]),
        "equal-bits": lambda: best_among(prices, budget, [(window == 0) | (bits == i) for i in np.unique(bits)]),
        "no-pair-terms": lambda: Knapsack.of(replace(prices, factors=0 * prices.factors)).solve(budget),
        "plain-code": lambda: chosen,
    }
    for name in args.only or rows:
        plan = choices.plan(own := rows[name](), code)
        if name == "plain-code":
            plan = plan.with_fields(calibration=None, key_centers=calibrate_centers(subject.dense, windows[:1], runner))
        measured = trial.losses(subject.pair_under(plan).candidate)
        figures = {"times": choices.source_bytes / choices.size(own), "kl": measured[0], "recall": 1 - measured[1]}
        estimates = dict(zip(("estimated_kl", "estimated_recall_lost"), prices.losses(own), strict=False))
        print(json.dumps({"row": name} | {key: round(x, 5) for key, x in (figures | estimates).items()}), flush=True)


if __name__ == "__main__":
    main()
