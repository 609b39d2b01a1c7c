"""Each part of the audit measures what it claims to."""

from itertools import combinations

import numpy as np
import pytest
import torch

from strata import StrataError
from strata.corpus import Window
from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache
from strata.selection.headquotient import fisher as estimate
from strata.selection.headquotient.ablate import Ablator, Protocol, audit_exactly
from strata.selection.headquotient.fisher import audit_recall
from strata.selection.headquotient.solve import joint_cost
from strata.selection.shape import HeadIndex

from helpers.plans import dense_scorer
from helpers.recalling import COPYING, VOCAB, documents, recalling_model
from helpers.stand_in_device import stand_in_device
from helpers.tiny import ALL_LOCAL, MIXED, assert_same, masked_attention, random_ids, tiny_model, windows


def dense(model):
    return dense_scorer(model)


def fisher_of(model, documents, seed=0, store=None):
    return estimate.estimate_fisher(dense(model), documents, Runner(ResultCache(store)), seed)


@torch.no_grad()
def true_kl(model, ids, heads):
    """From two plain passes."""
    shape, first = HeadIndex.of(model.config.plan, ids.shape[1]), model.config.plan.local_slots
    local = np.isin(np.arange(shape.heads), heads)
    log_probs = []
    for modes in (None, shape.head_modes(local)):
        with model.using_head_modes(modes):
            log_probs.append(model(ids).logits.log_softmax(-1)[:, first:])
    return (log_probs[0].exp() * (log_probs[0] - log_probs[1])).sum(-1).mean().item()


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_gate_gradients_equal_autograd_through_real_gates(monkeypatch, positions):
    model, tokens = tiny_model(position_embedding=positions), random_ids(300)
    monkeypatch.setattr(estimate, "sample_labels", lambda log_probs, _: log_probs.argmax(-1, keepdim=True))
    found = estimate.gate_gradients(dense_scorer(model), tokens, torch.Generator())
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
    labels = estimate.sample_labels(probabilities.log().expand(20000, -1), torch.Generator().manual_seed(0))
    assert_same(labels[:, 0].bincount() / 20000, probabilities, 0.01)


def test_the_estimate_equals_the_true_kl_in_the_final_layer():
    """There a gate moves only its own position's logits, so the terms that F omits are zero."""
    model = tiny_model(head_modes=None, initializer_range=0.05, local_window=40)
    fisher = fisher_of(model, windows(256, 100))
    for heads in ([10], [9, 11], [9, 10, 11]):
        predicted = joint_cost(fisher, np.isin(np.arange(12), heads))
        assert predicted == pytest.approx(true_kl(model, random_ids(256, 100), heads), rel=0.1)


def test_a_head_that_writes_nothing_costs_nothing_and_the_seed_fixes_the_audit():
    model, texts = tiny_model(head_modes=ALL_LOCAL), windows(2, 40)
    model.model.layers[2].self_attn.o_proj.weight.data[:, 16:32] = 0  # both query heads of KV head 1
    first, again, other = (fisher_of(model, texts, seed) for seed in (3, 3, 4))
    assert np.flatnonzero(np.diag(first) == 0).tolist() == [7]
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("change", [{"local_window": 7}, {"sink_tokens": 1}, {"seed": 1}], ids=str)
def test_another_window_or_model_never_gets_a_stale_audit(store, change):
    before, model = fisher_of(tiny_model(), windows(1), store=store), tiny_model(**change)
    assert (
        before.tolist() != fisher_of(model, windows(1), store=store).tolist() == fisher_of(model, windows(1)).tolist()
    )


def test_an_audit_inside_the_window_is_refused():
    with pytest.raises(StrataError, match="longer than the window"):
        fisher_of(tiny_model(), windows(1, 8))


def test_the_audit_keeps_one_layers_activations_however_deep_the_model():
    def most_saved(layers):
        model, live, sizes = tiny_model(num_hidden_layers=layers, head_modes=None), set(), [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                live.add((id(self), tensor.numel()))
                sizes.append(sum(size for _, size in live))

            def __del__(self):
                live.remove((id(self), self.tensor.numel()))

        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            estimate.gate_gradients(dense_scorer(model), random_ids(200), torch.Generator())
        return max(sizes)

    assert most_saved(8) - most_saved(2) == 6 * 200 * 24  # each further layer's input


def test_the_parts_in_recall_need_no_float64_on_the_models_device():
    texts = [Window(torch.tensor(ids), None, "", "") for ids in documents(1)]
    model, inputs = recalling_model(), (texts, np.arange(1, VOCAB), Runner(), 1)
    expected = audit_recall(dense(model), *inputs).parts
    with stand_in_device() as device:
        np.testing.assert_allclose(audit_recall(dense(model.to(device)), *inputs).parts, expected, rtol=1e-3, atol=1e-6)


def test_recall_is_credited_to_the_head_that_copies_though_text_never_needs_it():
    model, texts = recalling_model(), [Window(torch.tensor(ids), None, "", "") for ids in documents(2)]
    recall = audit_recall(dense(model), texts, np.arange(1, VOCAB), Runner(), probes=8)
    assert (recall.reference > 0.9, recall.parts[COPYING] > 0.8, sum(recall.parts)) == (True, True, pytest.approx(1))
    assert np.diag(fisher_of(model, texts))[COPYING] < 1e-9


def test_a_model_that_cannot_recall_has_no_parts():
    recall = audit_recall(dense(tiny_model()), windows(2, 128), np.arange(97), Runner(), probes=3)
    assert (recall.parts, recall.probes, recall.reference < 0.2) == (None, 3, True)


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_an_ablation_equals_two_plain_passes_whatever_came_before(positions):
    model, ids = tiny_model(position_embedding=positions), random_ids(1, 300)
    ablator = Ablator(dense_scorer(model), ids[0])
    for heads in [(10,), (0, 10), (0, 11), (0, 11), (4,), (3, 4, 5), (), (2, 7, 9)]:
        assert ablator.kl(heads) == pytest.approx(true_kl(model, ids, heads), rel=1e-9, abs=1e-15)


def test_an_ablation_runs_only_the_layers_that_changed():
    model, ran = tiny_model(), []
    ablator = Ablator(dense_scorer(model), random_ids(40))
    for number, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_hook(lambda *_, number=number: ran.append(number))
    for heads in [(3, 6), (3, 9), (3, 10)]:
        ablator.kl(heads)
    assert ran == [1, 2, 3, 2, 3, 3]


def test_the_default_protocol_is_the_releases():
    protocol = Protocol.of(384, None, None, None)
    triples = set(protocol.draw_triples(protocol.choose_pool(np.arange(384)), seed=0))
    assert (protocol.pool, protocol.pairs, len(triples)) == (118, 6903, 128)


def test_an_exact_audit_ablates_each_head_each_pair_of_the_cheapest_and_some_triples():
    shape = {"num_hidden_layers": 2, "num_attention_heads": 60, "num_key_value_heads": 60, "head_dim": 2}
    model, ids = tiny_model(**shape, head_modes=None, initializer_range=0.03), random_ids(1, 16)
    exact = audit_exactly(dense(model), windows(1, 16), Protocol.of(120, 20, None, None), Runner())
    assert [len(part) for part in (exact.singles, exact.pool, exact.pairs, set(exact.triples))] == [120, 20, 190, 128]
    assert exact.pool == sorted(np.argsort(exact.singles)[:20])
    costs, couples = exact.costs(np.eye(120)), list(combinations(exact.pool, 2))
    for number in (0, 95, 189):
        assert exact.pairs[number] == pytest.approx(true_kl(model, ids, couples[number]), rel=1e-6)
        assert joint_cost(costs, np.isin(np.arange(120), couples[number])) == pytest.approx(exact.pairs[number])
    assert exact.triple_kl[-1] == pytest.approx(true_kl(model, ids, exact.triples[-1]), rel=1e-6)
    assert exact.pairs_suffice
    assert exact.fits["triples_from_pairs"].error_90 < exact.fits["triples_from_singles"].median_error


def test_pairs_do_not_suffice_where_every_head_changes_everything():
    exact = audit_exactly(dense(tiny_model(initializer_range=1.0)), windows(1), Protocol.of(12, 6, None, 1.0), Runner())
    assert (exact.pairs_suffice, len(exact.triples)) == (False, 20)
    assert exact.pool == sorted(np.argsort(exact.singles)[-6:])
