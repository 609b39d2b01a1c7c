"""A folder with each head's bits in the calibrated code: on the Hub, on hosted layers, and under the longer jobs."""

import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError
from strata.convert.source import open_source
from strata.eval.report import read_report
from strata.graph import training

from helpers.commands import load, small_samples  # noqa: F401
from helpers.gates import layered_stock
from helpers.graphs import save_training_inputs
from helpers.quantization import random_bits
from helpers.shrunk import calibration_for, shrunk_plan, written
from helpers.sources import save_source, texts
from helpers.tiny import random_ids

CALIBRATION, IDS = "calibration.safetensors", random_ids(1, 60)
PULL = """
import sys
sys.modules["strata"] = None  # makes `import strata` fail
import torch
from transformers import AutoModelForCausalLM

ids, results = torch.load("ids.pt"), []
for repo in ("team/shrunk", "team/shrunk-hosted"):
    model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules.")
    model.save_pretrained(folder := repo.replace("/", "-"))
    results.append([own(ids).logits for own in (model, type(model).from_pretrained(folder))])
torch.save(results, "results.pt")
"""


@pytest.fixture(scope="module")
def shrunk(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shrunk")
    strata.convert_model(source, folder / "out", plan=written(shrunk_plan(source), folder))
    return folder / "out"


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    """Its layers slide, differ in width and share keys. The stock source lies beside it."""
    folder = tmp_path_factory.mktemp("hosted")
    stock = save_source(folder / "stock", layered_stock("gemma4_text", vocab_size=320, vocab_size_per_layer_input=320))
    config = open_source(stock).config
    plan = config.plan.with_fields(
        local_window=12, exact_window=3, head_bits=random_bits(config), calibration=calibration_for(stock)
    )
    strata.convert_model(stock, folder / "out", plan=written(plan, folder))
    return folder / "out"


@torch.no_grad()
def logits(folder):
    with (model := AutoModelForCausalLM.from_pretrained(folder)).using_plain_torch():
        return model(IDS).logits


def test_the_calibration_goes_to_the_hub_and_back_and_leaves_with_its_model(hub, shrunk, hosted, localized, tmp_path):
    for folder, repo in ((shrunk, "team/shrunk"), (hosted, "team/shrunk-hosted")):
        status, result, err = hub.run("push", folder, repo, "--public")
        assert (status, CALIBRATION in result["files"]) == (0, True), err
    torch.save(IDS, tmp_path / "ids.pt")
    subprocess.run([sys.executable, "-c", PULL], cwd=tmp_path, env=hub.environment, check=True)
    torch.testing.assert_close(
        torch.load(tmp_path / "results.pt"), [[logits(folder)] * 2 for folder in (shrunk, hosted)]
    )
    status, result, _ = hub.run("verify", "team/shrunk")
    assert (status, {check["name"]: check["passed"] for check in result["checks"]}["calibration"]) == (0, True)
    assert hub.run("convert", "team/shrunk", "--out", tmp_path / "again")[0] == 0
    assert torch.equal(logits(tmp_path / "again"), logits(shrunk))
    assert CALIBRATION in hub.run("push", localized, "team/shrunk")[1]["removed"]


def test_a_hosted_folder_is_verified_counted_exported_and_rebuilt(hosted, fresh, tmp_path):
    assert strata.verify(hosted).passed
    kv, model = read_report(hosted).kv, AutoModelForCausalLM.from_pretrained(hosted)
    with torch.no_grad():
        model(random_ids(1, kv.context), cache=(cache := model.new_cache()))
    assert (kv.allocated_bytes, kv.at(kv.context)) == (cache.nbytes, kv)
    strata.export(hosted, stock := tmp_path / "stock")
    strata.convert_model(stock, tmp_path / "again", plan=stock / "plan.json")
    strata.convert_model(model, tmp_path / "from-memory")
    assert [torch.equal(logits(tmp_path / name), logits(hosted)) for name in ("again", "from-memory")] == [True] * 2
    assert strata.evaluate_perplexity(hosted, data=fresh, context=64).perplexity.kl > 0


def test_bits_that_no_token_reaches_cannot_be_confirmed(hosted, fresh, tmp_path):
    config = open_source(stock := hosted.with_name("stock")).config
    bits = [[[8, 8] if layer.window else None] * layer.kv_heads for layer in config.attention_layers]
    (plan := tmp_path / "plan.json").write_text(json.dumps({"head_modes": config.head_modes, "head_bits": bits}))
    with pytest.raises(StrataError, match="no token is packed"):
        strata.evaluate_perplexity(stock, plan=plan, exact_window=40, data=fresh, context=64)


def test_a_graph_adapter_is_trained_under_the_bits_and_keeps_them(tmp_path, monkeypatch):
    stock, shrunk = save_training_inputs(tmp_path) / "stock", tmp_path / "shrunk"
    config = open_source(stock).config
    bits = {"exact_window": 3, "head_bits": random_bits(config), "calibration": calibration_for(stock)}
    modes = [["LOCAL"] * len(row) for row in config.head_modes]
    plan = config.plan.with_fields(head_modes=modes, local_window=16, sink_tokens=4, **bits)
    strata.convert_model(stock, shrunk, plan=written(plan, tmp_path))
    for steps in ("GATE_STEPS", "JOINT_STEPS"):
        monkeypatch.setattr(training, steps, 2)
    options = {"training_examples": 8, "semantic_examples": 8, "documents": 8, "data": tmp_path / "train.jsonl"}
    report = strata.train_graph(shrunk, out := tmp_path / "out", **options)
    assert [layer.bits for layer in report.kv.layers] == [layer.bits for layer in read_report(shrunk).kv.layers]
    assert (load(out / "plan.json")["calibration"], strata.verify(out).passed) == (
        load(shrunk / "plan.json")["calibration"],
        True,
    )
    torch.testing.assert_close(logits(out), logits(shrunk))


def test_modules_are_the_sources_and_the_sweep_starts_from_the_plan(source, shrunk, fresh):
    options = {"data": texts(8), "causal_documents": 0, "recall_probes": 0, "store": False}
    first, second = (strata.find_modules(model, atoms="neurons", **options) for model in (shrunk, source))
    assert first.eigenvalues == second.eigenvalues != []
    assert (
        strata.find_modules(source, plan=shrunk / "plan.json", **options).head_modes == shrunk_plan(source).head_modes
    )
    plain, sparse = strata.evaluate_sparse_v(shrunk, data=fresh, tau=0.1).sparse_v
    assert plain.kl == strata.evaluate_perplexity(shrunk, data=fresh, documents=8, store=False).perplexity.kl > 0
    assert sparse.skipped > 0
