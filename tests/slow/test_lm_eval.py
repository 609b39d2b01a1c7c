"""lm-eval on a finished folder, as the docs describe it."""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

import strata

from helpers.sources import save_source, stock_model, texts, tiny_tokenizer
from helpers.tiny import oracle_logits

TEXTS = [texts(1, words, seed=words)[0] for words in (3, 12, 25)]


def test_lm_eval_scores_a_local_task_through_the_local_window(localized, tmp_path):
    (tmp_path / "mine.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    manual = (Path(__file__).parents[2] / "docs" / "evaluating.md").read_text()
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


def test_the_ruler_recipe_asks_a_plan_and_its_source_the_same_prompts(tmp_path):
    source = save_source(tmp_path / "source", stock_model(max_position_embeddings=1024))
    (tmp_path / "plan.json").write_text(json.dumps({"head_modes": [["LOCAL", "GLOBAL"]] * 3, "local_window": 16}))
    strata.convert_model(source, tmp_path / "small", plan=tmp_path / "plan.json")
    manual = (Path(__file__).parents[2] / "docs" / "evaluating.md").read_text()
    recipe = re.search(r"## RULER.*?```sh\n(.*?)```", manual, re.DOTALL)[1].replace("\\\n", "")
    smaller = {"HuggingFaceTB/SmolLM2-135M-Instruct": "source", "4096": "1024", "limit 100": "limit 2", ",ruler_vt": ""}
    for full, small in smaller.items():
        recipe = recipe.replace(full, small)
    commands = [[*shlex.split(line), "--device", "cpu"] for line in recipe.splitlines()[1:]]
    (tmp_path / "nltk" / "tokenizers" / "punkt_tab").mkdir(parents=True)  # or lm-eval would download it
    script = f"import sys; from lm_eval.__main__ import cli_evaluate\nfor sys.argv in {commands}: cli_evaluate()"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home"), "NLTK_DATA": str(tmp_path / "nltk")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | offline, check=True)

    prompts, replies, tokenizer = [], [], tiny_tokenizer()
    for side, folder in (("plan", tmp_path / "small"), ("dense", source)):
        (results,), (samples,) = ((tmp_path / "ruler" / side).rglob(name) for name in ("results*", "samples*"))
        assert 0 <= json.loads(results.read_text())["results"]["niah_single_1"]["1024,none"] <= 1
        rows = [json.loads(line) for line in samples.read_text().splitlines()]
        prompts.append([row["arguments"]["gen_args_0"]["arg_0"] for row in rows])
        ids = tokenizer(prompts[-1][0], return_tensors="pt").input_ids
        reply = AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=128)[0, ids.shape[1] :]
        replies.append(rows[0]["resps"][0][0])
        assert replies[-1].strip() == tokenizer.decode(reply, skip_special_tokens=True).strip()
    assert (len(prompts[0]), prompts[0]) == (2, prompts[1])
    assert replies[0] != replies[1]
