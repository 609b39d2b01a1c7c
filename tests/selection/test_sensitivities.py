"""The sensitivities to windows and bits equal what really happens, and the knapsack finds the best plans."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from strata import StrataConfig, StrataError
from strata.attention_strata import Scoring
from strata.eval.checks.sequential import Item
from strata.eval.tasks.planted import Planter
from strata.quantization_strata import CalibratedCodec, Codec
from strata.runtime.passes import no_weight_grad
from strata.runtime.runner import Runner
from strata.selection import knapsack
from strata.selection.calibration import calibrate
from strata.selection.calibration_set import CalibrationSet
from strata.selection.estimator import Estimator
from strata.selection.knapsack import MAX_GROUPS, Knapsack
from strata.selection.masked_attention import Keys
from strata.selection.prefix_cache import PrefilledContext
from strata.selection.search import TOLERANCE, Search, allowed_losses
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivities import CHECKS, ERRORS, KL, TASKS, Sensitivities
from strata.selection.sensitivity_probe import Rows, SensitivityProbe
from strata.selection.validation import share_lost

from helpers.gates import dense_hosted
from helpers.plans import dense_scorer, planned_bytes
from helpers.tiny import random_ids, tiny_model, windows

MODELS = {
    "own": lambda: tiny_model(head_modes=None, position_embedding="rotary"),
    **{name: lambda name=name: dense_hosted(name) for name in ("gpt_oss", "gemma2", "gemma4_text", "lfm2")},
}


def space_of(model, context=48):
    model.config.local_window, model.config.sink_tokens = 4, 2
    return SearchSpace.of(model.config.plan, context, model.dtype.itemsize)


def drawn(space, seed):
    rng = np.random.default_rng(seed)
    return np.array([rng.choice(np.flatnonzero(np.isfinite(sizes))) for sizes in space.sizes])


@pytest.mark.parametrize("name", MODELS)
def test_a_choices_bytes_are_those_of_the_real_cache(name):
    space = space_of(model := MODELS[name]())
    assert space.source_bytes == planned_bytes(model.config, 48, torch.bfloat16)[0]
    for seed in range(3):
        chosen = drawn(space, seed)
        model.config.set_plan(space.plan(chosen))
        assert space.size(chosen) == planned_bytes(model.config, 48, model.dtype)[0]


@pytest.mark.parametrize("name", MODELS)
def test_a_continuation_is_the_model_under_its_windows_and_its_gradients_are_finite_differences(name):
    space, tokens = space_of(model := MODELS[name]()), random_ids(48)
    windows = space.window_of(drawn(space, 0))
    plan, mixture = space.plan(windows * len(space.bits)), np.eye(len(space.windows) + 1)[windows]
    rows = [tokens[36:], tokens[:7]][: 1 if name == "lfm2" else 2]
    with no_weight_grad(model):
        with torch.no_grad():
            logits = [model(torch.cat([tokens[:36], row])[None], plan=plan).logits[0, -3:] for row in rows]
        continuation = Rows(36, rows, [row.argmax(-1) for row in logits])
        probe = SensitivityProbe(PrefilledContext(model, plan, tokens), continuation, space, None)

        def right(mixture):
            return probe.of_predictions(mixture, torch.Generator()).score

        assert right(mixture) == pytest.approx(float(continuation.score(torch.cat(logits))), rel=1e-4)
        gradients = probe.of_score(mixture).changes.sum(2)
        head, window = np.unravel_index(np.abs(gradients).argmax(), gradients.shape)
        step = np.zeros_like(mixture)
        step[head, [window, -1]] = 1e-3, -1e-3
        assert (right(mixture + step) - right(mixture - step)) / 2e-3 == pytest.approx(
            gradients[head, window], rel=0.03
        )


@pytest.mark.parametrize("bits", [(5, 8), (8, 5)])
def test_the_sensitivity_to_bits_is_the_kl_that_they_cause(bits):
    model, documents = tiny_model(torch.float32, head_modes=None, head_dim=16, num_hidden_layers=2), windows(4)
    space, dense, runner = space_of(model, 64), dense_scorer(model), Runner()
    code = calibrate(dense, documents, 64, runner)
    planter = Planter(tokenizer=None, vocabulary=np.arange(97), windows=documents, context=64, window=4, sinks=2)
    data, allowed = CalibrationSet(planter, 12), allowed_losses(1.015)
    estimator = Estimator(dense=dense, space=space, data=data, runner=runner, allowed=allowed, calibration=code)
    estimator.estimate_around(space.source)
    assert not estimator.can_copy
    with torch.no_grad():
        exact = model(ids := torch.stack([document.tokens for document in documents])).logits.log_softmax(-1)
        chosen = space.source + space.bits.index(bits)
        kl = (exact.exp() * (exact - model(ids, plan=space.plan(chosen, code)).logits.log_softmax(-1))).sum(-1).mean()
    assert 0.5 < estimator.sensitivities.losses(chosen)[KL] / kl < 2


@pytest.mark.parametrize("scoring", [None, Scoring()], ids=["on the kernels", "on torch"])
def test_the_bias_of_rounding_is_what_it_takes_from_a_head_that_looks_up(scoring):
    """Each query asks for one key, and its gradient for that one's value."""
    torch.manual_seed(0)
    shared, width, size, bits = 256, 200, 64, 3
    config = StrataConfig(num_hidden_layers=1, num_attention_heads=1, head_dim=size, local_window=1, sink_tokens=0)
    states, index = list(torch.randn(2, 1, 1, shared + width, size) + 1), torch.arange(shared + width)[None]
    query, gradient = 0.7 * (states[0][:, :, :width] - 1), states[1][:, :, :width] - 1
    code, means = Codec(bits, size, query.device, query.dtype, True), torch.eye(2)[:1, :, None].expand(1, 2, size)
    bases = 2 * torch.linalg.qr(torch.randn(2, 1, size, size)).Q
    codecs = [CalibratedCodec(code, basis, torch.zeros(size), means, 0) for basis in bases]
    rows, space = Rows(shared, [torch.zeros(width)], []), SearchSpace.of(config.plan, shared + width, 4)
    keys = Keys(*zip(*(state.split([shared, width], 2) for state in states), strict=True))
    *_, shifts = SensitivityProbe(None, rows, space, lambda _: codecs)._attribute(
        0, gradient, query, keys, scoring, True
    )

    def gain(keys, values):
        return float((F.scaled_dot_product_attention(query, keys, values, index <= index.T[shared:]) * gradient).sum())

    rounded = [codec.decode(codec.encode(state, index), index) for codec, state in zip(codecs, states, strict=True)]
    changes = [gain(rounded[0], states[1]) - gain(*states), gain(states[0], rounded[1]) - gain(*states)]
    assert (ERRORS[bits] * shifts[0, -1]).tolist() == pytest.approx(changes, rel=0.15)


def made_up(layers, heads, seed, has_bits=True, context=512, pairs=0.0):
    config = StrataConfig(num_hidden_layers=layers, num_attention_heads=heads, head_dim=64, local_window=32)
    space, rng = SearchSpace.of(config.plan, context, 2), np.random.default_rng(seed)
    if not has_bits:  # few enough choices to try every plan
        space = replace(space, windows=space.windows[-2::-2][::-1], has_bits=False)
    shape = (len(CHECKS), space.heads, len(space.windows) + 1)
    bands = rng.lognormal(-6, 2, shape) * (np.arange(shape[2]) < shape[2] - 1)
    dropped, rounded = bands[..., ::-1].cumsum(-1)[..., ::-1], rng.lognormal(-4, 1.5, (*shape, 2)).cumsum(2)
    factors = pairs * dropped[KL, ..., None] ** 0.5 * rng.choice([-1, 1], (space.heads, 1, 1))
    return Sensitivities(space, dropped, rounded, factors, np.array([0.01] + [0.025] * 4))


@given(seed=st.integers(0, 999), times=st.floats(1.5, 12), heads=st.sampled_from([2, 9]))
def test_a_plan_fits_its_budget_with_few_groups_in_a_layer(seed, times, heads):
    sensitivities = made_up(2, heads, seed, pairs=0.5)
    chosen = Knapsack.of(sensitivities).solve(budget := sensitivities.space.budget(times))
    assert sensitivities.space.size(chosen) <= budget
    assert all(len(set(chosen[layer])) <= MAX_GROUPS for layer in sensitivities.space.layers)


@pytest.mark.parametrize("pairs", [0, 0.7])
def test_small_problems_come_close_to_brute_force(pairs):
    gaps = []
    for seed in range(6):
        sensitivities = made_up(6, 1, seed, has_bits=False, pairs=pairs)
        knapsack, budget = Knapsack.of(sensitivities), sensitivities.space.budget(2)
        plans = [
            chosen
            for chosen in map(np.array, product(range(3), repeat=6))
            if sensitivities.space.size(chosen) <= budget
        ]
        gaps.append(
            knapsack.shares(knapsack.solve(budget)).max() / min(knapsack.shares(chosen).max() for chosen in plans)
        )
    assert 1 <= min(gaps) <= np.median(gaps) < 1.1


def test_heads_that_stand_in_for_each_other_do_not_both_lose_their_tokens():
    sensitivities = made_up(3, 1, 0, has_bits=False)
    sensitivities.dropped[:] = 0
    sensitivities.dropped[KL, :, :-1] = np.array([1, 1, 1.2])[:, None]
    budget = sensitivities.space.budget(2.5)
    assert Knapsack.of(sensitivities).solve(budget)[2] == sensitivities.space.source[2]
    sensitivities.factors[:2, :-1] = 0.9
    assert Knapsack.of(sensitivities).solve(budget)[2] != sensitivities.space.source[2]


def test_the_smallest_plan_is_allowed_and_one_a_tenth_smaller_is_not():
    knapsack = Knapsack.of(sensitivities := made_up(4, 3, 1))
    assert knapsack.shares(chosen := knapsack.smallest()).max() <= 1
    assert knapsack.shares(knapsack.solve(int(0.9 * sensitivities.space.size(chosen)))).max() > 1


def test_a_size_that_no_plan_has_is_refused_with_the_smallest():
    with pytest.raises(StrataError, match=r"very smallest is 16 times"):
        made_up(1, 2, 0).space.budget(17)


def half_lost(tasks):
    """Eight items lose half, and eight gain a quarter."""
    return [Item(task, "", 0.5, kept) for task, kept in zip(tasks, np.repeat([0.25, 0.625], 8), strict=True)]


@pytest.mark.parametrize(
    ("tasks", "lost"), [("a" * 8 + "b" * 8, 2 / 8), ("a" * 16, 1 / 8), ("abcdefghijklmnop", 2 / 8)]
)
def test_a_gain_in_one_task_does_not_hide_a_loss_in_another(tasks, lost):
    assert share_lost(half_lost(tasks), tasks_must_pass=False) == lost


def test_where_each_task_must_pass_the_worst_one_counts():
    assert 2 / 8 < share_lost(half_lost("a" * 8 + "b" * 8), tasks_must_pass=True) <= 4 / 8


def test_among_plans_of_nearly_the_same_loss_the_one_with_fewer_groups_and_tokens_is_taken(monkeypatch):
    space = SearchSpace.of(
        StrataConfig(num_hidden_layers=12, num_attention_heads=4, hidden_size=256, local_window=32).plan, 2048, 2
    )
    rng, windows = np.random.default_rng(0), np.array([*space.windows, 2048])
    dropped, rounded = (
        np.zeros((len(CHECKS), space.heads, len(windows))),
        np.zeros((len(CHECKS), space.heads, len(windows), 2)),
    )
    dropped[KL] = rng.lognormal(0, 0.6, (space.heads, 1)) * (windows**-0.5 - 2048**-0.5)
    rounded[KL] = rng.lognormal(-3, 0.6, (space.heads, 1, 2)) * (windows > 32)[:, None]
    found = Sensitivities(space, dropped, rounded, np.zeros((space.heads, len(windows), 0)), allowed_losses(1.015))

    def solved():
        chosen = Knapsack.of(found).solve(space.budget(8))
        groups = sum(len(set(chosen[layer])) for layer in space.layers)
        return groups, windows[space.window_of(chosen)].sum(), found.losses(chosen)[KL]

    groups, tokens, loss = solved()
    monkeypatch.setattr(knapsack, "_GROUP_CHARGE", 0)
    assert groups < solved()[0]
    monkeypatch.setattr(knapsack, "_TOKEN_CHARGE", 0)
    assert tokens < solved()[1]
    assert loss < 1.05 * solved()[2]


def searched(estimates, truth):
    """The chosen plan, and the count of trials. `truth` turns estimated losses into measured ones."""
    estimator = SimpleNamespace(space=estimates.space, sensitivities=estimates, runner=SimpleNamespace(say=len))
    search = Search(estimator, Knapsack.of, lambda plan: truth(estimates.losses(plan)), rounds=0, tolerance=TOLERANCE)
    return search.smallest(), len(search.trials)


def test_answers_that_are_a_little_unlucky_at_every_size_cost_no_bytes():
    estimates = made_up(8, 4, seed=0)
    chosen, trials = searched(estimates, lambda losses: np.where(np.array(CHECKS) == TASKS, 0.035, losses))
    assert (chosen.tolist(), trials) == (Knapsack.of(estimates).smallest().tolist(), 1)


def test_one_lucky_trial_does_not_send_the_next_far_beyond_the_aims():
    estimates, seen = replace(made_up(8, 4, seed=0), allowed=np.array([1.0] + [0.025] * 4)), []
    searched(
        estimates,
        lambda losses: seen.append(losses) or losses * (len(seen) > 1) + (len(seen) == 1) * np.eye(5)[KL] * 0.6,
    )
    assert 1 < (seen[1] / estimates.allowed).max() < 1.6


@pytest.mark.parametrize("factor", [1.1, 2, 8])
def test_a_search_whose_estimates_run_low_ends_near_the_truly_smallest_plan(factor):
    estimates, scales = made_up(8, 4, seed=0), np.where(np.array(CHECKS) == KL, factor, 1)
    (chosen, trials), truth = searched(estimates, lambda losses: losses * scales), estimates.scaled(scales)
    assert (truth.losses(chosen) <= truth.allowed * (1 + TOLERANCE)).all()
    assert truth.space.size(chosen) < 1.1 * truth.space.size(Knapsack.of(truth).smallest())
    assert (factor > 1.1) < trials <= 3
