"""A plan as a value: passed to a model in place of its config's, compared, copied and counted in bytes."""

import copy
import importlib.util
import pickle
import random
import sys

import pytest
import torch

from strata import StrataError, plan_strata
from strata.plan_strata import WIDTHS, AttentionLayer, HeadSpec, Plan

from helpers.hosted import hosted_model
from helpers.plans import planned_bytes
from helpers.tiny import ALL_LOCAL, MIXED, random_ids, tiny_config, tiny_model

MODELS = {"own": tiny_model, "hosted": lambda: hosted_model("gemma4_text")}


def drawn_plan(base, seed):
    rng = random.Random(seed)

    def head(layer):
        window = None if layer.window else rng.choice([None, 2, 5, 9])
        return HeadSpec(window, rng.choice([None, (rng.choice(WIDTHS), rng.choice(WIDTHS))]))

    plan = base.with_heads([[head(layer) for _ in range(layer.kv_heads)] for layer in base.layers])
    return plan.with_fields(sink_tokens=rng.randrange(4), exact_window=rng.randrange(1, 8))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_passed_plan_acts_as_the_configs_would_and_leaves_the_config_alone(name):
    model, ids = MODELS[name](), random_ids(2, 20)
    plan, before = drawn_plan(model.config.plan, 0).with_fields(sparse_v_threshold=0.1), model.config.to_dict()
    usual, logits = model(ids).logits, model(ids, plan=plan).logits
    cache = model.new_cache(plan=plan)
    generated = [model.generate(ids, max_new_tokens=4, plan=plan, **given) for given in ({}, {"cache": cache})]
    assert model.config.to_dict() == before
    assert not torch.allclose(usual, logits)
    with pytest.raises(StrataError, match="made for other head modes"):
        model(ids, cache=model.new_cache(), plan=plan)
    model.config.set_plan(plan)
    assert torch.equal(model(ids).logits, logits)
    assert all(torch.equal(tokens, model.generate(ids, max_new_tokens=4)) for tokens in generated)


def test_an_assistant_model_keeps_its_own_plan():
    model, ids = tiny_model(), random_ids(1, 20)
    assistant, plan = tiny_model(num_hidden_layers=1, head_modes=None), model.config.plan.with_modes(ALL_LOCAL)
    expected = model.generate(ids, max_new_tokens=6, plan=plan)
    assert torch.equal(model.generate(ids, max_new_tokens=6, plan=plan, assistant_model=assistant), expected)


def test_a_plan_that_was_made_without_the_model_is_fitted_to_it_or_refused():
    model, ids = tiny_model(), random_ids(1, 20)
    bare = Plan((AttentionLayer(3),) * 4).with_fields(head_modes=MIXED, local_window=3, key_bits=4)
    expected = model(ids, plan=model.config.plan.with_fields(local_window=3, sink_tokens=0, key_bits=4)).logits
    assert torch.equal(model(ids, plan=bare).logits, expected)
    with pytest.raises(StrataError, match="lists 2 layers, but this model has 4"):
        model(ids, plan=Plan((AttentionLayer(3),) * 2))


def test_the_configs_plan_follows_assigned_and_edited_fields():
    config = tiny_config()
    first = config.plan
    assert config.plan is first
    config.local_window = 9
    config.head_modes[2][1] = "LOCAL"
    assert (first.heads[2][1], config.plan.heads[2][1]) == (HeadSpec(), HeadSpec(window=9))
    config.sink_tokens = -1
    with pytest.raises(StrataError, match="sink_tokens"):
        _ = config.plan


def test_a_field_that_is_assigned_after_compiling_takes_effect():
    model, ids = tiny_model(torch.float32), random_ids(1, 20)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for window in (6, 3):
        model.config.local_window = window
        torch.testing.assert_close(compiled(ids, use_cache=False).logits, model(ids).logits)
    plan = model.config.plan.dense()
    torch.testing.assert_close(compiled(ids, use_cache=False, plan=plan).logits, model(ids, plan=plan).logits)


def test_plans_that_do_the_same_are_equal_however_they_are_spelled():
    plan = tiny_config(key_bits=4).plan
    same = [plan.with_heads(plan.heads), pickle.loads(pickle.dumps(plan)), copy.copy(plan)]
    assert {plan, *same} == {plan}
    changes = {"value_bits": 3}, {"sink_tokens": 7}, {"exact_window": 2}, {"sparse_v_threshold": 0.5}
    assert len({plan, plan.dense(), plan.uncompressed(), *(plan.with_fields(**change) for change in changes)}) == 7


def test_a_plan_equals_that_of_another_copy_of_the_code(monkeypatch):
    spec = importlib.util.spec_from_file_location("strata.copy_of_plan", plan_strata.__file__)
    other = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, other)
    spec.loader.exec_module(other)
    plan = tiny_config(key_bits=4).plan
    copied = other.Plan(tuple(other.AttentionLayer(*layer) for layer in plan.layers), other.PlanFields(*plan.fields))
    assert {plan, copied} == {plan} != {copied.dense()}


@pytest.mark.parametrize("name", MODELS)
def test_a_plans_bytes_are_those_of_the_real_stores(name):
    config = MODELS[name]().config
    plans = [drawn_plan(config.plan, seed) for seed in range(8)]
    for plan in [*plans, plans[0].dense(), plans[0].uncompressed().with_fields(cache_dtype="float8_e5m2")]:
        config.set_plan(plan)
        for tokens in (1, 3, 7, 12, 100):
            assert (plan.nbytes(tokens, torch.bfloat16),) * 2 == planned_bytes(config, tokens, torch.bfloat16)
