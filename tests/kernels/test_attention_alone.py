"""The CPU kernels' attention inside layers that torch runs: hosted ones, and those with LoRA or a hook."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata.kernels.cpu import readiness
from strata.kernels.cpu.readiness import is_faster
from strata.runtime.scoring import scorer_for

from helpers.hosted import hosted_model
from helpers.kernels import (
    DTYPES,
    assert_follows_plain_torch,
    assert_reads_a_cache_as_plain_torch,
    busy_model,
    counting_attention,
    counting_passes,
    on_any_processor,  # noqa: F401
    on_threads,
    random_windows,
)
from helpers.quantization import random_bits, with_calibration, with_centers
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids, random_plan

ROWS = left_pad([random_ids(150), random_ids(31, seed=1)])


def hooked(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: 2 * output)
    return model


@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from(DTYPES),
    head_dim=st.sampled_from([3, 13, 64, 80]),
    heads=st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 7])),
    sizes=st.lists(st.sampled_from([1, 1, 5, 140]), min_size=1, max_size=3).map(lambda sizes: [*sizes, 31]),
    threads=st.integers(1, 2),
)
def test_attention_of_any_shape_equals_plain_torch(seed, dtype, head_dim, heads, sizes, threads):
    counts = {"num_hidden_layers": 2, "num_key_value_heads": heads[0], "num_attention_heads": heads[0] * heads[1]}
    plan = {"head_modes": random_plan(2, heads[0], seed), "head_windows": random_windows(heads[0], seed)}
    model = hooked(busy_model(dtype, seed=seed, head_dim=head_dim, initializer_range=0.1, **counts, **plan))
    with on_threads(threads):
        assert_follows_plain_torch(model, ROWS[0], sizes, ROWS[1], counting_attention)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "mistral", "gemma4_text", "qwen3_5_text"])
def test_softcaps_learned_sinks_source_windows_and_shared_keys_equal_plain_torch(family):
    model, (ids, mask), sizes = hosted_model(family), ROWS, [135, 1, 1, 4]
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(1, 2)
    with counting_attention() as calls:
        actual = chunked_logits(model, ids, sizes, mask)
    with model.using_plain_torch():
        assert_same(actual[mask.bool()], chunked_logits(model, ids, sizes, mask)[mask.bool()], 2e-4)
    assert bool(calls) == (family != "gemma4_text")  # all of whose layers share their keys


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@pytest.mark.parametrize("code", [with_calibration, lambda model: model])
def test_a_hosted_model_reads_a_quantized_cache_under_sparse_v(family, code):
    model = code(hosted_model(family))
    model.set_compression(exact_window=7, sparse_v_threshold=0.1, head_bits=random_bits(model.config))
    assert_reads_a_cache_as_plain_torch(model, *ROWS, counting=counting_attention)


def test_a_softcap_over_centered_keys_equals_plain_torch():
    model = with_centers(hosted_model("gemma2").set_compression(4, 4, 7))
    assert_reads_a_cache_as_plain_torch(model, *ROWS, counting=counting_attention)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"use_cache": False}])
@pytest.mark.parametrize("bits", [None, 4])
def test_every_way_to_generate_gives_plain_torchs_text(options, bits):
    model, ids = with_centers(hosted_model("qwen2").set_compression(bits, bits, 3)), random_ids(1, 10).repeat(1, 3)
    with counting_attention() as calls:
        actual = model.generate(ids, max_new_tokens=12, **options)
    with model.using_plain_torch():
        assert calls
        assert torch.equal(actual, model.generate(ids, max_new_tokens=12, **options))


def test_sparse_v_is_counted_as_by_plain_torch():
    model, tallies = hosted_model("gpt_oss").set_compression(sparse_v_threshold=0.2), []
    for model.strata_model.uses_kernels in (True, False):
        with model.counting_sparse_v() as tally:
            chunked_logits(model, ROWS[0], [140, 1], ROWS[1])
        tallies.append(vars(tally))
    assert tallies[0] == pytest.approx(tallies[1], rel=5e-3)


def test_lora_keeps_the_kernels_attention():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(busy_model(), config).eval().get_base_model()
    with counting_passes() as passes:
        assert_follows_plain_torch(model, ROWS[0], [140, 1], ROWS[1], counting_attention)
    assert not passes


def test_the_switches_gradients_and_dropout_keep_plain_torch(monkeypatch):
    model, ids = hosted_model("qwen2"), random_ids(1, 12)
    with counting_attention() as calls:
        with torch.enable_grad():
            model(ids)
        with model.using_plain_torch():
            model(ids)
        hosted_model("qwen2", attention_dropout=0.5).train()(ids)
        copy.deepcopy(model).set_compression(cache_dtype="float8_e5m2")(ids)
        monkeypatch.setenv("STRATA_KERNELS", "0")
        model(ids)
        assert not calls
        monkeypatch.delenv("STRATA_KERNELS")
        model(ids)
        assert len(calls) == 2


def test_a_hosted_models_bfloat16_scores_are_stored_apart_from_those_of_torchs_attention():
    assert scorer_for(hosted_model("qwen2", torch.bfloat16))._settings()["kernels"] == "attention and products"


@pytest.mark.parametrize(
    ("units", "taken"),
    [(set(), [1, 1, 1, 1]), ({"avx512bf16"}, [1, 1, 1, 1]), ({"avx512bf16", "amx-bf16"}, [0, 0, 1, 1])],
)
def test_a_long_bfloat16_step_goes_to_torch_where_it_has_quicker_units(monkeypatch, units, taken):
    monkeypatch.setattr(readiness, "FEATURES", {"avx2", *units})
    needs = [{"layers", "attention"}, {"attention"}, {"attention", "low-bit", 4}, {"layers", "int8", "attention"}]
    assert [is_faster(torch.bfloat16, 100, need) for need in needs] == taken
    assert all(is_faster(torch.bfloat16, 32, need) and is_faster(torch.float32, 100, need) for need in needs)
