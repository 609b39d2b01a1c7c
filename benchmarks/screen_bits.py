"""Screen settings of the quantized cache on calibration text. Two documents give no interval, and so no verdict.

python benchmarks/screen_bits.py MODEL wiki-calibrate.jsonl.gz plan.json none 8/4 4/4 4/4/uncentered
"""

from pathlib import Path

import numpy as np
import torch
import typer

from strata.corpus import Data, WindowMaker
from strata.eval.checks.perplexity import paired_losses
from strata.eval.checks.recall import SEARCHING, ProbeGrid, probe_hits
from strata.eval.kv_size import kv_size
from strata.runtime.runner import Runner
from strata.selection.key_centers import CENTER_DOCUMENTS, calibrate_centers
from strata.workflows.loading import LoadedModel, choose_shape, open_planned, open_store
from strata.workflows.options import TextOptions


def main(model: str, data: str, plan_file: Path, settings: list[str], documents: int = 2, probes: int = 6) -> None:
    """A setting is KEY_BITS/VALUE_BITS, optionally with /uncentered, or `none`. Prints a table row for each."""
    source, plan = open_planned(TextOptions(model), plan_file)
    shape, runner = choose_shape(source, None, plan.local_window, plan.sinks), Runner(open_store(True))
    used = plan.selection.document_hashes if plan.selection else ()
    maker, needed = (
        WindowMaker(source.tokenizer, shape.context, source.config.vocab_size, used),
        CENTER_DOCUMENTS + documents,
    )
    windows = maker.take(Data(data), needed, needed, f"the screen needs {needed}")
    subject, screened = LoadedModel.load(source, shape, torch.device("cpu"), torch.float32), windows[CENTER_DOCUMENTS:]
    centers = calibrate_centers(subject.dense, windows[:CENTER_DOCUMENTS], runner)
    grid = ProbeGrid(shape.context, shape.local_window, shape.sink_tokens)
    planted = [grid.probe(screened, index, subject.vocabulary, 0, SEARCHING) for index in range(probes)]
    print(f"Screened on {', '.join(window.origin for window in screened)}.\n")
    print(
        "| Plan | Bits | Times smaller than dense 16-bit | Perplexity ratio | KL | Recall retained |\n"
        + "|---" * 6
        + "|"
    )
    for setting in settings:
        bits = {} if setting == "none" else {"key_bits": int(setting[0]), "value_bits": int(setting[2])}
        tried = plan.uncompressed().with_fields(**bits, key_centers=None if "uncentered" in setting else centers)
        pair, kv = subject.pair_under(tried), kv_size(source.config, tried, shape.context, torch.float32)
        losses = [paired_losses(pair, window, runner.store, with_kl=True) for window in screened]
        ratio, kl = (
            np.exp(np.mean([own.candidate - own.reference for own in losses])),
            np.mean([own.kl for own in losses]),
        )
        dense, kept = (
            sum(probe_hits(own, probe, runner.store).sum() for probe in planted)
            for own in (pair.reference, pair.candidate)
        )
        smaller = 1 / (kv.ratio_16bit or 1)
        print(
            f"| {plan_file.stem} | {setting} | {smaller:.1f} | {ratio:.4f} | {kl:.4f} | {kept / dense:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
