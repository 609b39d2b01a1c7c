"""Plans' answers on calibration questions, twenty to a context, since reading one takes most of the time.

python benchmarks/screen_answers.py MODEL TEXT PLAN... --contexts 8
"""

import argparse
import json
from pathlib import Path

import torch

from strata.convert.plan import read_plan
from strata.convert.source import open_source
from strata.corpus import Data, WindowMaker
from strata.eval.runner import Runner
from strata.eval.tasks.confirmation import Examination
from strata.workflows.loading import Subject, open_store, set_shape
from strata.workflows.questions import planter_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text")
    parser.add_argument("plans", type=Path, nargs="+")
    parser.add_argument("--contexts", type=int, default=8)
    parser.add_argument("--tasks", nargs="+", default=["literal", "distractors"])
    parser.add_argument("--seed", type=int, default=1, help="not the one that chose a plan")
    args = parser.parse_args()

    source, runner = open_source(args.model), Runner(open_store(True))
    shape = set_shape(source, None, None, None)
    plans = [read_plan(path, source.config) for path in args.plans]
    used = [digest for plan in plans if plan.selection for digest in plan.selection.document_hashes]
    maker = WindowMaker(source.tokenizer, shape.context, source.config.vocab_size, used)
    windows = maker.take(Data(args.text), args.contexts, 1, "a context needs one")
    planter = planter_for(source, shape.context)
    contexts = list(filter(None, (planter.crowded(windows, args.seed, i, args.tasks) for i in range(args.contexts))))
    subject = Subject.load(source, shape, torch.device("cpu"), torch.bfloat16)
    assert source.tokenizer is not None
    for path, plan in zip(args.plans, plans, strict=True):
        result = Examination(subject.pair_under(plan), source.tokenizer, runner).compare(contexts, built_in=True)
        names = "questions", "reference", "candidate", "retained", "interval", "lost", "gained"
        print(json.dumps({"plan": str(path)} | {name: getattr(result, name) for name in names}), flush=True)


if __name__ == "__main__":
    main()
