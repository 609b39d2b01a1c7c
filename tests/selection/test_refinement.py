"""--refine-documents: the slopes at a plan are real, and they correct an audit."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import strata
from strata import StrataError
from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache
from strata.selection.headquotient.audit import lower_triangle, read_audit
from strata.selection.headquotient.refine import loss_slopes, shrunk_mean

from helpers.plans import dense_scorer
from helpers.recalling import COPYING, documents
from helpers.tiny import assert_same, masked_attention, tiny_model, windows

TEXT = {"data": documents(8, seed=1), "calibration_data": documents(30, seed=2), "fp8": False}


def modes_in(folder):
    return np.ravel(json.loads((folder / "plan.json").read_text())["head_modes"])


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_the_slopes_equal_autograd_through_real_gates_at_the_plan(positions, store):
    model, texts, local = tiny_model(position_embedding=positions), windows(1, 300), np.arange(12) % 5 < 3
    for plan in (~local, local):  # the store must tell them apart
        (found,) = loss_slopes(dense_scorer(model), texts, plan, Runner(ResultCache(store)))

    gates, tokens = torch.tensor(local, dtype=torch.float64).view(4, 3).requires_grad_(), texts[0].tokens

    def gated(router, args, _):
        dense, near = (masked_attention(args[0], *args[1], [mode] * 3, 6, 2) for mode in ("GLOBAL", "LOCAL"))
        return dense + gates[router.layer_idx].repeat_interleave(2)[:, None, None] * (near - dense)

    for layer in model.model.layers:
        layer.self_attn.router.register_forward_hook(gated)
    torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, 8:-1], tokens[9:]).backward()
    assert_same(torch.tensor(found), gates.grad.flatten())


def test_a_mean_within_its_noise_counts_for_nothing():
    rows = np.array([[3.0, 0, -1, 1], [3.0, 0, -3, -2]])
    assert shrunk_mean(rows).tolist() == [3, 0, -1.5, 0]


def test_refining_corrects_an_audit_that_underrates_the_costliest_head(recalling, tmp_path):
    audit = read_audit(recalling)
    costs = audit.costs()
    costs[7] = costs[:, 7] = 0
    recall = replace(audit.recall, parts=np.eye(8)[COPYING].tolist())  # or its noise would keep head 7 global
    audit = replace(audit, fisher=lower_triangle(costs), recall=recall)
    options = {"selection_rounds": 0, "audit": audit, "fraction": 0.75, **TEXT}
    plain = strata.localize(recalling / "model", tmp_path / "plain", **options)
    refined = strata.localize(recalling / "model", tmp_path / "refined", refine_documents=17, **options)
    assert modes_in(tmp_path / "plain")[[COPYING, 7]].tolist() == ["GLOBAL", "LOCAL"]
    assert modes_in(tmp_path / "refined")[[COPYING, 7]].tolist() == ["GLOBAL", "GLOBAL"]
    assert refined.perplexity.ratio < plain.perplexity.ratio
    assert "refined on 17 documents" in refined.selection.method

    hashes = set(refined.provenance["data"]["refinement"]["tokens_sha256"])
    assert (len(hashes), set(refined.selection.document_hashes) - set(audit.document_hashes)) == (17, hashes)
    with pytest.raises(StrataError, match="--skip-selection-documents"):
        strata.evaluate_perplexity(tmp_path / "refined", data=TEXT["calibration_data"])


def test_a_refined_plan_keeps_the_constraints(command, source, data, fresh, tmp_path):
    text = ["--data", fresh, "--calibration-data", data, "--calibration-documents", 1, "--refine-documents", 8]
    options = ["--fraction", 0.5, "--force-global", "0.0", "--force-local", "1.0", "--graph-heads", 1, "--margin", 9]
    status, _, _ = command("localize", source, "--out", tmp_path / "out", *text, *options)
    modes = modes_in(tmp_path / "out")
    assert (status, "refined on 8 documents" in (tmp_path / "out" / "README.md").read_text()) == (0, True)
    assert (modes[0], modes[2], (modes == "LOCAL_GRAPH").sum(), (modes != "GLOBAL").sum()) == ("GLOBAL", "LOCAL", 1, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"refine_documents": 7}, "from 8 to"), ({"refine_documents": 8, "max_ratio": 1.01}, "a plan of one size")],
)
def test_a_refinement_that_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(StrataError, match=message):
        strata.localize("no-model", tmp_path / "out", **options)
