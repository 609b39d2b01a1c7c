"""lm-eval on a finished folder, as the docs describe it."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from helpers.sources import texts, tiny_tokenizer
from helpers.tiny import oracle_logits

TEXTS = [texts(1, words, seed=words)[0] for words in (3, 12, 25)]


def test_lm_eval_scores_a_local_task_through_the_local_window(localized, tmp_path):
    (tmp_path / "mine.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    manual = (Path(__file__).parents[2] / "docs" / "ecosystem.md").read_text()
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    options = ["--model=hf", "--tasks=mine", "--include_path=tasks", "--device=cpu", "--batch_size=2"]
    options += ["--output_path=results"]
    subprocess.run(
        [sys.executable, "-m", "lm_eval", *options, "--model_args", f"pretrained={localized},trust_remote_code=True"],
        cwd=tmp_path,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")},
        check=True,
    )
    (path,) = (tmp_path / "results").rglob("results*.json")
    bits = json.loads(path.read_text())["results"]["mine"]["bits_per_byte,none"]

    def expected(model):
        rows = [torch.tensor([[0, *tiny_tokenizer()(text).input_ids]]) for text in TEXTS]
        losses = (F.cross_entropy(oracle_logits(model, ids)[0, :-1], ids[0, 1:], reduction="sum") for ids in rows)
        return sum(losses).item() / len("".join(TEXTS).encode()) / math.log(2)

    model = AutoModelForCausalLM.from_pretrained(localized)
    assert bits == pytest.approx(expected(model), rel=1e-5)
    assert bits != pytest.approx(expected(model.set_head_modes(None)), rel=1e-4)
