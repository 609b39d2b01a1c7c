"""Pricing heads on questions, around a plan."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import strata
from strata import StrataError
from strata.convert.source import load_converted, open_source
from strata.corpus import Data, Window, WindowMaker
from strata.eval.checks.base import Comparison
from strata.eval.pair import Pair
from strata.eval.reader import Reader
from strata.eval.tasks.answering import Grader
from strata.eval.tasks.planted import ordinary_tokens
from strata.eval.tasks.prompts import Continuation, question_hashes
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.reading import TasksFile
from strata.eval.tasks.supply import Supply
from strata.runtime.passes import no_weight_grad
from strata.runtime.runner import Runner
from strata.selection.calibration import calibrate
from strata.selection.calibration_set import CalibrationSet
from strata.selection.estimator import Estimator
from strata.selection.headquotient.audit import lower_triangle, read_audit
from strata.selection.headquotient.program import with_parts
from strata.selection.headquotient.select import Budget
from strata.selection.headquotient.solve import greedy_plan
from strata.selection.prefix_cache import PrefilledContext
from strata.selection.samples import SampleMaker
from strata.selection.search import allowed_losses
from strata.selection.search_space import SearchSpace
from strata.selection.sensitivities import PROSE, RECALL, REPLIES, TASKS
from strata.selection.sensitivity_probe import Rows, SensitivityProbe
from strata.selection.validation import Trial
from strata.workflows import localize

from helpers.answering import KEEPS_COPYING, filler_texts, fillers, records, save_answering
from helpers.commands import small_samples  # noqa: F401
from helpers.plans import dense_scorer
from helpers.recalling import COPYING, recalling_model
from helpers.tiny import ALL_LOCAL, random_ids, tiny_model

QUICK = {"documents": 8, "generation": False, "fp8": False}


def estimator_of(dense, space, data=None, **more):
    return Estimator(dense=dense, space=space, data=data, runner=Runner(), allowed=allowed_losses(1.03), **more)


@pytest.mark.parametrize("weights", [None, np.array([0.5, 0.5, 1, 0, 1, 1])], ids=["answers", "replies"])
def test_the_heads_parts_add_up_to_what_all_of_them_would_lose(weights):
    model, first = tiny_model(initializer_range=0.1, head_modes=None), random_ids(1)
    space, dense = SearchSpace.of_one_window(model.config.plan, 40), dense_scorer(model)
    inputs = [random_ids(length, seed=length) for length in (24, 30, 27)]
    rows = Rows(1, inputs, [random_ids(2, seed=seed) for seed in range(3)], weights)

    @torch.no_grad()
    def score(head_modes):
        with model.using_head_modes(head_modes):
            return float(rows.score(torch.cat([model(torch.cat([first, row])[None]).logits[0, -2:] for row in inputs])))

    probe = SensitivityProbe(PrefilledContext(model, dense.plan, first), rows, space, None)
    estimator, source, offsets = estimator_of(dense, space), space.window_of(space.source), (np.arange(12) + 0.5) / 12
    with no_weight_grad(model):
        assert probe.of_predictions(np.eye(2)[source], torch.Generator()).score == pytest.approx(score(None))
        parts = [estimator._score_sums([probe], offset, source, torch.Generator()) for offset in offsets]
    assert np.mean(parts, axis=0)[:, 0, 0].sum() == pytest.approx(score(None) - score(ALL_LOCAL), rel=0.05)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_answering(tmp_path_factory.mktemp("pricing") / "model")


def calibrating(model, rows=None, contexts=4, validates=True):
    """The text of a search on the model that copies, and its contexts: built-in ones, or the user's `rows`."""
    source, given = open_source(model), None
    dense = dense_scorer(load_converted(source, None).model)
    windows = WindowMaker(source.tokenizer, 256, 2000).take(Data(filler_texts(4)), 4, 4, "")
    pair, vocabulary = Pair(dense, dense), ordinary_tokens(source.tokenizer, source.config)
    text = Comparison(pair=pair, windows=windows, context=256, vocabulary=vocabulary)
    if rows:
        given = QuestionSet("", (), TasksFile(Data(rows), source.tokenizer, 36, 256, reply_tokens=0).read())
    return text, CalibrationSet.of(Supply(tokenizer=source.tokenizer, given=given), text, contexts, 1000, validates)


def asked_all_along(contexts):
    """Answers stand evenly from 35 to 190 tokens back."""
    return [
        {"prompt": " ".join([*words, words[place]]), "answer": " ".join(words[place + 1 : place + 3])}
        for words in fillers(contexts, 200, seed=1)
        for place in range(10, 170, 20)
    ]


def test_the_estimates_for_shorter_windows_are_the_losses_that_the_verdicts_checks_measure(model):
    text, data = calibrating(model, asked_all_along(6), contexts=8)
    dense, space = text.pair.reference, replace(SearchSpace.of(text.pair.reference.plan, 256, 4), has_bits=False)
    estimator, chosen, checks = estimator_of(dense, space, data), space.source, [RECALL, PROSE, TASKS, REPLIES]
    estimator.estimate_around(space.source)
    chosen[0] = 0  # it needs only the last token. Key tokens are those beyond a plan's shortest window.
    for window, lost in ((128, (0.2, 0.6)), (64, (0.6, 0.95))):
        chosen[COPYING] = space.windows.index(window)
        measured, _ = Trial(data, text).losses(dense.under(space.plan(chosen)), can_copy=True, with_kl=False)
        assert lost[0] < measured[checks].min() <= measured[checks].max() < lost[1]
        assert estimator.sensitivities.losses(chosen)[checks] == pytest.approx(measured[checks], rel=0.4)
    others = np.where(np.arange(space.heads) == COPYING, space.source, 0)
    assert estimator.sensitivities.losses(others)[checks].max() < 0.15


def test_a_model_that_copies_only_prose_is_still_estimated_and_measured_on_it():
    dense = dense_scorer(model := recalling_model())
    model.lm_head.weight.data[300:] = 0  # it never says a token of the random runs
    windows = [Window(torch.cat([torch.tensor([0]), 1 + torch.randperm(299)[:255]]), None, "", "") for _ in range(2)]
    text = Comparison(pair=Pair(dense, dense), windows=windows, context=256, vocabulary=np.arange(300, 2000))
    data, space = (
        CalibrationSet.of(Supply(tokenizer=None), text, 2, 0, True),
        SearchSpace.of_one_window(dense.plan, 256),
    )
    estimator = estimator_of(dense, space, data, fisher=np.eye(8))
    estimator.estimate_around(space.source)
    assert estimator.sensitivities.has_check[[RECALL, PROSE]].tolist() == [False, True]
    planned = dense.under(space.plan(np.zeros(8, dtype=int)))
    losses, recall = Trial(data, text).losses(planned, estimator.can_copy, with_kl=False)
    assert (losses[RECALL], recall, losses[PROSE] > 0.9) == (0, None, True)


def test_answers_on_a_system_prompt_pay_for_roundings_bias_and_gain_from_no_window(model):
    text, data = calibrating(model)
    dense, runner = text.pair.reference, Runner()
    context = next(data.planter[i] for i in range(9) if any(c.task == "instruction" for c in data.planter[i].clozes))
    assert [cloze.asks_system_prompt for cloze in context.clozes] == [c.task == "instruction" for c in context.clozes]
    space, code = SearchSpace.of(dense.plan, 256, 4), calibrate(dense, text.windows, 256, runner)
    asked = next(cloze for cloze in context.clozes if cloze.asks_system_prompt)
    right = asked._replace(continuation=Continuation(context.tokens[-60:-57], 1))  # it copies

    def sums(*clozes):
        maker = SampleMaker(Reader(dense, runner.store), None, 32, [0, 0])
        (sample,) = maker.samples(replace(context, clozes=clozes, questions=[]))
        return estimator_of(dense, space, data, calibration=code)._estimate(sample, space.window_of(space.source), 0.5)

    other = right._replace(asks_system_prompt=False)
    system, plain, both = (sums(*clozes)[TASKS] for clozes in ([right], [other], [right, other]))
    assert (system[COPYING, -1, 4:].sum() > 0, both[COPYING, -1, 4:].sum() > 0, plain[..., 4:].any()) == (
        True,
        True,
        False,
    )
    assert plain[..., 0].min() < 0 == system[..., 0].min() < system[COPYING, 0, 0]
    assert both[..., 3] == pytest.approx(2 * plain[..., 3])


def test_a_lone_questions_own_words_are_differentiated_with_its_answer(model):
    text, data = calibrating(model, records(contexts=16, each=1), validates=False)
    (context,), dense = data.estimating[0], text.pair.reference
    grader = Grader.of(dense.model, data.planter.tokenizer)
    (sample,) = SampleMaker(Reader(dense, text.runner.store), grader, 32, [0, 0]).samples(context)
    (rows,) = sample.batches[TASKS]
    assert torch.equal(torch.cat([sample.tokens[: rows.shared], *rows.inputs]), context.questions[0].tokens)
    assert len(rows.inputs[0]) == 24


@pytest.mark.parametrize("rows", [None, records(contexts=6, each=4)], ids=["built-in", "given"])
def test_no_context_serves_two_rounds_or_a_trial_or_the_verdict(model, rows):
    text, data = calibrating(model, rows)
    verdict = Supply(tokenizer=data.planter.tokenizer).planter(text)
    contexts = [context for job in (*data.round(0), *data.round(1), *data.trial()) for context in job()]
    contexts += [verdict[index] for index in range(4)]
    runs = [tuple(context.clozes[0].continuation.tokens.tolist()) for context in contexts if context.clozes]
    assert len(set(runs)) == len(runs) == 12
    asked = question_hashes(contexts[:-4])
    assert len(set(asked)) == len(asked) > 0
    assert set(data.question_hashes) == (set(asked) if rows else set())


def test_the_users_questions_keep_a_head_that_the_audit_gives_up(model, tmp_path):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    audit = replace(audit, recall=replace(audit.recall, parts=None))  # as if the probes had not found that head
    assert strata.select(audit, fraction=7 / 8).head_modes != KEEPS_COPYING
    rows = records(contexts=6, each=8)
    options = {"data": filler_texts(9), "tasks": rows, "reply_tokens": 0, "fraction": 7 / 8, **QUICK}
    report = strata.localize(model, tmp_path / "out", audit=audit, selection_rounds=2, **options)
    assert (report.tasks.questions, report.tasks.lost, report.tasks.retained) == (32, 0, pytest.approx(1, abs=0.01))
    assert "estimated on 16 prompts in 2 rounds" in report.selection.method
    with pytest.raises(StrataError, match=r"document \d+ was used to select this plan"):
        strata.evaluate_tasks(tmp_path / "out", tasks=rows)
    again = strata.evaluate_tasks(tmp_path / "out", tasks=rows, reply_tokens=0, skip_selection_documents=True)
    assert again.tasks == report.tasks


def test_calibration_tasks_choose_the_plan_but_for_the_contexts_that_confirm_it(model, tmp_path):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    audit = replace(audit, recall=replace(audit.recall, parts=None))
    rows, others = records(contexts=8, each=4), records(contexts=2, each=8, seed=2)
    options = {"data": filler_texts(9), "tasks": rows[::2], "reply_tokens": 0, "fraction": 7 / 8, "audit": audit}
    options["selection_rounds"] = 1
    report = strata.localize(model, tmp_path / "out", calibration_tasks=others + rows[1::2], **options, **QUICK)
    assert (report.tasks.questions, report.tasks.lost) == (16, 0)
    assert "estimated on 16 prompts in 1 round" in report.selection.method
    assert any("16 prompts of --calibration-tasks were left out" in note for note in report.notes)
    with pytest.raises(StrataError, match="was used to select this plan"):
        strata.evaluate_tasks(tmp_path / "out", tasks=others)
    for changes, message in [
        ({"calibration_tasks": rows[1::2]}, "Every prompt of --calibration-tasks shares"),
        ({"calibration_tasks": others[:3]}, "--calibration-tasks gave 3 usable"),
        ({"calibration_tasks": others, "tasks": None}, "Give both"),
    ]:
        with pytest.raises(StrataError, match=message):
            strata.localize(model, tmp_path / "other", **options | changes)


def test_a_head_that_seems_to_harm_recall_buys_no_room_for_one_that_serves_it(model):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    space = SearchSpace.of_one_window(open_source(model).config.plan, 256)
    estimator = estimator_of(None, space, fisher=audit.costs())
    for check, lost in ((RECALL, [-0.5, 0.5, 0, 0, 0, 0, 1, 0]), (TASKS, [0, 0, 0, 0, 0, 0, 1.25, -0.25])):
        sums = np.tile([0.0, 0, 0, 1, 0, 0], (8, 2, 1))
        sums[:, 0, 0] = lost
        estimator._add(check, [sums, sums])
    parts = with_parts(audit, estimator.sensitivities, as_shares=True).recall.parts
    assert parts == pytest.approx([0, 1 / 6, 0, 0, 0, 0, 5 / 6, 0])


@pytest.mark.parametrize(("spare_kl", "local"), [(0, 7), (0.004, 7), (0.006, 6), (0.1, 5)])
def test_perplexity_that_is_to_spare_buys_back_what_the_limit_eased(model, spare_kl, local):
    audit = strata.audit(model, data=filler_texts(1, seed=5), recall_probes=1)
    parts, fisher = [0.15] * 5 + [0.075, 0.083, 0.092], np.diag([1] * 5 + [0.1, 0.01, 0.002])
    audit = replace(audit, fisher=lower_triangle(fisher), recall=replace(audit.recall, parts=parts))
    assert np.flatnonzero(greedy_plan(Budget(spare_kl=spare_kl).problem(audit, 1))[0]).tolist() == [local]


def test_advice_follows_the_parts_that_chose_the_plan_and_the_folder_keeps_the_audits(model, tmp_path, monkeypatch):
    given, advise = [], localize.advise
    monkeypatch.setattr(localize, "advise", lambda *args: given.append(args[2]) or advise(*args))
    options = {"data": filler_texts(9), "recall_probes": 1, "questions": 0, "calibration_questions": 0, **QUICK}
    strata.localize(model, tmp_path / "out", fraction=7 / 8, selection_rounds=1, **options)
    assert min(given[0].recall.parts) >= 0
    assert given[0].recall.parts != read_audit(tmp_path / "out").recall.parts


def test_a_large_plans_estimate_of_recall_is_taken_at_that_plan(model, tmp_path):
    options = {"data": filler_texts(10), "calibration_documents": 2, "recall_probes": 2, "replies": False, **QUICK}
    report = strata.localize(model, tmp_path / "out", fraction=7 / 8, questions=0, calibration_questions=16, **options)
    assert "in 3 rounds around the plan" in report.selection.method
    assert report.selection.estimated_recall == pytest.approx(report.retrieval.retained, abs=0.05)
    assert report.retrieval.retained > 0.95
    with pytest.raises(StrataError, match="--selection-rounds does not go with"):
        strata.localize(model, tmp_path / "other", selection_rounds=1, min_recall=0.9)
