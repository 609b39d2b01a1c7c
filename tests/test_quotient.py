"""The audit is the gradient that it claims to be, and selection uses its pair terms."""

from itertools import combinations

import numpy as np
import pytest
import torch
from tiny import ALL_LOCAL, MIXED, assert_same, masked_attention, random_ids, tiny_model

from strata import StrataError
from strata.quotient import audit
from strata.quotient.selection import final_layer, local_head_count, select_heads, to_head_modes


def cost(fisher, local):
    return fisher[np.ix_(local, local)].sum() / 2


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_gate_gradients_equal_autograd_through_real_gates(monkeypatch, positions):
    model, tokens = tiny_model(position_embedding=positions), random_ids(300)
    monkeypatch.setattr(audit, "_sample", lambda log_probs, _: log_probs.argmax(-1, keepdim=True))
    found = audit.gate_gradients(model, tokens, torch.Generator())
    assert model.config.head_modes == MIXED
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())

    gates = torch.zeros(4, 3, 300, dtype=torch.float64, requires_grad=True)

    def gated(router, args, _):
        dense, local = (masked_attention(args[0], *args[1], [mode] * 3, 6, 2) for mode in ("GLOBAL", "LOCAL"))
        return dense + gates[router.layer_idx].repeat_interleave(2, 0)[..., None] * (local - dense)

    for layer in model.model.layers:
        layer.self_attn.router.register_forward_hook(gated)
    model(tokens[None]).logits.log_softmax(-1).max(-1).values.sum().backward()
    assert_same(found, gates.grad.flatten(0, 1))


def test_labels_are_drawn_from_the_models_distribution():
    probabilities = torch.tensor([0.1, 0.0, 0.6, 0.3])
    labels = audit._sample(probabilities.log().expand(20000, -1), torch.Generator().manual_seed(0))
    assert_same(labels[:, 0].bincount() / 20000, probabilities, 0.01)


@pytest.mark.parametrize("heads", [[10], [9, 11], [9, 10, 11]])
def test_the_estimate_equals_the_true_kl_in_the_final_layer(heads):
    """There a gate moves only its own position's logits, so the terms between positions that F omits are zero."""
    model, ids = tiny_model(head_modes=None, initializer_range=0.05, local_window=40), random_ids(24, 100)
    local = np.isin(np.arange(12), heads)
    estimate = audit.audit_heads(model, list(ids)).estimated_kl(local)
    with torch.no_grad():
        dense = model(ids).logits.log_softmax(-1)[:, 42:]
        planned = model.set_head_modes(to_head_modes(local, 4))(ids).logits.log_softmax(-1)[:, 42:]
    assert estimate == pytest.approx((dense.exp() * (dense - planned)).sum(-1).mean().item(), rel=0.1)


def test_a_head_that_writes_nothing_is_chosen_first_and_the_seed_fixes_the_audit():
    model, windows = tiny_model(head_modes=ALL_LOCAL), list(random_ids(2, 40))
    model.model.layers[2].self_attn.o_proj.weight.data[:, 16:32] = 0  # both query heads of KV head 1
    first, again, other = (audit.audit_heads(model, windows, seed=seed).fisher for seed in (3, 3, 4))
    assert to_head_modes(select_heads(first, 1), 4)[2] == ["GLOBAL", "LOCAL", "GLOBAL"]
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_an_audit_inside_the_window_is_refused():
    with pytest.raises(StrataError, match="longer than the window"):
        audit.audit_heads(tiny_model(), [random_ids(8)])


def test_heads_whose_errors_cancel_beat_heads_that_are_cheaper_alone():
    effects = np.array([[1.0, 0.0], [0.9, 0.1], [-1.05, 0.0]])
    assert select_heads(effects @ effects.T, 2).tolist() == [True, False, True]


@pytest.mark.parametrize("count", [1, 4, 9, 10])
@pytest.mark.parametrize("seed", range(5))
def test_no_single_exchange_improves_a_selection(seed, count):
    effects = np.random.default_rng(seed).normal(size=(10, 6))
    fisher = effects @ effects.T
    local = select_heads(fisher, count)
    assert local.sum() == count
    for pair in combinations(range(10), 2):
        other = local ^ np.isin(np.arange(10), pair)
        assert other.sum() != count or cost(fisher, other) >= cost(fisher, local) - 1e-9


@pytest.mark.parametrize("seed", range(5))
def test_reserved_heads_are_chosen_even_when_they_cost_most(seed):
    reserved = final_layer(12, layers=3)
    effects = np.random.default_rng(seed).normal(size=(12, 20)) * np.where(reserved, 5, 1)[:, None]
    fisher = effects @ effects.T
    local = select_heads(fisher, 5, reserved, at_least=2)
    assert (local.sum(), local[8:].sum(), select_heads(fisher, 5)[8:].sum()) == (5, 2, 0)
    for pair in combinations(range(12), 2):
        other = local ^ np.isin(np.arange(12), pair)
        assert other.sum() != 5 or other[8:].sum() < 2 or cost(fisher, other) >= cost(fisher, local) - 1e-9


def test_the_count_is_the_nearest_with_halves_rounded_up():
    assert [local_head_count(*case) for case in [(0.25, 144), (0.25, 90), (0.1, 24), (1, 7)]] == [36, 23, 2, 7]
