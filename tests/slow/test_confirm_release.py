"""`strata confirm --release`: the check that an import is right."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import strata
from strata import StrataConfig, StrataError
from strata.convert.hub import Files
from strata.convert.release.names import KeyMap
from strata.eval.checks.release import Record, check_release
from strata.workflows.references import ReleaseReference

from helpers.commands import small_samples  # noqa: F401
from helpers.plain_decoder import fused_logits
from helpers.releases import BUNDLE, DENSE, EXPORT, MODES, WEIGHTS, WINDOW, G, write

SMOKE = ["--documents", 8, "--semantic-examples", 64]


@pytest.fixture
def release(releases, tmp_path):
    return shutil.copytree(releases["fused"], tmp_path / "release", ignore=shutil.ignore_patterns("SHA256SUMS"))


def swapped(weights):
    """As a decoder would store them whose w3 is the gate, which the table reads the other way."""
    return {
        name.replace("w1", "wx").replace("w3", "w1").replace("wx", "w3"): tensor for name, tensor in weights.items()
    }


def test_the_smoke_test_prints_our_figures_beside_the_frozen_ones(imported, releases, command):
    status, out, _ = command("confirm", imported, "--release", releases["split"], *SMOKE, "--out", "results")
    report = json.loads(Path("results/report.json").read_text())
    ids = torch.tensor(np.load(releases["split"] / BUNDLE)["tokens"][:8].astype(int))
    logits = [fused_logits(WEIGHTS, modes, WINDOW, ids)[:, :-1].transpose(1, 2) for modes in ([[G] * 4] * 3, MODES)]
    dense, planned = (float(torch.nn.functional.cross_entropy(part, ids[:, 1:]).exp()) for part in logits)
    assert status == 0
    assert [report["perplexity"][side] for side in ("reference", "candidate")] == pytest.approx([dense, planned], 1e-5)
    assert f"passed: ratio {report['perplexity']['ratio']:.5f}" in out
    assert "the authors' figures are ratio 1.001463, 1.001315 to 1.001611" in out
    assert "Semantic cases not run: the model has no graph adapter" in out
    assert (report["semantic"]["requested"], report["semantic"]["passed"]) == (64, None)
    assert (report["release"]["comparable"], report["release"]["matches_frozen"]) == (False, None)
    assert "retrieval" not in report
    assert "1.001463, 1.001315 to 1.001611, second half 1.002006" in Path("results/summary.md").read_text()


def test_a_mapping_that_spoils_both_models_alike_fails_on_absolute_perplexity(release, command):
    for name in (EXPORT, DENSE):
        write(release, name, swapped(WEIGHTS))
    assert command("convert", release, "--out", "wrong")[0] == 0
    status, out, _ = command("confirm", "wrong", "--release", release, "--json")
    report = json.loads(out)
    assert (status, report["perplexity"]["passed"], report["release"]["plausible"]) == (1, True, False)
    assert "probably misread" in report["verdict"]["reasons"][0]
    assert command("eval", "ppl", "wrong", "--release", release, "--max-perplexity", 1e9)[0] == 0

    write(Path(), "map.json", {"blocks.{layer}.ffn.w3": "gate_proj", "blocks.{layer}.ffn.w1": "up_proj"})
    assert command("convert", release, "--out", "right", "--key-map", "map.json")[0] == 0
    assert command("confirm", "right", "--release", release)[0] == 0  # the folder remembers its key map


@pytest.mark.parametrize("spoiled", [EXPORT, DENSE])
def test_one_spoiled_checkpoint_fails_too(release, tmp_path, spoiled):
    write(release, spoiled, swapped(WEIGHTS))
    strata.convert_model(release, tmp_path / "out")
    verdict = strata.confirm(tmp_path / "out", release=release, max_perplexity=1e9).verdict
    assert not verdict.passed
    assert "--dry-run" in verdict.advice[0]


def test_recall_is_checked_when_asked_for(imported, releases):
    report = strata.confirm(imported, release=releases["split"], retrieval_documents=8)
    assert report.retrieval.documents == 8


def test_the_frozen_figures_judge_only_the_run_that_they_come_from(published, imported, releases):
    modes = json.loads((published / "selection/Q25/plan.json").read_text())["head_modes"]
    reference = ReleaseReference(Files.find(published), KeyMap())
    runs = [(modes, 470, 8192), (modes, 8, 8192), (modes, 470, 4096), ([*modes[-2::-1], modes[-1]], 470, 8192)]
    assert [reference.record(StrataConfig(head_modes=m).plan, *run).comparable for m, *run in runs] == [True] + [
        False
    ] * 3

    measured = strata.evaluate_perplexity(imported, release=releases["split"]).perplexity
    near, far = replace(measured, reference=20.0, ratio=1.0015), replace(measured, reference=20.0, ratio=1.003)
    cases = [(near, True, None), (far, True, None), (far, False, None), (near, True, 19.9), (near, True, 15.0)]
    outcomes = [check_release(result, 3000, Record(*record), None).passed for result, *record in cases]
    assert outcomes == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("record", "found"),
    [
        (
            {"ppl": {"dense_ppl": 21.5, "q25_ppl": 21.6, "ratio": 1.001, "by_language": {"kk": {"dense_ppl": 30.0}}}},
            21.5,
        ),
        ({"dense": {"perplexity": 21.5}, "4k_8k": {"dense_ppl": 20.0}}, 21.5),
        ({"a": {"dense_ppl": 21.5}, "b": {"dense_ppl": 25.0}}, None),
    ],
)
def test_a_recorded_dense_perplexity_counts_only_if_it_is_the_only_one(release, record, found):
    write(release, "artifacts/postreview.json", record)
    assert ReleaseReference(Files.find(release), KeyMap()).record(StrataConfig().plan, 8, 64).perplexity == found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "mine.jsonl"}, "leave out --data and --reference"),
        ({"release": None, "max_perplexity": 30}, "apply only with --release"),
        ({"max_perplexity": float("nan")}, "above 1 and finite"),
        ({"semantic_examples": 0}, "--semantic-examples must be"),
        ({"documents": 4}, "from 8 to"),
    ],
)
def test_options_that_do_not_fit_are_refused(imported, releases, options, message):
    with pytest.raises(StrataError, match=message):
        strata.confirm(imported, **{"release": releases["split"]} | options)


def test_another_model_or_folder_is_refused(localized, imported, releases):
    with pytest.raises(StrataError, match="Was the model imported from this release"):
        strata.confirm(localized, release=releases["split"])
    with pytest.raises(StrataError, match="is not the release"):
        strata.confirm(imported, release=localized)
    with pytest.raises(StrataError, match="needs `strata convert` first"):
        strata.confirm(releases["split"])
