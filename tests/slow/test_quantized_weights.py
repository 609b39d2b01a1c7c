"""Quantized weights, in a source and in a finished folder of either backbone."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TorchAoConfig

import strata
from strata import StrataError
from strata.convert.plan import weights_sha256
from strata.convert.weights import is_quantized, keep_unpacked

from helpers.commands import small_samples  # noqa: F401
from helpers.sources import save_source, stock_model
from helpers.tiny import random_ids

IDS = random_ids(1, 40)
METHODS = ["torchao", "bitsandbytes-4", "bitsandbytes-8"]


def load(folder, method=None):
    settings = {}
    if method == "torchao":
        settings["quantization_config"] = TorchAoConfig(
            pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        )
    elif method is not None:
        pytest.importorskip("bitsandbytes")
        settings["quantization_config"] = BitsAndBytesConfig(**{f"load_in_{method[-1]}bit": True})
    keep_unpacked(model := AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **settings))
    assert is_quantized(model)
    return model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A `source` whose matrices are whole blocks, and the finished folders `own` and `hosted`."""
    folder = tmp_path_factory.mktemp("quantized")
    save_source(folder / "source", stock_model(hidden_size=64, intermediate_size=64, initializer_range=0.05))
    (folder / "plan.json").write_text(json.dumps([["LOCAL", "GLOBAL"]] * 3))
    for name in ("own", "hosted"):
        strata.convert_model(folder / "source", folder / name, plan=folder / "plan.json", hosted=name == "hosted")
    return folder


@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_source_is_hosted_as_it_is(folders, fresh, tmp_path, method):
    (stock := load(folders / "source", method)).save_pretrained(tmp_path / "source")
    before, plan = weights_sha256(stock), folders / "plan.json"
    strata.convert_model(tmp_path / "source", tmp_path / "out", plan=plan)
    report = strata.localize(stock, tmp_path / "audited", data=fresh, documents=8, calibration_documents=1, margin=2)
    assert (report.kv.local_heads, weights_sha256(stock)) == (2, before)
    strata.export(tmp_path / "out", tmp_path / "stock")
    source = load_file(tmp_path / "source" / "model.safetensors")
    for name in ("out", "audited", "stock"):
        torch.testing.assert_close(load_file(tmp_path / name / "model.safetensors"), source, rtol=0, atol=0)
        assert strata.verify(tmp_path / name).failures == []
    assert f"quantized with {method.partition('-')[0]}" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("backbone", ["own", "hosted"])
@pytest.mark.parametrize("method", METHODS[:2])
def test_a_finished_folder_loads_quantized_and_is_confirmed_saved_and_verified(
    folders, fresh, tmp_path, method, backbone
):
    model = load(folders / backbone, method)
    ratio = strata.confirm(model, data=fresh, documents=8, store=False).perplexity.ratio
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load(tmp_path)(IDS).logits, model(IDS).logits)
    tokenizer = AutoTokenizer.from_pretrained(folders / backbone)
    assert (
        strata.evaluate_perplexity(tmp_path, tokenizer=tokenizer, data=fresh, documents=8).perplexity.ratio
        == ratio
        != 1
    )
    assert strata.verify(tmp_path).failures == []
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(
        {name: tensor for name, tensor in tensors.items() if "1.mlp.up_proj" not in name},
        tmp_path / "model.safetensors",
    )
    assert [failure.problem for failure in strata.verify(tmp_path).failures] == [
        "lacks model.layers.1.mlp.up_proj.weight [64, 64]"
    ]


def test_weights_that_transformers_cannot_save_are_confirmed_and_not_written(folders, fresh, tmp_path):
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model := AutoModelForCausalLM.from_pretrained(folders / "source"), torchao.Int8WeightOnlyConfig())
    assert strata.evaluate_perplexity(model, plan=folders / "plan.json", data=fresh).perplexity.ratio != 1
    with pytest.raises(StrataError, match="cannot save these quantized weights"):
        strata.convert_model(model, tmp_path / "out")
    with pytest.raises(StrataError, match="Quantized weights cannot be cast"):
        strata.evaluate_perplexity(model, plan=folders / "plan.json", data=fresh, dtype="bfloat16")
