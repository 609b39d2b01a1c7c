"""Attention after a long context is right both ways, and keeps nothing as long as that context for the way back."""

import pytest
import torch

from strata.attention_strata import Scoring
from strata.selection import masked_attention as module
from strata.selection.masked_attention import Keys, masked_attention
from strata.selection.prefix_cache import seen_by

from helpers.tiny import assert_same

CONTEXT, ROWS = 200, [torch.zeros(5), torch.zeros(3)]
SINK_LOGITS = torch.tensor([0.5, -1.0, 3.0, 0.0], dtype=torch.float64)
SCORINGS = [None, Scoring(softcap=1.5), Scoring(sink_logits=SINK_LOGITS)]


@pytest.fixture
def inputs(monkeypatch):
    monkeypatch.setattr(module, "_KEYS_AT_ONCE", 4)
    query = torch.randn(1, 4, 10, 8, dtype=torch.float64, requires_grad=True)
    context = [torch.randn(1, 2, CONTEXT, 8, dtype=torch.float64) for _ in range(2)]
    return query, Keys(context, [torch.randn(1, 2, 10, 8, dtype=torch.float64, requires_grad=True) for _ in range(2)])


def spelled_out(query, keys, visible, scoring):
    softcap, sink_logits = scoring or Scoring()
    all_keys, values = (state.repeat_interleave(2, dim=1) for state in keys.joined())
    scores = query @ all_keys.mT / 8**0.5
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~visible, -torch.inf)
    sinks = 0 if sink_logits is None else sink_logits.exp()[:, None, None]
    return scores.exp() @ values / (scores.exp().sum(-1, keepdim=True) + sinks)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize(("window", "sinks"), [(None, 0), (9, 2), (1, 0)])
def test_the_output_and_its_gradients_are_those_of_one_masked_softmax(inputs, scoring, window, sinks):
    (query, keys), mask = inputs, seen_by(CONTEXT, ROWS, window, sinks)
    outputs = masked_attention(query, keys, mask, scoring), spelled_out(query, keys, mask.visible, scoring)
    slopes = torch.randn_like(query)
    assert_same(*outputs)
    assert_same(*(torch.autograd.grad(output, [query, *keys.continuation], slopes) for output in outputs))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_no_copy_of_the_context_and_no_scores_are_kept_for_the_way_back(inputs, scoring):
    (query, keys), kept = inputs, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        masked_attention(query, keys, seen_by(CONTEXT, ROWS, None, 0), scoring)
    longer = {tensor.data_ptr() for tensor in kept if tensor.numel() > query.numel()}
    assert longer == {state.data_ptr() for state in keys.context}
