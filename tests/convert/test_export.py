"""A Strata model goes back to a stock checkpoint."""

import json

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata
from strata import StrataError, VerificationError
from strata.workflows import export as exporting

from helpers.sources import CHAT_TEMPLATE, save_source, stock_model
from helpers.tiny import assert_same, random_ids


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "qwen3"])
def test_an_export_has_the_sources_class_tensors_and_licence(tmp_path, model_type):
    source = save_source(tmp_path / "source", stock := stock_model(model_type))
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    (source / "LICENSE").write_text("Keep this.")
    strata.convert_model(source, tmp_path / "ours")
    result = strata.export(tmp_path / "ours", out := tmp_path / "out")
    assert result.model_type == model_type
    again = AutoModelForCausalLM.from_pretrained(out)
    assert type(again) is type(stock)
    assert_same(again.state_dict(), stock.state_dict(), 0)
    assert AutoTokenizer.from_pretrained(out).chat_template == CHAT_TEMPLATE
    assert (ModelCard.load(out / "README.md").data.license, (out / "LICENSE").read_text()) == ("mit", "Keep this.")
    assert not list(out.glob("*.py"))
    assert "strata" not in (out / "config.json").read_text().lower()


def test_the_command_says_that_it_drops_the_plan_and_the_plan_applies_again(command, localized, tmp_path):
    status, out, _ = command("export", localized, "--out", "stock")
    assert status == 0
    assert "3 LOCAL, 0 LOCAL_GRAPH) is dropped" in out
    strata.convert_model(tmp_path / "stock", tmp_path / "again", plan=tmp_path / "stock" / "plan.json")
    for name in ("plan.json", "model.safetensors"):
        assert (tmp_path / "again" / name).read_bytes() == (localized / name).read_bytes()


def test_a_fine_tuned_model_is_exported_without_its_graph_adapter(localized, tmp_path):
    config = strata.StrataConfig.from_pretrained(localized, graph_programs=[["ARG0"], None, None, None])
    model, ids = strata.StrataForCausalLM(config).eval(), random_ids(1, 40)
    model.save_pretrained(tmp_path / "tuned")
    result = strata.export(tmp_path / "tuned", tmp_path / "out")
    assert "graph adapter is dropped" in result.notes[1]
    assert json.loads((tmp_path / "out" / "plan.json").read_text())["head_modes"] == config.head_modes
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not torch.allclose(stock(ids).logits, model(ids).logits, atol=1e-2)
    assert_same(stock(ids).logits, model.set_head_modes(None)(ids).logits, 5e-4)


def test_what_has_no_stock_form_is_refused(source, imported, tmp_path):
    for folder, message in ((source, "is a stock llama model already"), (imported, "No stock family")):
        with pytest.raises(StrataError, match=message):
            strata.export(folder, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_with_other_logits_is_not_written(localized, tmp_path, monkeypatch):
    def with_another_theta(model, family, as_stock=exporting.as_stock):
        (stock := as_stock(model, family)).config.rope_parameters = {"rope_type": "default", "rope_theta": 9.0}
        return stock

    monkeypatch.setattr(exporting, "as_stock", with_another_theta)
    with pytest.raises(VerificationError, match="The stock model's logits differ"):
        strata.export(localized, tmp_path / "out")
    assert not list(tmp_path.iterdir())
