"""The CPU kernels against plain torch, and the cases in which they must leave a step to it."""

import copy
import gc
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from strata import kernels_strata
from strata.eval.scoring import StrataScorer
from strata.kernels import decoder, interface, machine, schedule

from helpers.tiny import (
    ALL_LOCAL,
    assert_same,
    chunked_logits,
    left_pad,
    oracle_logits,
    random_ids,
    random_plan,
    tiny_model,
)

FORMS = [
    {"position_embedding": "rotary"},
    {"position_embedding": "rotary", "qk_norm": True, "qkv_bias": True},
    {"norm_type": "layer", "gated_mlp": False, "hidden_act": "gelu_new", "output_bias": True, "mlp_bias": True},
    {"norm_type": "layer", "qk_norm": True},
]
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    """Some processors leave long steps to torch, and their kernels must be tested all the same."""
    monkeypatch.delenv("STRATA_KERNELS", raising=False)
    monkeypatch.setattr(interface, "suits", lambda dtype, tokens: True)
    with torch.no_grad():
        yield


@contextmanager
def counting_passes():
    passes, run = [], decoder.Pass.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder.Pass, "run", lambda *args: passes.append(1) or run(*args))
        yield passes


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def busy_model(dtype=torch.float32, **settings):
    """Fresh biases are 0 and norm weights 1, which would hide a kernel that ignores them."""
    model = tiny_model(torch.float32, **settings)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.to(dtype)


def assert_follows_plain_torch(model, ids, sizes, mask):
    """Against float64 on the same weights. In bfloat16, the kernels must do about as well as torch does."""
    with counting_passes() as passes:
        actual = chunked_logits(model, ids, sizes, mask)[mask.bool()].double()
    assert passes
    exact = chunked_logits(copy.deepcopy(model).double(), ids, sizes, mask)[mask.bool()]
    if model.dtype == torch.float32:
        return assert_same(actual, exact, 2e-4)
    with model.using_plain_torch():
        plain = chunked_logits(model, ids, sizes, mask)[mask.bool()].double()
    assert (actual - exact).norm() <= 1.5 * (plain - exact).norm()


def assert_reads_a_cache_as_plain_torch(model, ids, mask):
    """Both paths go on from one cache for less than its exact window, so no code that they read can differ."""
    cache, sizes = model.new_cache(), [1, 1, 4, 1]
    model(ids[:, :-7], attention_mask=mask[:, :-7], cache=cache)
    with model.using_plain_torch():
        expected = chunked_logits(model, ids, sizes, mask, copy.deepcopy(cache))
    with counting_passes() as passes:
        actual = chunked_logits(model, ids, sizes, mask, cache)
    assert passes
    assert_same(actual[mask[:, -7:].bool()], expected[mask[:, -7:].bool()], 2e-4)


@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from(DTYPES),
    form=st.sampled_from(FORMS),
    head_dim=st.sampled_from([2, 5, 8, 13, 24, 37, 64, 80]),
    heads=st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 7])),
    widths=st.tuples(st.integers(7, 50), st.integers(1, 70)),
    window=st.sampled_from([1, 2, 7, 33, 140, 2**62]),
    sinks=st.sampled_from([0, 1, 4, 130]),
    sizes=st.lists(st.sampled_from([1, 1, 2, 5, 47, 150]), min_size=1, max_size=4).map(lambda sizes: [*sizes, 31]),
    batch=st.sampled_from([1, 2, 7]),
    padding=st.sampled_from([0, 0.3]),
    thread_count=st.integers(1, 3),
)
def test_layers_equal_plain_torch(
    seed, dtype, form, head_dim, heads, widths, window, sinks, sizes, batch, padding, thread_count
):
    kv_heads, group = heads
    model = busy_model(
        dtype,
        seed=seed,
        num_hidden_layers=2,
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * group,
        head_dim=head_dim + head_dim % 2 * ("position_embedding" in form),
        hidden_size=widths[0],
        intermediate_size=widths[1],
        head_modes=random_plan(2, kv_heads, seed),
        local_window=window,
        sink_tokens=sinks,
        initializer_range=0.1,
        **form,
    )
    ids = random_ids(batch, 200, seed=seed)
    mask = (torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) >= padding).long()
    with on_threads(thread_count):
        assert_follows_plain_torch(model, ids, sizes, mask)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_long_cache_is_read_in_chunks(dtype):
    modes = [["LOCAL", "GLOBAL", "LOCAL"]]
    settings = {"num_hidden_layers": 1, "head_modes": modes, "local_window": 1100, "head_dim": 40}
    model = busy_model(dtype, position_embedding="rotary", **settings)
    ids, mask = left_pad([random_ids(2052), random_ids(1030, seed=1), random_ids(3, seed=2)])
    assert_follows_plain_torch(model, ids, [2044, *[1] * 8], mask)


@given(
    dtype=st.sampled_from(DTYPES),
    tokens=st.sampled_from([1, 2, 3, 5, 6, 7, 50, 301]),
    inputs=st.sampled_from([1, 7, 64, 100, 1031, 2100]),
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
        "strata.kernels.schedule.run_together", lambda *args: counts.append(args[2]) or run_together(*args)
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


def test_kernels_of_another_interface_are_not_used(monkeypatch):
    monkeypatch.setattr(interface, "INTERFACE", interface.INTERFACE + 1)
    assert kernels_strata._import_kernels.__wrapped__() is None


def test_bfloat16_scores_of_the_two_paths_are_stored_apart(monkeypatch):
    models = [busy_model(dtype) for dtype in DTYPES]
    before = [StrataScorer(model).key for model in models]
    monkeypatch.setenv("STRATA_KERNELS", "0")
    assert [StrataScorer(model).key == key for model, key in zip(models, before, strict=True)] == [True, False]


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


# Runs in a new process. With "wide" it takes AVX-512's tile shapes, which LLVM then splits to fit this processor,
# and the order of reading and the search of codes that this processor does not take.
_ELSEWHERE = """
import sys, torch
from strata.kernels import machine
if sys.argv[1] == "wide":
    machine.LANES, machine.ROWS, machine.FEATURES = 16, 8, machine.FEATURES | {"wide"}
    machine.IS_AMD = machine.READS_IN_ORDER = not machine.READS_IN_ORDER
from strata.kernels import compiling, interface
interface.suits = lambda dtype, tokens: True
from test_kernels import *
with torch.no_grad(), on_threads(2):
    model = busy_model(position_embedding="rotary", head_dim=86, hidden_size=41, local_window=50)
    ids, mask = left_pad([random_ids(180), random_ids(77, seed=1)])
    assert_follows_plain_torch(model, ids, [150, 1, 1, 2, 9], mask)
    for bits in [(3, 4), (4, 8), (8, 3)] * (sys.argv[2] == "lossy"):
        assert_reads_a_cache_as_plain_torch(model.set_compression(*bits, 9, 0.01), ids, mask)
    for group in [1, 2, 3, 4, 7] * (sys.argv[1] == "wide"):
        model = busy_model(head_dim=64, num_attention_heads=2 * group, num_key_value_heads=2, head_modes=None)
        assert_follows_plain_torch(model, ids[:1], [170, 1, 1, 2, 3], mask[:1])
    if sys.argv[1] == "wide":
        assert_reads_a_cache_as_plain_torch(model.set_compression(8, 8, 9), ids, mask)
print(machine.LANES, sum(not kernel.cache_hits for kernel in compiling._compiled.values()))
"""


def run_elsewhere(tiles, cache, lossy=False, **environment):
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache), "PYTHONPATH": paths} | environment
    command = [sys.executable, "-c", _ELSEWHERE, tiles, "lossy" if lossy else "exact"]
    return list(map(int, subprocess.check_output(command, cwd=Path(__file__).parent, env=environment).split()))


def test_the_tiles_of_other_processors_give_the_same(tmp_path):
    assert run_elsewhere("wide", tmp_path)[0] == 16
    assert run_elsewhere("own", tmp_path, lossy=True, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")[0] == 4
    if "avx512f" in machine.FEATURES:  # then no other test runs AVX2's way to look up a code
        avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
        assert run_elsewhere("own", tmp_path, lossy=True, **avx2)[0] == 8


def test_compiled_code_is_kept_and_a_damaged_copy_is_passed_over(tmp_path):
    lanes, compiled = run_elsewhere("own", tmp_path)
    assert (lanes, compiled > 0) == (machine.LANES, True)
    next(tmp_path.rglob("*_rotate*.nbc")).write_bytes(b"cut short")
    assert run_elsewhere("own", tmp_path) == [lanes, 1]
