"""The search behind --max-ratio, and replications."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import strata
from strata import StrataError
from strata.corpus import Data
from strata.eval.report import read_report
from strata.eval.statistics import compare_perplexity
from strata.runtime.scoring import StrataScorer
from strata.selection.headquotient.audit import read_audit
from strata.selection.headquotient.frontier import forecast

from helpers.commands import load, small_samples  # noqa: F401
from helpers.recalling import COPYING, documents

TEXT = {
    "data": documents(8, seed=1),
    "calibration_data": documents(30, seed=2),
    "calibration_documents": 2,
    "fp8": False,
}


def test_the_forecast_holds_the_next_interval_about_nine_times_in_ten():
    rng, held = np.random.default_rng(0), 0

    def measure(count):
        return compare_perplexity(np.full(count, 3.0), 3 + rng.normal(0.01, 0.004, count), np.ones(count))

    for _ in range(200):
        held += forecast(measure(16), 32) > measure(32).interval[1]
    assert 0.85 < held / 200 < 0.97
    assert forecast(SimpleNamespace(ratio=1.01, interval=(1.01, 1.01), documents=8), 32) == 1.01


def test_the_search_stops_at_the_ratio_and_confirms_one_plan_on_untouched_text(recalling, tmp_path, monkeypatch):
    confirming, seen, states = torch.tensor(TEXT["data"]), set(), StrataScorer.states

    def watched(scorer, tokens):
        if scorer.plan.has_local_heads and ((confirming == tokens).float().mean(1) > 0.5).any():
            seen.add(scorer.plan)
        return states(scorer, tokens)

    monkeypatch.setattr(StrataScorer, "states", watched)
    report = strata.localize(recalling / "model", out := tmp_path / "out", max_ratio=1.04, **TEXT)
    chosen, points = report.kv.local_heads, {point.local_heads: point for point in report.frontier.points}
    assert (chosen, 1.02 < points[chosen].forecast < 1.04) == (4, True)
    assert chosen == max(count for count, point in points.items() if point.passed)
    assert points[chosen].kv_saved == pytest.approx(1 - report.kv.ratio)
    assert (len(seen), report.perplexity.margin, report.verdict.passed) == (1, 1.04, True)
    parts = [
        set(report.provenance["data"][part]["tokens_sha256"]) for part in ("calibration", "search", "confirmation")
    ]
    assert (list(map(len, parts)), len(set.union(*parts))) == ([2, 16, 8], 26)
    assert set(load(out / "plan.json")["selection"]["document_hashes"]) == parts[0] | parts[1]
    assert (read_report(out), "(frontier.png)" in (out / "README.md").read_text()) == (report, True)
    assert (out / "frontier.png").read_bytes().startswith(b"\x89PNG")


def test_recall_stops_the_search_where_the_ratio_would_not(recalling, tmp_path):
    report = strata.localize(recalling / "model", tmp_path / "out", max_ratio=2, min_recall=0.5, **TEXT)
    assert np.flatnonzero(np.ravel(load(tmp_path / "out" / "plan.json")["head_modes"]) == "GLOBAL").tolist() == [
        COPYING
    ]
    assert report.retrieval.passed


def test_the_search_asks_the_model_when_the_audit_is_wrong_about_recall(recalling, tmp_path):
    audit = read_audit(recalling)
    too_kind = replace(audit, recall=replace(audit.recall, parts=[0, 0, 0, 0, 0, 0, 0.01, 0.99]))
    report = strata.localize(
        recalling / "model", tmp_path / "out", audit=too_kind, max_ratio=2, selection_rounds=0, **TEXT
    )
    lost = [point for point in report.frontier.points if point.retained < 0.1]
    assert (bool(lost), any(point.passed for point in lost)) == (True, False)
    assert (report.kv.local_heads >= 5, report.verdict.passed) == (True, True)


def test_when_nothing_passes_the_smallest_plan_is_confirmed_and_fails(recalling, tmp_path):
    options = {"max_ratio": 1.0001, "force_local": "1.3", "min_recall": 0, "search_documents": 8}
    report = strata.localize(recalling / "model", tmp_path / "out", **options, **TEXT)
    assert (report.kv.local_heads, report.verdict.passed) == (1, False)
    assert any("No plan kept 1.0001" in note for note in report.notes)


def test_replications_have_their_own_seeds_and_text_and_change_nothing_else(source, data, fresh, tmp_path):
    options = {"data": fresh, "calibration_data": data, "calibration_documents": 1, "fraction": 0.5, "seed": 5}
    options |= {"recall_probes": 1, "fp8": False}
    alone = strata.localize(source, tmp_path / "alone", margin=2, **options)
    report = strata.localize(source, out := tmp_path / "out", margin=2, replications=2, **options)
    assert (replace(report, replication=None), read_report(out)) == (alone, report)
    for name in ("config.json", "plan.json"):
        assert load(out / name) == load(tmp_path / "alone" / name)
    paths = [out / "plan.json", *(out / "replications" / f"seed-{seed}" / "plan.json" for seed in (6, 7))]
    plans, result = list(map(load, paths)), report.replication
    assert len({digest for plan in plans for digest in plan["selection"]["document_hashes"]}) == 3 * 2
    local = [set(np.flatnonzero(np.ravel(plan["head_modes"]) == "LOCAL")) for plan in plans]
    assert result.shared == [[len(one & other) for other in local] for one in local]
    assert result.shared_by_all == len(set.intersection(*local))
    used = report.provenance["data"]["confirmation"]["text_sha256"]
    same = [
        document.content
        for document in Data(fresh).documents()
        if hashlib.sha256(document.content.encode()).hexdigest() in used
    ]
    again = strata.evaluate_perplexity(source, plan=paths[2], data=same, seed=7, margin=2, store=False)
    last = result.campaigns[2]
    assert (last.seed, last.interval, last.plan_sha256) == (
        7,
        again.perplexity.interval,
        again.provenance["plan_sha256"],
    )
    assert strata.verify(out).passed


def test_the_terminal_counts_the_replications_and_the_card_has_each_verdict(command, source, data):
    options = ["--data", data, "--replications", 2, "--margin", 1, "--fraction", 1, "--recall-probes", 1, "--no-fp8"]
    status, out, _ = command("localize", source, "--out", "out", *options)
    card = Path("out/README.md").read_text()
    assert (status, "seed 1: FAILED" in card, "seed 2: FAILED" in card) == (1, True, True)
    assert "0 of 2 passed; 6 heads are local in every plan" in out
    assert "2 of 2 replications failed" in card


def test_too_little_text_for_every_campaign_is_refused_before_any_work(recalling, tmp_path, passes):
    with pytest.raises(StrataError, match="calibration needs 36 not among"):
        strata.localize(recalling / "model", tmp_path / "out", max_ratio=1.01, replications=3, **TEXT)
    assert (passes, os.listdir(tmp_path)) == ([], [])
