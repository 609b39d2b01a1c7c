"""The low-bit cache and sparse V on plain torch. In float64, since rounding can flip a code."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter

from strata import StrataConfig, StrataError, StrataForCausalLM, attention_strata
from strata.eval.kv_size import kv_size
from strata.quantization_strata import Codec
from strata.step_strata import Tally

from helpers.quantization import compressed_logits, with_centers, write_centers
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

LOSSY = {"key_bits": 4, "value_bits": 3, "exact_window": 3, "sparse_v_threshold": 0.05}
SETTINGS = {
    "seed": st.integers(0, 999),
    "bits": st.sampled_from([(3, 3), (4, 8), (8, 4), (None, None)]),
    "exact": st.sampled_from([1, 2, 5, 12]),
    "tau": st.sampled_from([0, 0, 0.1]),
    "window": st.sampled_from([1, 3, 6, 14]),
    "sinks": st.integers(0, 3),
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def drawn_model(seed, bits, exact, tau, window, sinks, **settings):
    model = tiny_model(
        num_hidden_layers=2, head_modes=random_plan(2, 3, seed), local_window=window, sink_tokens=sinks, **settings
    )
    return with_centers(model.set_compression(*bits, exact, tau if bits[0] else 0.2))


@given(
    **SETTINGS,
    sizes=st.lists(st.sampled_from([1, 1, 2, 3, 7, 30]), min_size=1, max_size=4),
    padding=st.sampled_from([0, 0.3]),
    head_dim=st.sampled_from([6, 8]),
    position=st.sampled_from(["learned", "rotary"]),
    fixed=st.booleans(),
)
def test_every_path_equals_the_oracle(sizes, padding, head_dim, position, fixed, **drawn):
    model, ids = drawn_model(**drawn, head_dim=head_dim, position_embedding=position), random_ids(2, 30)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(drawn["seed"])) >= padding
    whole = model(ids, attention_mask=mask, use_cache=False).logits
    chunked = chunked_logits(model, ids, sizes, mask.long(), model.new_cache(30, static=True) if fixed else None)
    for row, real in enumerate(mask):
        expected = compressed_logits(model, ids[row, real])
        assert_same(whole[row, real], expected)
        assert_same(chunked[row, real], expected)


@pytest.mark.parametrize("sizes", [[400], [3, 150, 1, 200]])
def test_blocks_and_pieces_equal_the_oracle_and_the_cache_is_never_expanded_whole(sizes, monkeypatch):
    model, expanded, decode = with_centers(tiny_model(local_window=70, **LOSSY)), [], Codec.decode
    monkeypatch.setattr(attention_strata, "PIECE", 48)
    monkeypatch.setattr(Codec, "decode", lambda codec, rows: expanded.append(rows.shape[2]) or decode(codec, rows))
    ids, mask = left_pad([random_ids(400), random_ids(260, seed=1)])
    for row, real, logits in zip(ids, mask.bool(), chunked_logits(model, ids, sizes, mask), strict=True):
        assert_same(logits[real], compressed_logits(model, row[real]))
    assert max(expanded) == 48


def test_the_first_packed_token_is_the_one_that_leaves_the_exact_window():
    model, ids = tiny_model(head_modes=None, key_bits=3, exact_window=5), random_ids(1, 12)
    moved = (model(ids).logits - oracle_logits(model, ids)).abs().amax(-1)[0] > 1e-9
    assert moved.tolist() == [False] * 7 + [True] * 5  # five exact tokens, and two sinks


def test_more_bits_lose_less():
    model, ids = tiny_model(), random_ids(2, 60)
    exact = model(ids).logits
    errors = [(model.set_compression(bits, bits, 2)(ids).logits - exact).norm() / exact.norm() for bits in (3, 4, 8)]
    assert errors[0] > 1.5 * errors[1] > 12 * errors[2] > 0


def test_centers_take_out_a_large_key_bias():
    model, ids = tiny_model(qkv_bias=True), random_ids(2, 60)
    biases = torch.stack([layer.self_attn.k_proj.bias.normal_(0, 30) for layer in model.model.layers])
    exact, plain = model(ids).logits, model.set_compression(4, 8, 2)(ids).logits
    model.config.key_centers = write_centers(biases)
    assert (model(ids).logits - exact).norm() < 0.2 * (plain - exact).norm()


@given(**SETTINGS, sizes=st.lists(st.sampled_from([1, 4, 30]), min_size=1, max_size=3))
def test_the_counts_are_the_oracles(sizes, **drawn):
    model, rows, expected = drawn_model(**drawn | {"tau": 0.3}), [random_ids(20), random_ids(11, seed=1)], Tally()
    ids, mask = left_pad(rows)
    with model.counting_sparse_v() as tally:
        chunked_logits(model, ids, sizes, mask)
    for row in rows:
        compressed_logits(model, row, expected)
    assert vars(tally) == pytest.approx(vars(expected))
    assert model.model.tally is None


@given(**SETTINGS, rounds=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 3), st.integers(0, 9)), max_size=6))
def test_drafts_are_taken_back_whole(rounds, **drawn):
    model, (ids, mask) = drawn_model(**drawn), left_pad([random_ids(60), random_ids(57, seed=1)])
    cache, seen = model.new_cache(), 5
    model(ids[:, :seen], attention_mask=mask[:, :seen], cache=cache)
    cache.activate_past_recording()
    for drafts, size, kept in rounds:
        end, kept = seen + drafts, min(kept, drafts)
        drafted = torch.cat([ids[:, : seen + kept], random_ids(2, drafts - kept, seed=seen)], dim=1)
        chunked_logits(model, drafted, [size], mask[:, :end], cache)
        cache.crop(kept - drafts)
        seen += kept
    logits = chunked_logits(model, ids[:, : seen + 3], [1], mask, cache)
    for row, real, actual in zip(ids[:, : seen + 3], mask[:, : seen + 3].bool(), logits, strict=True):
        assert_same(actual, compressed_logits(model, row[real])[-3:])


def test_a_packed_token_cannot_be_taken_back_unless_it_was_recorded():
    model = tiny_model(head_modes=None, **LOSSY)
    cache = model.new_cache()
    model(random_ids(1, 5), cache=cache)
    cache.crop(-1)
    model(random_ids(1, 2), cache=cache)
    with pytest.raises(StrataError, match="quantized the tokens before their window"):
        cache.crop(-1)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 7}])
def test_every_way_to_generate_gives_the_text_of_full_passes(options):
    model, ids = with_centers(tiny_model(position_embedding="rotary", **LOSSY)), random_ids(1, 6).repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=15, use_cache=False, num_beams=options.get("num_beams", 1))
    assert torch.equal(model.generate(ids, max_new_tokens=15, **options), expected)


@pytest.mark.parametrize("prompt", [2, 9])
def test_a_fixed_step_compiles_once_and_whole(prompt):
    torch.compiler.reset()
    model = tiny_model(num_hidden_layers=1, head_modes=[["LOCAL", "GLOBAL", "LOCAL"]], **LOSSY)
    ids, counter, cache = random_ids(1, 20), CompileCounter(), model.new_cache(20, static=True)
    step = torch.compile(model.forward, backend=counter, fullgraph=True)
    model(ids[:, :prompt], cache=cache)
    logits = torch.cat([step(token.clone(), cache=cache).logits for token in ids[:, prompt:].split(1, dim=1)], dim=1)
    assert_same(logits[0], compressed_logits(model, ids[0])[prompt:])
    assert counter.frame_count == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_bytes_are_really_freed(dtype):
    model = tiny_model(dtype, head_dim=64, local_window=100, key_bits=4, value_bits=3, exact_window=20)
    cache = model.new_cache()
    assert chunked_logits(model, random_ids(1, 1024), [1000, 1], cache=cache).isfinite().all()
    # Six heads of each kind, with 22 exact tokens. A packed key has 32 + 2 bytes, and a value 24 + 2.
    expected = 12 * 22 * 128 * dtype.itemsize + 6 * (1002 + 80) * (34 + 26)
    kv = kv_size(model.config, model.config.plan, 1024, dtype)
    assert cache.nbytes == kv.needed_bytes == kv.allocated_bytes == expected
    assert (kv.ratio, kv.ratio_16bit) == (expected / (12 * 1024 * 128 * dtype.itemsize), expected / (12 * 1024 * 256))


def test_a_local_head_never_holds_more_slots_than_its_window():
    for exact in (2, 6, 50):
        model = tiny_model(head_modes=ALL_LOCAL, key_bits=4, exact_window=exact)
        chunked_logits(model, random_ids(1, 40), [30, 1], cache=(cache := model.new_cache()))
        assert sum(store.slots for store in cache.layers[0].stores[-1]) == 6 + 2


def test_gradients_pass_through_the_exact_tokens():
    model, ids = tiny_model(**LOSSY), random_ids(2, 20)
    with torch.inference_mode():
        model(ids)
    with torch.enable_grad():
        model(ids, labels=ids).loss.backward()
    assert all(parameter.grad.any() and parameter.grad.isfinite().all() for parameter in model.parameters())


def test_the_settings_are_off_by_default_and_travel_with_a_checkpoint(tmp_path):
    assert StrataConfig().plan.quantizer is None
    assert not StrataConfig().plan.is_compressed
    model, ids = with_centers(tiny_model(**LOSSY)), random_ids(1, 20)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()).items() >= LOSSY.items()
    assert_same(StrataForCausalLM.from_pretrained(tmp_path)(ids).logits[0], compressed_logits(model, ids[0]))
    off = StrataForCausalLM.from_pretrained(tmp_path, key_bits=None, value_bits=None, sparse_v_threshold=0)
    assert_same(off(ids).logits, oracle_logits(model, ids))
    with model.using_compression():
        assert_same(model(ids).logits, oracle_logits(model, ids))
    assert model.config.to_dict().items() >= LOSSY.items()


@pytest.mark.parametrize(
    ("given", "expected"),
    [({"value_bits": 3}, (8, 3, 128)), ({"key_bits": 4}, (4, 4, 128)), ({"key_bits": 8, "local_window": 9}, (8, 8, 9))],
)
def test_what_is_left_out_has_a_default(given, expected):
    plan = StrataConfig(**given).plan
    assert (*plan.heads[0][0].bits, plan.exact_window) == expected


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *((name, bits, "must be 2, 3, 4, 5, 6") for name in ("key_bits", "value_bits") for bits in (0, 1, 7, 16, -4)),
        *(("exact_window", window, "at least 1") for window in (0, -1)),
        *(("sparse_v_threshold", tau, "below 1") for tau in (-1e-6, 1, 2.0, float("nan"), float("inf"))),
        ("key_centers", "not base64!", "must be base64"),
        ("key_centers", write_centers(torch.zeros(5)), "another model"),
        ("key_centers", write_centers(torch.full((4, 3, 8), torch.inf)), "not finite"),
    ],
)
def test_a_bad_setting_is_refused_whenever_it_is_made(name, value, message):
    with pytest.raises(StrataError, match=f"{name} .*{message}"):
        tiny_model(**{name: value})
    model = tiny_model(key_bits=4)
    setattr(model.config, name, value)
    with pytest.raises(StrataError, match=f"{name} .*{message}"):
        model(random_ids(1, 4))


def test_a_cache_belongs_to_its_widths_and_takes_any_threshold():
    model, ids = tiny_model(**LOSSY), random_ids(1, 12)
    model(ids, cache=(cache := model.new_cache()))
    model.set_compression(4, 3, 3)(ids, cache=copy.deepcopy(cache))
    with pytest.raises(StrataError, match="other low-bit settings"):
        model.set_compression(4, 4, 3)(ids, cache=cache)
