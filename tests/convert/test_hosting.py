"""A family outside our own decoder is hosted, proved against its source, and written as any other."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import strata
from strata import StrataError, VerificationError, hosted_strata
from strata.convert import parity
from strata.convert.source import load_converted, open_source

from helpers.hosted import eager_logits, longrope, stock_of
from helpers.sources import save_source, stock_model
from helpers.tiny import assert_same, random_ids

IDS = random_ids(1, 40)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a Mixtral `source`, whose experts transformers joins as it loads, and the converted `out`."""
    folder = tmp_path_factory.mktemp("hosted")
    save_source(folder / "source", stock_of("mixtral", torch.bfloat16, vocab_size=320))
    (folder / "plan.json").write_text(json.dumps([["LOCAL", "GLOBAL"], ["GLOBAL", "LOCAL"]]))
    strata.convert_model(folder / "source", folder / "out", plan=folder / "plan.json", window=5)
    return folder


def test_a_hosted_folder_has_the_sources_tensors_follows_its_plan_and_verifies(finished):
    assert_same(*(load_file(finished / name / "model.safetensors") for name in ("out", "source")), 0)
    model = AutoModelForCausalLM.from_pretrained(finished / "out", dtype=torch.float32)
    assert model.config.plan.head_modes == [["LOCAL", "GLOBAL"], ["GLOBAL", "LOCAL"]]
    assert_same(model(IDS).logits, eager_logits(model, IDS), 2e-4)
    assert "transformers' own for mixtral" in (finished / "out" / "README.md").read_text()
    assert [strata.verify(finished / name).failures for name in ("out", "source")] == [[], []]


def test_a_hosted_folder_converts_again_and_exports_to_its_source(finished, tmp_path):
    strata.convert_model(finished / "out", tmp_path / "again")
    result = strata.export(tmp_path / "again", tmp_path / "stock")
    assert result.architecture == "MixtralForCausalLM"
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "again" / name).read_bytes() == (finished / "out" / name).read_bytes()
        assert (tmp_path / "stock" / name).read_bytes() == (finished / "source" / name).read_bytes()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"model.norm.weight": None}, "lacks model.norm.weight [32]"),
        ({"model.norm.weight": torch.ones(3)}, "holds model.norm.weight as [3], but config.json needs [32]"),
        ({"model.layers.1.block_sparse_moe.experts.2.w2.weight": None}, "experts.down_proj as [2, 32, 24]"),
        ({"v_head.weight": torch.ones(3)}, "holds v_head.weight, for which config.json has no place"),
        ({"model.norm.weight": torch.zeros(32, dtype=torch.bfloat16)}, "was made for other weights"),
    ],
)
def test_verify_names_what_is_wrong_with_a_hosted_folders_tensors(finished, tmp_path, change, problem):
    folder = shutil.copytree(finished / "out", tmp_path / "out", ignore=shutil.ignore_patterns("manifest.json"))
    tensors = load_file(finished / "out" / "model.safetensors") | change
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    (failure,) = strata.verify(folder).failures
    assert problem in failure.problem


def test_a_hosted_graph_adapter_verifies_and_is_left_out_of_an_export(tmp_path):
    model = strata.StrataForCausalLM.host(stock_of("olmo3"), graph_programs=[["ARG0"], None, None, None])
    model.save_pretrained(tmp_path / "ours")
    assert strata.verify(tmp_path / "ours").failures == []
    strata.export(model, tmp_path / "stock")
    assert model.strata_model.graph_adapter is not None
    stored, exported = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock"))
    assert_same(exported, {name: tensor for name, tensor in stored.items() if "graph_adapter" not in name}, 0)
    save_file(exported, tmp_path / "ours" / "model.safetensors")
    assert len(strata.verify(tmp_path / "ours").failures) == len(stored) - len(exported) > 0


@pytest.mark.parametrize(
    ("model_type", "settings", "hosted"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 16}, False),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}}, False),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, False),
    ],
)
def test_our_own_families_are_hosted_on_request_or_for_a_feature(tmp_path, model_type, settings, hosted):
    (stock := stock_model(model_type, **settings)).save_pretrained(tmp_path)
    model = load_converted(open_source(tmp_path, hosted=hosted)).model
    assert type(model.stock) is type(stock)
    stock.set_attn_implementation("eager")
    assert_same(model(IDS).logits, stock(IDS).logits, 5e-4)


def test_the_flag_hosts_a_stock_model_and_refuses_one_on_our_decoder(command, source, localized):
    assert command("convert", source, "--hosted", "--out", "out")[0] == 0
    assert strata.StrataConfig.from_pretrained("out").is_hosted
    status, _, err = command("convert", localized, "--hosted", "--out", "other")
    assert (status, "Run `strata export`" in err) == (2, True)


def test_of_a_multimodal_checkpoint_the_text_decoder_is_kept_and_the_card_says_so(tmp_path):
    text = stock_of("gemma3_text", final_logit_softcapping=None).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, image_token_index=9)
    (whole := AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path / "source")
    report = strata.convert_model(tmp_path / "source", tmp_path / "out")
    assert "other towers (vision) and their projectors are left out" in report.notes[-1]
    assert "left out, so this model reads text alone" in (tmp_path / "out" / "README.md").read_text()
    assert not [name for name in load_file(tmp_path / "out" / "model.safetensors") if "vision" in name]
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), IDS.clamp(min=10)
    assert_same(model(ids).logits, whole(ids).logits, 2e-4)


def test_tensors_that_a_family_keeps_in_float32_are_written_so(tmp_path):
    stock = stock_of("gpt_neox", torch.bfloat16)
    stock.gpt_neox.final_layer_norm.float().weight.data += 1e-4
    converted = load_converted(open_source(stock))
    converted.model.to(torch.float32)
    converted.restore()
    assert_same(converted.model.state_dict(), stock.state_dict(), 0)


def forget_the_cache(monkeypatch):
    monkeypatch.setattr(hosted_strata.StockHost, "_recurrent_inputs", lambda *_: {})


def forget_the_padding(monkeypatch):
    monkeypatch.setattr(hosted_strata, "_real_columns", lambda *_: None)


def forget_the_softcap(monkeypatch):
    monkeypatch.setattr(hosted_strata, "Scoring", lambda *_: None)


def forget_the_window(monkeypatch):
    window = hosted_strata._Trial._window
    monkeypatch.setattr(hosted_strata._Trial, "_window", lambda *args: window(*args) and 200)


@pytest.mark.parametrize(
    ("family", "settings", "fault", "way"),
    [
        ("gemma2", {}, forget_the_softcap, "in one pass, on 96"),
        ("gemma2", {"sliding_window": 100}, forget_the_window, "in one pass, on 164"),
        ("lfm2", {}, forget_the_cache, "with a cache"),
        ("lfm2", {}, forget_the_padding, "with left padding"),
    ],
)
def test_each_pass_of_the_parity_check_catches_its_own_fault(tmp_path, monkeypatch, family, settings, fault, way):
    stock = stock_of(family, torch.bfloat16, pad_token_id=None, **settings)
    fault(monkeypatch)
    with pytest.raises(VerificationError, match=f"{family} cannot be hosted. Its logits differ .* {way}"):
        strata.convert_model(stock, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_window_that_the_parity_check_cannot_afford_is_noted(tmp_path, monkeypatch):
    monkeypatch.setattr(parity, "_MAX_SCORES", 100)
    report = strata.convert_model(stock_of("gemma2", sliding_window=100), tmp_path / "out")
    assert "checked on 96 tokens, which is short of the source's own window of 100" in report.notes[-1]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (
            {"model_type": "deepseek_v3", "num_hidden_layers": 1},
            "deepseek_v3 cannot be hosted. It has latent attention",
        ),
        ({"model_type": "vit"}, "vit cannot be hosted. It is not a causal language model"),
        ({"model_type": "new", "auto_map": {"AutoConfig": "code.New"}}, "needs model code of its own"),
        ({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "code.New"}}, "model code of its own, code.New"),
        ({"model_type": "new"}, "not supported by this version of transformers"),
    ],
)
def test_what_cannot_be_hosted_is_refused_from_its_config_alone(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StrataError, match=reason):
        open_source(tmp_path)


def test_code_from_before_transformers_had_the_family_is_not_run(tmp_path):
    stock = stock_of("phi3")
    stock.config.auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    stock.save_pretrained(tmp_path / "source")
    with pytest.warns(UserWarning, match="modeling_phi3.Phi3ForCausalLM is not run"):
        strata.convert_model(tmp_path / "source", tmp_path / "out")
    assert "modeling_phi3" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.skipif("exaone" not in CONFIG_MAPPING, reason="this transformers has no family on another's class")
def test_a_family_that_runs_on_anothers_class_keeps_its_own_config(tmp_path):
    stock_of("exaone").save_pretrained(tmp_path / "source")
    strata.convert_model(tmp_path / "source", tmp_path / "out")
    assert strata.StrataConfig.from_pretrained(tmp_path / "out").backbone_config["model_type"] == "exaone"


def test_a_scale_that_the_head_reads_from_the_decoder_is_applied():
    mamba = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
    stock = stock_of("falcon_h1", lm_head_multiplier=0.3, **mamba)
    assert_same(load_converted(open_source(stock)).model(IDS).logits, stock(IDS).logits, 2e-4)


def test_a_longrope_source_whose_switch_lies_inside_the_probe_is_proved(tmp_path):
    save_source(tmp_path / "source", stock := stock_of("phi3", vocab_size=320, **longrope(parity.PROBE_TOKENS - 4)))
    strata.convert_model(tmp_path / "source", tmp_path / "out")
    ids = random_ids(1, parity.PROBE_TOKENS)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits, stock(ids).logits, 2e-4)
