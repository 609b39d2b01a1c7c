"""Paged attention in plain torch, against the oracle of Strata's own model."""

import torch
from hypothesis import given

from strata.plan_strata import WIDTHS
from strata.serving import reference
from strata.step_strata import Tally

from helpers.paged import Case, Pager, cases, one_layer
from helpers.quantization import attention
from helpers.tiny import assert_same


def assert_equals_the_oracle(case, stored=None):
    pager = Pager(case, torch.float64, stored)
    outputs = [[] for _ in pager.states]
    for step, states in pager.steps():
        reference.attend(pager.layer, step, *states, out := torch.full_like(states[0], torch.nan))
        for chunk in step.chunks:
            outputs[chunk.request].append(out[chunk.tokens])
        assert not out[-2:].any()
    for parts, states in zip(outputs, pager.states, strict=True):
        if parts:
            whole = [state.transpose(0, 1)[None] for state in states]
            assert_same(torch.cat(parts), attention(case.model.config, 0, *whole, Tally())[0].transpose(0, 1))


@given(cases(head_dims=(5, 8, 16), widths=WIDTHS, most_tokens=150))
def test_chunks_of_several_requests_give_the_models_attention_and_read_only_held_blocks(case):
    assert_equals_the_oracle(Case(case.model, case.steps))


def test_fp8_is_rounded_to_the_nearest_and_saturates():
    case = Case(one_layer([None, 9], cache_dtype="float8_e4m3fn"), [(30, 1), (1, 20)])
    assert_equals_the_oracle(case, torch.float8_e4m3fn)
    layer = Pager(case, torch.float32, torch.float8_e4m3fn).layer
    assert layer.as_stored(torch.tensor([-1e6, 1.07])).tolist() == [-448, 1.125]
