"""One source on our own decoder and hosted: how far their logits and audits differ, and the heads that each chooses.

python benchmarks/both_backbones.py MODEL calibration.jsonl --context 256 --documents 2 --probes 2
"""

import json
from pathlib import Path

import numpy as np
import torch
import typer

import strata
from strata.convert.source import load_converted, open_source
from strata.corpus import Data, WindowMaker
from strata.plan_strata import Plan
from strata.selection.headquotient.solve import joint_cost

FRACTIONS = (0.25, 0.5, 0.75)


@torch.no_grad()
def logits_under(model: str, hosted: bool, plan: Plan, data: Path, context: int) -> list[torch.Tensor]:
    """Of the first document: with every head global, and under `plan`."""
    source = open_source(model, hosted=hosted)
    window = WindowMaker(source.tokenizer, context, source.config.vocab_size).take(Data(data), 1, 1, "one is needed")[0]
    network = load_converted(source, torch.float32).model
    dense = network(window.tokens[None], use_cache=False).logits
    return [dense, network(window.tokens[None], use_cache=False, plan=plan).logits]


def main(model: str, data: Path, context: int = 256, documents: int = 2, probes: int = 2) -> None:
    audits = [
        strata.audit(
            model, data=data, context=context, documents=documents, recall_probes=probes, dtype="float32", hosted=hosted
        )
        for hosted in (False, True)
    ]
    shape, (own, other) = audits[0].shape, (audit.costs() for audit in audits)
    parts = [np.array(audit.recall.parts or 0.0) for audit in audits]
    rows = []
    for fraction in FRACTIONS:
        first, second = (shape.local(strata.select(audit, fraction=fraction).head_modes) for audit in audits)
        ratio = joint_cost(own, second) / joint_cost(own, first)
        rows.append({"local": int(first.sum()), "shared": int((first & second).sum()), "cost_ratio": ratio})
    plan = strata.select(audits[0], fraction=0.5)
    sides = [logits_under(model, hosted, plan, data, context) for hosted in (False, True)]
    dense, planned = (float((ours - theirs).abs().max()) for ours, theirs in zip(*sides, strict=True))
    result = {
        "model": model,
        "shape": shape.to_dict(),
        "documents": documents,
        "probes": probes,
        "largest_logit": float(sides[0][0].abs().max()),
        "largest_logit_difference": {"dense": dense, "half_local": planned},
        "largest_relative_difference_of_a_heads_cost": float(np.abs(np.diag(other) / np.diag(own) - 1).max()),
        "largest_difference_of_a_part_in_recall": float(np.abs(parts[0] - parts[1]).max()),
        "plans": rows,
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    typer.run(main)
