"""A stage that reads less than the context takes the context's rotary frequencies.

So two LongRoPE models that differ only below their switch must give the same measurements.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache
from strata.selection import calibration
from strata.selection.calibration import calibrate
from strata.selection.headquotient import fisher as estimate
from strata.selection.headquotient.ablate import Protocol, audit_exactly
from strata.selection.headquotient.fisher import audit_recall, estimate_fisher
from strata.selection.masked_attention import masked_attention
from strata.selection.prefix_cache import PrefilledContext, seen_by

from helpers.hosted import hosted_model, longrope
from helpers.plans import dense_scorer
from helpers.tiny import VOCAB, assert_same, random_ids, windows

SWITCH, CONTEXT = 63, 64


@pytest.fixture(autouse=True)
def _short_stages(monkeypatch):
    monkeypatch.setattr(calibration, "_PIECE", 32)
    monkeypatch.setattr(estimate, "_AUDIT_CONTEXT", 32)


def dense_model(short_factor=1.0):
    return dense_scorer(hosted_model("phi3", **longrope(SWITCH, short_factor)).set_head_modes(None))


def recalled(dense):
    return audit_recall(dense, windows(1), np.arange(1, VOCAB), Runner(), probes=1)


@pytest.mark.parametrize(
    "measure",
    [
        lambda dense: calibrate(dense, windows(2), CONTEXT, Runner()).tensors["1.key_means"].tolist(),
        lambda dense: calibrate(dense, windows(2, length=20), CONTEXT, Runner()).tensors["1.key_bases"].tolist(),
        lambda dense: estimate_fisher(dense, windows(2), Runner()).tolist(),
        lambda dense: audit_exactly(dense, windows(1), Protocol(4, 2, 0), Runner()).singles,
        recalled,
    ],
    ids=["calibration", "short documents", "fisher", "ablations", "recall"],
)
def test_the_short_frequencies_play_no_part(measure):
    assert measure(dense_model()) == measure(dense_model(short_factor=9.0))


def test_the_store_keeps_audits_of_the_two_sides_apart(tmp_path):
    dense, runner, (long,) = dense_model(), Runner(ResultCache(tmp_path)), windows(1)
    short = replace(long, tokens=long.tokens[:40])
    assert not np.allclose(estimate_fisher(dense, [short], runner), estimate_fisher(dense, [long], runner), atol=0)


@pytest.mark.parametrize(("read", "shared", "row"), [(60, 60, 8), (70, 20, 8), (40, 40, 8)])
def test_rows_after_a_context_are_scored_as_in_one_pass_over_the_longer_of_them(read, shared, row):
    model, tokens = dense_model().model, random_ids(70)
    rows = [tokens[shared : shared + row]]

    def attend(layer, query, keys, scoring):
        return masked_attention(query, keys, seen_by(shared, rows, None, 0), scoring)

    with torch.no_grad():
        expected = model(tokens[None, : max(read, shared + row)]).logits[0, shared : shared + row]
        context = PrefilledContext(model, model.config.plan.dense(), tokens[:read])
        assert_same(context.logits(shared, rows, [row], attend), expected, 2e-4)
