"""No command writes a model that does not work in the dtype that it is written in."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError, StrataForCausalLM, VerificationError
from strata.convert import precision
from strata.convert.parity import take_probe
from strata.convert.release.checkpoint import Weights, open_checkpoint
from strata.convert.release.layout import EXPORT, open_release
from strata.convert.release.names import read_key_map
from strata.convert.source import load_converted, open_source

from helpers.graphs import prose, save_case_source
from helpers.releases import WEIGHTS, build_release
from helpers.sources import save_source, stock_model, tiny_tokenizer
from helpers.tiny import assert_same, random_ids

BACKBONES = ["llama", "granite"]


def overflowing(model):
    """Every weight fits float16, and the first MLP's product does not."""
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight.data *= 1000
    mlp.up_proj.weight.data *= 1000
    return model


def vanishing(model):
    """float16 rounds the output layer to zero. Its logits are finite, and say nothing."""
    model.lm_head.weight.data *= 1e-8
    model.model.norm.weight.data *= 1e3
    return model


def with_large_weight(model):
    """In the embedding of a token that no probe has."""
    seen = precision.sample_ids(model.config, tiny_tokenizer())
    model.get_input_embeddings().weight.data[max(set(range(320)) - set(seen[0].tolist()))] = 1e5
    return model


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("family", BACKBONES)
@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (overflowing, "its activations overflow"),
        (vanishing, "its logits differ from those in float32 by 1.00"),
        (with_large_weight, "model.embed_tokens.weight overflows"),
    ],
)
def test_convert_refuses_a_dtype_that_breaks_the_model(tmp_path, family, in_memory, change, finding):
    model = change(stock_model(family)).bfloat16()
    given = model if in_memory else save_source(tmp_path / "source", model)
    with pytest.raises(VerificationError, match=f"does not work in float16: {finding}.*--dtype float32"):
        strata.convert_model(given, tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()
    assert load_converted(open_source(given)).model.dtype == torch.bfloat16


def test_bfloat16_is_refused_where_its_digits_do_not_suffice(tmp_path):
    """As in Pythia, the logits lie around a large offset, and a few that no text uses make up their range."""
    model = stock_model("gpt2", tie_word_embeddings=False)
    model.transformer.ln_f.weight.data[0], model.transformer.ln_f.bias.data[0] = 0, 1
    model.lm_head.weight.data[:, 0] = 1000
    model.lm_head.weight.data[-20:, 0] = 0
    with pytest.raises(VerificationError, match=r"does not work in bfloat16: .* by 0\.0\d of their size"):
        strata.convert_model(model, tmp_path / "out", dtype="bfloat16")
    strata.convert_model(model, tmp_path / "out", dtype="float16")


def test_an_overflow_at_a_special_token_is_found(tmp_path):
    model, tokenizer = stock_model(), tiny_tokenizer()
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    embedding, mlp = model.get_input_embeddings().weight.data, model.model.layers[0].mlp
    embedding[:, 0] = model.model.layers[0].self_attn.o_proj.weight.data[0] = 0
    embedding[tokenizer.convert_tokens_to_ids("<turn>"), 0] = 10
    mlp.gate_proj.weight.data[0, 0] = mlp.up_proj.weight.data[0, 0] = 1000
    with pytest.raises(VerificationError, match="its activations overflow"):
        strata.convert_model(model, tmp_path / "out", tokenizer=tokenizer, dtype="float16")


def test_a_weight_that_is_damaged_is_not_blamed_on_the_dtype(tmp_path):
    model = with_large_weight(stock_model()).half()
    with pytest.raises(StrataError, match="damaged"):
        strata.convert_model(model, tmp_path / "out")


@pytest.mark.parametrize("family", BACKBONES)
def test_export_refuses_such_a_dtype(tmp_path, family):
    strata.convert_model(overflowing(stock_model(family)), tmp_path / "ours")
    with pytest.raises(VerificationError, match="does not work in float16"):
        strata.export(tmp_path / "ours", tmp_path / "stock", dtype="float16")
    assert not (tmp_path / "stock").exists()
    strata.export(tmp_path / "ours", tmp_path / "stock", dtype="bfloat16")


@pytest.mark.parametrize("job", ["localize", "shrink", "train_graph"])
def test_a_job_that_measures_in_float32_refuses_before_it_measures(job, data, passes, tmp_path):
    source = (save_case_source if job == "train_graph" else save_source)(tmp_path / "source")
    overflowing(AutoModelForCausalLM.from_pretrained(source)).half().save_pretrained(source)
    options = {"data": data, "calibration_documents": 2}
    if job == "train_graph":
        options = {"data": prose(12, 0), "training_examples": 30, "semantic_examples": 8}
    with pytest.raises(VerificationError, match="does not work in float16"):
        getattr(strata, job)(source, tmp_path / "out", documents=8, device="cpu", **options)
    assert (passes, (tmp_path / "out").exists()) == ([], False)


def test_the_written_files_are_run_in_their_own_dtype(tmp_path, monkeypatch):
    save = StrataForCausalLM.save_pretrained
    monkeypatch.setattr(StrataForCausalLM, "save_pretrained", lambda model, folder: save(model.half(), folder))
    with pytest.raises(VerificationError, match="does not work in float16"):
        strata.convert_model(overflowing(stock_model()).bfloat16(), tmp_path / "out")


@pytest.mark.parametrize("dtype", precision.HALF_PRECISION)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_widened_products_round_as_those_of_the_dtype_do(family, dtype):
    model, ids = stock_model(family).to(dtype), random_ids(1, 20)
    logits, native, exact = precision.finite_logits(model, ids), model(ids).logits[0], take_probe(model, ids).logits
    assert (logits - native).norm() < 0.5 * (exact - native).norm()


def test_a_streamed_release_computes_what_the_whole_one_does_and_keeps_no_layer(releases):
    weights = Weights(open_checkpoint(open_release(releases["fused"], None), EXPORT, read_key_map(None)))
    model, ids = weights.stream_model(torch.float32), random_ids(1, 20)
    assert_same(model(ids).logits, weights.build_model(torch.float32)(ids).logits, 0)
    assert all(weight.is_meta for weight in model.model.layers.parameters())


def test_the_import_refuses_such_a_dtype(tmp_path):
    scaled = {name: 1000 * tensor for name, tensor in WEIGHTS.items() if name.startswith("blocks.0.ffn")}
    release = build_release(tmp_path / "release", "fused", weights=WEIGHTS | scaled)
    with pytest.raises(VerificationError, match="does not work in float16: its activations overflow"):
        strata.convert_model(release, tmp_path / "out", dtype="float16")
    assert not (tmp_path / "out").exists()
    strata.convert_model(release, tmp_path / "out", dtype="bfloat16")
