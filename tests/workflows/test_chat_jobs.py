"""Whole jobs on conversations that end before the context."""

import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata.corpus import Data, WindowMaker
from strata.runtime.passes import no_weight_grad
from strata.runtime.runner import Runner
from strata.selection.headquotient.ablate import Ablator
from strata.selection.headquotient.fisher import estimate_fisher
from strata.selection.headquotient.refine import loss_slopes, shrunk_mean

from helpers.chats import chat_tokenizer, chats
from helpers.commands import load, small_samples  # noqa: F401
from helpers.plans import dense_scorer
from helpers.sources import save_source, stock_model
from helpers.tiny import tiny_model

TOKENIZER, SYSTEM = chat_tokenizer(), "You are Ada."
CHATS = chats(24, system=SYSTEM)
PREAMBLE = len(TOKENIZER(f"[system] {SYSTEM}<eos>\n[user] ").input_ids)
FEW = {"documents": 16, "calibration_documents": 2, "recall_probes": 1, "margin": 9, "store": False, "fraction": 0.5}
QUIET = {"questions": 0, "replies": False, "generation": False, "fp8": False}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = save_source(tmp_path_factory.mktemp("chat") / "model", stock_model(max_position_embeddings=256))
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def finished(chat_model):
    return strata.localize(
        chat_model, chat_model.parent / "out", data=iter(CHATS), **FEW, **QUIET
    ), chat_model.parent / "out"


def windows_of(records, beyond=10):
    return list(WindowMaker(TOKENIZER, 256, 320, beyond=beyond).take(Data(records), 99, 1, ""))


@torch.no_grad()
def answer_losses(model, window):
    logits = model(window.tokens[None]).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, window.tokens[1:], reduction="none")[window.scored[1:]]


def test_perplexity_is_that_of_the_assistants_tokens_weighed_by_tokens(chat_model, finished):
    (report, out), windows = finished, windows_of(CHATS)
    ppl, hashes = report.perplexity, report.provenance["data"]["confirmation"]["text_sha256"]
    windows = [window for window in windows if window.text_sha256 in hashes]
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (chat_model, out)]

    def perplexities(chosen):
        return [math.exp(torch.cat([answer_losses(model, chat) for chat in chosen]).mean()) for model in models]

    assert [ppl.reference, ppl.candidate] == pytest.approx(perplexities(windows), rel=1e-4)
    assert (ppl.conversations, ppl.tokens) == (16, sum(int(window.scored.sum()) for window in windows))
    assert sum(row.tokens for row in ppl.by_length) == sum(row.tokens for row in ppl.by_position) == ppl.tokens
    last = ppl.by_length[-1]
    long = [window for window in windows if window.reach >= last.shortest]
    assert [last.reference, last.candidate] == pytest.approx(perplexities(long), rel=1e-4)
    assert ppl.reach == sorted(window.reach for window in windows)[-8] < 256
    assert ppl.beyond_window.tokens == sum(int(window.scored[32 + PREAMBLE + 1 :].sum()) for window in windows)


def test_the_card_says_how_far_the_verdict_reaches_and_holds_no_chat(finished):
    report, out = finished
    card = (out / "README.md").read_text()
    assert f"speaks for that text at {report.perplexity.reach} tokens" in card
    assert "not the whole context of 256" in card
    assert SYSTEM not in card + json.dumps(load(out / "report.json"))


def test_the_sinks_cover_a_shared_system_prompt_unless_they_are_given(chat_model, finished):
    report, out = finished
    assert report.kv.sink_tokens == load(out / "config.json")["sink_tokens"] == PREAMBLE
    assert f"so local heads keep {PREAMBLE} sinks" in " ".join(report.notes)
    options = {"data": CHATS, "documents": 1, "recall_probes": 1, "store": False}
    assert strata.audit(chat_model, **options).shape.sink_tokens == PREAMBLE
    assert strata.audit(chat_model, sinks=2, **options).shape.sink_tokens == 2


def test_a_prompt_too_long_for_the_sinks_is_pointed_out(chat_model, caplog):
    options = {"data": chats(4, system="ka zu " * 30), "documents": 1, "recall_probes": 1, "store": False}
    assert strata.audit(chat_model, **options).shape.sink_tokens == 4
    assert "too many to keep unasked at a context of 256" in caplog.text


def test_a_reused_audit_and_a_refinement_confirm_on_the_same_chats(chat_model, finished, tmp_path):
    report, out = finished
    again = strata.localize(chat_model, tmp_path / "again", data=CHATS, audit=out, **FEW, **QUIET)
    assert again.provenance["data"]["confirmation"] == report.provenance["data"]["confirmation"]
    assert again.perplexity == report.perplexity
    more = CHATS + chats(3, lambda _: 1, seed=1, system=SYSTEM)
    refined = strata.localize(
        chat_model, tmp_path / "refined", data=more, audit=out, refine_documents=8, **FEW, **QUIET
    )
    assert refined.provenance["data"]["confirmation"] == report.provenance["data"]["confirmation"]


def test_confirm_takes_other_chats_and_its_page_has_the_ratio_by_length(finished, tmp_path):
    report = strata.confirm(finished[1], tmp_path / "results", data=chats(9, seed=2, system=SYSTEM), **QUIET)
    assert (report.perplexity.documents, report.retrieval.documents) == (9, 8)
    assert "## Perplexity by length" in (tmp_path / "results" / "summary.md").read_text()


@pytest.fixture(scope="module")
def dense():
    torch.manual_seed(0)
    settings = {"vocab_size": 320, "max_position_embeddings": 256, "local_window": 8, "sink_tokens": 2}
    return dense_scorer(tiny_model(torch.float64, head_modes=None, **settings))


def test_the_audit_weighs_chats_by_their_answers_and_ignores_what_follows_the_last(dense):
    short, long = (windows_of([chat])[0] for chat in (CHATS[0], CHATS[4]))
    one, other, both = (estimate_fisher(dense, windows, Runner()) for windows in ([short], [long], [short, long]))
    counts = [int(window.scored.sum()) for window in (short, long)]
    assert both == pytest.approx(np.average([one, other], axis=0, weights=counts))

    (asked,) = windows_of([{"messages": [*CHATS[0]["messages"], {"role": "user", "content": "ka zu " * 9}]}])
    local = np.arange(len(one)) % 2 == 0
    assert loss_slopes(dense, [asked], local, Runner()) == pytest.approx(loss_slopes(dense, [short], local, Runner()))
    with no_weight_grad(dense.model):
        kls = [Ablator(dense, window.tokens, window.predicting).kl([0]) for window in (asked, short)]
        assert kls[0] == pytest.approx(kls[1]) != Ablator(dense, short.tokens).kl([0])
    # The same tokens draw the same labels, so only what is scored can tell these apart.
    only_first = type(short)(**vars(short) | {"scored": short.scored & (torch.arange(len(short.scored)) < 70)})
    assert not np.allclose(estimate_fisher(dense, [only_first], Runner()), one)


def test_slopes_are_averaged_by_tokens():
    assert shrunk_mean(np.array([[1.0], [1.0], [9.0]]), np.array([1, 1, 0])) == pytest.approx([1.0])
