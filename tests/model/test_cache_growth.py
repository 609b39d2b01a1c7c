"""At every length a cache allocates what its tokens need, and no more than the stock cache does."""

import pytest
import torch

from strata.generation_strata import CACHE_KEY

from helpers.hosted import hosted_model, stock_of
from helpers.kernels import busy_model, counting_attention, counting_passes, on_any_processor  # noqa: F401
from helpers.plans import planned_bytes
from helpers.tiny import assert_same, chunked_logits, random_ids, tiny_model

SPARE = 1 + 1 / 32
COMPRESSIONS = [{}, {"key_bits": 8, "exact_window": 20}, {"cache_dtype": "float8_e4m3fn"}]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def needed_bytes(model, tokens):
    return planned_bytes(model.config, tokens, model.dtype)[0]


def long_window_model(compression):
    model = hosted_model("qwen2").set_head_windows(None)
    model.config.local_window = 70
    return model.set_compression(**compression)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("tokens", [1, 10, 23, 40, 100])
def test_a_prompt_allocates_what_it_needs_and_no_more_than_a_stock_cache(compression, tokens):
    model, ids = long_window_model(compression), random_ids(1, tokens)
    stock_layers = stock_of("qwen2")(ids)[CACHE_KEY].layers
    stock_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in stock_layers)
    assert model(ids)[CACHE_KEY].nbytes == needed_bytes(model, tokens) <= stock_bytes


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("uses_kernels", [False, True])
def test_decoding_keeps_at_most_one_spare_slot_in_32(compression, uses_kernels):
    model, ids = long_window_model(compression), random_ids(1, 110)
    model.strata_model.uses_kernels = uses_kernels
    dense_token = needed_bytes(long_window_model({}), 1)
    cache = model.new_cache()
    for tokens in range(1, 111):
        model(ids[:, tokens - 1 : tokens], cache=cache)
        assert needed_bytes(model, tokens) <= cache.nbytes <= SPARE * needed_bytes(model, tokens)
        assert cache.nbytes <= SPARE * dense_token * tokens


def test_a_long_row_is_copied_seldom_and_never_has_more_than_256_spare_slots():
    model = tiny_model(torch.float32, num_hidden_layers=1, head_modes=None, position_embedding="rotary")
    for prompt, expected in ((640, [661] * 21 + [682] * 3), (9000, [9256] * 24)):
        cache, slots = model(random_ids(1, prompt), logits_to_keep=1)[CACHE_KEY], []
        for _ in expected:
            model(random_ids(1, 1), cache=cache)
            slots.append(cache.nbytes // needed_bytes(model, 1))
        assert slots == expected


@pytest.mark.parametrize("compression", COMPRESSIONS[:2])
@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("new_tokens", [1, 3, 12])
def test_generate_ends_with_the_planned_bytes(compression, is_passed, new_tokens):
    model = long_window_model(compression)
    options = {"cache": model.new_cache()} if is_passed else {}
    result = model.generate(random_ids(1, 200), max_new_tokens=new_tokens, return_dict_in_generate=True, **options)
    assert result[CACHE_KEY].nbytes == needed_bytes(model, 200 + new_tokens - 1)


def test_generate_does_not_copy_the_prompt_for_its_first_token():
    model, sizes = long_window_model({}), []
    model.register_forward_hook(lambda _, args, output: sizes.append(output[CACHE_KEY].nbytes))
    model.generate(random_ids(1, 200), max_new_tokens=20)
    assert sizes[:7] == [needed_bytes(model, 206)] * 7


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    ("make", "counting"), [(busy_model, counting_passes), (lambda: hosted_model("gemma2"), counting_attention)]
)
def test_the_kernels_follow_stores_that_grow_under_them(make, counting, bits):
    model, ids = make().set_compression(bits, bits, 3), random_ids(2, 80)
    with counting() as passes:
        grown = chunked_logits(model, ids, [1])
    assert len(passes) >= 80
    assert_same(grown, chunked_logits(model, ids, [1], cache=model.new_cache(80)), 0)
