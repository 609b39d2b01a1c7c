"""Every job runs on a device that has no float64, as Apple's has not, and gives the CPU's figures."""

from contextlib import nullcontext

import pytest
import torch

import strata
from strata import StrataError
from strata.eval import sparse_v
from strata.graph import training as train

from helpers.commands import plant_few_contexts
from helpers.graphs import prose, save_case_source
from helpers.sources import texts
from helpers.stand_in_device import stand_in_device
from helpers.tiny import random_ids, tiny_model


@pytest.fixture(autouse=True)
def _few_probes(monkeypatch):
    plant_few_contexts(monkeypatch)


def on_both(job):
    expected = job("cpu")
    with stand_in_device() as device:
        return expected, job(device)


def test_localize_with_refinement_and_a_quantized_cache(source, data, fresh, tmp_path):
    def job(device):
        text = {"data": fresh, "documents": 8, "calibration_data": data, "calibration_documents": 1, "store": False}
        options = {"fraction": 0.5, "refine_documents": 8, "key_bits": 8, "recall_probes": 1, "margin": 9}
        return strata.localize(source, tmp_path / str(device)[:3], device=device, **text, **options)

    expected, found = on_both(job)
    assert found.provenance["hardware"]["device"] != "cpu"
    assert found.selection.estimated_kl == pytest.approx(expected.selection.estimated_kl, rel=1e-3)
    assert found.perplexity.ratio == pytest.approx(expected.perplexity.ratio, rel=1e-3)


def test_an_exact_audit(source, data):
    options = {"data": data, "documents": 1, "recall_probes": 1, "exact": True, "pool": 2, "store": False}
    expected, found = on_both(lambda device: strata.audit(source, device=device, **options))
    assert found.costs() == pytest.approx(expected.costs(), rel=1e-3, abs=1e-5)


def test_the_sweep_of_sparse_v(source, fresh, monkeypatch):
    monkeypatch.setattr(sparse_v, "ROUNDS", 2)
    options = {"data": fresh, "documents": 8, "tau": 0.01, "store": False}
    expected, found = on_both(lambda device: strata.evaluate_sparse_v(source, device=device, **options).sparse_v[1])
    assert (found.ratio, found.skipped) == pytest.approx((expected.ratio, expected.skipped), rel=1e-3)


@pytest.mark.parametrize(("atoms", "metric"), [("heads", "l2"), ("neurons", "fisher")])
def test_functional_modules(source, atoms, metric, monkeypatch):
    # The stand-in's tensors are of a class of their own, as otherwise only quantized ones are.
    monkeypatch.setattr("strata.functional_modules.invariance.is_plain", lambda linear: True)
    options = {"data": texts(16), "documents": 8, "atoms": atoms, "metric": metric, "bootstraps": 2, "significance": 1}
    options |= {"context": 64, "random_sets": 1, "max_clusters": 2, "invariance": True, "store": False}
    expected, found = on_both(lambda device: strata.find_modules(source, device=device, **options))
    assert found.eigenvalues == pytest.approx(expected.eigenvalues, abs=1e-3)


def test_training_a_graph_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "GATE_STEPS", 2)
    monkeypatch.setattr(train, "JOINT_STEPS", 2)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())  # it has no generator of its own
    options = {"training_examples": 30, "semantic_examples": 8, "documents": 8, "data": prose(12, 0)}
    options |= {"questions": 0, "replies": False, "generation": False, "fp8": False}  # localize's test has these
    with stand_in_device() as device:
        report = strata.train_graph(save_case_source(tmp_path / "stock"), tmp_path / "out", device=device, **options)
    assert (report.semantic.cases, strata.verify(tmp_path / "out").failures) == (8, [])


@pytest.mark.parametrize("settings", [{}, {"key_bits": 8, "value_bits": 8, "sparse_v_threshold": 0.01}], ids=str)
def test_padded_generation(settings):
    def job(device):
        model, ids = tiny_model(torch.float32, **settings).to(device), random_ids(2, 20).to(device)
        mask = (torch.arange(20) >= torch.tensor([[0], [5]])).long().to(device)
        return model.generate(ids, attention_mask=mask, max_new_tokens=4).tolist()

    expected, found = on_both(job)
    assert found == expected


def test_a_model_in_float64_is_refused_with_a_way_out(source, data):
    with stand_in_device() as device, pytest.raises(StrataError, match=r"in float64, .* Pass --dtype float32"):
        strata.audit(source, data=data, dtype="float64", device=device)
