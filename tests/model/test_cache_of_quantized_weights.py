"""A cache of a model with quantized weights is saved, and opens only for those weights under that quantization."""

import pytest
import torch
from transformers import BitsAndBytesConfig

from strata import StrataError, StrataForCausalLM
from strata.convert.weights import keep_unpacked

from helpers.hosted import hosted_model
from helpers.tiny import random_ids, tiny_model

IDS = random_ids(1, 30)
SIZES = {"hidden_size": 64, "intermediate_size": 64}
BACKBONES = {"own": lambda: tiny_model(torch.float32, **SIZES), "hosted": lambda: hosted_model("qwen2", **SIZES)}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def quantized(folder, method):
    if method == "bitsandbytes":
        pytest.importorskip("bitsandbytes")
        settings = BitsAndBytesConfig(load_in_4bit=True)
        keep_unpacked(
            model := StrataForCausalLM.from_pretrained(folder, device_map="cpu", quantization_config=settings)
        )
        return model
    model = StrataForCausalLM.from_pretrained(folder)
    if method == "torch.ao":
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)
    torchao = pytest.importorskip("torchao.quantization")
    torchao.quantize_(model, getattr(torchao, method)())
    return model


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("method", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "bitsandbytes", "torch.ao"])
def test_it_continues_in_a_model_quantized_anew_and_in_no_other(tmp_path, backbone, method):
    (source := BACKBONES[backbone]()).save_pretrained(tmp_path)
    model, again, path = quantized(tmp_path, method), quantized(tmp_path, method), tmp_path / "cache"
    model(IDS[:, :20], cache=(cache := model.new_cache()))
    cache.save(path)
    assert torch.equal(again(IDS[:, 20:], cache=again.load_cache(path)).logits, model(IDS[:, 20:], cache=cache).logits)

    source.strata_model.decoder_layers[0].self_attn.k_proj.weight[3].neg_()
    source.save_pretrained(tmp_path / "changed")
    for other in (StrataForCausalLM.from_pretrained(tmp_path), quantized(tmp_path / "changed", method)):
        with pytest.raises(StrataError, match="other weights"):
            other.load_cache(path)


def test_the_same_integers_with_quantized_inputs_are_other_weights(tmp_path):
    BACKBONES["own"]().save_pretrained(tmp_path)
    model = quantized(tmp_path, "Int8WeightOnlyConfig")
    model(IDS, cache=(cache := model.new_cache()))
    cache.save(tmp_path / "cache")
    with pytest.raises(StrataError, match="other weights"):
        quantized(tmp_path, "Int8DynamicActivationInt8WeightConfig").load_cache(tmp_path / "cache")
