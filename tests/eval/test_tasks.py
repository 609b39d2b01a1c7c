"""Grading, the built-in tasks, tasks files, and the replies."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch

import strata
from strata import StrataError
from strata.convert.source import load_converted, open_source
from strata.corpus import Data, WindowMaker
from strata.eval.tasks.answering import Answerer, Reply, end_tokens
from strata.eval.tasks.catalogue import CALIBRATION, CONFIRMATION, catalogue
from strata.eval.tasks.comparison import Graded, summarize_replies
from strata.eval.tasks.grading import compare_answers, find_answer
from strata.eval.tasks.planted import NoRoomError, Planter, _crowd, _draw
from strata.eval.tasks.prompts import Context, Question
from strata.eval.tasks.reading import TasksFile
from strata.runtime.runner import Runner
from strata.runtime.scoring import Scorer, scorer_for
from strata.runtime.store import ResultCache

from helpers.answering import TEMPLATE, filler_texts, records, word_tokenizer, write_records
from helpers.hosted import hosted_model
from helpers.plans import dense_scorer
from helpers.sources import stock_model, tiny_tokenizer
from helpers.tiny import random_ids

KINDS = {"literal", "distractors", "reworded", "chained", "gathered", "instruction"}
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TEMPLATE


@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        ('It is "LISBON".', "Lisbon", True),
        ("New\n York", "new york.", True),
        ("Annabel", "Ann", False),
        ("1423", "142", False),
        ("3.5 or 1,3", "3", False),
        ("It was 3.", "3", True),
        ("It is a cat: B", "A", False),
        ("答案是北京市", "北京", True),
        ("use C++17", "c++", True),
        *((wrong, "7", False) for wrong in ("-7", "It is \u22127.", "-$7", "7/8", "3/7", ".7", "7:30", "7 1/2", "7½")),
        *((right, "7", True) for right in ("- 7", "db-7", "+7", "$7", "7%", "(7)", "so...7", "答案是7个", "7, 8")),
        *(("1200 cups", saved, True) for saved in ("1,200", "1\xa0200", "1200.0", "1.200000E+03")),
        *((said, "1200", True) for said in ("1,200", "1 200", "$1200.00")),
        *((said, "1200", False) for said in ("1200.01", "11,200", "1,200,000", "1.200")),
        ("3.1", "3.10", False),
        ("7", "007", False),
        ("答案是-7", "7", False),
        (r"\frac{3}{4}", "4", False),
        *((right, "3/4", True) for right in ("¾", r"$\frac{3}{4}$", "It is 3/4.")),
        ("1 3/4", "3/4", False),
        ("It is \u22127", "-7", True),
        ("3-7", "-7", False),
        ("रामायण", "राम", False),
        ("कमी", "कम", False),
        ("कमीज", "कमी", False),
        ("सीताराम", "राम", False),
        ("वह राम है", "राम", True),
        ("كتابٌ", "كتاب", False),
        ("cafe\u0301", "cafe", False),
        ("cafe\u0301", "café", True),
        ("ข้าว", "ข", False),
    ],
)
def test_an_answer_counts_as_whole_words_in_any_case(reply, answer, is_right):
    assert find_answer(reply, ["nothing", answer]) is is_right


@pytest.mark.parametrize(
    ("reply", "answers", "match", "is_right"),
    [
        ("12, and 7", ["7", "12"], "all", True),
        ("12", ["7", "12"], "all", False),
        ("72 in all, of which 24 in May.", ["72"], "last_number", False),
        ("24 in May, so $1,072.00.", ["1072"], "last_number", True),
        ("It falls to -3", ["3"], "last_number", False),
        ("Half: 1/2", ["0.5"], "last_number", True),
        ("1/0", ["1"], "last_number", False),
        ("No idea", ["1"], "last_number", False),
    ],
)
def test_a_reply_may_need_every_answer_or_be_graded_by_its_last_number(reply, answers, match, is_right):
    assert find_answer(reply, answers, match) is is_right


def test_the_interval_resamples_contexts_not_questions():
    reference, candidate = np.ones(200), np.arange(200) >= 20
    apart, together = (compare_answers(reference, candidate, np.arange(200) // size) for size in (1, 20))
    assert (together.retained, together.lost, together.gained) == (0.9, 20, 0)
    assert together.interval[0] < 0.75 < 0.84 < apart.interval[0]


def question(task="t", tokens=(1, 2), limit=6):
    return Question(task, torch.as_tensor(tokens), ("yes",), "", "here", 40, limit)


def graded(task, count, reference, candidate):
    """The first `reference` and `candidate` of them are right."""
    yes, no = Reply("yes", 1, True, False, False), Reply("no", 1, False, False, False)
    return [Graded(question(task), i, *(yes if i < n else no for n in (reference, candidate))) for i in range(count)]


def test_one_lost_task_fails_the_whole_and_one_that_the_reference_fails_gets_no_verdict():
    rows = graded("big", 400, 400, 400) + graded("small", 10, 10, 0) + graded("hard", 20, 2, 0)
    result = summarize_replies(rows, built_in=False)
    assert result.retained > 0.95
    assert [result.passed, *(row.passed for row in result.by_task)] == [False, True, False, None]
    assert result.reasons == ["Clearly too few answers are retained in task 2 (0.000)."]
    assert summarize_replies(graded("hard", 20, 2, 0), built_in=False).passed is None
    assert summarize_replies(graded("hard", 400, 2, 2) + graded("easy", 20, 20, 18), built_in=False).passed is False


@pytest.mark.parametrize(
    ("reference", "candidate", "passed", "is_settled"),
    [
        (13, 13, True, False),  # which a plan that keeps 0.88 does one time in five
        (58, 58, True, False),
        (59, 59, True, True),
        (60, 58, True, False),
        (60, 56, False, False),
        (60, 40, False, True),
    ],
)
def test_a_verdict_is_settled_only_by_enough_answers(reference, candidate, passed, is_settled):
    result = summarize_replies(graded("t", 60, reference, candidate), built_in=True)
    assert (result.passed, result.is_settled) == (passed, is_settled)


@pytest.mark.parametrize("built_in", [False, True])
@pytest.mark.parametrize("gaining", [("able", 200, 150, 200), ("too hard", 40, 0, 10), ("small", 7, 2, 7)])
def test_no_gain_pays_for_another_tasks_loss(gaining, built_in):
    result = summarize_replies(graded(*gaining) + graded("loses", 400, 400, 370), built_in)
    assert result.retained == (370 + gaining[2]) / (400 + gaining[2])
    assert result.interval[0] < result.retained < result.interval[1] < 1
    assert result.outcome == "failed"


def test_a_task_that_may_yet_fail_keeps_a_passing_verdict_open():
    rows = graded("large", 400, 400, 400) + graded("loses", 40, 33, 30)
    built_in, given = summarize_replies(rows, built_in=True), summarize_replies(rows, built_in=False)
    assert (built_in.passed, built_in.interval[0] > 0.95, built_in.is_settled) == (True, True, False)
    assert (given.passed, given.outcome) == (None, "undecided")
    assert given.doubts == [
        "The questions of task 2 got no verdict: less than 0.95 is retained, on too few questions to tell."
    ]


@pytest.mark.parametrize("other", [graded("other", 20, 2, 2), graded("other", 5, 5, 5), []])
def test_a_users_task_with_no_verdict_leaves_the_check_undecided(other):
    result = summarize_replies(graded("fine", 40, 40, 40) + other, built_in=False, tasks=["other", "fine"])
    assert (result.retained, result.passed, result.outcome) == (1, None, "undecided")
    assert [(row.task, row.passed) for row in result.by_task] == [("other", None), ("fine", True)]
    assert "task 1" in result.doubts[0]


def test_calibration_and_confirmation_share_no_wording_and_no_value():
    assert set(catalogue().tasks) == KINDS
    for task in catalogue().tasks.values():
        one, other = (
            {text for wording in wordings for text in [*wording.facts, *(ask[0] for ask in wording.asks)]}
            for wordings in (task.confirmation, task.calibration)
        )
        assert one.isdisjoint(other)
    one, other = ({v for pool in catalogue().values(p).values() for v in pool} for p in (CONFIRMATION, CALIBRATION))
    assert one.isdisjoint(other)


@pytest.mark.parametrize("purpose", [CONFIRMATION, CALIBRATION, "crowded"])
def test_only_its_fact_gives_an_answer_away(purpose):
    tasks, purpose = (_crowd(KINDS), CALIBRATION) if purpose == "crowded" else (catalogue().tasks.items(), purpose)
    for seed in range(40):
        drawn = _draw(tasks, purpose, "Alice met Boris in Lisbon and Madrid.", np.random.default_rng(seed))
        for ask in drawn.asks:
            assert find_answer(ask.evidence, [ask.answer])
            assert not find_answer(f"{ask.question} {ask.lead} Alice Boris", [ask.answer])
            assert ask.evidence in drawn.facts or ask.evidence == drawn.system


def planted(tokenizer, context, purpose=CONFIRMATION, count=24, window=32):
    windows = WindowMaker(tokenizer, 200, 2000).take(Data(filler_texts(3)), 3, 3, "")
    return Planter(tokenizer, context, window, 8).contexts(windows, count, purpose, 0)


@pytest.mark.parametrize("template", [None, TEMPLATE, NO_SYSTEM])
@pytest.mark.parametrize("context", [200, 600])
def test_built_in_prompts_fill_the_context_with_every_fact_beyond_the_window(template, context):
    tokenizer = word_tokenizer(template)
    questions = [own for context in planted(tokenizer, context) for own in context.questions]
    assert (len(questions), {own.task for own in questions}) == (24, KINDS)
    for own in questions:
        words = tokenizer.convert_ids_to_tokens(own.tokens.tolist())
        assert context - 24 < len(words) + own.max_new_tokens <= context
        assert (words[0], words.count("<s>"), "user" in words[:40]) == ("<s>", 1, template is not None)
        places = [place for place, word in enumerate(words) if word == own.answers[0]]
        assert len(words) - places[-1] > own.distance >= 32
        assert places[0] >= 8 or own.task == "instruction"
        assert (words[1] == "system") == (template is TEMPLATE) or own.task != "instruction"


@pytest.mark.parametrize(
    ("tasks", "least", "most"),
    [
        ({"literal", "distractors"}, 20, 20),
        ({"reworded"}, 18, 24),  # these two run out of values
        ({"chained"}, 10, 20),
        ({"gathered", "instruction"}, 3, 3),
    ],
)
def test_a_crowded_context_asks_each_fact_of_its_tasks_once(tasks, least, most):
    tokenizer = word_tokenizer()
    windows = WindowMaker(tokenizer, 200, 2000).take(Data(filler_texts(3)), 3, 3, "")
    for index in range(4):
        questions = Planter(tokenizer, 600, 32, 8).crowded(windows, 0, index, tasks).questions
        assert {own.task for own in questions} == tasks
        assert least <= len({own.answers for own in questions}) == len({own.text for own in questions}) <= most
        assert all(own.distance >= 32 and len(own.tokens) + own.max_new_tokens <= 600 for own in questions)
    assert Planter(tokenizer, 200, 32, 8).crowded(windows, 0, 0, {"literal"}) is None


def test_a_context_with_no_room_beyond_the_window_is_refused():
    with pytest.raises(NoRoomError, match="Raise --context, or give --tasks"):
        planted(word_tokenizer(), 200, window=170)


def read(source, reach=36, **options):
    file = TasksFile(Data(source), word_tokenizer(), reach, 256, 2)
    return file.read(**options), file


def contents(source):
    return [(q.tokens.tolist(), q.answers, q.task) for context in read(source)[0] for q in context.questions]


def test_questions_on_one_text_share_a_context():
    rows = records(contexts=4, each=4)
    contexts, _ = read(rows[::2] + rows[1::2])
    assert [(len(context.questions), context.shared) for context in contexts] == [(4, 81)] * 4
    assert contexts[0].questions[0].distance == 69


def test_a_tasks_file_reads_the_same_in_any_form(tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": row["prompt"]}], "answer": [row["answer"], "it's, 7"], "task": "mine"}
        for row in records()
    ]
    frame, clean = pd.DataFrame(rows), contents(write_records(tmp_path / "a.jsonl", rows))
    assert clean[0][1:] == ((rows[0]["answer"][0], "it's, 7"), "mine")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "columns.json")
    frame.rename(columns=str.title).to_csv(tmp_path / "a.csv", sep=";", encoding="utf-16")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "numpy.csv")
    (tmp_path / "wrapped.json").write_text(json.dumps({"questions": rows}, indent=1))
    for source in [frame, *tmp_path.iterdir()]:
        assert contents(source) == clean, source
    assert contents([row | {"answer": 42.0} for row in rows])[0][1] == ("42",)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "w1"}, "has no `answer`"),
        ({"prompt": "w1", "answer": [" "]}, "has no `answer`"),
        ({"prompt": "w1", "answer": {"a": "w2"}}, "must be a string or a list"),
        ({"context": "w1", "question": " ", "answer": "w2"}, "needs `messages`"),
        ({"asks": "w1", "answer": "w2"}, "needs `messages`, `prompt`, or `context` with `question`"),
        ({"question": "w1", "report": "w2 " * 99, "answer": "w2"}, "a long text in 'report'"),
        ({"prompt": "w1", "answer": "w2", "match": "some"}, "`match` must be one of"),
        ({"messages": [{"role": "assistant", "content": "w1"}], "answer": "w2"}, "must end with the question"),
        ({"messages": [{"role": "user", "content": ""}], "answer": "w2"}, "must end with the question"),
        ({"messages": [{"role": "system", "content": "w1"}], "answer": "w2"}, "template refuses.*No system role"),
    ],
)
def test_a_broken_record_is_named_by_its_line(tmp_path, record, message):
    data = Data(write_records(tmp_path / "q.jsonl", [*records(), record]))
    with pytest.raises(StrataError, match=f"q.jsonl, line 17.*{message}"):
        TasksFile(data, word_tokenizer(NO_SYSTEM), 36, 256, 2).read()


def test_questions_that_cannot_fail_are_never_counted():
    others = records(1, 1, length=34) + records(1, 1, length=254) + records()[:1]
    contexts, file = read(records() + others)
    assert sum(len(context.questions) for context in contexts) == 16
    assert re.search("1 fit within the 36 tokens.*1 too long.*1 duplicate", file.notes[0])
    with pytest.raises(StrataError, match=r"0 usable questions \(skipped: 16 fit within"):
        read(records(), reach=82)
    with pytest.raises(StrataError, match="15 usable questions, but a verdict needs 16"):
        read(records()[1:])
    used = [contexts[1].questions[0].sha256]
    with pytest.raises(StrataError, match="document 3 was used to select this plan"):
        read(records(9), selection_hashes=used)
    assert read(records(9), selection_hashes=used, skips_selection=True)[1].skipped == {"used to select the plan": 1}


def test_replies_are_those_of_stock_generate_and_a_context_is_read_once(source, tmp_path):
    stock, tokenizer = stock_model(), tiny_tokenizer()
    model = load_converted(open_source(source, None), None).model.set_head_modes([["LOCAL", "GLOBAL"]] * 3)
    model.config.local_window = 8
    shared = torch.randint(1, 300, (60,))
    context = Context.of([question(tokens=torch.cat([shared, torch.randint(1, 300, (n,))])) for n in (1, 5, 9)])

    def generated(model):
        rows = [own.tokens[None] for own in context.questions]
        return [model.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :].tolist() for ids in rows]

    def replies(scorer):
        answerer = Answerer(scorer, tokenizer, end_tokens(stock, tokenizer))
        return [own.tolist() for own in answerer.replies([context], Runner(ResultCache(tmp_path)), "").values()]

    end = generated(stock)[1][2]
    stock.generation_config.eos_token_id = model.generation_config.eos_token_id = [0, end]
    expected, widths = generated(stock), []
    assert len(expected[1]) <= 3
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert replies(dense_scorer(model)) == replies(Scorer(stock)) == expected
    assert [width for width in widths if width > 1] == [60, 5, 9]
    assert replies(scorer_for(model)) == generated(model) != expected
    widths.clear()
    assert (replies(dense_scorer(model)), widths) == (expected, [])


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])
def test_a_draft_changes_no_reply_and_a_right_one_takes_a_single_step(family):
    model, widths = hosted_model(family), []
    context = Context.of([question(tokens=torch.cat([random_ids(30), random_ids(n, seed=n)])) for n in (4, 2)])
    answerer = Answerer(scorer_for(model), tiny_tokenizer(), frozenset())
    expected = answerer.replies([context], Runner(), "")
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))

    def follows(change):
        widths.clear()
        found = answerer.replies([context], Runner(), "", {own: change(reply) for own, reply in expected.items()})
        return [own.tolist() for own in found.values()] == [own.tolist() for own in expected.values()]

    assert follows(lambda reply: reply)
    assert widths == [30, 4 + 5, 2 + 5]
    assert all(follows(lambda reply, at=at: reply ^ (np.arange(6) == at)) for at in range(6))
    assert all(map(follows, [lambda reply: reply[:3], lambda reply: reply.repeat(3), lambda reply: reply + 10**6]))


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_a_hosted_models_reference_replies_as_its_stock_model(family):
    model = hosted_model(family)
    context = Context.of([question(tokens=torch.cat([random_ids(30), random_ids(n, seed=n)])) for n in (4, 1)])
    answerer = Answerer(dense_scorer(model), tiny_tokenizer(), frozenset())
    for own, reply in answerer.replies([context], Runner(), "").items():
        with model.as_stock() as stock:
            expected = stock.generate(own.tokens[None], max_new_tokens=6, do_sample=False, eos_token_id=None)
        assert reply.tolist() == expected[0, -6:].tolist()


def test_the_evaluate_module_compares_replies_in_pairs():
    module = strata.eval.load("retained_answers")
    replies = {"references": ["Oslo"] * 18 + ["no"] * 2, "predictions": ["no"] * 4 + ["In Oslo."] * 15 + ["no"]}
    result = module.compute(**replies, answers=["Oslo"] * 10 + [["Kristiania", "Oslo"]] * 10)
    assert [result[key] for key in ("reference", "candidate", "lost", "gained", "changed")] == [0.9, 0.75, 4, 1, 19]
    assert (result["retained"], result["passed"]) == (15 / 18, False)
    with pytest.raises(StrataError, match="at least 16 questions"):
        module.compute(references=["a"], predictions=["a"], answers=["a"])
