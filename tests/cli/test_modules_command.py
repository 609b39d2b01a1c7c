"""`strata modules`, as a user runs it."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import strata
from strata.functional_modules import invariance
from strata.functional_modules.atoms import Atoms
from strata.functional_modules.cluster import REST, Partition
from strata.functional_modules.report import recall_overlap
from strata.selection.headquotient.fisher import RecallAudit
from strata.selection.shape import HeadIndex
from strata.workflows import modules

from helpers.recalling import documents
from helpers.sources import save_source, stock_model, texts
from helpers.tiny import tiny_config

TRANSFORMATIONS = ["replay", "rescale", "split_free", "split_matched", "split_merged", "raw_baseline"]
NEURONS = [list(range(0, 18)), list(range(18, 32)), list(range(32, 44))]  # and four dead ones
HEADS = [["1.0", "1.2"], ["1.1", "1.3"]]
QUICK = ["--documents", 8, "--causal-documents", 8, "--starts", 1, "--bootstraps", 5]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "texts.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(20)))
    return path


@pytest.fixture(scope="module")
@torch.no_grad()
def planted(tmp_path_factory):
    """A Llama whose layer 1 has groups of neurons, and of heads, that read and write nearly the same."""
    model = stock_model(num_key_value_heads=4)
    mlp, attention = model.model.layers[1].mlp, model.model.layers[1].self_attn
    for rows in (mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T):
        for group in NEURONS:
            rows[group] = rows[group[0]] + 0.25 * rows[group]
    mlp.down_proj.weight[:, 44:] = 0
    for rows in (attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight, attention.o_proj.weight.T):
        rows[16:] = rows[:16] + 0.1 * rows[16:]
    return save_source(tmp_path_factory.mktemp("planted") / "model", model)


@pytest.fixture
def pictures(monkeypatch):
    figures, save = {}, Figure.savefig

    def keep(figure, path, **options):
        figures[path.name] = figure
        save(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    return figures


@pytest.mark.parametrize("metric", ["l2", "fisher"])
def test_neurons_planted_in_real_weights_are_found_and_survive(metric, planted, text, command, tmp_path, pictures):
    flags = ["--atoms", "neurons", "--metric", metric, "--invariance", "--split-atoms", 5, "--out", "out", "--json"]
    status, out, _ = command("modules", planted, "--data", text, *QUICK, *flags)
    result = json.loads(out)
    assert (status, result["format"], result["version"], result["layer"]) == (0, "strata-modules", 1, 1)
    assert (result["modules"], result["dead"], result["rest"]) == (NEURONS, [44, 45, 46, 47], 4)
    assert all(module["within"] > 3 * module["outside"] for module in result["cohesion"])
    rows = {row["transformation"]: row for row in result["invariance"]}
    assert list(rows) == TRANSFORMATIONS
    for name in ("replay", "rescale", "split_merged"):
        assert (rows[name]["adjusted_rand"], rows[name]["exact_recovery"], rows[name]["best_jaccard"]) == (
            1,
            True,
            [1] * 3,
        )
    assert (rows["split_merged"]["split_pairs_together"], rows["split_merged"]["coverage"]) == (1, 49 / 53)
    assert rows["raw_baseline"]["adjusted_rand"] < 1
    assert all(
        row["applied_to"] == "weights" and row["max_logit_difference"] < 1e-4 for row in result["invariance"][1:]
    )
    assert [effect["size"] for effect in result["causal"]["effects"]] == [18, 14, 12]
    finding, causal = (set(part["text_sha256"]) for part in result["provenance"]["data"].values())
    assert (len(finding), len(causal), len(finding | causal)) == (8, 8, 16)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"modules.json", "coupling.png"}
    assert json.loads((tmp_path / "out" / "modules.json").read_text()) == result
    assert [axes.images[0].get_array().shape for axes in pictures["coupling.png"].axes[:2]] == [(48, 48), (44, 44)]


@pytest.mark.parametrize(("gate", "metric"), [("local", "fisher"), ("output", "l2")])
def test_heads_are_drawn_in_their_modules_order_and_beside_the_plan(
    gate, metric, planted, text, command, tmp_path, pictures
):
    plan = [["LOCAL", "GLOBAL", "GLOBAL", "GLOBAL"], ["GLOBAL"] * 4, ["GLOBAL", "GLOBAL", "LOCAL", "LOCAL"]]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    flags = ["--layer", 1, "--gate", gate, "--metric", metric, "--plan", "plan.json", "--invariance", "--out", "out"]
    status, out, _ = command("modules", planted, "--data", text, *QUICK, *flags)
    result = json.loads((tmp_path / "out" / "modules.json").read_text())
    assert (status, result["modules"], result["head_modes"]) == (0, HEADS, plan)
    assert [row["applied_to"] for row in result["invariance"]] == [None, "weights", "gram", "gram", "gram", "weights"]
    assert "Module 1    1.1, 1.3." in out
    assert "rescale: ARI 1.00, recovered exactly" in out
    matrix = pictures["coupling.png"].axes[0].images[0].get_array()
    assert min(matrix[0, 1], matrix[2, 3]) > 0.8 > np.abs(matrix[:2, 2:]).max()
    left, right = pictures["module_map.png"].axes
    assert {label.get_position(): label.get_text() for label in left.texts} == {(1, h): str(h % 2) for h in range(4)}
    is_colored = np.ptp(right.collections[0].get_array(), axis=-1) > 0  # a global head is grey
    assert np.array_equal(is_colored.T, np.array(plan) == "LOCAL")


def test_a_dead_layer_has_no_module_and_its_invariance_is_flagged(text, command, tmp_path):
    model = stock_model("gpt2", n_inner=16)
    model.transformer.h[0].mlp.c_proj.weight.data.zero_()
    flags = ["--atoms", "neurons", "--layer", 0, "--invariance", "--out", "out"]
    status, out, _ = command("modules", save_source(tmp_path / "model", model), "--data", text, *QUICK, *flags)
    result = json.loads((tmp_path / "out" / "modules.json").read_text())
    assert (status, result["modules"], result["dead"], "causal" in result) == (0, [], list(range(16)), False)
    assert [(row["both_empty"], row["adjusted_rand"]) for row in result["invariance"][:5]] == [(True, None)] * 5
    assert result["invariance"][1]["applied_to"] == "activations"
    assert "replay: no module before or after, so no ARI" in out
    assert "no evidence of invariance" in " ".join(result["notes"])


def test_the_heads_that_recall_are_named(recalling, tmp_path):
    result = strata.find_modules(
        recalling / "model", tmp_path / "out", data=documents(8), causal_documents=0, recall_probes=2
    )
    assert (result.atoms, result.metric, result.layer, result.atom_count) == ("heads", "fisher", None, 8)
    assert result.recall.heads == ["1.2"]
    assert "The text gave 8 of the 32 documents asked for to find modules." in result.notes
    assert (tmp_path / "out" / "module_map.png").is_file()


def test_the_recall_heads_are_held_against_each_module():
    labels = np.array([0, 0, 0, 1, 1, REST])
    config = tiny_config(num_hidden_layers=2, head_modes=None)
    found = Partition(labels, np.arange(6), np.eye(6), 2, [], labels > 9)
    heads = HeadIndex.of(config.plan, 64), Atoms.of(config, config.plan, "heads", "local", None)
    overlap = recall_overlap(RecallAudit(1, 10, 0.9, [0.1, 0.0, 0.0, 0.2, 0.4, 0.3]), *heads, found)
    assert (overlap.heads, overlap.modules, overlap.best_module) == (["1.1", "1.2", "1.0"], [1, None, 1], 1)
    assert [overlap.jaccard, *overlap.share_by_module] == pytest.approx([2 / 3, 0.1, 0.6])
    assert recall_overlap(RecallAudit(1, 10, 0.9, [0, 0, 0, 0, 0, 1.0]), *heads, found).best_module is None
    assert recall_overlap(RecallAudit(1, 10, 0.0, None), *heads, found) is None


def test_a_seed_fixes_the_result_and_other_text_can_serve_the_causal_check(planted):
    options = {"atoms": "neurons", "data": texts(8), "causal_data": texts(17), "starts": 1, "store": False}
    first, again, other = (strata.find_modules(planted, **options, seed=seed) for seed in (3, 3, 4))
    assert first == again
    assert first.causal.effects != other.causal.effects
    assert (first.documents, first.causal.documents) == (8, 9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layer 3", "--layer 3 is out of range: this model has 3 layers (0-2)"),
        ("--atoms neurons --layer -1", "--layer must be a whole number from 0 to"),
        ("--documents 7", "--documents must be a whole number from 8 to"),
        ("", "Found 14 usable documents"),
        ("--causal-documents 3", "must be 0, or at least 8"),
        ("--causal-documents 0 --causal-data other.txt", "contradict"),
        ("--atoms layers", "--atoms must be heads or neurons"),
        ("--metric l1", "--metric must be l2 or fisher"),
        ("--gate open", "--gate must be local or output"),
        ("--normalization none", "cosine or dice"),
        ("--atoms neurons --gate local", "only with --atoms heads"),
        ("--together 80", "--together must be above 0 and at most 1"),
        ("--significance nan", "--significance must be above 0"),
        ("--min-clusters 5 --max-clusters 4", "--max-clusters 4 is below --min-clusters 5"),
        ("--bootstraps 1", "--bootstraps must be a whole number from 2 to"),
        ("--split-atoms 4", "only with --invariance"),
        ("--invariance --max-exponent 99", "from 1 to 16"),
        ("--window 200", "leaves nothing to measure"),
        ("--window 120", "no room to test recall"),
        ("--out .", "already exists"),
    ],
)
def test_bad_input_is_named_before_any_weight_is_read(flags, message, source, data, command, tmp_path, monkeypatch):
    monkeypatch.setattr(modules.LoadedModel, "load", None)
    status, out, err = command("modules", source, "--data", data, "--out", "out", "--json", *flags.split())
    assert (status, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in err


def test_a_short_corpus_too_little_memory_and_a_missing_library_are_named(source, monkeypatch):
    with pytest.raises(strata.StrataError, match=r"Found 7 usable documents .* resampling needs 8"):
        strata.find_modules(source, data=texts(7), causal_documents=0)
    monkeypatch.setattr(modules.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(strata.StrataError, match="Gram matrices of 48 atoms need"):
        strata.find_modules(source, atoms="neurons")
    monkeypatch.setitem(sys.modules, "sklearn.cluster", None)
    with pytest.raises(strata.StrataError, match=r"needs scikit-learn.*\[modules\]"):
        strata.find_modules(source)


def test_nothing_is_written_if_the_logits_move_or_a_picture_fails(planted, text, command, tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError("No space left on device")

    arguments = "modules", planted, "--data", text, "--atoms", "neurons", "--metric", "l2", *QUICK, "--out", "out"
    monkeypatch.setattr(invariance, "matrix_of", lambda linear, _: 2 * linear.weight)
    monkeypatch.setattr(modules, "draw_couplings", full_disk)
    status, _, err = command(*arguments, "--invariance")
    assert (status, "Rescaling moved the logits" in err) == (1, True)
    status, _, err = command(*arguments)
    assert (status, "No space left" in err, list(tmp_path.iterdir())) == (2, True, [])
