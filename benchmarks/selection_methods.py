"""Ways to choose the local heads, each confirmed on the same documents.

    python benchmarks/selection_methods.py MODEL audit.json calibration.jsonl confirmation.jsonl

The calibration text is the audit's. The attention mass is taken on the same documents of it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

import strata
from strata.convert.plan import local_head_count
from strata.convert.source import open_source
from strata.corpus import Data, Window, WindowMaker
from strata.eval.checks.base import Comparison
from strata.eval.checks.perplexity import confirm_perplexity
from strata.eval.checks.recall import RecallCheck
from strata.eval.checks.sequential import SequentialChecks
from strata.eval.tasks.supply import Supply
from strata.plan_strata import Plan, is_visible
from strata.runtime.device import parse_device
from strata.runtime.runner import Runner
from strata.selection.headquotient.audit import Audit, lower_triangle, read_audit
from strata.workflows.loading import LoadedModel, choose_shape, open_store

FRACTIONS = (0.25, 0.5, 0.75)


def attention_mass(loaded: LoadedModel, windows: Sequence[Window]) -> np.ndarray:
    """For each KV head, the attention that it pays to keys which it would lose if it were local."""
    shape = loaded.shape
    mass = np.zeros((shape.layers, shape.kv_heads))

    def add(router: Any, args: tuple[Any, ...]) -> None:
        query, keys = args[0][0], args[1][0][0]
        index = torch.arange(query.shape[1], device=query.device)
        seen = is_visible(index[:, None], index)
        lost = seen & ~is_visible(index[:, None], index, shape.local_window, shape.sink_tokens)
        for head, group in enumerate(query.unflatten(0, (shape.kv_heads, -1))):
            weights = (group @ keys[head].T * query.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf).softmax(-1)
            mass[router.layer_idx, head] += float((weights * lost).sum())

    with ExitStack() as hooks:
        for layer in loaded.converted.model.model.layers:
            hooks.enter_context(layer.self_attn.router.register_forward_pre_hook(add))
        for window in windows:
            loaded.dense.states(window.tokens)
    return mass.ravel()


def ranked(audit: Audit, scores: np.ndarray, fraction: float) -> Plan:
    shape = audit.shape
    local = scores.argsort().argsort() < local_head_count(fraction, shape.heads)
    return shape.plan(shape.head_modes(local))


def main(
    model: str, audit_file: Path, calibration: str, confirmation: str, documents: int = 24, probes: int = 8
) -> None:
    audit, runner = read_audit(audit_file), Runner(open_store(True))
    source = open_source(model)
    shape = choose_shape(source, audit.shape.context, audit.shape.local_window, audit.shape.sink_tokens)
    maker = WindowMaker(source.tokenizer, shape.context, source.config.vocab_size)
    calibrating = maker.take(Data(calibration), audit.documents, audit.documents, "the audit read more")
    windows = maker.take(Data(confirmation), documents, documents, "--documents asks for more")
    loaded = LoadedModel.load(source, shape, parse_device(None), None)
    alone = replace(audit, fisher=lower_triangle(np.diag(np.diag(audit.costs(exact=False)))), exact=None)
    mass, drawn = attention_mass(loaded, calibrating), np.random.default_rng(audit.seed).random(shape.heads)
    methods = {
        "Strata": lambda fraction: strata.select(audit, fraction=fraction),
        "Without the pair terms": lambda fraction: strata.select(alone, fraction=fraction),
        "Attention mass outside the window": lambda fraction: ranked(audit, mass, fraction),
        "Random": lambda fraction: ranked(audit, drawn, fraction),
    }
    print(f"| Local heads | {' | '.join(f'{fraction:.0%}' for fraction in FRACTIONS)} |")
    for name, choose in methods.items():
        cells = []
        for fraction in FRACTIONS:
            pair = loaded.pair_under(choose(fraction))
            ppl = confirm_perplexity(pair, windows, runner, kl_documents=0)
            text = Comparison(
                pair=pair, windows=windows, context=loaded.shape.context, vocabulary=loaded.vocabulary, runner=runner
            )
            check = SequentialChecks(Supply(tokenizer=None, contexts=probes), [RecallCheck()])
            retained = check.run(text, {}).sections["retrieval"].retained
            recall = "none" if retained is None else f"{retained:.3f}"
            cells.append(f"{ppl.ratio:.4f} ({ppl.interval[0]:.4f} to {ppl.interval[1]:.4f}), {recall}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
