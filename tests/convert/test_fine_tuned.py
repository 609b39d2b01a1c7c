"""However changed weights are saved, no card claims the old verdict and `verify` is clear."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError, VerificationError

from helpers.releases import contents


@pytest.fixture
def folder(localized, tmp_path):
    return shutil.copytree(localized, tmp_path / "model")


def with_lora(folder):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)


def failures(folder):
    return {(failure.check, failure.file): failure.problem for failure in strata.verify(folder).failures}


def assert_no_verdict(folder):
    card = ModelCard.load(folder / "README.md")
    assert (card.data.eval_results, card.data.tags) == (None, ["strata", "kv-cache"])
    assert "No confirmation was run" in card.text
    assert not [claim for claim in ("passed", "verdict", "ratio ", "no further training") if claim in card.text.lower()]


def test_a_merged_adapter_in_a_new_folder_verifies_and_converts_to_a_card_without_a_verdict(localized, tmp_path):
    with_lora(localized).merge_and_unload().save_pretrained(tmp_path / "merged")
    assert failures(tmp_path / "merged") == {}
    assert not {"README.md", "report.json", "manifest.json"} & set(contents(tmp_path / "merged"))
    strata.convert_model(tmp_path / "merged", tmp_path / "out")
    assert_no_verdict(tmp_path / "out")


def test_saving_over_a_finished_folder_withdraws_its_claims_and_loses_nothing(folder, localized):
    model = with_lora(localized).merge_and_unload()
    for _ in range(2):
        model.save_pretrained(folder)
        assert_no_verdict(folder)
        assert failures(folder) == {}
        kept = ("README.md", "report.json", "manifest.json", "head_map.png")
        assert contents(folder / ".superseded") == {name: (localized / name).read_bytes() for name in kept}


def test_a_withdrawn_card_keeps_its_credit_and_what_a_user_added(imported, tmp_path):
    folder = shutil.copytree(imported, tmp_path / "model")
    (folder / "README.md").write_text((folder / "README.md").read_text() + "\n## Mine\n", newline="\r\n")
    with_lora(imported).merge_and_unload().save_pretrained(folder)
    assert_no_verdict(folder)
    card = ModelCard.load(folder / "README.md")
    assert card.data.license == "cc-by-4.0"
    assert "by Nurgali Kadyrbek and Madina Mansurova" in card.text
    assert card.text.endswith("## Mine\n")


def test_saving_the_same_model_keeps_the_card_and_another_plan_does_not(folder, localized):
    model = AutoModelForCausalLM.from_pretrained(localized)
    model.save_pretrained(folder)
    assert contents(folder) == contents(localized)
    model.set_head_modes(None).save_pretrained(folder)
    assert_no_verdict(folder)
    assert set(failures(folder)) == {("plan", "plan.json")}


def test_weights_that_another_tool_changed_are_called_changed_and_cannot_be_rehashed(folder, monkeypatch):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"model.norm.weight": torch.ones(32)}, folder / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr("strata.workflows.push.check_target", lambda *_: None)
    monkeypatch.setattr("strata.workflows.push.upload", lambda *_: pytest.fail("it was pushed"))
    before = contents(folder)
    with pytest.raises(VerificationError, match="was made for other weights, so they have changed"):
        strata.push(folder, "team/changed", rehash=True)
    assert contents(folder) == before
    (folder / "manifest.json").unlink()
    assert set(failures(folder)) == {("tensors", "report.json")}
    (folder / "report.json").unlink()
    assert set(failures(folder)) == {("tensors", "README.md")}


def test_an_adapter_that_is_not_merged_is_named(folder, localized, tmp_path):
    model = with_lora(localized)
    model.save_pretrained(folder)
    assert "merge_and_unload" in failures(folder)["tensors", "adapter_config.json"]
    model.save_pretrained(alone := tmp_path / "adapter")
    for path in (folder, alone):
        with pytest.raises(StrataError, match="merge_and_unload"):
            strata.convert_model(path, tmp_path / "out")
    with pytest.raises(StrataError, match="merge_and_unload"):
        strata.verify(alone)
