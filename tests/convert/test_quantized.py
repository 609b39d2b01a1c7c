"""FP8 and MXFP4 checkpoints are loaded where they can run, and are dequantized only on request."""

import json

import pytest
import torch
from accelerate import dispatch_model
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import AutoModelForCausalLM
from transformers.integrations import finegrained_fp8
from transformers.quantizers import quantizer_finegrained_fp8

import strata
from strata import StrataError
from strata.convert import quantized
from strata.convert.source import load_converted, open_source

from helpers.hosted import stock_of
from helpers.sources import save_source, stock_model
from helpers.stand_in_device import DEVICE, OnDevice, stand_in_device
from helpers.tiny import assert_same, random_ids

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
SCALE = 2.0**-6
without_gpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a GPU")


def rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    for fields in filter(None, [config, config.get("backbone_config")]):
        fields["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def stored(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def in_fp8(folder):
    tensors = stored(folder)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in tensors[name].shape], SCALE)
        tensors[name] = (tensors[name] / SCALE).to(torch.float8_e4m3fn)
    return rewrite(folder, tensors, FP8)


@pytest.fixture
def fp8(tmp_path):
    return in_fp8(save_source(tmp_path / "fp8", stock_model().bfloat16()))


@pytest.fixture
def mxfp4(tmp_path):
    stock_of("gpt_oss", torch.bfloat16, intermediate_size=32).save_pretrained(folder := tmp_path / "mxfp4")
    tensors = stored(folder)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    return rewrite(folder, tensors, {"quant_method": "mxfp4"})


@without_gpu
@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_without_a_gpu_it_is_refused_before_its_weights_are_read(method, request, tmp_path):
    ((source := request.getfixturevalue(method)) / "model.safetensors").unlink()
    with pytest.raises(StrataError, match=f"quantized with {method}, which runs only on a GPU.*--dtype bfloat16"):
        strata.convert_model(source, tmp_path / "out")


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_dtype_dequantizes_it_and_the_report_says_so(method, request, tmp_path):
    report = strata.convert_model(request.getfixturevalue(method), out := tmp_path / "out", dtype="bfloat16")
    assert [note for note in report.notes if "tokenizer" not in note] == [
        f"The source's weights are quantized with {method}. These are dequantized."
    ]
    assert {tensor.dtype for tensor in stored(out).values()} == {torch.bfloat16}
    assert "quantization_config" not in (out / "config.json").read_text()


@pytest.mark.parametrize("hosted", [False, True])
def test_a_strata_folder_in_fp8_is_dequantized_to_its_values(source, tmp_path, hosted):
    strata.convert_model(source, folder := tmp_path / "ours", hosted=hosted, dtype="bfloat16")
    name = "model.layers.0.mlp.up_proj.weight"
    expected = stored(in_fp8(folder))[name].bfloat16() * SCALE
    strata.convert_model(folder, out := tmp_path / "out", dtype="bfloat16")
    assert_same(stored(out)[name], expected, 0)
    assert "quantization_config" not in (out / "config.json").read_text()


def test_a_method_that_transformers_lacks_is_not_loaded_as_plain_weights(fp8, tmp_path):
    with pytest.raises(StrataError, match="Unknown quantization type, got mine"):
        strata.convert_model(rewrite(fp8, stored(fp8), {"quant_method": "mine"}), tmp_path / "out")


@pytest.fixture
def gpu(monkeypatch):
    """The stand-in device as a GPU, with an FP8 kernel that runs nowhere else."""

    def kernel(states, weight, scales, *_):
        assert states.device == weight.device == DEVICE
        return F.linear(states, weight.to(states.dtype) * SCALE)

    monkeypatch.setattr(finegrained_fp8, "fp8_linear", kernel)
    monkeypatch.setattr(quantizer_finegrained_fp8, "is_torch_xpu_available", lambda: True)
    monkeypatch.setattr(quantized, "_GPUS", (DEVICE.type,))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: DEVICE)
    for name in ("data_ptr", "storage", "untyped_storage"):  # by these, shared keys and tied weights are found
        monkeypatch.setattr(OnDevice, name, lambda tensor, name=name: getattr(tensor.held, name)())
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the stand-in exists in one thread
    with stand_in_device() as device:
        yield device


@without_gpu
def test_with_a_gpu_it_is_proved_there_and_written_as_it_is(fp8, data, gpu, tmp_path):
    strata.convert_model(fp8, tmp_path / "out")
    strata.export(tmp_path / "out", tmp_path / "stock")
    for name in ("out", "stock"):
        assert (tmp_path / name / "model.safetensors").read_bytes() == (fp8 / "model.safetensors").read_bytes()
    with pytest.raises(StrataError, match="runs only on a GPU"):
        strata.localize(fp8, tmp_path / "other", device="cpu", data=data, documents=8, calibration_documents=1)


@without_gpu
def test_a_gpu_without_its_kernels_does_not_dequantize_it(fp8, gpu, monkeypatch):
    monkeypatch.setattr(quantizer_finegrained_fp8, "is_torch_xpu_available", lambda: False)
    with pytest.raises(StrataError, match="cannot run with this machine's GPU"):
        load_converted(open_source(fp8), device=gpu)


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_model_that_a_device_map_has_spread_converts_and_stays_where_it_is(family, tmp_path):
    model, ids = stock_model(family), random_ids(1, 20)
    expected = model(ids).logits
    with stand_in_device() as device:
        places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), device)
        places |= dict.fromkeys(("model.layers.1", "model.layers.2", "model.norm", "lm_head"), "cpu")
        dispatch_model(model, places, main_device="cpu")
        before = [weight.device for weight in model.parameters()]
        strata.convert_model(model, tmp_path / "out")
        assert [weight.device for weight in model.parameters()] == before
        assert len(set(before)) == 2
        assert_same(model(ids).logits, expected, 1e-5)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, expected, 5e-4)
