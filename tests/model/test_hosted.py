"""A stock model's layers under our attention equal its own eager attention under the plan's masks."""

import copy
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounter
from transformers import AutoModel, AutoModelForCausalLM

from strata import StrataConfig, StrataError, StrataForCausalLM

from helpers.graphs import simple_graph
from helpers.hosted import FAMILIES, eager_logits, hosted_model, stock_of, with_random_plan
from helpers.plans import planned_bytes
from helpers.quantization import write_centers
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids

CLOSE = 2e-4
ROWS = [random_ids(24), random_ids(15, seed=1)]
IDS, MASK = left_pad(ROWS)
HYBRIDS = ["qwen3_5_text", "lfm2"]
shared = functools.cache(hosted_model)  # for tests that leave it as it is


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_follows_eager(model, logits):
    for row, row_logits in zip(ROWS, logits, strict=True):
        assert_same(row_logits[-len(row) :], eager_logits(model, row[None])[0], CLOSE)


@pytest.mark.parametrize("family", FAMILIES)
def test_whole_in_chunks_and_token_by_token_a_padded_batch_equals_eager_attention(family):
    model = shared(family)
    assert_follows_eager(model, model(IDS, MASK, use_cache=False).logits)
    for sizes in ([11, 1, 5], [1]):
        assert_follows_eager(model, chunked_logits(model, IDS, sizes, MASK))
    with model.as_stock() as stock:
        source = stock(IDS[:1]).logits
    with model.using_head_modes(None):
        assert_same(model(IDS[:1]).logits, source, CLOSE)
    assert torch.allclose(model(IDS[:1]).logits, source, atol=CLOSE) == (family == "mistral")  # all its layers slide


@pytest.mark.parametrize("family", FAMILIES)
def test_beams_on_a_cache_equal_beams_without(family):
    options = {"attention_mask": MASK, "num_beams": 3, "max_new_tokens": 5}
    assert torch.equal(
        shared(family).generate(IDS, **options), shared(family).generate(IDS, use_cache=False, **options)
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_storage_is_as_planned(family):
    model, expected = shared(family), 0
    config, cache = model.config, model.new_cache()
    chunked_logits(model, random_ids(1, 256), [255, 1], cache=cache)
    for layer, modes, windows in zip(config.attention_layers, config.head_modes, config.head_windows, strict=True):
        for mode, window in zip(modes, windows, strict=True):
            slots = (layer.window or 256) if mode == "GLOBAL" else (window or 5) + 2
            expected += slots * 2 * layer.head_dim * 4
    assert cache.nbytes == expected == planned_bytes(config, 256, torch.float32)[0]
    assert all(getattr(layer, "keys", None) is None for layer in getattr(cache.recurrent, "layers", ()))


def test_layers_that_slide_share_keys_or_differ_in_width_are_found():
    config = shared("gemma4_text").config
    found = [(layer.kv_heads, layer.head_dim, layer.window, layer.shares) for layer in config.attention_layers]
    assert found == [(2, 8, 7, None), (2, 16, None, None), (0, 8, 7, 0), (0, 16, None, 1)]
    assert config.localizable == ((False, False), (True, True), (), ())
    assert shared("lfm2").config.head_modes[0] == []
    with pytest.raises(StrataError, match="layer 0 slides in the source"):
        shared("gemma2").set_head_modes([["LOCAL"] * 2] * 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_has_the_sources_tensors_and_loads_again(family, tmp_path):
    stock_of(family).save_pretrained(tmp_path / "source")
    model = with_random_plan(StrataForCausalLM.host(AutoModelForCausalLM.from_pretrained(tmp_path / "source")))
    model.save_pretrained(tmp_path / "ours")
    assert_same(*(load_file(tmp_path / name / "model.safetensors") for name in ("ours", "source")), 0)
    config = json.loads((tmp_path / "ours" / "config.json").read_text())
    assert (config["model_type"], config["strata_format"], config["backbone_config"]["model_type"]) == (
        "strata",
        3,
        family,
    )
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(info.values())
    assert_same(loaded(IDS, MASK).logits, model(IDS, MASK).logits, 1e-5)


def test_the_base_model_a_copy_a_new_plan_and_a_graph_adapter_survive_loading(tmp_path):
    programs = [["ARG0"], ["ARG1"], None, None]
    model = with_random_plan(StrataForCausalLM.host(stock_of("gpt_neox"), graph_programs=programs))
    model.save_pretrained(tmp_path)
    ids, graph = random_ids(1, 30), simple_graph()
    expected = model(ids, graph=graph).logits
    assert not torch.allclose(expected, model(ids).logits)
    for other in (StrataForCausalLM.from_pretrained(tmp_path), copy.deepcopy(model)):
        assert torch.equal(other(ids, graph=graph).logits, expected)
        other.get_output_embeddings().weight.zero_()
        assert not other(ids).logits.any()
    assert torch.equal(model.logits_of(AutoModel.from_pretrained(tmp_path)(ids, graph=graph)[0]), expected)
    dense = StrataForCausalLM.from_pretrained(tmp_path, head_modes=None, dtype=torch.float64)
    assert (dense.dtype, dense.config.plan.has_local_heads) == (torch.float64, False)
    assert StrataForCausalLM(StrataConfig.from_pretrained(tmp_path)).state_dict().keys() == model.state_dict().keys()


def test_two_models_generate_at_once_in_two_threads():
    models, barrier = [hosted_model("qwen2", seed=seed) for seed in (0, 1)], Barrier(2, timeout=60)
    expected = [model.generate(IDS, attention_mask=MASK, max_new_tokens=6) for model in models]

    def meet(module, args):
        barrier.wait()

    for model in models:  # each waits for the other in the middle of every pass
        model.strata_model.decoder_layers[1].register_forward_pre_hook(meet)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda model: model.generate(IDS, attention_mask=MASK, max_new_tokens=6), models))
    assert_same(results, expected, 0)


@pytest.mark.parametrize("family", ["gemma2", "gemma4_text", "gpt_oss"])
def test_a_low_bit_cache_with_centers_stays_close_and_every_path_agrees(family):
    model = hosted_model(family, torch.float64)
    exact = model(IDS, MASK).logits[MASK.bool()]
    model.config.key_centers = write_centers(torch.randn(model.config.centers_shape))
    assert_same(model.set_compression(8, 8, 64)(IDS, MASK).logits[MASK.bool()], exact, 1e-5)  # nothing is quantized
    whole = model.set_compression(8, 8, 3)(IDS, MASK).logits[MASK.bool()]
    assert 0 < (whole - exact).abs().mean() < 0.05
    for cache in (model.new_cache(), model.new_cache(24, static=True)):
        assert_same(chunked_logits(model, IDS, [9, 1, 1, 3], MASK, cache)[MASK.bool()], whole, 1e-5)


def test_drafts_and_a_saved_cache_work_on_layers_that_slide_and_share(tmp_path):
    model, ids = shared("gemma4_text"), random_ids(1, 6).repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=12)
    assert torch.equal(model.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=3), expected)
    model(ids[:, :12], cache=(cache := model.new_cache()))
    cache.save(tmp_path / "cache")
    assert torch.equal(model.generate(ids, max_new_tokens=12, cache=model.load_cache(tmp_path / "cache")), expected)


def test_a_static_step_compiles_once():
    model, counter, ids = hosted_model("olmo3"), CompileCounter(), IDS[:1]
    torch.compiler.reset()
    model(ids[:, :20], cache=(cache := model.new_cache(32, static=True)))
    step = torch.compile(model.forward, backend=counter, fullgraph=True)
    logits = torch.cat([step(token.clone(), cache=cache).logits for token in ids[:, 20:].split(1, dim=1)], dim=1)
    assert_same(logits, eager_logits(model, ids)[:, 20:], CLOSE)
    assert counter.frame_count == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_find_their_own_step_again(reentrant):
    gradients, positions = [], torch.arange(24)[None] % 13
    for checkpointing in (False, True):
        model = hosted_model("gemma2").train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.enable_grad():
            losses = model(IDS, MASK, labels=IDS).loss + model(IDS[:1], position_ids=positions, labels=IDS[:1]).loss
            losses.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_same(*gradients, 1e-6)


def test_lora_takes_the_familys_own_targets():
    peft = pytest.importorskip("peft")
    before = shared("gpt_neox")(IDS).logits
    model = peft.get_peft_model(hosted_model("gpt_neox"), peft.LoraConfig(init_lora_weights=False))
    assert model.peft_config["default"].target_modules == {"query_key_value"}
    adapted = model(IDS).logits
    assert not torch.allclose(adapted, before)
    assert_same(model.merge_and_unload()(IDS).logits, adapted, CLOSE)


def test_choosing_another_attention_does_not_drop_the_plan():
    model = hosted_model("qwen2")
    expected = model(IDS).logits
    model.set_attn_implementation("eager")
    assert torch.equal(model(IDS).logits, expected)
    with pytest.raises(StrataError, match="as_stock"):
        model.stock(IDS)


def test_hidden_states_are_the_stock_models():
    model = hosted_model("granite").set_head_modes(None)
    with model.as_stock() as stock:
        expected = stock(IDS, output_hidden_states=True).hidden_states
    assert_same(model(IDS, output_hidden_states=True).hidden_states, expected, CLOSE)


@pytest.mark.parametrize("family", [*HYBRIDS, "gemma4_text"])
def test_a_reply_is_regenerated_from_a_restore_point_with_recurrent_layers_or_shared_keys(family):
    model, cache, ids = shared(family), shared(family).new_cache(), IDS[:1]
    options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    expected = torch.stack(model.generate(ids, use_cache=False, **options).logits)
    for _ in range(3):
        assert_same(torch.stack(model.generate(ids, cache=cache, **options).logits), expected, 10 * CLOSE)
        assert cache.reachable(ids.shape[1] - 1) == ids.shape[1] - 16


@pytest.mark.parametrize("family", HYBRIDS)
def test_what_recurrent_layers_cannot_do_is_refused_and_the_cache_goes_on(family, tmp_path):
    model, cache, ids = shared(family), shared(family).new_cache(), IDS[:1]
    model(ids[:, :10], cache=cache)
    for refused in (
        lambda: cache.crop(-1),
        lambda: cache.save(tmp_path / "cache"),
        lambda: model.new_cache(32, static=True),
        lambda: model(ids[:, 10:], torch.arange(24)[None] != 12, cache=cache),
        lambda: model(ids, position_ids=torch.arange(24)[None] % 13),
    ):
        with pytest.raises(StrataError, match=r"(?i)recurrent layers"):
            refused()
    assert_same(model(ids[:, 10:], cache=copy.deepcopy(cache)).logits, eager_logits(model, ids)[:, 10:], CLOSE)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("deepseek_v3", {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8}, "latent attention"),
        ("llama4_text", {"attention_chunk_size": 8, "intermediate_size_mlp": 8, "head_dim": 8}, "chunked"),
        ("bloom", {}, "bloom cannot be hosted"),
    ],
)
def test_a_family_that_cannot_be_exact_is_refused_with_the_reason_and_left_as_it_was(family, overrides, reason):
    stock = stock_of(family, **overrides)
    before = stock(IDS).logits
    with pytest.raises(StrataError, match=reason):
        StrataForCausalLM.host(stock)
    assert torch.equal(stock(IDS).logits, before)
