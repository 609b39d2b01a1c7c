"""The main job on real GPT-2, at a short context. Only a trained model has recall to lose."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard, hf_hub_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import strata
from strata.convert.hub import Files
from strata.convert.release.checkpoint import Weights, open_checkpoint
from strata.convert.release.names import parse_key_map

from helpers.commands import plant_few_contexts
from helpers.releases import EXPORT, PLAN, SETTINGS, write

NAME = "openai-community/gpt2"
OPTIONS = {"context": 256, "documents": 8, "calibration_documents": 2, "recall_probes": 2}
NO_REPLIES = {"replies": False, "generation": False, "fp8": False}  # they would take several times as long


@pytest.fixture(scope="module", autouse=True)
def _downloaded():
    try:
        hf_hub_download(NAME, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{NAME} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    return tmp_path_factory.mktemp("scores")


@pytest.fixture(autouse=True)
def store(scores, monkeypatch):
    """One for all these tests, which so share the audit and the dense passes. A first look has eight contexts."""
    monkeypatch.setenv("STRATA_STORE", str(scores))
    plant_few_contexts(monkeypatch)


def test_a_quarter_of_the_heads_passes(tmp_path):
    report = strata.localize(NAME, tmp_path / "out", questions=0, **NO_REPLIES, **OPTIONS)
    assert (report.kv.local_heads, report.verdict.passed, report.retrieval.passed) == (36, True, True)
    card = ModelCard.load(tmp_path / "out" / "README.md").data
    assert (card.base_model, card.license) == (NAME, "mit")


def test_all_heads_local_fails_on_recall_even_when_perplexity_is_excused(tmp_path):
    report = strata.localize(NAME, tmp_path / "out", fraction=1, margin=100, questions=0, **NO_REPLIES, **OPTIONS)
    assert (report.perplexity.passed, report.retrieval.passed, report.verdict.passed) == (True, False, False)
    assert report.perplexity.interval[0] > 1.03
    assert report.retrieval.reference > 0.5 > 10 * report.retrieval.candidate


def test_confirm_shows_where_an_all_local_plan_loses(tmp_path):
    (plan := tmp_path / "plan.json").write_text(json.dumps([["LOCAL"] * 12] * 12))
    report = strata.confirm(NAME, out=tmp_path / "out", plan=plan, context=256, documents=8, **NO_REPLIES)
    assert report.outcomes == dict.fromkeys(["perplexity", "retrieval", "tasks"], "failed")
    assert len(report.verdict.reasons) >= 3
    inside, *_, last = report.perplexity.by_position
    assert inside.ratio == pytest.approx(1, abs=1e-5)
    assert last.interval[0] > 1.03
    assert "FAILED" in (tmp_path / "out" / "summary.md").read_text()


def test_the_importer_reads_a_checkpoint_that_we_did_not_name(tmp_path):
    """GPT-2's own tensors and config, with its biases and mask buffers. Only its transposed storage needs saying."""
    write(tmp_path, EXPORT, load_file(hf_hub_download(NAME, "model.safetensors")))
    write(tmp_path, SETTINGS, Path(hf_hub_download(NAME, "config.json")).read_bytes())
    write(tmp_path, PLAN, {"local_heads": []})
    places = {
        "attn.c_attn": "q_proj+k_proj+v_proj",
        "attn.c_proj": "o_proj",
        "mlp.c_fc": "up_proj",
        "mlp.c_proj": "down_proj",
    }
    rows = {f"h.{{layer}}.{name}": {"to": to, "transposed": True} for name, to in places.items()}
    key_map = parse_key_map({"tensors": rows, "config": {"norm_type": "layer"}}, "map.json")
    model = Weights(open_checkpoint(Files.find(tmp_path), EXPORT, key_map)).build_model()
    ids = torch.randint(50257, (1, 32))
    torch.testing.assert_close(
        model(ids).logits, AutoModelForCausalLM.from_pretrained(NAME)(ids).logits, atol=1e-3, rtol=0
    )
