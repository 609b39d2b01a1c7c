"""A model in memory serves as its folder does, and is left as it was."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError
from strata.convert.source import load_converted, open_source

from helpers.commands import small_samples  # noqa: F401
from helpers.sources import stock_model, tiny_tokenizer


def state_of(model):
    """All that a job could change."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return (
        model.config.to_dict(),
        model.generation_config.to_dict(),
        model.config._attn_implementation,
        [
            (name, id(tensor), tensor.data_ptr(), tensor.dtype, tensor.requires_grad, tensor.grad, tensor.tolist())
            for name, tensor in tensors
        ],
        [
            (
                name,
                id(module),
                module.training,
                sorted(vars(module)),
                list(module._forward_hooks),
                list(module._forward_pre_hooks),
            )
            for name, module in model.named_modules()
        ],
    )


def test_a_model_in_memory_gives_the_folder_that_its_files_give(source, data, localized, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(source)
    strata.localize(model, tmp_path / "out", fraction=0.5, data=data, documents=10, calibration_documents=4, margin=2)
    for name in ("plan.json", "model.safetensors", "tokenizer.json"):
        assert (tmp_path / "out" / name).read_bytes() == (localized / name).read_bytes()
    assert "as it stood in memory" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_a_stock_model_and_its_tokenizer_are_left_as_they_were(model_type, data, tmp_path):
    model, tokenizer, calls = stock_model(model_type, head_dim=8).bfloat16().train(), tiny_tokenizer(), []
    model.get_input_embeddings().requires_grad_(False)
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    before = state_of(model)
    report = strata.localize(model, tmp_path / "out", tokenizer=tokenizer, data=data, documents=8, key_bits=8)
    assert state_of(model) == before
    assert (calls, tokenizer.pad_token) == ([], None)
    assert report.provenance["source"]["name"] == type(model).__name__
    assert strata.verify(tmp_path / "out").passed


def test_a_strata_model_is_confirmed_under_its_present_plan_and_left_as_it_was(
    localized, source, fresh, data, tmp_path
):
    model, reference = (AutoModelForCausalLM.from_pretrained(folder).train() for folder in (localized, source))
    before = state_of(model), state_of(reference)
    ours = strata.evaluate_perplexity(model, data=fresh, reference=reference, sparse_v_threshold=1e-9, store=False)
    assert ours.perplexity.ratio == pytest.approx(
        strata.evaluate_perplexity(localized, data=fresh).perplexity.ratio, 1e-4
    )
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.evaluate_perplexity(model, data=data)
    strata.export(model, tmp_path / "stock", dtype="bfloat16")
    assert (state_of(model), state_of(reference)) == before
    with pytest.raises(StrataError, match="is global, so it is its own reference"):
        strata.evaluate_perplexity(model.set_head_modes(None), data=fresh)


@pytest.mark.parametrize("model_type", ["llama", "olmo2"])
def test_the_weights_are_shared_and_not_copied(model_type):
    model = stock_model(model_type, head_dim=8)
    ours = load_converted(open_source(model)).model
    assert {parameter.data_ptr() for parameter in ours.parameters()} == {
        parameter.data_ptr() for parameter in model.parameters()
    }


def test_what_cannot_serve_as_a_model_is_refused(tmp_path):
    with torch.device("meta"):
        unloaded = AutoModelForCausalLM.from_config(stock_model().config)
    cases = [
        (stock_model().model, {}, "got a LlamaModel"),
        (7, {}, "got a int"),
        (get_peft_model(stock_model(), LoraConfig()), {}, "Merge a PEFT adapter first"),
        (unloaded, {}, "offloaded, or were never loaded"),
        (stock_model(), {"revision": "main"}, "has no revision"),
        (stock_model(), {"tokenizer": "gpt2"}, "tokenizer must be one that `AutoTokenizer` gives"),
    ]
    for model, keywords, message in cases:
        with pytest.raises(StrataError, match=message):
            strata.convert_model(model, tmp_path / "out", **keywords)
    with pytest.raises(StrataError, match="verify checks files"):
        strata.verify(stock_model())
    assert not list(tmp_path.iterdir())
