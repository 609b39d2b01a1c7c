"""Semantic cases, their controls and their counts, apart from any training."""

import copy
import re
from itertools import chain

import numpy as np
import pytest
import torch
from scipy import stats
from tokenizers.processors import TemplateProcessing

from strata import StrataError
from strata.convert.tokenizer import read_sentencepiece
from strata.corpus import Data, WindowMaker, read_conllu
from strata.eval.checks.semantic import CaseSet, Counts, attribute, confirm_semantic
from strata.eval.tasks.planted import ordinary_tokens
from strata.graph.cases import NEW_WORDING, STANDARD, TRAINING, TWO_STEP, Spacing
from strata.graph.generated import GeneratedCases
from strata.graph.real import TreebankCases
from strata.graph.scoring import CONTROLS, LOSS, RIGHT, control_graphs, fillers, judge_cases, score_pack
from strata.graph.wording import DEFAULT_ROLES, EVENT_NOUNS, NEW_QUESTIONS, QUESTIONS, role_words
from strata.runtime.scoring import scorer_for

from helpers.graphs import case_tokenizer, graph_model, prose, treebank
from helpers.releases import train_sentencepiece

PROGRAMS = [*((role,) for role in DEFAULT_ROLES), ("ARG1", "ARG0"), ("ARG1", "ARG2")]
SHAPES = [Spacing(context=512, lead=4, distance=64, most_cases=250)]
TOKENIZER = case_tokenizer()
MODEL = graph_model(
    vocab_size=1200,
    num_attention_heads=9,
    local_window=64,
    sink_tokens=4,
    graph_programs=[*map(list, PROGRAMS), None],
    tie_word_embeddings=True,
)
WINDOWS = WindowMaker(TOKENIZER, 512, 1200).take(Data(prose(5)), 5, 5, "")


def generated(held_out=True, programs=PROGRAMS):
    return GeneratedCases(TOKENIZER, programs, WINDOWS, ordinary_tokens(TOKENIZER, MODEL.config), held_out)


def asked(pack):
    return zip(pack.graph.scopes, pack.cases, strict=True)


def read_tokens(pack, graph, index):
    nodes = graph.follow(graph.scopes[index].event, pack.cases[index].program)
    return {int(pack.tokens[graph.anchors[node]]): share for node, share in nodes.items()}


@pytest.mark.parametrize("kind", [STANDARD, TWO_STEP, NEW_WORDING])
def test_a_case_is_stated_once_beyond_the_window_among_similar_events(kind):
    packs = generated().make(kind, SHAPES, 90, seed=0)
    assert sum(len(pack.cases) for pack in packs) == 90
    for pack in packs:
        graph, tokens = pack.graph, pack.tokens.tolist()
        graph.check(DEFAULT_ROLES)
        assert (len(tokens), len(graph.events) >= 2) == (512, True)
        assert {len(event.roles) for event in graph.events} <= {5, 6}
        for scope, case in asked(pack):
            (node,) = graph.follow(scope.event, case.program)
            assert len(case.program) in kind.steps
            assert tokens.index(case.answer) == graph.anchors[node] >= 4
            assert tokens[: case.reader + 1].count(case.answer) == 1
            assert scope.start - max(graph.anchors.values()) > 64
            words = "'s ".join(role_words(DEFAULT_ROLES)[role] for role in case.program)
            forms = [f"\n{form}".format(role=words, event=scope.event) for form in kind.templates]
            assert TOKENIZER.decode(tokens[scope.start : case.reader + 1]) in forms


def test_cases_follow_from_the_seed_and_share_no_filler_or_new_wording_with_training():
    def make(held_out, kind, seed):
        return generated(held_out).make(kind, SHAPES, 200, seed)

    first, again, other = (torch.cat([p.tokens for p in make(True, STANDARD, seed)]) for seed in (0, 0, 1))
    assert (torch.equal(first, again), torch.equal(first, other)) == (True, False)
    confirming, training = (
        set(chain(*(fillers(pack).tolist() for pack in packs)))
        for packs in (make(True, STANDARD, 0), make(False, TRAINING, 0) + make(False, TRAINING, 1))
    )
    assert (len(confirming) > 100, confirming & training) == (True, set())
    assert set(NEW_QUESTIONS).isdisjoint(QUESTIONS)


@pytest.mark.parametrize("kind", [STANDARD, TWO_STEP])
def test_each_control_makes_its_one_change(kind):
    (pack, *_) = generated().make(kind, SHAPES, 40, seed=0)
    graphs = control_graphs(pack, DEFAULT_ROLES, np.random.default_rng(0))
    assert (tuple(graphs), graphs["typed"], graphs["graph_off"]) == (CONTROLS, pack.graph, None)
    assert graphs["wrong_event"].events == pack.graph.events
    assert graphs["wrong_role"].scopes == graphs["untyped"].scopes == pack.graph.scopes
    for before, after in zip(pack.graph.events, graphs["wrong_role"].events, strict=True):
        assert (set(before.roles), set(before.roles.values())) == (set(after.roles), set(after.roles.values()))
    for index, case in enumerate(pack.cases):
        typed, spread, wrong_role, wrong_event = (read_tokens(pack, graphs[name], index) for name in CONTROLS[:4])
        assert typed == {case.answer: 1}
        assert (case.answer in spread, len(spread) >= 5, len(set(spread.values()))) == (True, True, 1)
        assert (len(wrong_role), case.answer in wrong_role | wrong_event) == (1, False)


def test_the_scores_are_those_of_the_models_own_logits():
    (pack, *_) = generated().make(STANDARD, SHAPES, 40, seed=0)
    scores, readers = (
        score_pack(scorer_for(MODEL), pack, np.random.default_rng(0)),
        [case.reader for case in pack.cases],
    )
    for row, graph in zip(scores, control_graphs(pack, DEFAULT_ROLES, np.random.default_rng(0)).values(), strict=True):
        log_probs = MODEL(pack.tokens[None], graph=graph).logits[0, readers].log_softmax(-1).detach()
        answers, rivals = torch.tensor([case.answer for case in pack.cases]), fillers(pack)
        np.testing.assert_allclose(row[:, LOSS], -log_probs[range(len(answers)), answers], atol=1e-9)
        assert row[:, RIGHT].tolist() == (rivals[log_probs[:, rivals].argmax(1)] == answers).tolist()


def test_a_tie_is_not_right_and_top_1_counts_the_whole_vocabulary():
    log_probs = torch.tensor([[0.0, -1, -2, -3], [-3, -1, -1, -2], [-3, -1, -2, -4]])
    judged = judge_cases(log_probs, torch.tensor([1, 2, 1]), torch.tensor([1, 2, 3]))
    assert judged.tolist() == [[1, 0, 1], [0, 0, 1], [1, 1, 1]]


def test_an_untrained_adapter_fails():
    result, _ = confirm_semantic(scorer_for(MODEL), CaseSet.make(generated(), MODEL.config.plan, 512, 100, seed=0))
    assert (result.cases, result.passed, result.typed < 20) == (100, False, True)
    assert (result.two_step.cases, result.new_wording.cases, result.distance > 64) == (25, 25, True)
    assert 1 / 6 < result.chance < 1 / 5


def test_a_model_with_only_two_step_programs_is_judged_on_those():
    cases = CaseSet.make(generated(programs=PROGRAMS[-2:]), MODEL.config.plan, 512, 20, seed=0)
    assert ({len(case.program) for case in cases.main[0].cases}, cases.two_step, cases.new_wording) == ({2}, [], [])


def test_a_context_with_no_room_is_refused():
    with pytest.raises(StrataError, match="A context of 100 has no room for 2 events, 64 tokens of text"):
        CaseSet.make(generated(), MODEL.config.plan, 100, 10, seed=0)


def test_real_cases_ask_each_edge_once_after_its_sentence_has_left_the_window(tmp_path):
    (tmp_path / "a.conllu").write_text(treebank(60))
    source = TreebankCases(TOKENIZER, PROGRAMS[:2], read_conllu(tmp_path / "a.conllu"), "a")
    packs = source.make(STANDARD, SHAPES, 1000, seed=0)
    edges = [(scope.event, case.program) for pack in packs for scope, case in asked(pack)]
    assert (100 < len(edges) == len(set(edges)) <= 120, source.coverage) == (True, 2 / 3)
    assert all(pack.graph.scopes[0].start - max(pack.graph.anchors.values()) > 64 for pack in packs)
    assert sum(len(pack.cases) for pack in source.make(TRAINING, SHAPES, 500, seed=0)) == 500
    with pytest.raises(StrataError, match=r"No role of a has a program\. Its commonest: ARG0, ARG1, ARGM-TMP"):
        TreebankCases(TOKENIZER, [("nsubj",)], read_conllu(tmp_path / "a.conllu"), "a")


def test_a_window_of_real_cases_begins_with_the_tokenizers_bos(tmp_path):
    (tmp_path / "a.conllu").write_text(treebank(30))
    marking, bos = copy.deepcopy(TOKENIZER), TOKENIZER.eos_token_id
    marking.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    for tokenizer, places in ((TOKENIZER, []), (marking, [0])):
        packs = TreebankCases(tokenizer, PROGRAMS, read_conllu(tmp_path / "a.conllu"), "a").make(
            STANDARD, SHAPES, 20, 0
        )
        assert {tuple((pack.tokens == bos).nonzero()[:, 0].tolist()) for pack in packs} == {tuple(places)}
        assert {len(pack.tokens) for pack in packs} == {SHAPES[0].context}


def test_a_vocabulary_with_too_few_fillers_is_refused():
    with pytest.raises(StrataError, match="The vocabulary is too small for semantic cases"):
        GeneratedCases(TOKENIZER, PROGRAMS, WINDOWS, np.arange(1, 30), True).make(STANDARD, SHAPES, 10, seed=0)


def test_cases_read_the_same_under_sentencepiece(tmp_path):
    english = [
        " ".join([*dict.fromkeys(QUESTIONS), *role_words(DEFAULT_ROLES).values(), *EVENT_NOUNS, "had and, 's"])
    ] * 20
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    (tmp_path / "sp.model").write_bytes(train_sentencepiece(prose(9) + english, vocab_size=1200, **options))
    tokenizer = read_sentencepiece(tmp_path / "sp.model", 512)
    windows = WindowMaker(tokenizer, 512, 1200).take(Data(prose(2)), 2, 2, "")
    (tmp_path / "a.conllu").write_text(treebank(30))
    for source, name in (
        (GeneratedCases(tokenizer, PROGRAMS, windows, ordinary_tokens(tokenizer, MODEL.config), True), r"\w+ \d+"),
        (TreebankCases(tokenizer, PROGRAMS, read_conllu(tmp_path / "a.conllu"), "a"), r'"\w+"'),
    ):
        (pack, *_) = source.make(STANDARD, SHAPES, 20, seed=0)
        forms = "|".join(re.escape(form).replace(r"\{role\}", r"\w+").replace(r"\{event\}", name) for form in QUESTIONS)
        for scope, case in asked(pack):
            assert re.fullmatch(f"\n({forms})", tokenizer.decode(pack.tokens[scope.start : case.reader + 1]))
            assert tokenizer.decode([case.answer]).isalpha()


def scores_with(cases=2000, **right):
    scores = np.zeros((len(CONTROLS), cases, 3))
    for name, count in right.items():
        scores[CONTROLS.index(name), :count, RIGHT] = 1
    return scores


@pytest.mark.parametrize(
    ("right", "reasons"),
    [
        ({"typed": 1989, "wrong_role": 11, "wrong_event": 11, "untyped": 2000, "graph_off": 2000}, []),
        ({"typed": 1988}, ["1988 of 2000 typed cases are right, which may be below 99%."]),
        ({"typed": 1970}, ["1970 of 2000 typed cases are right, below 99%."]),
        (
            {"typed": 2000, "wrong_role": 12},
            ["12 of 2000 cases stay right with the wrong role, which may be above 1%."],
        ),
        ({"typed": 2000, "wrong_event": 30}, ["30 of 2000 cases stay right with the wrong event, above 1%."]),
    ],
)
def test_the_verdict_at_its_boundaries(right, reasons):
    assert Counts.of([scores_with(**right)]).reasons == reasons


def test_counts_have_exact_intervals():
    intervals = Counts.of([scores_with(typed=2000, untyped=374)]).intervals
    assert intervals["typed"] == pytest.approx((0.025 ** (1 / 2000), 1))
    assert intervals["untyped"] == pytest.approx((stats.beta.ppf(0.025, 374, 1627), stats.beta.ppf(0.975, 375, 1626)))


def test_attribution_finds_a_difference_only_where_there_is_one():
    ours = [scores_with(50, typed=50, graph_off=window % 2) for window in range(12)]
    alike = [scores_with(50, typed=50, graph_off=(window + 1) % 2) for window in range(12)]
    low, high = attribute(ours, alike).accuracy.interval
    assert low < 0 < high
    effect = attribute(ours, [scores_with(50, typed=50, graph_off=10 + window % 3) for window in range(12)]).accuracy
    assert (effect.candidate, effect.dense, effect.difference) == pytest.approx((0.99, 0.78, 0.21))
    assert 0 < effect.interval[0] < 0.21 < effect.interval[1]
