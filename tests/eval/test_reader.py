"""A reply is the greedy one of whole passes, wherever LongRoPE's switch falls."""

import pytest
import torch

from strata import StrataForCausalLM
from strata.eval.tasks.answering import Answerer
from strata.eval.tasks.prompts import Context, Question
from strata.runtime.runner import Runner
from strata.runtime.scoring import scorer_for

from helpers.hosted import longrope, stock_of
from helpers.sources import tiny_tokenizer
from helpers.tiny import random_ids


@pytest.mark.parametrize("is_hosted", [False, True])
@pytest.mark.parametrize("switch", [10, 14, 16, 19])  # in the shared tokens, in the question, at its end, in the reply
def test_a_reply_follows_the_switch_with_a_draft_that_passes_it(is_hosted, switch):
    stock, prompt = stock_of("phi3", **longrope(switch)), random_ids(16)
    expected = stock.generate(prompt[None], max_new_tokens=8, use_cache=False, do_sample=False)[0, 16:].tolist()
    question = Question("task", prompt, ("",), "", "here", None, max_new_tokens=8, draft=tuple(expected))
    answerer = Answerer(
        scorer_for(StrataForCausalLM.host(stock) if is_hosted else stock), tiny_tokenizer(), frozenset()
    )
    with torch.no_grad():
        assert answerer.replies([Context([question], 12)], Runner(), "")[question].tolist() == expected
