"""The confirmations measure what they say, and can fail."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata import StrataConfig, StrataError
from strata.corpus import Window
from strata.eval.checks.base import Comparison
from strata.eval.checks.perplexity import confirm_perplexity
from strata.eval.checks.recall import Copy, RecallCheck
from strata.eval.checks.sequential import Item, Look, SequentialChecks
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
from strata.eval.retention import USUAL_TAIL
from strata.eval.tasks.planted import Planter
from strata.eval.tasks.prompts import COPIES, PROSE, RANDOM_TOKENS
from strata.eval.tasks.supply import Supply
from strata.runtime.scoring import scorer_for

from helpers.sources import stock_model
from helpers.tiny import MIXED, oracle_logits, random_ids, tiny_model, windows

VOCABULARY = np.arange(1, 97)


def test_perplexity_equals_a_direct_computation_without_a_window_of_logits():
    model, documents = tiny_model(), windows(12, 300, ["en", "EN", "en", "kk", "en", None])
    ids = torch.stack([window.tokens for window in documents])
    p, q = (oracle_logits(m, ids)[:, :-1].log_softmax(-1) for m in (tiny_model(head_modes=None), model))
    reference, candidate = (-log_probs.gather(2, ids[:, 1:, None])[..., 0] for log_probs in (p, q))
    rows = []
    model.lm_head.register_forward_hook(lambda _, args, logits: rows.append(len(logits)))
    result = confirm_perplexity(Pair.of(model), documents)

    def ratio(*index):
        return pytest.approx((candidate - reference)[index].mean().exp().item())

    assert (result.documents, result.tokens, max(rows), model.config.head_modes) == (12, 12 * 299, 256, MIXED)
    assert result.reference == pytest.approx(reference.mean().exp().item())
    assert result.candidate == pytest.approx(candidate.mean().exp().item())
    assert result.ratio == ratio(...)
    assert result.interval[0] < result.ratio < result.interval[1]
    assert result.second_half_ratio == ratio(..., slice(149, None))
    assert (result.kl, result.kl_documents) == (pytest.approx((p.exp() * (p - q))[:8].sum(-1).mean().item()), 8)
    assert result.by_document == [ratio(i) for i in range(12)]
    assert [band.start for band in result.by_position] == [1, 37, 75, 112, 150, 187, 225, 262]
    assert [b.ratio for b in result.by_position] == [
        ratio(..., slice(b.start - 1, b.end - 1)) for b in result.by_position
    ]
    assert sum(band.tokens for band in result.by_position) == result.tokens
    assert [(row.language, row.ratio, row.interval is None) for row in result.by_language] == [
        ("en", ratio([0, 1, 2, 4, 6, 7, 8, 10]), False),
        ("kk", ratio([3, 9]), True),
        ("unlabelled", ratio([5, 11]), True),
    ]


def test_the_upper_end_decides_not_the_ratio():
    pair = Pair.of(tiny_model())
    result = confirm_perplexity(pair, windows())
    assert not confirm_perplexity(pair, windows(), margin=(result.ratio + result.interval[1]) / 2).passed
    assert confirm_perplexity(pair, windows(), margin=result.interval[1] + 1e-6).passed
    outcomes = [replace(result, margin=margin).outcome for margin in (result.interval[0], result.ratio, 9)]
    assert outcomes == ["failed", "undecided", "passed"]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 1.0, "sliding_window": 16}),
        ("cohere", {"logit_scale": 0.3}),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_any_family_is_scored_in_blocks_as_its_own_forward_scores_it(model_type, settings):
    model, tokens = stock_model(model_type, max_position_embeddings=300, **settings), random_ids(300)
    with torch.no_grad():
        expected = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
    rows = []
    model.get_output_embeddings().register_forward_hook(lambda _, args, logits: rows.append(logits.shape[1]))
    assert scorer_for(model).losses(tokens) == pytest.approx(expected.numpy(), abs=1e-4)
    assert max(rows) == 256


def test_an_encoder_is_refused_as_a_reference():
    with pytest.raises(StrataError, match="not causal"):
        Pair.of(tiny_model(), stock_model("bert"))


def test_kl_leaves_out_the_rows_that_pad_an_embedding():
    model, padded = tiny_model(), tiny_model(head_modes=None)
    padded.resize_token_embeddings(128, mean_resizing=False)
    expected = confirm_perplexity(Pair.of(model), windows()).kl
    assert confirm_perplexity(Pair.of(model, padded), windows()).kl == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "count", "used", "message"),
    [
        ({"local_window": 61}, 8, [], "No scored position"),
        ({"head_modes": None}, 8, [], "Every head is global"),
        ({}, 7, [], "at least 8 documents"),
        ({}, 8, ["text2"], "document 3 was used to select"),
        ({}, 8, [windows()[0].tokens_sha256], "document 1 was used to select"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(overrides, count, used, message):
    with pytest.raises(StrataError, match=message):
        confirm_perplexity(Pair.of(tiny_model(**overrides), selection_hashes=used), windows(count))


@given(st.integers(48, 3000), st.floats(0.01, 0.5), st.integers(0, 6))
def test_every_scored_token_has_one_earlier_copy_that_a_local_head_cannot_see(context, share, sinks):
    window, document = max(int(context * share), 1), Window(torch.arange(context) + 50000, "", "", "here", None)
    place = {"context": context, "window": window, "sinks": sinks}
    planted = Planter(tokenizer=None, vocabulary=np.arange(1, 50000), windows=[document], **place)[0]
    assert {cloze.task for cloze in planted.clozes} >= {RANDOM_TOKENS}
    for cloze in planted.clozes:
        kind, (tokens, scored), distance = cloze.task, cloze.continuation, cloze.distance
        (start,) = np.flatnonzero(planted.tokens == tokens[0])
        assert torch.equal(planted.tokens[start : start + len(tokens)], tokens)
        assert ((tokens < 50000) == (kind == RANDOM_TOKENS)).all()
        assert 0 < scored <= len(tokens) - 2
        assert start >= sinks
        assert planted.shared - start == distance >= window + len(tokens)
        assert planted.shared + len(tokens) <= context


def recall_of(documents, **limits):
    comparison = Comparison(pair=Pair.of(tiny_model()), windows=documents, context=256, vocabulary=VOCABULARY)
    return SequentialChecks(Supply(tokenizer=None, **limits), [RecallCheck()]).run(comparison, {}).sections["retrieval"]


def test_a_model_that_cannot_recall_gets_no_verdict():
    result = recall_of(windows(length=256))
    assert (result.outcome, result.passed, result.retained, result.interval) == ("skipped", None, None, None)
    assert (result.tokens >= 600, result.reference < 0.1, result.prose.outcome) == (True, True, "skipped")


@pytest.mark.parametrize(("limits", "probed"), [({}, 11), ({"recall_contexts": 10}, 10), ({"contexts": 9}, 9)])
def test_each_context_is_planted_in_another_document(limits, probed):
    assert recall_of(windows(20, 256), **limits).documents == probed


@pytest.mark.parametrize(
    ("length", "answers", "ends"), [(512, 9, [18, 83, 390]), (512, 0, [18, 50, 144]), (65536, 9, [18, 50, 144])]
)
def test_short_contexts_with_questions_get_a_larger_last_look(length, answers, ends):
    tasks = [RANDOM_TOKENS] * 6 + [PROSE] * 2 + ["literal"] * answers
    sample = SimpleNamespace(length=length, clozes=[SimpleNamespace(task=task) for task in tasks])
    assert Supply(tokenizer=None)._planted_ends(sample) == ends
    assert Supply(tokenizer=None, contexts=20)._planted_ends(sample) == [18, 18, 20]


@pytest.mark.parametrize(("lost", "outcome"), [(0, "passed"), (10, "undecided"), (40, "failed")])
@pytest.mark.parametrize("kind", COPIES)
def test_each_kind_of_recall_must_pass_and_names_its_worst_distance(kind, lost, outcome):
    rows = [
        Copy(Item(name, str(number % 9), 0.8, 0.8 * (name != kind or number >= lost)), 10, 500 - number, "", 600)
        for name in COPIES
        for number in range(200)
    ]
    result = RecallCheck().judge(rows, Look(USUAL_TAIL, True, {})).sections["retrieval"]
    part = result if kind == RANDOM_TOKENS else result.prose
    assert (part.retained, result.outcome) == (pytest.approx(1 - lost / 200), outcome)
    assert part.interval[0] < part.retained <= part.interval[1]
    assert not lost or (part.worst_distance == 480 and kind in result.reasons[0])


def test_reported_bytes_are_those_of_a_real_cache():
    model = tiny_model()
    kv, cache = kv_size(model.config, model.config.plan, 300, model.dtype), model.new_cache()
    model(random_ids(1, 300), cache=cache)
    assert kv.allocated_bytes == cache.nbytes
    assert (kv.global_heads, kv.local_heads, kv.graph_heads) == (6, 5, 1)
    assert kv.ratio == kv.needed_bytes / kv.dense_bytes == (6 * 300 + 6 * 8) / (12 * 300)


def test_a_new_config_field_changes_a_stores_key():
    class Later(StrataConfig):
        logit_cap: float | None = None

    def key(config):
        model.config = config
        return scorer_for(model).key

    model = tiny_model()
    settings = model.config.to_dict()
    assert key(Later.from_dict(settings)) != key(Later.from_dict(settings | {"logit_cap": 30.0}))
