"""Every tensor of a source that does not reach the folder is named in the report, and no other is."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, LlamaForCausalLM

import strata
from strata import StrataError
from strata.convert.dropped import dropped_notes
from strata.convert.source import load_converted, open_source

from helpers.hosted import FAMILIES, stock_of
from helpers.hub import Repo
from helpers.releases import WEIGHTS, build_release, contents
from helpers.sources import save_source, stock_model

HEADS = ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight", "v_head.summary.weight"]


def with_tensors(folder, names):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: torch.ones(2) for name in names}, folder / "model.safetensors", {"format": "pt"})
    return folder


def named(notes):
    lists = [note.partition("): ")[2] for note in notes if note.startswith("These tensors of the source are left out")]
    return [name for names in lists for name in names.removesuffix(".").split(", ")]


def notes_of(model):
    return load_converted(open_source(model)).notes


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "mixtral", "qwen3_5_text"])  # transformers ignores the last one's `mtp`
def test_other_heads_in_the_files_are_named(tmp_path, family, in_memory):
    stock_of(family).save_pretrained(source := tmp_path / "source")
    plain = set(load_file(source / "model.safetensors"))
    with_tensors(source, HEADS)
    report = strata.convert_model(
        AutoModelForCausalLM.from_pretrained(source) if in_memory else source, tmp_path / "out"
    )
    assert named(report.notes) == HEADS
    assert set(load_file(tmp_path / "out" / "model.safetensors")) == plain


@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_a_source_that_loses_nothing_gets_no_note(tmp_path, family):
    (model := stock_model(family) if family == "gpt2" else stock_of(family)).save_pretrained(tmp_path)
    assert notes_of(tmp_path) == notes_of(model) == []


def test_a_base_models_files_and_a_stored_tied_head_lose_nothing(tmp_path):
    (model := stock_model("gpt2")).transformer.save_pretrained(tmp_path / "base")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    assert notes_of(tmp_path / "base") == notes_of(tmp_path / "pickled") == []
    torch.save(model.state_dict() | {"score.weight": torch.ones(2)}, tmp_path / "pickled" / "pytorch_model.bin")
    assert named(notes_of(tmp_path / "pickled")) == ["score.weight"]
    (note,) = notes_of(with_tensors(tmp_path / "base", ["h.0.attn.bias"]))
    assert "buffers h.0.attn.bias are left out" in note
    with pytest.raises(StrataError, match=r"unexpected tensors, such as h\.3\.ln_1\.weight"):
        notes_of(with_tensors(tmp_path / "base", ["h.3.ln_1.weight"]))


def test_a_further_layer_is_dropped_only_if_the_config_has_one_for_multi_token_prediction(tmp_path):
    with_tensors(save_source(tmp_path), layer := ["model.layers.3.eh_proj.weight"])
    with pytest.raises(StrataError, match="1 unexpected tensors"):
        notes_of(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 1}))
    assert named(notes_of(tmp_path)) == layer


@pytest.mark.parametrize("given", ["folder", "loaded", "built"])
def test_another_towers_tensors_are_named(tmp_path, given):
    text = stock_of("gemma3_text", final_logit_softcapping=None).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, image_token_index=9)
    (built := AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path)
    models = {"folder": tmp_path, "loaded": AutoModelForImageTextToText.from_pretrained(tmp_path), "built": built}
    tensors = built.state_dict() if given == "built" else load_file(tmp_path / "model.safetensors")
    expected = sorted(name for name in tensors if "vision_tower" in name or "projector" in name)
    assert named(notes_of(models[given])) == expected != []


class WithValueHead(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.v_head = nn.Linear(config.hidden_size, 1, bias=False)


@pytest.mark.parametrize("kind", ["own", "hosted", "subclass", "strata", "hosted strata"])
def test_a_head_that_was_added_in_memory_is_named_and_stays_on_the_users_model(tmp_path, localized, kind):
    models = {
        "own": stock_model,
        "hosted": lambda: stock_of("olmo3"),
        "subclass": lambda: WithValueHead(stock_model().config),
        "strata": lambda: AutoModelForCausalLM.from_pretrained(localized),
        "hosted strata": lambda: strata.StrataForCausalLM.host(stock_of("olmo3")),
    }
    model = models[kind]()
    model.v_head, model.base_model.scale = nn.Linear(32, 1, bias=False), nn.Parameter(torch.ones(1))
    before = list(model.state_dict())
    report = strata.convert_model(model, tmp_path / "out", dtype="bfloat16")
    assert named(report.notes) == ["model.scale", "v_head.weight"]
    assert list(model.state_dict()) == before


def test_tensors_in_a_file_that_no_loader_opens_are_named_also_on_the_hub(hub, tmp_path):
    source = save_source(tmp_path / "source")
    save_file({"mtp.fc.weight": torch.ones(2)}, source / "mtp.safetensors")
    save_file({"tok_embeddings.weight": torch.ones(2)}, source / "consolidated.safetensors")
    hub.repos["maker/with-mtp"] = Repo(contents(source))
    _, report, err = hub.run("convert", "maker/with-mtp", "--out", tmp_path / "out")
    assert named(notes_of(source)) == named(report["notes"]) == ["mtp.fc.weight"], err


def test_localize_export_and_the_import_name_them_too(tmp_path, data):
    source = with_tensors(save_source(tmp_path / "source"), HEADS)
    options = {"data": data, "documents": 8, "calibration_documents": 1, "recall_probes": 1}
    assert named(strata.localize(source, tmp_path / "out", **options).notes) == HEADS
    assert named(strata.export(with_tensors(tmp_path / "out", HEADS), tmp_path / "stock").notes) == HEADS
    release = build_release(tmp_path / "release", "fused", weights=WEIGHTS | {"graph_adapter.gate": torch.ones(2)})
    assert "model.module._orig_mod.graph_adapter.gate" in named(strata.convert_model(release, tmp_path / "q25").notes)


def test_many_names_are_written_as_patterns():
    names = [f"tower.{layer}.experts.{expert}.weight" for layer in range(40) for expert in (0, 2)] + ["tower.7.bias"]
    assert dropped_notes(names) == [
        "These tensors of the source are left out (81): tower.{0..39}.experts.{0,2}.weight, tower.7.bias."
    ]
