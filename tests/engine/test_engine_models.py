"""Which folders the engine serves, and with which cache."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import SamplingParams

import strata
from strata import StrataForCausalLM

from helpers.engine import (
    TOLERANCE,
    assert_gives_the_logprobs,
    disturbed,
    engine,
    generate,
    largest_error,
    model_logits,
    own_model,
    prompts_of,
    room_of,
    saved,
    with_plan,
)
from helpers.hosted import stock_of
from helpers.released import unpack
from helpers.sources import save_source, stock_model

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
OWN = {
    "gpt2": {"n_embd": 128, "n_positions": 256, "initializer_range": 0.1},
    "llama": {"mlp_bias": True, "hidden_act": "gelu", "rope_parameters": YARN | {"attention_factor": 1.3}},
    "mistral": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
}
WIDE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.1}
HOSTED = {
    "gemma2": WIDE | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]},
    # It has learned sinks.
    "gpt_oss": WIDE | {"intermediate_size": 32, "rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0}},
    "gpt_neox": WIDE | {"num_key_value_heads": 4},  # only in vLLM's Transformers backend
    "qwen3_moe": WIDE | {"moe_intermediate_size": 32},
    "mistral": WIDE,  # every layer slides
}


@pytest.mark.parametrize("family", OWN)
def test_each_family_of_the_own_decoder_gives_the_masked_logprobs(family, tmp_path):
    sizes = {} if family == "gpt2" else {"head_dim": 32, "max_position_embeddings": 256}
    strata.convert_model(save_source(tmp_path / "source", stock_model(family, **sizes | OWN[family])), tmp_path / "own")
    model = with_plan(AutoModelForCausalLM.from_pretrained(tmp_path / "own"), sinks=32)
    assert not model.config.is_hosted
    with engine(saved(model, tmp_path / "own")) as llm:
        assert largest_error(model, generate(llm, prompts_of(150, 3), tokens=8)) < TOLERANCE


@pytest.mark.parametrize("family", HOSTED)
def test_a_hosted_family_gives_the_masked_logprobs(family, tmp_path):
    model = with_plan(StrataForCausalLM.host(disturbed(stock_of(family, **HOSTED[family]))), 4, (40, 9), share=0.9)
    model.stock.base_model.do_not_compile = True  # the Transformers backend patches its class to ask for this
    with engine(saved(model, tmp_path)) as llm:
        assert largest_error(model, generate(llm, prompts_of(150, 3), tokens=8)) < TOLERANCE


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", ["graph", "imported"])
def test_a_folder_of_the_first_release_is_served_with_its_tokenizer(name, released):
    model, tokenizer = (auto.from_pretrained(released / name) for auto in (AutoModelForCausalLM, AutoTokenizer))
    length = min(model.config.max_position_embeddings - 8, 120)
    with engine(released / name, skip_tokenizer_init=False) as llm:
        outputs = generate(llm, prompts_of(length, vocab=model.config.vocab_size), tokens=8)
        (text,) = llm.generate("the cat", SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), use_tqdm=False)
    assert largest_error(model.float(), outputs, model_logits) < TOLERANCE
    assert text.prompt_token_ids == tokenizer("the cat").input_ids
    whole = tokenizer.decode([*text.prompt_token_ids, *text.outputs[0].token_ids], skip_special_tokens=True)
    assert text.outputs[0].text.strip()
    assert whole.endswith(text.outputs[0].text)


def test_a_low_bit_folder_of_the_first_release_is_served_once_sparse_v_is_off(released, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_KERNELS", "0")  # so this engine attends in plain torch
    with pytest.raises(ValueError, match="cannot reproduce sparse V"), engine(released / "quantized"):
        pass
    model = AutoModelForCausalLM.from_pretrained(released / "quantized", sparse_v_threshold=0.0, dtype=torch.float32)
    assert model.config.plan.code == "plain"
    with engine(saved(model, tmp_path)) as llm:
        assert_gives_the_logprobs(model, generate(llm, prompts_of(100), tokens=8))


@pytest.mark.parametrize(("cache_dtype", "is_hosted"), [("float8_e4m3fn", False), ("float8_e5m2", True)])
def test_a_folder_with_a_cache_dtype_gets_the_engines_fp8_cache(cache_dtype, is_hosted, tmp_path):
    # With one layer no key depends on the cache, so a rounding that falls the other way does not spread.
    model = own_model(32, (40, 9), share=0.75, num_hidden_layers=1)
    if is_hosted:
        sizes = {"num_hidden_layers": 1, "num_key_value_heads": 4, "max_position_embeddings": 512}
        stock = stock_of("gemma3_text", **WIDE | sizes, layer_types=["full_attention"])
        model = with_plan(StrataForCausalLM.host(stock), 32, (40, 9), share=0.75)
    model.set_compression(cache_dtype=cache_dtype)
    with engine(saved(model, tmp_path)) as llm:
        outputs = generate(llm, prompts_of(150, 3), tokens=8)
        assert room_of(llm) * 512 * 2 * 32 * 4 > 2**25  # more than even FP8 would hold with all four heads global
    assert largest_error(model, outputs, model_logits) < 10 * TOLERANCE
    with model.using_compression():
        assert largest_error(model, outputs, model_logits) > 100 * TOLERANCE
