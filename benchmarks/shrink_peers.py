"""Other ways to a small cache beside a plan of `strata shrink`, on the documents and contexts that confirmed it.

python benchmarks/shrink_peers.py MODEL PLAN TEXT --documents 16 --first 8

The rows `hqq-N` are transformers' own quantized cache at N bits, and need `pip install hqq`. That cache rounds all of
its tokens anew for each chunk, so a document or a context takes it several times as long as the other rows.
"""

import argparse
import json
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, QuantizedCache

from strata.corpus import Data, WindowMaker, split_comparably
from strata.eval.checks.base import Comparison
from strata.eval.checks.perplexity import paired_losses
from strata.eval.checks.recall import RecallCheck
from strata.eval.checks.sequential import measure_jobs
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
from strata.eval.statistics import compare_perplexity
from strata.eval.tasks.supply import Supply
from strata.generation_strata import CACHE_KEY
from strata.plan_strata import LOCAL
from strata.runtime.runner import Runner
from strata.runtime.scoring import Scorer
from strata.selection.shape import HeadIndex
from strata.workflows.loading import LoadedModel, open_planned, open_store
from strata.workflows.options import TextOptions

CHUNK = 512  # whose tokens see each other exact, which favours this peer: it keeps at most 128 while it decodes
GROUP = 64  # channels that share a 16-bit scale and zero


class QuantizedStock(Scorer):
    def __init__(self, name: str, bits: int, dtype: str) -> None:
        super().__init__(AutoModelForCausalLM.from_pretrained(name, dtype=dtype))
        self.bits = bits

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"hqq": [self.bits, CHUNK, GROUP]}

    @torch.no_grad()
    def continued(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        cache = QuantizedCache("hqq", self.model.config, self.bits, q_group_size=GROUP) if cache is None else cache
        parts = [self.model.base_model(part, **{CACHE_KEY: cache})[0] for part in ids.split(CHUNK, dim=1)]
        return torch.cat(parts, dim=1), cache

    def states(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.continued(tokens[None], None)[0][0]

    @torch.no_grad()
    def head(self, block: torch.Tensor) -> torch.Tensor:
        return self.model.get_output_embeddings()(block)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "plan", "text"):
        parser.add_argument(name)
    parser.add_argument("--documents", type=int, default=16, help="as `strata shrink` was given")
    parser.add_argument("--first", type=int, default=8, help="the documents to measure")
    parser.add_argument("--probes", type=int, help="planted contexts, for recall. Default: one for each document")
    parser.add_argument("--only", nargs="*", default=["plan", "all-local", "all-local-fp8", "fp8", "hqq-2", "hqq-4"])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args()

    (source, plan), runner = open_planned(TextOptions(args.model), args.plan), Runner(open_store(True))
    config, context = source.config, plan.selection.audit_context if plan.selection else source.choose_context(None)
    maker = WindowMaker(source.tokenizer, context, config.vocab_size, ())
    counts = {"confirm": args.documents, "calibrate": 0, "at_least": args.first, "calibrate_at_least": 0}
    windows = split_comparably(maker, Data(args.text), None, **counts)[0][: args.first]
    loaded = LoadedModel.load(source, HeadIndex.of(plan, context), torch.device("cpu"), getattr(torch, args.dtype))
    text = Comparison(
        pair=loaded.pair_under(plan), windows=windows, context=context, vocabulary=loaded.vocabulary, runner=runner
    )
    planter, recall = Supply(tokenizer=source.tokenizer).planter(text), RecallCheck()
    numbers = range(args.first if args.probes is None else args.probes)
    jobs = [lambda number=number: [planter[number]] for number in numbers]

    held = context * kv_size(config, plan, context, torch.bfloat16).ratio
    local, fp8 = plan.dense().with_modes([[LOCAL] * len(row) for row in plan.heads]), "float8_e4m3fn"
    plans = {
        "plan": plan,
        "all-local": local.with_fields(local_window=int(held) - plan.sinks),
        "all-local-fp8": local.with_fields(local_window=int(2 * held) - plan.sinks, cache_dtype=fp8),
        "fp8": plan.dense().with_fields(cache_dtype=fp8),
    }
    for name in args.only:
        if name in plans:
            pair = loaded.pair_under(plans[name])
            times = kv_size(config, plans[name], context, torch.bfloat16).times_smaller
        else:
            bits = int(name.removeprefix("hqq-"))
            peer: Any = QuantizedStock(args.model, bits, args.dtype)  # it has no plan, which only a verdict asks for
            pair, times = Pair(loaded.dense, peer), 16 / (bits + 32 / GROUP)
        losses = [paired_losses(pair, window, runner.store, with_kl=False) for window in windows]
        sums = np.array(
            [[loss.reference.sum(), loss.candidate.sum(), len(loss.reference)] for loss in losses], dtype=float
        )
        ppl = compare_perplexity(sums[:, 0], sums[:, 1], sums[:, 2])
        figures = {"times": times, "ratio": ppl.ratio, "interval": ppl.interval}
        copies = measure_jobs([recall], jobs, replace(text, pair=pair), source.tokenizer, name)[recall.section]
        for kind, items in recall.items(copies).items():
            recalled = sum(item.reference for item in items)
            figures[kind] = sum(item.candidate for item in items) / recalled if recalled else None
        print(json.dumps({"row": name, "documents": len(windows)} | figures), flush=True)


if __name__ == "__main__":
    main()
