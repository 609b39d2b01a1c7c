"""The CPU kernels against plain torch, and the cases in which they must leave a step to it."""

import copy
import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from strata.kernels.cpu import interface, schedule
from strata.runtime.scoring import scorer_for

from helpers.kernels import (
    DTYPES,
    assert_follows_plain_torch,
    assert_random_layers_follow_plain_torch,
    busy_model,
    counting_passes,
    on_any_processor,  # noqa: F401
    on_threads,
)
from helpers.tiny import (
    ALL_LOCAL,
    assert_same,
    chunked_logits,
    left_pad,
    oracle_logits,
    random_ids,
)


def test_layers_equal_plain_torch():
    assert_random_layers_follow_plain_torch(examples=15)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_cache_is_read_in_chunks(dtype):
    modes = [["LOCAL", "GLOBAL", "LOCAL"]]
    settings = {"num_hidden_layers": 1, "head_modes": modes, "local_window": 1100, "head_dim": 40}
    model = busy_model(dtype, position_embedding="rotary", **settings)
    ids, mask = left_pad([random_ids(2052), random_ids(1030, seed=1), random_ids(3, seed=2)])
    assert_follows_plain_torch(model, ids, [2044, *[1] * 8], mask)


@given(
    dtype=st.sampled_from(DTYPES),
    tokens=st.sampled_from([1, 2, 3, 4, 5, 6, 7, 50, 301]),
    inputs=st.sampled_from([1, 7, 64, 96, 100, 1031, 2100]),
    outputs=st.sampled_from([1, 3, 16, 33, 130]),
    bias=st.booleans(),
    thread_count=st.integers(1, 3),
)
def test_a_linear_layer_equals_torchs(dtype, tokens, inputs, outputs, bias, thread_count):
    torch.manual_seed(tokens)
    layer, states = nn.Linear(inputs, outputs, bias, dtype=dtype), torch.randn(2, inputs, tokens).to(dtype).mT
    with on_threads(thread_count):
        actual = interface.linear(states, outputs, layer.weight.data_ptr(), layer.bias.data_ptr() if bias else 0)
    torch.testing.assert_close(actual, layer.double()(states.double()).to(dtype))


@pytest.mark.parametrize("rows", [4, 5, 11, 32])
def test_a_batch_in_bfloat16_decodes_as_well_as_torchs(rows):
    model = busy_model(torch.bfloat16, hidden_size=96, intermediate_size=160, head_dim=32)
    ids = random_ids(rows, 6)
    assert_follows_plain_torch(model, ids, [1] * 6, torch.ones_like(ids))


def test_extreme_scores_stay_finite_and_nan_stays_nan():
    model, ids = busy_model(position_embedding="rotary"), random_ids(1, 40)
    model.model.layers[0].self_attn.q_proj.weight.mul_(1e4)
    model.model.layers[1].mlp.gate_proj.weight.mul_(1e3)
    assert_same(chunked_logits(model, ids, [20, 1]).double(), oracle_logits(copy.deepcopy(model).double(), ids), 0.01)
    model.model.layers[2].self_attn.k_proj.weight[0, 0] = torch.nan
    assert chunked_logits(model, ids, [20, 1]).isnan().all()


def test_the_result_does_not_depend_on_the_threads(monkeypatch):
    model, ids = busy_model(), random_ids(2, 150)
    with on_threads(1):
        expected = chunked_logits(model, ids, [140, 1])
    counts, run_together = [], schedule.run_together
    monkeypatch.setattr(
        "strata.kernels.cpu.schedule.run_together", lambda *args: counts.append(args[2]) or run_together(*args)
    )
    with on_threads(3):
        assert_same(chunked_logits(model, ids, [140, 1]), expected, 1e-5)
        monkeypatch.setattr(schedule, "_openmp", lambda: None)  # a torch that was built without OpenMP
        assert_same(chunked_logits(model, ids, [140, 1]), expected, 1e-5)
    assert set(counts) == {3}


def test_a_dense_pass_is_the_same_to_the_bit_under_any_window():
    """The store keeps one dense score for all windows and sinks."""
    ids, changes = random_ids(1, 150), [{}, {"sink_tokens": 1}, {"local_window": 7}]
    first, *others = (busy_model(**change).set_head_modes(None)(ids).logits for change in changes)
    assert all(torch.equal(first, other) for other in others)


def test_two_threads_generate_at_once():
    model, prompts, start = busy_model(), [random_ids(2, 30, seed=seed) for seed in range(2)], threading.Barrier(2)

    def generate(ids):
        return torch.stack(
            model.generate(ids, max_new_tokens=60, output_logits=True, return_dict_in_generate=True).logits
        )

    def together(ids):
        torch.set_num_threads(2)
        start.wait()
        return generate(ids)

    with on_threads(2):
        expected = [generate(ids) for ids in prompts]
        with ThreadPoolExecutor(2) as pool, counting_passes() as passes:
            assert all(map(torch.equal, pool.map(together, prompts), expected))
    assert len(passes) == 120


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 7}, {"use_cache": False}]
)
def test_every_way_to_generate_gives_plain_torchs_text(options):
    model, ids = busy_model(position_embedding="rotary"), random_ids(1, 10).repeat(1, 3)
    with counting_passes() as passes:
        actual = model.generate(ids, max_new_tokens=25, **options)
    with model.using_plain_torch():
        assert passes
        assert torch.equal(actual, model.generate(ids, max_new_tokens=25, **options))


def test_both_paths_can_take_turns_on_one_cache():
    model, ids = busy_model(), random_ids(2, 60)
    cache, logits = model.new_cache(), []
    for end in range(10, 61, 10):
        model.model.uses_kernels = end % 20 == 0
        with torch.inference_mode(end == 30):
            logits.append(chunked_logits(model, ids[:, :end], [1, 8], cache=cache))
    assert_same(torch.cat(logits, dim=1), oracle_logits(model, ids), 1e-4)


def test_hidden_states_are_plain_torchs():
    model, (ids, mask) = busy_model(), left_pad([random_ids(20), random_ids(9, seed=1)])
    actual = model(ids, attention_mask=mask, output_hidden_states=True).hidden_states
    with model.using_plain_torch():
        expected = model(ids, attention_mask=mask, output_hidden_states=True).hidden_states
    assert_same(torch.stack(actual)[:, mask.bool()], torch.stack(expected)[:, mask.bool()], 1e-4)


class Doubled(nn.Linear):
    def forward(self, states):
        return 2 * super().forward(states)


CHANGES = {
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda module, args, output: 2 * output),
    "pre-hook": lambda layer: layer.self_attn.o_proj.register_forward_pre_hook(lambda module, args: 2 * args[0]),
    "subclass": lambda layer: setattr(layer.mlp.up_proj, "__class__", Doubled),
    "patched forward": lambda layer: setattr(layer.mlp.act_fn, "forward", torch.tanh),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.ReLU()),
    "eps": lambda layer: setattr(layer.input_layernorm, "eps", 0.5),
    "strides": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight.T.contiguous().T),
    "parametrization": lambda layer: nn.utils.parametrizations.weight_norm(layer.mlp.down_proj),
    "hook without a handle": lambda layer: layer.mlp._forward_hooks.update(
        {-1: lambda module, args, output: 2 * output}
    ),
    "wrapped": lambda layer: setattr(layer.mlp, "up_proj", nn.Sequential(layer.mlp.up_proj, nn.Tanh())),
    "dropout": lambda layer: setattr(layer.dropout.train(), "p", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_is_left_to_torch(change):
    model, ids = busy_model(), random_ids(1, 12)
    model(ids)
    CHANGES[change](model.model.layers[2])
    with counting_passes() as passes:
        actual = model(ids).logits
    assert not passes
    assert_same(actual, oracle_logits(model, ids), 1e-4)


@pytest.mark.parametrize("held_as", ["parameter", "buffer", "attribute"])
def test_a_bias_in_one_layer_alone_is_seen(held_as):
    model, ids = busy_model(), random_ids(1, 12)
    before, linear = model(ids).logits, model.model.layers[1].mlp.down_proj
    bias = torch.randn(linear.out_features)
    del linear.bias
    linear.bias = {"parameter": nn.Parameter, "buffer": nn.Buffer, "attribute": torch.clone}[held_as](bias)
    with counting_passes() as passes:
        actual = model(ids).logits
    assert passes
    assert not torch.allclose(actual, before, atol=1e-3)
    with model.using_plain_torch():
        assert_same(actual, model(ids).logits, 1e-4)


def test_new_weights_are_seen_at_once():
    model, ids = busy_model(), random_ids(1, 12)
    model(ids)
    model.load_state_dict(busy_model(seed=1).state_dict(), assign=True)
    assert_same(model(ids).logits, oracle_logits(model, ids), 1e-4)


def test_autograd_autocast_and_the_switches_keep_plain_torch(monkeypatch):
    model, ids = busy_model(), random_ids(1, 12)
    with counting_passes() as passes:
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        with torch.autocast("cpu"):
            assert model(ids).logits.dtype == torch.bfloat16
        with model.using_plain_torch():
            model(ids)
        copy.deepcopy(model).half()(ids)
        monkeypatch.setenv("STRATA_KERNELS", "0")
        model(ids)
        assert not passes
        monkeypatch.delenv("STRATA_KERNELS")
        model(ids)
        assert passes
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_bfloat16_scores_of_the_two_paths_are_stored_apart(monkeypatch):
    models = [busy_model(dtype) for dtype in DTYPES]
    before = [scorer_for(model).key for model in models]
    monkeypatch.setenv("STRATA_KERNELS", "0")
    assert [scorer_for(model).key == key for model, key in zip(models, before, strict=True)] == [True, False]


def test_decoding_leaks_nothing():
    model, token = busy_model(head_modes=ALL_LOCAL, position_embedding="rotary"), random_ids(1, 1)
    cache, held = model.new_cache(), []
    tracemalloc.start()
    try:
        for _ in range(3):
            for _ in range(100):
                model(token, cache=cache)
            gc.collect()
            sys._clear_type_cache()  # it holds on to the names that torch looks up, up to a limit
            held.append((tracemalloc.get_traced_memory()[0], cache.nbytes))
    finally:
        tracemalloc.stop()
    assert held[2][0] - held[1][0] < 100 * 32  # bytes: less than one small object a step
    assert held[2][1] == held[0][1]


@pytest.mark.parametrize("rows", [3, 2**13])
def test_working_memory_begins_a_cache_line_at_any_size(rows):
    memory = schedule.floats(rows * 1024 + 16).fill_(1).resize_(rows, 1024)
    assert (memory.data_ptr() % 64, memory.sum()) == (0, rows * 1024)
