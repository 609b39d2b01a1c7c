"""All-global is the source model, and any plan is the source model under a mask."""

import json
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    LlamaConfig,
)

from strata import StrataError, StrataForCausalLM, VerificationError, convert_model, verify
from strata.convert import families
from strata.convert.source import choose_context, load_converted, native_config, open_source
from strata.convert.tokenizer import read_tekken

from helpers.sources import CHAT_TEMPLATE, save_source, stock_model, write_tekken
from helpers.tiny import assert_same, chunked_logits, masked_attention, random_ids, random_plan


def rope(rope_type, **parameters):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **parameters}}


def edit_config(folder, changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


SOURCES = {
    "gpt2": ("gpt2", {}),
    "gpt2-relu": ("gpt2", {"n_inner": 40, "activation_function": "relu", "tie_word_embeddings": False}),
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "num_key_value_heads": 4}),
    "llama-linear": ("llama", rope("linear", factor=3.0)),
    "llama-yarn": ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=32)),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "mistral-wide-window": ("mistral", {"sliding_window": 128}),
    "ministral": ("ministral", {"sliding_window": 128, "head_dim": 8}),
    "qwen2": ("qwen2", {}),
    "qwen2-unused-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_family_equals_its_source_and_its_masked_source(name, tmp_path):
    model_type, overrides = SOURCES[name]
    stock, ids = stock_model(model_type, **overrides), random_ids(2, 70)
    stock.save_pretrained(tmp_path / "source")
    convert_model(tmp_path / "source", tmp_path / "out", window=9, sinks=2)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(model) is StrataForCausalLM
    ours, theirs = model(ids, output_hidden_states=True), stock(ids, output_hidden_states=True)
    assert_same((ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), 5e-4)

    def under_the_plan(module, query, keys, values, *_, **__):
        modes = model.config.head_modes[module.layer_idx]
        return masked_attention(query, keys, values, modes, 9, 2).transpose(1, 2).contiguous(), None

    AttentionInterface.register("under_the_plan", under_the_plan)
    stock.set_attn_implementation("under_the_plan")
    for seed in range(3):
        model.set_head_modes(random_plan(3, model.config.num_key_value_heads, seed))
        assert_same(chunked_logits(model, ids, [30, 1, 1, 17]), stock(ids).logits, 5e-4)


@pytest.mark.parametrize(
    ("model_type", "changes", "name"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"sliding_window": 16}, "sliding_window"),
        ("llama", {"attention_chunk_size": 16}, "attention_chunk_size"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("llama", {"return_dict": False}, "return_dict=False"),
        ("llama", {"is_encoder_decoder": True}, "is_encoder_decoder"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"num_hidden_layers": 4}, "missing tensors, such as model.layers.3"),
        ("llama", {"num_hidden_layers": 2}, "unexpected tensors, such as model.layers.2"),
        ("llama", {"intermediate_size": 50}, "mismatched tensors"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, model_type, changes, name):
    stock_model(model_type).save_pretrained(tmp_path / "source")
    edit_config(tmp_path / "source", changes)
    with pytest.raises(StrataError, match=name):
        convert_model(tmp_path / "source", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {"scale_attn_weights": False}),
        ("mistral", {"sliding_window": 16, "layer_types": ["sliding_attention"] * 32}),
        ("mistral", {"sliding_window": 128, **rope("yarn", factor=2.0)}),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5)),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}),
    ],
)
def test_our_decoder_does_not_take_a_feature_that_it_lacks(model_type, changes):
    assert native_config(AutoConfig.for_model(model_type, max_position_embeddings=128, **changes)) is None


def test_a_config_field_that_a_later_transformers_adds_rules_out_our_decoder_once_it_is_set():
    @dataclass(kw_only=True)
    class Later(LlamaConfig):
        logit_cap: float = 0.0

    assert families.convert_config(Later()).hidden_size == LlamaConfig().hidden_size
    with pytest.raises(StrataError, match=r"cannot reproduce logit_cap=30\.0"):
        families.convert_config(Later(logit_cap=30.0))


@pytest.mark.parametrize("model_type", families.FAMILIES)
def test_settings_that_the_logits_do_not_show_carry_over(tmp_path, model_type):
    settings = {"pad_token_id": 5, "use_cache": False, "output_hidden_states": True, "prefix": "Q: "}
    dropout = {"attn_pdrop" if model_type == "gpt2" else "attention_dropout": 0.25}
    stock = stock_model(model_type, **settings, **dropout)
    stock.save_pretrained(tmp_path)
    model = load_converted(open_source(tmp_path)).model
    assert {name: getattr(model.config, name) for name in settings} == settings
    assert model.config.attention_dropout == 0.25
    assert model.get_input_embeddings().padding_idx == stock.get_input_embeddings().padding_idx


@pytest.mark.parametrize(
    ("window", "middle"), [(128, "sliding_attention"), (8, "full_attention"), (None, "full_attention")]
)
def test_a_mistral_config_with_layer_types_converts(tmp_path, window, middle):
    stock_model("mistral").save_pretrained(tmp_path / "source")
    layers = ["full_attention", middle, "full_attention"]
    edit_config(tmp_path / "source", {"layer_types": layers, "sliding_window": window, "head_dim": None})
    assert AutoConfig.from_pretrained(tmp_path / "source").model_type == "ministral"
    assert convert_model(tmp_path / "source", tmp_path / "out").provenance["source"]["model_type"] == "mistral"


@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("gpt2", ["transformer.h.0.attn.masked_bias", "transformer.h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("llama", [f"model.layers.0.self_attn.rotary_emb.{name}" for name in ("inv_freq", "cos_cached", "sin_cached")]),
        ("qwen2", ["model.causal_mask", "model.position_ids", "model.rotary_emb.inv_freq"]),
    ],
)
def test_stale_buffers_are_skipped_and_other_tensors_are_not(tmp_path, model_type, names):
    (stock := stock_model(model_type)).save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {name: torch.tensor(-10000) for name in names}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    ids = random_ids(1, 9)
    assert_same(load_converted(open_source(tmp_path)).model(ids).logits, stock(ids).logits, 5e-4)
    assert verify(tmp_path).failures == []
    save_file(tensors | {"lm_head.bias": torch.ones(2)}, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(StrataError, match=r"1 unexpected tensors, such as lm_head\.bias"):
        load_converted(open_source(tmp_path))


def test_the_context_follows_yarns_factor(tmp_path):
    (stock := stock_model(**rope("yarn", factor=4.0))).save_pretrained(tmp_path / "source")
    assert convert_model(tmp_path / "source", tmp_path / "out").kv.context == 512
    assert "reads at most 512 tokens" in (tmp_path / "out" / "README.md").read_text()
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), random_ids(1, 300)
    assert_same(model(ids).logits, stock(ids).logits, 5e-4)
    for config in (stock.config, model.config):
        assert choose_context(config, 512, "it") == 512
        with pytest.raises(StrataError, match=r"past the 512 positions of it \(with YaRN's factor\)"):
            choose_context(config, 513, "it")


@pytest.mark.parametrize("with_tokenizer_json", [False, True])
def test_a_tekken_tokenizer_keeps_the_ids_that_mistral_common_gives(tmp_path, with_tokenizer_json):
    stock_model("mistral").save_pretrained(source := tmp_path / "source")
    write_tekken(source)
    if with_tokenizer_json:  # as in Mistral's older repositories, where it splits by the wrong pattern
        other = read_tekken(source / "tekken.json")
        other.backend_tokenizer.pre_tokenizer[0] = Split(Regex(r" ?\p{L}+|\p{N}|\s+|."), "isolated")
        other.save_pretrained(source)
    theirs = AutoTokenizer.from_pretrained(source)
    assert type(theirs).__name__ == "MistralCommonBackend"
    convert_model(source, tmp_path / "out")
    ours = AutoTokenizer.from_pretrained(tmp_path / "out")
    text, chat = "kazu muMi kazu 12 ж\n", [{"role": "user", "content": "kazu"}]
    assert ours.is_fast
    assert ours(text).input_ids == theirs(text).input_ids
    assert ours.apply_chat_template(chat)["input_ids"] == theirs.apply_chat_template(chat)["input_ids"]


def test_tokenizer_chat_template_and_generation_config_come_along(tmp_path):
    source = save_source(tmp_path / "source")
    # A temperature without sampling: common on the Hub, and refused by `save_pretrained`.
    settings = {"temperature": 0.6, "repetition_penalty": 1.2, "eos_token_id": [0, 7], "cache_implementation": "static"}
    (source / "generation_config.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="cache_implementation='static' is left out"):
        convert_model(source, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == CHAT_TEMPLATE
    assert tokenizer("kazu ж\n").input_ids == AutoTokenizer.from_pretrained(source)("kazu ж\n").input_ids
    saved = GenerationConfig.from_pretrained(tmp_path / "out")
    assert {key: getattr(saved, key) for key in settings} == settings | {"cache_implementation": None}


@pytest.mark.parametrize(("dtype", "stored"), [(None, torch.bfloat16), ("float16", torch.float16)])
def test_sharded_half_precision_weights_keep_their_values_and_head_order(tmp_path, dtype, stored):
    stock = stock_model().bfloat16()
    stock.save_pretrained(tmp_path / "source", max_shard_size="20KB")
    (tmp_path / "plan.json").write_text(json.dumps(random_plan(3, 2, 1)))
    report = convert_model(tmp_path / "source", tmp_path / "out", plan=tmp_path / "plan.json", dtype=dtype)
    expected = {name: tensor.to(stored) for name, tensor in stock.state_dict().items()}
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), expected, 0)
    assert report.conversion.max_logit_difference < 1e-4
    assert report.notes == ["The source has no tokenizer, so this folder has none."]


def test_the_check_catches_a_wrong_mapping(tmp_path, monkeypatch):
    stock_model("gpt2").bfloat16().save_pretrained(tmp_path / "source")
    gpt2 = families.FAMILIES["gpt2"]
    # The output projection is square, so nothing but the logits can show that it was not transposed.
    untransposed = families.Rule(
        r"transformer\.h\.(1)\.attn\.c_proj\.(weight)", (r"model.layers.\1.self_attn.o_proj.\2",)
    )
    monkeypatch.setitem(
        families.FAMILIES, "gpt2", families.Family(gpt2.fields, gpt2.constants, (untransposed, *gpt2.rules))
    )
    with pytest.raises(VerificationError, match="logits differ"):
        convert_model(tmp_path / "source", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_check_reads_the_written_files(source, tmp_path, monkeypatch):
    save = StrataForCausalLM.save_pretrained

    def save_badly(model, folder):
        save(model, folder)
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        tensors["model.layers.2.self_attn.k_proj.weight"] *= 1.1
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    monkeypatch.setattr(StrataForCausalLM, "save_pretrained", save_badly)
    with pytest.raises(VerificationError, match="logits differ"):
        convert_model(source, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_plan_gives_the_same_model_however_it_was_saved(source, localized, tmp_path, encoding):
    plan = (localized / "plan.json").read_text()
    (tmp_path / "plan.json").write_text(plan, encoding=encoding, newline="\r\n")
    convert_model(source, tmp_path / "out", plan=tmp_path / "plan.json")
    for name in ("plan.json", "model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (localized / name).read_bytes()
    built, confirmed = (json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "out", localized))
    assert built == confirmed | {"verdict_reach": None}


@pytest.mark.parametrize(
    ("stored", "flags", "expected"),
    [
        ({}, {}, (16, 4)),
        ({"local_window": 9, "sink_tokens": 2}, {}, (9, 2)),
        ({"local_window": 9, "sink_tokens": 2}, {"window": 5, "sinks": 0}, (5, 0)),
    ],
)
def test_flags_outrank_the_plan_and_the_plan_the_defaults(source, tmp_path, stored, flags, expected):
    (tmp_path / "plan.json").write_text(json.dumps({"head_modes": random_plan(3, 2, 1), **stored}))
    first = convert_model(source, tmp_path / "out", plan=tmp_path / "plan.json", **flags).kv
    again = convert_model(tmp_path / "out", tmp_path / "again").kv
    assert (first.local_window, first.sink_tokens) == (again.local_window, again.sink_tokens) == expected


def test_a_strata_folder_converts_again_with_its_plan(localized, tmp_path):
    convert_model(localized, tmp_path / "out")
    for name in ("plan.json", "config.json", "model.safetensors"):
        assert (tmp_path / "out" / name).read_bytes() == (localized / name).read_bytes()
