"""A folder works for someone who has never installed Strata."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata

from helpers.tiny import random_ids

SCRIPT = """
import sys
sys.modules["strata"] = None  # makes `import strata` fail
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

folder, ids = sys.argv[1], torch.load("ids.pt")
results = []
for path in (folder, "again"):
    model = AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules."), type(model)
    results.append((model(ids).logits, model.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=3)))
    assert torch.equal(model.generate(ids, max_new_tokens=12, cache=model.new_cache(80, static=True)), results[-1][1])
    if path == folder:
        model.save_pretrained("again")
        AutoTokenizer.from_pretrained(path, trust_remote_code=True).save_pretrained("again")
base = AutoModel.from_pretrained("again", trust_remote_code=True)
assert torch.equal(base(ids).last_hidden_state, model.model(ids).last_hidden_state)
generator = pipeline("text-generation", "again", trust_remote_code=True, device="cpu")
assert generator("kazu mitor", max_new_tokens=3)[0]["generated_text"].startswith("kazu mitor")
torch.save(results, "results.pt")
model.lm_head.weight.data *= 2
model.save_pretrained("changed")
"""


@pytest.mark.parametrize("compressed", [False, True])
def test_a_folder_loads_saves_and_loads_again_without_the_package(localized, tmp_path, compressed):
    if compressed:
        strata.convert_model(localized, localized := tmp_path / "compressed", key_bits=4, sparse_v_threshold=0.01)
    ids = random_ids(1, 20).repeat(1, 3)
    torch.save(ids, tmp_path / "ids.pt")
    shutil.copytree(localized, changed := tmp_path / "changed")
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", SCRIPT, localized], cwd=tmp_path, env=environment, check=True)
    model = AutoModelForCausalLM.from_pretrained(localized)
    with model.using_plain_torch():
        expected = (model(ids).logits, model.generate(ids, max_new_tokens=12))
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), [expected, expected])
    assert (changed / ".superseded" / "report.json").read_bytes() == (localized / "report.json").read_bytes()
    assert strata.verify(changed).passed


def test_a_folders_own_code_finds_the_installed_kernels(localized, tmp_path):
    """Its modules, cache and steps are of other classes than the package's."""
    script = """
import sys, torch
from transformers import AutoModelForCausalLM
model, ids = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True), torch.arange(1, 13).repeat(1, 2)
assert type(model).__module__.startswith("transformers_modules.")
model.config.local_window, model.config.sink_tokens = 8, 1
with model.set_compression(8, 8, 3).using_plain_torch():
    expected = model.generate(ids, max_new_tokens=4)
assert "strata" not in sys.modules

def backend_of(**options):
    assert torch.equal(model.generate(ids, max_new_tokens=4, **options), expected)
    return model.explain_backend().backend

assert backend_of() == backend_of(prompt_lookup_num_tokens=3) == "cpu_layers"
assert any(kernel.__name__ == "_attend_chunk" for kernel, _ in sys.modules["strata.kernels.cpu.compiling"]._compiled)
model.model.layers[0].register_forward_hook(lambda *call: None)
assert backend_of() == "cpu_attention"
if not torch.cuda.is_available():  # and so Triton's interpreter runs
    model.set_attn_implementation("strata_triton")
    assert backend_of() == backend_of(cache=model.new_cache(32, static=True)) == "strata_triton"
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script, localized], cwd=tmp_path, env=environment, check=True)


def test_a_folder_holds_exactly_the_roots_model_files(localized):
    root = {path.name: path.read_bytes() for path in Path(strata.__file__).parent.glob("*_strata.py")}
    assert {path.name: path.read_bytes() for path in localized.glob("*.py")} == root
