"""The confirmations measure what they say, and can fail."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strata import StrataConfig, StrataError
from strata.eval.checks.perplexity import confirm_perplexity
from strata.eval.checks.recall import ProbeGrid, confirm_recall, summarize_hits
from strata.eval.kv_size import kv_size
from strata.eval.pair import Pair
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


@pytest.mark.parametrize("confirm", [confirm_perplexity, lambda *args: confirm_recall(*args, VOCABULARY)])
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
def test_a_check_that_could_not_fail_is_refused(confirm, overrides, count, used, message):
    with pytest.raises(StrataError, match=message):
        confirm(Pair.of(tiny_model(**overrides), selection_hashes=used), windows(count))


@given(st.integers(48, 3000), st.floats(0.01, 0.5), st.integers(0, 6))
def test_every_scored_token_has_one_earlier_copy_that_a_local_head_cannot_see(context, share, sinks):
    window = max(int(context * share), 1)
    grid = ProbeGrid(context, window, sinks)
    probe = grid.plant(torch.zeros(context, dtype=torch.long), np.arange(1, 50000), np.random.default_rng(0))
    copies = probe.scored - probe.distances
    assert len(probe.scored) > 0
    for back in range(grid.cue + 1):  # the token, and the cue before it
        assert torch.equal(probe.tokens[probe.scored - back], probe.tokens[copies - back])
    assert (probe.tokens[probe.scored] > 0).all()
    assert (probe.distances - 1 >= window).all()
    assert (copies - grid.cue >= sinks).all()


def test_a_model_that_cannot_recall_gets_no_verdict():
    result = confirm_recall(Pair.of(tiny_model()), windows(length=256), VOCABULARY)
    assert (result.passed, result.retained, result.interval) == (None, None, None)
    assert result.tokens >= 1000
    assert result.reference < 0.1


@pytest.mark.parametrize(("asked", "probed"), [(None, 12), (10, 10), (99, 12)])
def test_each_document_asked_for_gets_one_probe(asked, probed):
    result = confirm_recall(Pair.of(tiny_model()), windows(12, 1024), VOCABULARY, documents=asked)
    assert (result.documents, result.tokens) == (probed, probed * 5 * 28)


@pytest.mark.parametrize(("lost", "passed"), [(40, True), (41, False)])
def test_recall_passes_from_95_percent_and_names_the_worst_distance(lost, passed):
    index = np.arange(1000)
    reference, distances = index < 800, np.where(index % 2, 200, 500)
    candidate = reference.copy()
    candidate[: 2 * lost : 2] = False
    result = summarize_hits(reference, candidate, index % 9, distances)
    assert (result.retained, result.passed, result.worst_distance) == ((800 - lost) / 800, passed, 500)
    assert result.interval[0] < result.retained < result.interval[1]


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
