"""A kept cache in a real chat, whose turns are regenerated, edited and rewritten."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata import StrataError

from helpers.graphs import graph_model, simple_graph
from helpers.tiny import ALL_LOCAL, assert_same, left_pad, random_ids, tiny_model

END = 96
BITS = {"key_bits": 4, "value_bits": 3, "exact_window": 3, "local_window": 40}
GREEDY = {"max_new_tokens": 9, "min_new_tokens": 9, "eos_token_id": END}


def turn(tokens, seed):
    return torch.cat([random_ids(1, tokens, seed=seed).clamp(max=END - 1), torch.tensor([[END]])], dim=1)


def chat(*turns):
    """With the header of the reply."""
    return torch.cat([*turns, torch.tensor([[5, 6, 7]])], dim=1)


def tokens_read(model, prompt, cache, **options):
    """Of the prompt, once it is clear that the reply's logits are those of a new cache."""
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True} | options
    expected, widths = model.generate(prompt, **options), []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1])):
        found = model.generate(prompt, cache=cache, **options)
    assert_same(torch.stack(found.logits), torch.stack(expected.logits), 1e-5)
    assert torch.equal(found.sequences, expected.sequences)
    return sum(widths) - (len(found.logits) - 1), found.sequences


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("settings", [{}, BITS], ids=["windows", "bits"])
def test_only_the_rest_is_read_of_a_turn_that_is_regenerated_edited_or_rewritten(settings, static):
    model, history, question = tiny_model(position_embedding="rotary", **settings), turn(300, 0), turn(30, 1)
    cache = model.new_cache(500, static=static)
    assert tokens_read(model, chat(history, question), cache)[0] == 335
    assert tokens_read(model, chat(history, question), cache, max_new_tokens=100, min_new_tokens=100)[0] == 16
    edited = chat(history, turn(40, 2))
    assert tokens_read(model, edited, cache)[0] == 45
    without_thinking = chat(edited[:, :-1], turn(4, 3), turn(20, 4))
    read, replied = tokens_read(model, without_thinking, cache)
    assert read == 16 + without_thinking.shape[1] - edited.shape[1]
    assert tokens_read(model, chat(replied, turn(20, 5)), cache)[0] == 25
    assert tokens_read(model, chat(history[:, :100], question), cache)[0] == 134


def test_the_cache_that_generate_returns_for_a_long_prompt_can_go_back():
    model, prompt = tiny_model(**BITS), chat(turn(600, 0))
    output = model.generate(prompt, return_dict_in_generate=True, **GREEDY)
    assert tokens_read(model, prompt, output.get("cache") or output.past_key_values)[0] == 16


def test_a_cache_that_drops_nothing_goes_back_to_the_very_token():
    model, prompt = tiny_model(head_modes=None), chat(turn(100, 0))
    tokens_read(model, prompt, cache := model.new_cache())
    assert (tokens_read(model, chat(prompt[:, :50]), cache)[0], cache.restore_nbytes) == (3, 0)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 7}])
def test_beams_drafts_and_chunks_go_back_too(options):
    model, prompt = tiny_model(**BITS), chat(turn(30, 0).repeat(1, 4))
    cache, expected = model.new_cache(), model.generate(prompt, **GREEDY, **options)
    for _ in range(2):
        assert torch.equal(model.generate(prompt, cache=cache, **GREEDY, **options), expected)
        assert cache.reachable(prompt.shape[1] - 1) == prompt.shape[1] - 16


def test_restore_points_stay_within_their_number_and_the_size_of_the_cache():
    model, text = tiny_model(head_modes=[*ALL_LOCAL[:3], ["GLOBAL"] * 3], local_window=30), turn(60, 0)
    cache, without = model.new_cache(), model.new_cache()
    without.max_restore_points = 0
    for seed in range(6):
        model.generate(chat(text), cache=without, **GREEDY)
        text = torch.cat([model.generate(chat(text), cache=cache, **GREEDY), turn(25, seed)], dim=1)
        assert 0 < cache.restore_nbytes <= cache.nbytes
        assert len({cache.reachable(seen) for seen in range(cache.get_seq_length())}) <= 5
    assert without.restore_nbytes == 0


@given(seed=st.integers(0, 10_000), static=st.booleans(), window=st.sampled_from([5, 20, 90]))
def test_any_run_of_steps_points_crops_and_new_rows_leaves_the_cache_of_its_text(seed, static, window):
    rng, model = random.Random(seed), tiny_model(**BITS | {"local_window": window}, position_embedding="rotary")
    ids, mask = left_pad([random_ids(4, seed=seed), random_ids(2, seed=seed + 1)])
    cache = model.new_cache(1000, static=static)
    with torch.no_grad():
        model(ids, mask, cache=cache)
        for step in range(10):
            if rng.random() < 0.6:
                cache.add_restore_point()
            for width in rng.choice([[1, 1, 1], [7], [80, 1]]):
                new, real = random_ids(2, width, seed=step), torch.rand(2, width) > rng.choice([0, 0, 0.3])
                ids, mask = torch.cat([ids, new], dim=1), torch.cat([mask, real.long()], dim=1)
                logits = model(new, mask, cache=cache).logits
                assert_same(logits[real], model(ids, mask, use_cache=False).logits[:, -width:][real])
            if rng.random() < 0.3:
                cache.reorder_cache(rows := torch.randint(2, (2,)))
                ids, mask = ids[rows], mask[rows]
            if rng.random() < 0.5 and (seen := cache.reachable(rng.randint(4, ids.shape[1]))) >= 4:
                cache.go_back(seen)
                ids, mask = ids[:, :seen], mask[:, :seen]


def test_what_cannot_be_read_again_is_refused_and_leaves_the_cache():
    model, ids = graph_model(), random_ids(1, 40)
    with torch.no_grad():
        model(ids[:, :30], cache=(with_graph := model.new_cache()), graph=[simple_graph()])
        model(inputs_embeds=model.get_input_embeddings()(ids[:, :30]), cache=(embedded := model.new_cache()))
    for cache, message in ((with_graph, "holds a graph"), (embedded, "needs the ids of the whole text")):
        with pytest.raises(StrataError, match=message):
            model.generate(ids[:, :30], cache=cache, max_new_tokens=2)
        assert cache.get_seq_length() == 30


@pytest.mark.parametrize("settings", [{}, BITS], ids=["windows", "bits"])
def test_a_static_cache_can_be_asked_for_by_name(settings):
    model, prompt = tiny_model(**settings), chat(turn(50, 0))
    output = model.generate(prompt, cache_implementation="static", return_dict_in_generate=True, **GREEDY)
    assert (output.get("cache") or output.past_key_values).max_cache_len == 256
    assert torch.equal(output.sequences, model.generate(prompt, **GREEDY))
