"""`generate` gives what the oracle gives, in every mode."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.generation import BaseStreamer

from strata import StrataError
from strata.generation_strata import CACHE_KEY

from helpers.plans import planned_bytes
from helpers.tiny import VOCAB, assert_same, left_pad, oracle_attention, oracle_logits, random_ids, tiny_model

NEW = 24


@pytest.fixture(params=["learned", "rotary"])
def model(request):
    return tiny_model(position_embedding=request.param)


def greedy(model, ids, new=NEW):
    for _ in range(new):
        ids = torch.cat([ids, oracle_logits(model, ids)[:, -1:].argmax(-1)], dim=1)
    return ids


def generate(model, ids, mask=None, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    return model.generate(ids, attention_mask=mask, **{"max_new_tokens": NEW} | options)


def repetitive_prompt():
    """Holds every token, so that prompt lookup always has a draft."""
    return torch.cat([torch.arange(VOCAB)[None], random_ids(1, 5).repeat(1, 3)], dim=1)


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"prefill_chunk_size": 4}, {"prefill_chunk_size": 1}, {"max_cache_len": 64}]
)
def test_greedy_equals_the_oracle(model, options):
    ids = random_ids(2, 15)
    assert torch.equal(generate(model, ids, **options), greedy(model, ids))


@pytest.mark.parametrize("options", [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}])
def test_sampling_and_beams_equal_the_oracle(model, options):
    ids = random_ids(2, 15)
    torch.manual_seed(1)
    with oracle_attention(model):
        expected = generate(model, ids, use_cache=False, **options)
    torch.manual_seed(1)
    assert torch.equal(generate(model, ids, **options), expected)


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 3}, {"num_beams": 2}, {"use_cache": False}])
def test_a_left_padded_batch_equals_its_rows_alone(model, options):
    rows = [random_ids(length, seed=length) for length in (17, 1, 7)]
    together = generate(model, *left_pad(rows), **options)
    for row, tokens in enumerate(rows):
        assert torch.equal(together[row, -NEW:], generate(model, tokens[None], **options)[0, -NEW:])


@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 4}, {"num_beams": 2}])
def test_a_reused_cache_continues_the_conversation(model, options, keyword):
    cache = model.new_cache()
    first = generate(model, repetitive_prompt(), **{keyword: cache})
    second = torch.cat([first, random_ids(1, 9)], dim=1)
    expected = generate(model, second, num_beams=options.get("num_beams", 1))
    assert torch.equal(generate(model, second, **{keyword: cache}, **options), expected)


def test_a_reused_cache_takes_a_padded_second_turn(model):
    turns = [[random_ids(12), random_ids(3, seed=1)], [random_ids(2, seed=2), random_ids(9, seed=3)]]
    ids, mask = left_pad(turns[0])
    first = generate(model, ids, mask, return_dict_in_generate=True)
    more, more_mask = left_pad(turns[1])
    ids, mask = torch.cat([first.sequences, more], 1), torch.cat([mask, mask.new_ones(2, NEW), more_mask], 1)
    together = generate(model, ids, mask, cache=first[CACHE_KEY])
    for row, real in enumerate(mask.bool()):
        assert torch.equal(together[row, -NEW:], greedy(model, ids[row, real][None])[0, -NEW:])


def test_a_reused_cache_works_with_chunked_prefill(model):
    cache = model.new_cache()
    second = torch.cat([generate(model, random_ids(1, 9), cache=cache), random_ids(1, 9)], dim=1)
    assert torch.equal(generate(model, second, cache=cache, prefill_chunk_size=4), greedy(model, second))


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 4}])
def test_a_cache_that_covers_the_whole_prompt_does_not_read_it_twice(model, options):
    ids, cache = repetitive_prompt(), model.new_cache()
    model(ids, cache=cache)
    assert torch.equal(generate(model, ids, cache=cache, **options), greedy(model, ids))


@pytest.mark.parametrize("drafts", [3, 40])
def test_prompt_lookup_equals_greedy_and_leaves_the_cache_evicting(model, drafts):
    ids = repetitive_prompt()
    widths = []
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1])):
        result = generate(model, ids, prompt_lookup_num_tokens=drafts, return_dict_in_generate=True)
    assert max(widths[1:]) > 1
    assert torch.equal(result.sequences, greedy(model, ids))
    cache = result[CACHE_KEY]
    model(random_ids(1, 20), cache=cache)
    assert cache.nbytes == planned_bytes(model.config, cache.get_seq_length(), model.dtype)[0]


@pytest.mark.parametrize(
    "pair", ["strata helps strata", "dense helps strata", "stock helps strata", "strata helps stock"]
)
def test_an_assistant_changes_nothing(pair):
    helper_name, _, main_name = pair.split()
    config = GPT2Config(vocab_size=VOCAB, n_embd=16, n_layer=1, n_head=2, bos_token_id=None, eos_token_id=None)
    stock = GPT2LMHeadModel(config).double().eval()
    helper = {"strata": tiny_model(local_window=5), "dense": tiny_model(head_modes=None), "stock": stock}[helper_name]
    main = {"strata": tiny_model(), "stock": stock}[main_name]
    helper.generation_config.update(num_assistant_tokens=9, assistant_confidence_threshold=0.0)
    ids = random_ids(1, 15)
    assert torch.equal(generate(main, ids, assistant_model=helper), generate(main, ids))


def test_a_twin_assistant_stays_in_step_through_its_rollbacks():
    """The result cannot show a spoiled assistant cache, but the drafts do."""
    main, helper, ids = tiny_model(), tiny_model(local_window=5), random_ids(1, 15)
    helper.generation_config.update(num_assistant_tokens=9, assistant_confidence_threshold=0.0)
    rounds, draft = [], helper.generate

    def spy(**options):
        result = draft(**options)
        rounds.append((options["input_ids"], result.sequences))
        return result

    helper.generate = spy
    generate(main, ids, assistant_model=helper)
    assert len(rounds) > 3
    for prompt, drafted in rounds:
        assert torch.equal(drafted, greedy(helper, prompt, drafted.shape[1] - prompt.shape[1]))


def test_a_streamer_gets_every_token(model):
    class Collector(BaseStreamer):
        def __init__(self):
            self.tokens, self.ended = [], False

        def put(self, value):
            self.tokens += value.flatten().tolist()

        def end(self):
            self.ended = True

    ids, streamer = random_ids(1, 10), Collector()
    generate(model, ids, streamer=streamer)
    assert (streamer.tokens, streamer.ended) == (greedy(model, ids)[0].tolist(), True)


def test_generation_from_embeddings(model):
    ids = random_ids(2, 10)
    result = model.generate(
        inputs_embeds=model.get_input_embeddings()(ids),
        max_new_tokens=NEW,
        return_dict_in_generate=True,
        output_logits=True,
    )
    expected = greedy(model, ids)
    assert torch.equal(result.sequences, expected[:, 10:])
    assert_same(torch.stack(result.logits, 1), oracle_logits(model, expected)[:, 9:-1].float(), 1e-5)


@pytest.mark.parametrize("name", ["quantized", "offloaded", "paged"])
def test_stock_cache_implementations_are_refused_by_name(name):
    with pytest.raises(StrataError, match=name):
        generate(tiny_model(), random_ids(1, 5), cache_implementation=name)
