"""The CPU kernels with a quantized cache and sparse V, against plain torch."""

import copy

import pytest
import torch

from helpers.kernels import (
    BITS,
    DTYPES,
    assert_follows_plain_torch,
    assert_random_compression_follows_plain_torch,
    assert_reads_a_cache_as_plain_torch,
    busy_model,
    counting_passes,
    on_any_processor,  # noqa: F401
    on_threads,
)
from helpers.quantization import with_calibration, with_centers
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids

CODES = [with_centers, with_calibration]
ONE_LAYER = {"num_hidden_layers": 1, "head_modes": [["LOCAL", "GLOBAL", "LOCAL"]], "position_embedding": "rotary"}


def test_layers_and_counts_equal_plain_torch():
    assert_random_compression_follows_plain_torch(examples=12)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize(("bits", "tau"), [*zip(BITS, [0, 0.3, 0, 0.3, 0, 0], strict=True), ((None, None), 0.3)])
def test_a_long_cache_is_read_in_chunks_under_the_final_peak(bits, tau, code):
    model = code(busy_model(local_window=1100, head_dim=80, **ONE_LAYER).set_compression(*bits, 9, tau))
    assert_reads_a_cache_as_plain_torch(model, *left_pad([random_ids(2200), random_ids(1040), random_ids(3)]))


@pytest.mark.parametrize("tau", [0, 0.3])
def test_in_a_large_batch_a_task_takes_several_chunks(tau):
    """Of a head without bits, and of two with."""
    model = with_calibration(busy_model(local_window=1100, head_dim=64, **ONE_LAYER))
    model.set_compression(exact_window=9, sparse_v_threshold=tau, head_bits=[[[3, 2], None, [5, 4]]])
    ids, cache = random_ids(1, 2201), model.new_cache()
    model(ids[:, :-1], cache=cache)
    alone = model(ids[:, -1:], cache=copy.deepcopy(cache)).logits
    cache.batch_repeat_interleave(6)
    with on_threads(1):
        assert_same(model(ids[:, -1:].repeat(6, 1), cache=cache).logits, alone.expand(6, -1, -1), 1e-5)


@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("sizes", [[150, 1, 1], [1], [3, 140]])
def test_heads_with_one_window_and_other_bits_or_none_are_each_read_in_their_own(code, sizes):
    modes, windows = [["GLOBAL"] * 3 + ["LOCAL"] * 5], [[None] * 3 + [200, 200, 200, 200, 30]]
    bits = [[(5, 4), None, (2, 8), (6, 3), None, (4, 4), (6, 3), (3, 3)]]
    settings = {"num_key_value_heads": 8, "num_attention_heads": 16, "head_modes": modes, "head_windows": windows}
    model = code(busy_model(head_dim=24, **ONE_LAYER | settings).set_compression(exact_window=160, head_bits=bits))
    ids, mask = left_pad([random_ids(500), random_ids(250, seed=1)])
    assert_reads_a_cache_as_plain_torch(model, ids, mask, sizes, 152)


@pytest.mark.parametrize("head_dim", [64, 80, 128])
@pytest.mark.parametrize("packed", [1, 3, 4, 5, 300])
def test_every_code_of_8_bits_is_read_as_its_level(head_dim, packed):
    """Real vectors hardly ever reach the outer levels."""
    model = busy_model(local_window=400, sink_tokens=0, head_dim=head_dim, **ONE_LAYER).set_compression(8, 8, 1)
    ids, cache = random_ids(1, packed + 1), model.new_cache()
    model(ids[:, :-1], cache=cache)
    for is_local in (False, True):
        for rows in cache.layers[0].stores[is_local][1].states:
            rows[..., :-2].random_(256, generator=torch.Generator().manual_seed(packed))
    with model.using_plain_torch():
        expected = model(ids[:, -1:], cache=copy.deepcopy(cache)).logits
    with counting_passes() as passes:
        assert_same(model(ids[:, -1:], cache=cache).logits, expected, 2e-4)
    assert passes


@pytest.mark.parametrize(("bits", "code"), list(zip(BITS, CODES * 3, strict=True)))
def test_bfloat16_does_as_well_as_torchs(bits, code):
    model = code(busy_model(torch.bfloat16, local_window=50, head_dim=72, **ONE_LAYER))
    ids, mask = left_pad([random_ids(150), random_ids(90, seed=1)])
    assert_follows_plain_torch(model.set_compression(*bits, 5, 0.01), ids, [70, 1, 1, 1, 9], mask)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bits", BITS)
def test_both_paths_pack_the_same_bytes_even_for_zero_and_huge_vectors(dtype, bits):
    model = busy_model(dtype, local_window=80, head_dim=38, **ONE_LAYER).set_compression(*bits, 40)
    model(random_ids(2, 42), cache=(cache := model.new_cache()))
    for is_local in (False, True):
        for states in cache.layers[0].stores[is_local][0].states:
            states[:, :, 5], states[:, :, 6], states[:, :, 7, 3] = 0, states[:, :, 6] * 1e-30, 1e25
    caches = [cache, copy.deepcopy(cache)]
    for model.model.uses_kernels, filled in zip((True, False), caches, strict=True):
        assert chunked_logits(model, random_ids(2, 62), [1, 6], cache=filled).isfinite().all()
    for is_local in (False, True):
        ours, torchs = ([rows[:, :, :20] for rows in filled.layers[0].stores[is_local][1].states] for filled in caches)
        assert all(map(torch.equal, ours, torchs))


@pytest.mark.parametrize(("bits", "head_dim"), [(None, 10), (None, 80), (3, 10), (3, 80), (3, 64)])
def test_a_skipped_row_is_not_read(bits, head_dim):
    """A NaN would spread from any row that is read, whatever its weight."""
    settings = ONE_LAYER | {"head_modes": None, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = busy_model(head_dim=head_dim, sink_tokens=0, **settings).set_compression(bits, bits, 1, 0.1)
    model = with_calibration(model) if head_dim == 64 else model  # for the integer dot products
    model(random_ids(1, 40), cache=(cache := model.new_cache()))
    with model.counting_sparse_v() as tally:
        expected, unread = model(random_ids(1, 1), cache=copy.deepcopy(cache)).logits, 0
    for slot in range(41):
        poisoned = copy.deepcopy(cache)
        exact, *packed = poisoned.layers[0].stores[False]
        if slot == 40:  # the new token
            with pytest.MonkeyPatch.context() as patch:
                weight = model.model.layers[0].self_attn.v_proj.weight
                patch.setattr(weight, "data", torch.full_like(weight, torch.nan))
                logits = model(random_ids(1, 1), cache=poisoned).logits
        else:
            if packed and slot < 39:
                packed[0].states[1][0, 0, slot] = 255
            else:
                exact.states[1][0, 0, 0 if packed else slot] = torch.nan
            logits = model(random_ids(1, 1), cache=poisoned).logits
        assert torch.equal(logits, expected) or logits.isnan().all()
        unread += torch.equal(logits, expected)
    assert 0 < unread == tally.skipped_rows < tally.rows == 41


def test_the_largest_weight_is_kept_at_any_threshold():
    model, ids = busy_model(**ONE_LAYER).set_compression(sparse_v_threshold=1 - 1e-9), random_ids(1, 30)
    assert_same(chunked_logits(model, ids, [20, 1]).double(), copy.deepcopy(model).double()(ids).logits, 1e-4)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"use_cache": False}])
@pytest.mark.parametrize(("bits", "code"), [(None, with_centers), (4, with_centers), (5, with_calibration)])
def test_every_way_to_generate_gives_plain_torchs_text(options, bits, code):
    model = code(busy_model(position_embedding="rotary").set_compression(bits, bits, 3, 0.05))
    ids = random_ids(1, 10).repeat(1, 3)
    with counting_passes() as passes:
        actual = model.generate(ids, max_new_tokens=25, **options)
    with model.using_plain_torch():
        assert passes
        assert torch.equal(actual, model.generate(ids, max_new_tokens=25, **options))
