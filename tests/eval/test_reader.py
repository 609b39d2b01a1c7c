"""Continuations of a context that is read once, in batches, are those of whole passes over single rows."""

import pytest
import torch

from strata import StrataForCausalLM
from strata.convert.source import load_converted, open_source
from strata.eval.reader import Reader
from strata.eval.tasks.answering import Grader
from strata.eval.tasks.prompts import Context, Continuation, Question
from strata.runtime.scoring import Scorer, scorer_for
from strata.runtime.store import ResultCache

from helpers.hosted import hosted_model, longrope, stock_of
from helpers.plans import dense_scorer
from helpers.sources import stock_model, tiny_tokenizer
from helpers.tiny import random_ids, tiny_model

ENDLESS = Grader(tiny_tokenizer(), frozenset())


def context_of(shared, tails, limit=6):
    return Context.of([Question("t", torch.cat([shared, tail]), (), "", "here", None, limit) for tail in tails])


def replies(scorer, context, grader=ENDLESS, folder=None):
    return [reply.tolist() for reply in Reader(scorer, ResultCache(folder)).replies(context, grader)]


def generated(model, context, **settings):
    rows = [(question.tokens[None], question.max_new_tokens) for question in context.questions]
    whole = [model.generate(ids, max_new_tokens=limit, do_sample=False, **settings) for ids, limit in rows]
    return [text[0, ids.shape[1] :].tolist() for text, (ids, _) in zip(whole, rows, strict=True)]


def test_replies_are_those_of_stock_generate_and_a_context_is_read_once(source, tmp_path):
    stock, model = stock_model(), load_converted(open_source(source, None), None).model
    model.set_head_modes([["LOCAL", "GLOBAL"]] * 3).config.local_window = 8
    context = context_of(torch.randint(1, 300, (60,)), [torch.randint(1, 300, (n,)) for n in (1, 5, 9, 30)])
    end = generated(stock, context)[1][2]
    stock.generation_config.eos_token_id = model.generation_config.eos_token_id = [0, end]
    expected, grader, shapes = generated(stock, context), Grader.of(stock, tiny_tokenizer()), []
    assert len(expected[1]) <= 3
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape)))
    assert replies(dense_scorer(model), context, grader, tmp_path) == expected
    assert ([width for _, width in shapes if width > 1], max(shapes)[0]) == ([60, 30], 3)
    assert replies(Scorer(stock), context, grader) == expected
    assert replies(scorer_for(model), context, grader, tmp_path) == generated(model, context) != expected
    shapes.clear()
    assert (replies(dense_scorer(model), context, grader, tmp_path), shapes) == (expected, [])


@pytest.mark.parametrize(
    "make",
    [
        tiny_model,
        lambda: tiny_model(key_bits=4, value_bits=4, exact_window=4),
        lambda: hosted_model("gemma2"),
        lambda: hosted_model("lfm2"),
        lambda: stock_model("mistral", sliding_window=12),
    ],
    ids=["local", "packed", "gemma2", "lfm2", "stock"],
)
@pytest.mark.parametrize("shared", [0, 30])
def test_batched_continuations_equal_single_ones(make, shared):
    scorer, context, opening = scorer_for(make()), random_ids(shared), random_ids(3, seed=1)
    tails = [torch.cat([opening, random_ids(n, seed=n)]) for n in (9, 2, 40, 5, 6)]
    rows = [Continuation(tail, min(4, len(tail) - 3)) for tail in tails]
    single = [scorer.states(torch.cat([context, row.tokens]))[-row.scored - 1 : -1] for row in rows]
    batched = Reader(scorer, ResultCache()).states(context, rows)
    torch.testing.assert_close(batched, torch.cat(single), atol=1e-4, rtol=0)
    asked = context_of(context, tails, limit=3)
    assert replies(scorer, asked) == [replies(scorer, asked.only([question]))[0] for question in asked.questions]


def test_a_longer_context_takes_up_where_the_last_one_ended():
    model, tokens, rows, widths = tiny_model(), random_ids(50), [Continuation(random_ids(4, seed=1), 2)], []
    contexts = tokens[:20], tokens, tokens, tokens[:30], tokens[10:]
    expected = [Reader(scorer_for(model), ResultCache()).states(context, rows) for context in contexts]
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    reader = Reader(scorer_for(model), ResultCache())
    torch.testing.assert_close([reader.states(context, rows) for context in contexts], expected)
    assert [width for width in widths if width > 3] == [20, 30, 30, 40]


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_a_hosted_models_reference_replies_as_its_stock_model(family):
    model, context = hosted_model(family), context_of(random_ids(30), [random_ids(n, seed=n) for n in (4, 1)])
    with model.as_stock() as stock:
        expected = generated(stock, context, eos_token_id=None)
    assert replies(dense_scorer(model), context) == expected


@pytest.mark.parametrize("is_hosted", [False, True])
@pytest.mark.parametrize("switch", [10, 12, 14, 16, 19])  # in the context, in a question, at their ends, in a reply
def test_a_continuation_follows_longropes_switch(is_hosted, switch):
    stock = stock_of("phi3", **longrope(switch))
    context = context_of(random_ids(12), [random_ids(n, seed=n) for n in (4, 3)], limit=8)
    expected = generated(stock, context, use_cache=False, eos_token_id=None)
    rows = list(map(context.continued, context.questions, expected))
    whole = [Scorer(stock).states(torch.cat([context.tokens, row.tokens[:-1]]))[-8:] for row in rows]
    scorer = scorer_for(StrataForCausalLM.host(stock) if is_hosted else stock)
    assert replies(scorer, context) == expected
    forced = Reader(scorer, ResultCache()).states(context.tokens, rows)
    torch.testing.assert_close(forced, torch.cat(whole), atol=1e-4, rtol=0)
