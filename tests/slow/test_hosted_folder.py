"""A hosted folder goes through the Hub, to someone who has never installed Strata."""

import json
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM

from helpers.hosted import eager_logits, stock_of
from helpers.hub import Repo
from helpers.releases import contents
from helpers.sources import save_source
from helpers.tiny import assert_same, random_ids

PULL = """
import sys
sys.modules["strata"] = None  # makes `import strata` fail
import torch
from transformers import AutoModelForCausalLM, pipeline

results, ids = {}, torch.load("ids.pt")
for repo in sys.argv[1:]:
    AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True).save_pretrained("again")
    model = AutoModelForCausalLM.from_pretrained("again", trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules."), type(model)
    results[repo] = model(ids).logits, model.generate(ids, max_new_tokens=12)
    generator = pipeline("text-generation", repo, trust_remote_code=True, device="cpu")
    assert generator("kazu mitor", max_new_tokens=3)[0]["generated_text"].startswith("kazu mitor")
torch.save(results, "results.pt")
"""
PLANS = {"gpt_oss": [["GLOBAL", "GLOBAL"], ["LOCAL", "GLOBAL"]], "lfm2": [[], ["GLOBAL", "LOCAL"]]}


def test_a_hosted_model_is_converted_pushed_verified_and_pulled_without_the_package(hub, tmp_path):
    torch.save(ids := random_ids(1, 30), tmp_path / "ids.pt")
    expected = {}
    for family, modes in PLANS.items():
        hub.repos[f"makers/{family}"] = Repo(contents(save_source(tmp_path / family, stock_of(family, vocab_size=320))))
        (plan := tmp_path / "plan.json").write_text(json.dumps(modes))
        out, repo = tmp_path / f"{family}-out", f"team/{family}"
        convert = ["convert", f"makers/{family}", "--plan", plan, "--window", 5, "--out", out]
        for command in (convert, ["push", out, repo, "--public"], ["verify", repo]):
            status, _, err = hub.run(*command)
            assert status == 0, err
        model = AutoModelForCausalLM.from_pretrained(out)
        assert model.config.head_modes == modes
        expected[repo] = eager_logits(model, ids), model.generate(ids, max_new_tokens=12, use_cache=False)
    subprocess.run([sys.executable, "-c", PULL, *expected], cwd=tmp_path, env=hub.environment, check=True)
    assert_same(torch.load(tmp_path / "results.pt"), expected, 2e-4)
