"""Models for the CPU kernels, and the comparisons with plain torch that the fast and the slow tests share."""

import copy
import random
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import seed as with_seed
from hypothesis import strategies as st
from torch.nn import functional as F

from strata.kernels import cpu_backend
from strata.kernels.cpu import attention, decoder, integer_linear, interface, readiness, schedule
from strata.plan_strata import is_visible
from strata.quantization_strata import CalibratedCodec, Codec

from helpers.quantization import random_bits, with_calibration, with_centers
from helpers.tiny import (
    assert_same,
    chunked_logits,
    random_ids,
    random_plan,
    tiny_model,
)

_CODECS = cache(Codec)
FORMS = [
    {"position_embedding": "rotary"},
    {"position_embedding": "rotary", "qk_norm": True, "qkv_bias": True},
    {"norm_type": "layer", "gated_mlp": False, "hidden_act": "gelu_new", "output_bias": True, "mlp_bias": True},
    {"norm_type": "layer", "qk_norm": True},
]
BITS = [(3, 3), (4, 2), (5, 8), (2, 6), (8, 4), (6, 5)]
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture(autouse=True)  # in each file that imports it
def on_any_processor(monkeypatch):
    """Some processors leave long steps to torch, and their kernels must be tested all the same."""
    monkeypatch.delenv("STRATA_KERNELS", raising=False)
    monkeypatch.setattr(readiness, "is_faster", lambda *step: True)
    with torch.no_grad():
        yield


@contextmanager
def counting_passes(kind=decoder.Pass):
    passes, run = [], kind.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "run", lambda *args: passes.append(1) or run(*args))
        yield passes


def counting_attention():
    return counting_passes(attention.AttentionPass)


@contextmanager
def counting_products():
    """Linear layers of any size go to the kernels, on any processor."""
    calls, linear = [], interface.linear
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_backend, "_WORTH_A_MODE", 0)
        patch.setattr(interface, "is_faster_than_torch", lambda dtype, weights, tokens: True)
        patch.setattr(interface, "linear", lambda *args: calls.append(args[1]) or linear(*args))
        yield calls


@contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@torch.no_grad()
def busy_model(dtype=torch.float32, **overrides):
    """Fresh biases are 0 and norm weights 1, which would hide a kernel that ignores them."""
    model = tiny_model(torch.float32, **overrides)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.to(dtype)


def assert_follows_plain_torch(model, ids, sizes, mask, counting=counting_passes):
    """Against float64 on the same weights. In bfloat16, the kernels must do about as well as torch does."""
    with counting() as passes:
        actual = chunked_logits(model, ids, sizes, mask)[mask.bool()].double()
    assert passes
    exact = chunked_logits(copy.deepcopy(model).double(), ids, sizes, mask)[mask.bool()]
    if model.dtype == torch.float32:
        return assert_same(actual, exact, 2e-4)
    with model.using_plain_torch():
        plain = chunked_logits(model, ids, sizes, mask)[mask.bool()].double()
    assert (actual - exact).norm() <= 1.5 * (plain - exact).norm()


def assert_reads_a_cache_as_plain_torch(model, ids, mask, sizes=(1, 1, 4, 1), last=7, counting=counting_passes):
    """Both paths go on from one cache for less than its exact window, so no code that they read can differ."""
    cache = model.new_cache()
    model(ids[:, :-last], attention_mask=mask[:, :-last], cache=cache)
    with model.using_plain_torch():
        expected = chunked_logits(model, ids, sizes, mask, copy.deepcopy(cache))
    with counting() as passes:
        actual = chunked_logits(model, ids, sizes, mask, cache)
    assert passes
    assert_same(actual[mask[:, -last:].bool()], expected[mask[:, -last:].bool()], 2e-4)


def random_windows(kv_heads, seed):
    """For two layers. A third of the seeds give every head `local_window`."""
    rng = random.Random(seed)
    return [rng.choices([None, 1, 3, 7, 41, 135, 2**62], k=kv_heads) for _ in range(2)] if seed % 3 else None


def _check_layers(seed, dtype, form, head_dim, heads, widths, window, sinks, sizes, batch, padding, thread_count):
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
        head_windows=random_windows(kv_heads, seed),
        local_window=window,
        sink_tokens=sinks,
        initializer_range=0.1,
        **form,
    )
    ids = random_ids(batch, 200, seed=seed)
    mask = (torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) >= padding).long()
    with on_threads(thread_count):
        assert_follows_plain_torch(model, ids, sizes, mask)


def assert_random_layers_follow_plain_torch(examples):
    cases = given(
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
    settings(max_examples=examples)(cases(_check_layers))()


def _check_compression(
    seed, is_calibrated, bits, exact, tau, head_dim, heads, window, sinks, sizes, padding, thread_count
):
    """Rounding can flip a code or a skip. So most logits must be equal, and all far nearer than the loss itself."""
    model = busy_model(
        seed=seed,
        num_hidden_layers=2,
        num_key_value_heads=heads[0],
        num_attention_heads=heads[0] * heads[1],
        head_dim=head_dim,
        head_modes=random_plan(2, heads[0], seed),
        head_windows=random_windows(heads[0], seed),
        local_window=window,
        sink_tokens=sinks,
    )
    ids = random_ids(2, 200, seed=seed)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) >= padding
    uncompressed = model(ids, attention_mask=mask).logits[mask]
    head_bits = random_bits(model.config, seed) if seed % 2 else None
    (with_calibration if is_calibrated else with_centers)(model.set_compression(*bits, exact, tau, head_bits))
    with on_threads(thread_count), counting_passes() as passes, model.counting_sparse_v() as tally:
        actual = chunked_logits(model, ids, sizes, mask.long())[mask]
    with model.using_plain_torch(), model.counting_sparse_v() as expected_tally:
        expected = model(ids, attention_mask=mask).logits[mask]
    assert passes
    assert (actual - expected).abs().median() < 1e-4
    assert (actual - expected).norm() < 0.1 * (uncompressed - expected).norm() + 1e-3
    assert (tally.rows, tally.queries) == (expected_tally.rows, expected_tally.queries)
    assert vars(tally) == pytest.approx(vars(expected_tally), rel=5e-3, abs=1e-6)


def assert_random_compression_follows_plain_torch(examples):
    cases = given(
        seed=st.integers(0, 999),
        is_calibrated=st.booleans(),
        bits=st.sampled_from([*BITS, (None, None)]),
        exact=st.sampled_from([1, 4, 40, 2**62]),
        tau=st.sampled_from([0, 0, 1e-300, 0.2, 0.6]),
        head_dim=st.sampled_from([3, 8, 13, 37, 64, 80]),
        heads=st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 3, 4, 7])),
        window=st.sampled_from([2, 7, 45, 150, 2**62]),
        sinks=st.sampled_from([0, 1, 4, 130]),
        sizes=st.lists(st.sampled_from([1, 1, 2, 5, 47, 150]), min_size=1, max_size=4).map(lambda sizes: [*sizes, 31]),
        padding=st.sampled_from([0, 0.3]),
        thread_count=st.integers(1, 3),
    )
    settings(max_examples=examples)(cases(_check_compression))()


def _check_integer_products(bits, head_dim, group, tokens, window, tau, size, thread_count, dtype):
    """One layer's attention on random codes, so that the outer levels occur too. `size` is that of the values."""
    torch.manual_seed(tokens)
    cpu, heads, frequencies = torch.device("cpu"), 2, 0.7 ** torch.arange(head_dim // 2).repeat(2)
    slots, exact = min(tokens, window or tokens), list(torch.zeros(2, 1, heads, 1, head_dim, dtype=dtype))
    rows, decoded, codecs = [], [], []
    new = [scale * torch.randn(1, heads, 1, head_dim, dtype=dtype) for scale in (1, size)]
    numbers = torch.arange(slots) + (tokens - 1 - torch.arange(slots)) // slots * slots
    for width, turns, scale, store in zip(bits, (frequencies, 0 * frequencies), (1, size), exact, strict=True):
        basis, means = torch.linalg.qr(torch.randn(heads, head_dim, head_dim))[0], torch.randn(heads, 2, head_dim)
        code = CalibratedCodec(_CODECS(width, head_dim, cpu, torch.float32, True), basis, turns, scale * means, 0)
        rows.append(code.encode(scale * torch.randn(1, heads, slots, head_dim), numbers[None]))
        rows[-1][..., :-2].random_(256)
        store.copy_(scale * torch.randn_like(store))  # the token that this step quantizes
        codecs.append((code, interface.Calibrated(code.basis, code.inverse, code.means, code.turns)))
    kernel_codecs = [interface.Codec(code.codec.levels, calibrated) for code, calibrated in codecs]
    layer = interface.Layer((), [0] * heads, [interface.Heads(window and window + 1, exact, rows, 1, kernel_codecs)])
    query = torch.randn(1, heads * group, 1, head_dim, dtype=dtype)
    sparse = interface.Sparse(tau, False) if tau else None
    with on_threads(thread_count):
        run = interface.AttentionPass(query, heads, 0, None, False, [tokens], [tokens + 1], True, True, True, sparse)
        actual = run.run(query, *new, None, interface.tabulate([layer]))
    for (code, _), packed, latest in zip(codecs, rows, new, strict=True):
        decoded.append(torch.cat([code.decode(packed, numbers[None]), latest], dim=2).double())
    weights = (query.double().view(1, heads, group, -1) @ decoded[0].mT / head_dim**0.5).softmax(-1)
    expected = weights * (weights >= tau * weights.amax(-1, keepdim=True)) @ decoded[1]
    found, rounding = actual.double().view(expected.shape), 0 if dtype == torch.float32 else 2**-8
    torch.testing.assert_close(found / size, expected / size, atol=2e-5 + rounding / 16, rtol=rounding)


def assert_integer_products_are_exact(examples):
    cases = given(
        bits=st.just((8, 8)) | st.sampled_from(BITS),
        head_dim=st.just(64),
        group=st.sampled_from([1, 2, 3, 4, 7]),
        tokens=st.sampled_from([1, 15, 16, 130, 1100, 2300]),
        window=st.sampled_from([None, 37, 1030]),
        tau=st.sampled_from([0, 0, 0.05]),
        size=st.sampled_from([1, 1e-12, 1e12]),
        thread_count=st.integers(1, 2),
        dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    )
    with_seed(0)(settings(max_examples=examples, deadline=None, database=None)(cases(_check_integer_products)))()
    for bits in BITS:
        _check_integer_products(bits, 64, 3, 200, None, 0, 1, 1, torch.float32)
    _check_integer_products((5, 5), 128, 4, 300, 170, 0, 1, 2, torch.float32)
    _check_integer_products((2, 2), 96, 4, 129, None, 0, 1, 2, torch.bfloat16)  # keys in words of fewer codes


def integer_products(inputs, weight, is_transposed=False):
    """`inputs @ weight.T` in 16-bit integers, before any rounding to bfloat16."""
    out, stored = torch.empty(len(inputs), len(weight)), weight.T.contiguous() if is_transposed else weight
    stages = integer_linear.integer_stages(inputs, out, is_transposed=is_transposed)
    schedule.run_stages(stages, [(stored.data_ptr(), 0)], torch.bfloat16)
    return out


def _check_pairs(tokens, depth, rows, is_transposed, head_dim, group, window, sinks, thread_count):
    """bfloat16's own rounding is 1.7e-3. The error must also show that integers ran."""
    torch.manual_seed(tokens)
    inputs, weight = torch.randn(tokens, depth) * torch.rand(tokens, 1), torch.randn(rows, depth).bfloat16()
    query, *states = (1.5 * torch.randn(1, heads, tokens, head_dim).bfloat16() for heads in (2 * group, 2, 2))
    with on_threads(thread_count):
        products = integer_products(inputs, weight, is_transposed)
        run = interface.AttentionPass(query, 2, sinks, None, False, [0], [tokens], False, False, False, None)
        run.run(
            query,
            *states,
            None,
            interface.tabulate([interface.Layer((), [0, 0], [interface.Heads(window, ())])]),
        )
    seen = is_visible(torch.arange(tokens)[:, None], torch.arange(tokens), window, sinks)
    attended = F.scaled_dot_product_attention(*(tensor.double() for tensor in (query, *states)), seen, enable_gqa=True)
    for actual, expected in (products, inputs.double() @ weight.double().T), (run._out, attended):
        assert 1e-5 < (actual - expected).norm() / expected.norm() < 5e-4


def assert_pairs_are_close(examples):
    cases = given(
        tokens=st.sampled_from([33, 36, 131, 400]),
        depth=st.sampled_from([32, 96, 1024, 1120]),
        rows=st.sampled_from([64, 192, 1600]),
        is_transposed=st.booleans(),
        head_dim=st.sampled_from([32, 64, 96]),
        group=st.sampled_from([1, 3, 7]),
        window=st.sampled_from([None, 2, 37, 140]),
        sinks=st.sampled_from([0, 1, 4, 130]),
        thread_count=st.integers(1, 3),
    )
    settings(max_examples=examples, deadline=None, derandomize=True, database=None)(cases(_check_pairs))()
    _check_pairs(2100, 64, 64, False, 32, 1, 9, 4, 2)


# What can befall a kernel's files in Numba's cache: the suffix of the file, and the change.
DAMAGES = {
    "zeroed block": (".nbc", lambda content: content[:1024] + bytes(4096) + content[5120:]),
    "emptied code": (".nbc", lambda content: b""),
    "truncated code": (".nbc", lambda content: content[: len(content) // 2]),
    "emptied index": (".nbi", lambda content: b""),
    "truncated index": (".nbi", lambda content: content[:-40]),
    "emptied checksum": (".sha256", lambda content: b""),
}


def damage(cache, kernel, name):
    suffix, change = DAMAGES[name]
    (path,) = cache.rglob(f"*{kernel}_float32_*{suffix}")
    path.write_bytes(change(path.read_bytes()))
