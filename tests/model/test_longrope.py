"""On either side of LongRoPE's switch, a call with a cache gives what one pass over the whole text gives."""

import pytest
import torch

from strata import StrataError, StrataForCausalLM

from helpers.graphs import simple_graph
from helpers.hosted import eager_logits, hosted_model, longrope, stock_of
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids

SWITCH, CLOSE = 16, 2e-4
IDS = random_ids(1, 30)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return hosted_model("phi3", **longrope(SWITCH))


def assert_continues(model, cache, ends):
    for end in ends:
        start = cache.get_seq_length()
        assert_same(model(IDS[:, start:end], cache=cache).logits, eager_logits(model, IDS[:, :end])[:, start:], CLOSE)


@pytest.mark.parametrize("ends", [(12, 24, 25), (15, 16, 17, 18), (16, 30), (17, 18)])
def test_a_call_that_crosses_the_switch_reads_the_cached_text_again(model, ends):
    assert_continues(model, model.new_cache(), ends)


def test_the_text_is_read_again_only_once(model):
    widths = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    model.generate(IDS[:, :15], max_new_tokens=5)
    assert widths == [15, 1, 16, 1, 1, 1]


def test_a_low_bit_cache_crosses_it():
    model = hosted_model("phi3", torch.float64, **longrope(SWITCH)).set_compression(4, 4, 2)
    assert_same(chunked_logits(model, IDS, [10])[:, 10:], model(IDS, use_cache=False).logits[:, 10:], 1e-6)


@pytest.mark.parametrize(("kept", "ends"), [(14, (15, 16, 17)), (14, (20,)), (18, (19,))])
def test_drafts_that_crossed_it_can_be_taken_back(model, kept, ends):
    cache = model.new_cache()
    cache.activate_past_recording()
    assert_continues(model, cache, (12, 15, 20))
    cache.crop(kept - 20)
    assert_continues(model, cache, ends)


@pytest.mark.parametrize(("read", "kept"), [(12, 12), (20, 20), (20, 14)])
def test_a_saved_cache_remembers_its_frequencies(model, tmp_path, read, kept):
    model.set_head_modes(None)(IDS[:, :read], cache=(cache := model.new_cache()))
    cache.crop(kept - read)
    cache.save(tmp_path / "cache")
    assert_continues(model, model.load_cache(tmp_path / "cache"), (kept + 1, 30))


def test_padding_does_not_count_toward_the_switch(model):
    ids, mask = left_pad([IDS[0, :22], IDS[0, :14]])
    ids, mask = ids[1:], mask[1:]
    for sizes in ([22], [10, 12]):
        assert_same(chunked_logits(model, ids, sizes, mask)[:, 8:], eager_logits(model, IDS[:, :14]), CLOSE)


def test_a_padded_batch_crosses_it_with_its_longest_row(model):
    ids, mask = left_pad([IDS[0, :22], IDS[0, 5:19]])
    assert_same(chunked_logits(model, ids, [12], mask)[:, 12:], model(ids, mask).logits[:, 12:], CLOSE)


@pytest.mark.parametrize(
    ("prompt", "options"),
    [(12, {}), (12, {"num_beams": 2}), (12, {"prefill_chunk_size": 5}), (22, {"prefill_chunk_size": 5})],
)
def test_generate_gives_the_text_that_it_gives_without_a_cache(model, prompt, options):
    expected = model.generate(
        IDS[:, :prompt], max_new_tokens=10, use_cache=False, num_beams=options.get("num_beams", 1)
    )
    assert torch.equal(model.generate(IDS[:, :prompt], max_new_tokens=10, **options), expected)


def test_a_text_that_cannot_be_read_again_is_refused_and_its_cache_kept(model):
    embedded, shifted = model.new_cache(), model.new_cache()
    model(inputs_embeds=model.get_input_embeddings()(IDS[:, :12]), cache=embedded)
    model(IDS[:, :12], position_ids=torch.arange(2, 14)[None], cache=shifted)
    for cache, first in ((embedded, 12), (shifted, 14)):
        with pytest.raises(StrataError, match="Beyond 16 tokens LongRoPE"):
            model(IDS[:, 12:20], position_ids=first + torch.arange(8)[None], cache=cache)
    assert_continues(model, embedded, (16,))


def test_the_start_of_a_text_can_be_read_with_the_frequencies_of_all_of_it(model):
    with model.using_rope_context(30):
        assert_same(model(IDS[:, :10], use_cache=False).logits, eager_logits(model, IDS)[:, :10], CLOSE)
        assert_same(chunked_logits(model, IDS, [7]), eager_logits(model, IDS), CLOSE)
    assert_continues(model, model.new_cache(), (10,))


def test_a_graph_is_read_again_with_its_text():
    fields = {"head_modes": [["GLOBAL"] * 2, ["LOCAL_GRAPH"] * 2], "graph_programs": [["ARG0"], ["ARG1"], None, None]}
    model = StrataForCausalLM.host(stock_of("phi3", **longrope(SWITCH)), local_window=5, **fields)
    for weight in model.strata_model.graph_adapter.parameters():
        weight.normal_(0, 0.3)
    model(IDS[:, :12], cache=(cache := model.new_cache()), graph=simple_graph())
    expected = model(IDS, graph=simple_graph()).logits
    assert not torch.allclose(expected, model(IDS).logits, atol=0.01)
    assert_same(model(IDS[:, 12:], cache=cache).logits, expected[:, 12:], CLOSE)
