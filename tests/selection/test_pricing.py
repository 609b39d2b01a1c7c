"""Pricing heads on questions, around a plan."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import strata
from strata import StrataError
from strata.convert.source import load_converted, open_source
from strata.corpus import Data, WindowMaker
from strata.eval.tasks.answering import Answerer, Question, count_questions
from strata.eval.tasks.planted import CALIBRATION, Planter, catalogue
from strata.runtime.passes import frozen
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.selection.headquotient.audit import read_audit
from strata.selection.headquotient.select import Constraints
from strata.selection.headquotient.shape import Shape
from strata.selection.headquotient.solve import greedy_plan
from strata.selection.questions import Answered, AnswerReplay, Asking, _with_parts
from strata.workflows import localize
from strata.workflows.questions import TasksCheck

from helpers.answering import KEEPS_COPYING, filler_texts, records, save_answering
from helpers.commands import small_samples  # noqa: F401
from helpers.hosted import hosted_model
from helpers.tiny import random_ids, tiny_model


def answered(shared, lengths=(3, 9, 6)):
    rows = [torch.cat([shared, random_ids(length, seed=length)]) for length in lengths]
    return [Answered(Question("", row, (), "", "", None, 3), random_ids(3, seed=len(row)), 1) for row in rows]


@torch.no_grad()
def true_margins(model, own):
    logits = model(torch.cat([own.question.tokens, own.reply[:-1]])[None]).logits[0, -2:]
    labels = own.reply[1:, None]
    return logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -torch.inf).max(1).values


@pytest.mark.parametrize("family", [None, "gemma2", "gpt_oss", "gemma4_text", "lfm2"])
def test_gates_at_a_plan_give_that_plans_own_logits(family):
    model, shared = tiny_model() if family is None else hosted_model(family).set_head_windows(None), random_ids(20)
    shape = Shape.of(model.config, 40)
    local = np.arange(shape.heads) % 2 == 0
    replay, questions = AnswerReplay(model, shape.head_modes(local), shared), answered(shared)
    batches = [[own] for own in questions] if replay.is_whole else [questions]
    margins = [own for batch in batches for own in replay.margins(batch, torch.tensor(local, dtype=model.dtype))]
    with frozen(model):
        assert replay.lost(questions[:1], local, 0.5).any()
    model.set_head_modes(shape.head_modes(local))
    torch.testing.assert_close(margins, [true_margins(model, own) for own in questions], atol=1e-4, rtol=0)


def test_the_global_heads_parts_add_up_to_what_the_plan_still_has():
    model, shared = tiny_model(initializer_range=0.1), random_ids(20)
    local = np.arange(12) % 3 == 0
    replay, questions = AnswerReplay(model, Shape.of(model.config, 40).head_modes(local), shared), answered(shared)

    def right(gates):
        return replay.right(questions, torch.tensor(gates, dtype=model.dtype)).item()

    with frozen(model):
        parts = np.mean([replay.lost(questions, local, offset) for offset in (np.arange(12) + 0.5) / 12], axis=0)
        assert parts[~local].sum() == pytest.approx(right(local) - right(np.ones(12)), rel=0.05)
    assert parts[local].any()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_answering(tmp_path_factory.mktemp("pricing") / "model")


def test_the_users_questions_keep_a_head_that_the_audit_gives_up(model, tmp_path):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    audit = replace(audit, recall=replace(audit.recall, parts=None))  # as if the probes had not found that head
    assert strata.select(audit, fraction=7 / 8).head_modes != KEEPS_COPYING
    rows = records(contexts=6, each=8)
    options = {"data": filler_texts(9), "documents": 8, "tasks": rows, "reply_tokens": 0, "fraction": 7 / 8}
    report = strata.localize(model, tmp_path / "out", audit=audit, selection_rounds=2, **options)
    assert (report.tasks.questions, report.tasks.retained) == (32, 1)
    assert "priced on 16 questions in 2 rounds" in report.selection.method
    with pytest.raises(StrataError, match=r"document \d+ was used to select this plan"):
        strata.evaluate_tasks(tmp_path / "out", tasks=rows)
    again = strata.evaluate_tasks(tmp_path / "out", tasks=rows, reply_tokens=0, skip_selection_documents=True)
    assert again.tasks == report.tasks


def test_a_head_that_seems_to_harm_recall_buys_no_room_for_one_that_serves_it(model):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    kinds = {"recall": np.array([-0.5, 0.5, 0, 0, 0, 0, 1, 0]), "answers": np.array([0, 0, 0, 0, 0, 0, 1.25, -0.25])}
    assert _with_parts(audit, kinds).recall.parts == pytest.approx([0, 1 / 6, 0, 0, 0, 0, 5 / 6, 0])


@pytest.mark.parametrize(("spare_kl", "local"), [(0, 7), (0.004, 7), (0.006, 6), (0.1, 5)])
def test_perplexity_that_is_to_spare_buys_back_what_the_limit_eased(model, spare_kl, local):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    parts, fisher = [0.15] * 5 + [0.075, 0.083, 0.092], np.diag([1] * 5 + [0.1, 0.01, 0.002])
    audit = replace(
        audit, fisher=[row[: i + 1] for i, row in enumerate(fisher)], recall=replace(audit.recall, parts=parts)
    )
    assert np.flatnonzero(greedy_plan(Constraints(spare_kl=spare_kl).problem(audit, 1))[0]).tolist() == [local]


def able_to(tasks, model, monkeypatch):
    """Windows, a model to ask that gets only these tasks right, and the questions that it is asked."""
    asked = []

    def replies(self, contexts, *_):
        asked.extend(questions := [own for context in contexts for own in context.questions])
        return {own: np.array(own.draft if own.task in tasks else [1]) for own in questions}

    monkeypatch.setattr(Answerer, "replies", replies)
    source = open_source(model)
    windows = WindowMaker(source.tokenizer, 200, 2000).take(Data(filler_texts(3)), 3, 3, "")
    return windows, Asking(StrataScorer(load_converted(source, None).model, ""), source.tokenizer, Runner()), asked


@pytest.mark.parametrize(("able", "crowds"), [({"literal"}, True), (set(catalogue().tasks), False), (set(), False)])
def test_a_model_that_gets_few_right_is_priced_on_more_of_what_it_can_do(model, monkeypatch, able, crowds):
    windows, asking, asked = able_to(able, model, monkeypatch)
    plain = (planter := Planter(asking.tokenizer, 600, 32, 8)).contexts(windows, 60, CALIBRATION, 0)
    contexts = asking.where_able(plain, partial(planter.crowded, windows, 0))
    assert (contexts[:3], contexts != plain, len(contexts)) == (plain[:3], crowds, 5)
    priced = [sum(len(batch) for _, batch in asking.batches(contexts, most)) for most in (60, 30)]
    assert priced == ([3 * 2 + 2 * 20, 30] if crowds else [60, 30] if able else [0, 0])
    assert len(asked) == len(set(asked)) == count_questions(contexts)


def test_shrink_crowds_both_the_questions_that_price_and_those_that_measure(model, monkeypatch):
    windows, asking, _ = able_to({"literal"}, model, monkeypatch)
    parts = TasksCheck(open_source(model), 600, None, None).for_search(windows, 48, True, 0, asking)
    assert [[len(batch) for _, batch in asking.batches(part)] for part in parts] == [[2, 2, 2, 20], [20] * 4]
    assert len({own.sha256 for part in parts for context in part for own in context.questions}) == 3 * 12 + 5 * 20


def test_advice_follows_the_parts_that_chose_the_plan_and_the_folder_keeps_the_audits(model, tmp_path, monkeypatch):
    given, advise = [], localize.advise
    monkeypatch.setattr(localize, "advise", lambda *args: given.append(args[2]) or advise(*args))
    options = {"data": filler_texts(9), "documents": 8, "recall_probes": 1, "questions": 0, "calibration_questions": 0}
    strata.localize(model, tmp_path / "out", fraction=7 / 8, selection_rounds=1, **options)
    assert min(given[0].recall.parts) >= 0
    assert given[0].recall.parts != read_audit(tmp_path / "out").recall.parts


def test_a_large_plans_estimate_of_recall_is_taken_at_that_plan(model, tmp_path):
    options = {"data": filler_texts(10), "documents": 8, "calibration_documents": 2, "recall_probes": 2}
    report = strata.localize(model, tmp_path / "out", fraction=7 / 8, questions=0, calibration_questions=16, **options)
    assert "in 3 rounds around the plan" in report.selection.method
    assert report.selection.estimated_recall == pytest.approx(report.retrieval.retained, abs=0.05)
    assert report.retrieval.retained > 0.95
    with pytest.raises(StrataError, match="--selection-rounds does not go with"):
        strata.localize(model, tmp_path / "other", selection_rounds=1, min_recall=0.9)
