"""Pricing heads on questions, around a plan."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import strata
from strata import StrataError
from strata.convert.source import load_converted, open_source
from strata.corpus import Data, WindowMaker
from strata.eval.checks.answers import AnswersCheck
from strata.eval.tasks.answering import Answerer
from strata.eval.tasks.catalogue import catalogue
from strata.eval.tasks.prompts import Question
from strata.runtime.runner import Runner
from strata.runtime.scoring import scorer_for
from strata.selection.estimator import Estimator, answers_of
from strata.selection.headquotient.audit import lower_triangle, read_audit
from strata.selection.headquotient.program import with_parts
from strata.selection.headquotient.select import Budget
from strata.selection.headquotient.solve import greedy_plan
from strata.selection.prefix_cache import PrefilledContext
from strata.selection.questions import Answered, CalibrationQuestions
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivities import RECALL, TASKS
from strata.selection.sensitivity_probe import Continuation, SensitivityProbe
from strata.workflows import localize

from helpers.answering import KEEPS_COPYING, filler_texts, records, save_answering
from helpers.commands import small_samples  # noqa: F401
from helpers.plans import dense_scorer
from helpers.tiny import ALL_LOCAL, random_ids, tiny_model


def answered(shared, lengths=(3, 9, 6)):
    rows = [torch.cat([shared, random_ids(length, seed=length)]) for length in lengths]
    return [Answered(Question("", row, (), "", "", None, 3), random_ids(3, seed=len(row)), 1) for row in rows]


def test_the_heads_parts_add_up_to_what_all_of_them_would_lose():
    model, questions = tiny_model(initializer_range=0.1, head_modes=None), answered(random_ids(20))
    space, dense = SearchSpace.of_one_window(model.config.plan, 40), dense_scorer(model)

    def right(head_modes):
        with torch.no_grad():
            model.set_head_modes(head_modes)
            rows = [torch.cat([one.question.tokens, one.reply[:-1]]) for one in questions]
            logits = torch.cat([model(row[None]).logits[0, -2:] for row in rows])
        return float(Continuation(0, rows, [one.label for one in questions], is_answer=True).right(logits))

    batch = answers_of(1, questions)
    context, (rows,) = PrefilledContext(model, dense.plan, batch.tokens), batch.excerpts
    lost = 1 - right(ALL_LOCAL) / right(None)
    assert SensitivityProbe(context, rows, space, None).right(np.eye(2)[[1] * 12]) == pytest.approx(right(None))
    estimator = Estimator(dense, space, None, [], np.arange(9), 0, Runner(), 0, np.ones(3), fisher=np.eye(12))
    estimator.questions = [batch] * 24
    estimator.ask_around(space.source)
    assert estimator._parts[TASKS][:, 0, 0].sum() == pytest.approx(lost, rel=0.05)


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
    assert "estimated on 16 questions in 2 rounds" in report.selection.method
    with pytest.raises(StrataError, match=r"document \d+ was used to select this plan"):
        strata.evaluate_tasks(tmp_path / "out", tasks=rows)
    again = strata.evaluate_tasks(tmp_path / "out", tasks=rows, reply_tokens=0, skip_selection_documents=True)
    assert again.tasks == report.tasks


def test_a_head_that_seems_to_harm_recall_buys_no_room_for_one_that_serves_it(model):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    space = SearchSpace.of_one_window(open_source(model).config.plan, 256)
    estimator = Estimator(None, space, None, [], np.arange(9), 0, Runner(), 0, np.ones(3), fisher=audit.costs())
    for check, lost in ((RECALL, [-0.5, 0.5, 0, 0, 0, 0, 1, 0]), (TASKS, [0, 0, 0, 0, 0, 0, 1.25, -0.25])):
        sums = np.tile([0.0, 0, 0, 1], (8, 2, 1))
        sums[:, 0, 0] = lost
        estimator._add(check, [sums])
    parts = with_parts(audit, estimator.prices, as_shares=True).recall.parts
    assert parts == pytest.approx([0, 1 / 6, 0, 0, 0, 0, 5 / 6, 0])


@pytest.mark.parametrize(("spare_kl", "local"), [(0, 7), (0.004, 7), (0.006, 6), (0.1, 5)])
def test_perplexity_that_is_to_spare_buys_back_what_the_limit_eased(model, spare_kl, local):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    parts, fisher = [0.15] * 5 + [0.075, 0.083, 0.092], np.diag([1] * 5 + [0.1, 0.01, 0.002])
    audit = replace(audit, fisher=lower_triangle(fisher), recall=replace(audit.recall, parts=parts))
    assert np.flatnonzero(greedy_plan(Budget(spare_kl=spare_kl).problem(audit, 1))[0]).tolist() == [local]


def able_to(tasks, model, monkeypatch, most, validates):
    """Calibration questions for a model that gets only these tasks right, and each part's batches of right answers."""

    def replies(self, contexts, *_):
        questions = [question for context in contexts for question in context.questions]
        return {question: np.array(question.draft if question.task in tasks else [1]) for question in questions}

    monkeypatch.setattr(Answerer, "replies", replies)
    source = open_source(model)
    windows = WindowMaker(source.tokenizer, 200, 2000).take(Data(filler_texts(3)), 3, 3, "")
    dense, space = scorer_for(load_converted(source, None).model, ""), SearchSpace((), (32,), 8, 600, 2, False)
    plain = CalibrationQuestions.of(AnswersCheck(tokenizer=source.tokenizer), space, windows, most, 0, validates)
    found = plain.where_able(dense, True, Runner())
    parts = found.estimating, found.held_out
    return plain, found, [[len(batch) for _, batch in found.batches(dense, part, Runner())] for part in parts]


@pytest.mark.parametrize(("able", "crowds"), [({"literal"}, True), (set(catalogue().tasks), False), (set(), False)])
def test_a_model_that_gets_few_right_is_asked_more_of_what_it_can_do(model, monkeypatch, able, crowds):
    plain, found, (batches, _) = able_to(able, model, monkeypatch, 60, validates=False)
    assert (found.contexts[:3], found.contexts != plain.contexts, len(found.contexts)) == (
        plain.contexts[:3],
        crowds,
        5,
    )
    assert sum(batches) == (3 * 2 + 2 * 20 if crowds else 60 if able else 0)


def test_a_search_crowds_both_the_questions_that_estimate_and_those_that_validate(model, monkeypatch):
    _, found, batches = able_to({"literal"}, model, monkeypatch, 48, validates=True)
    assert batches == [[2, 2, 2, 20], [20, 20, 8]]
    assert len({question.sha256 for context in found.contexts for question in context.questions}) == 3 * 12 + 5 * 20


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
