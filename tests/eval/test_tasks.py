"""Grading, the verdict on answers, the built-in tasks, and tasks files."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import strata
from strata import StrataError
from strata.corpus import Data, WindowMaker
from strata.eval.checks.answers import AnswersCheck, Graded
from strata.eval.checks.sequential import Look
from strata.eval.retention import USUAL_TAIL
from strata.eval.tasks.answering import Reply
from strata.eval.tasks.catalogue import CALIBRATION, CONFIRMATION, catalogue, draw_tasks
from strata.eval.tasks.framing import Frame
from strata.eval.tasks.grading import find_answer
from strata.eval.tasks.planted import NoRoomError, Planter
from strata.eval.tasks.prompts import COPIES
from strata.eval.tasks.question_set import QuestionSet
from strata.eval.tasks.reading import TasksFile

from helpers.answering import TEMPLATE, filler_texts, records, word_tokenizer, write_records
from helpers.chats import chat_tokenizer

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


def graded(task, count, reference, candidate):
    """The first `reference` and `candidate` of them are right."""
    yes, no = Reply("yes", 1, True, False, False), Reply("no", 1, False, False, False)
    rows = []
    for number in range(count):
        before, after = number < reference, number < candidate
        replies, probabilities = [yes if right else no for right in (before, after)], (before, before * after)
        rows.append(Graded(task, f"{task} {number}", "here", "", ("yes",), 40, 50, *replies, probabilities))
    return rows


def judged(rows, built_in=False, tasks=None, has_replies=False):
    given = None if built_in else QuestionSet("", [], tasks=tasks or list(dict.fromkeys(row.task for row in rows)))
    return AnswersCheck(given, has_replies).judge(rows, Look(USUAL_TAIL, False, {})).sections["tasks"]


def test_one_lost_task_fails_the_whole_and_one_that_the_reference_fails_gets_no_verdict():
    result = judged(graded("big", 400, 400, 400) + graded("small", 10, 10, 0) + graded("hard", 20, 2, 0))
    assert result.retained > 0.95
    assert [result.passed, *(row.passed for row in result.by_task)] == [False, True, False, None]
    assert result.reasons[0].startswith("In task 2, only 0.000")
    assert judged(graded("hard", 20, 2, 0)).outcome == "undecided"
    assert judged(graded("hard", 400, 2, 2) + graded("easy", 20, 20, 14)).passed is False


@pytest.mark.parametrize(
    ("reference", "candidate", "outcome"),
    [
        (30, 30, "undecided"),  # which a plan that keeps 0.95 does one time in five
        (72, 72, "undecided"),
        (73, 73, "passed"),
        (100, 98, "undecided"),
        (100, 92, "undecided"),
        (100, 85, "failed"),
    ],
)
@pytest.mark.parametrize("built_in", [False, True])
def test_a_verdict_is_decided_only_by_enough_answers(reference, candidate, outcome, built_in):
    result = judged(graded("t", 100, reference, candidate), built_in)
    assert (result.outcome, bool(result.reasons), bool(result.advice)) == (
        outcome,
        outcome != "passed",
        outcome == "undecided",
    )


@pytest.mark.parametrize("built_in", [False, True])
@pytest.mark.parametrize("gaining", [("able", 200, 150, 200), ("too hard", 40, 0, 10), ("small", 7, 2, 7)])
def test_no_gain_pays_for_another_tasks_loss(gaining, built_in):
    result = judged(graded(*gaining) + graded("loses", 400, 400, 350), built_in)
    assert result.retained == result.right_retained == pytest.approx((350 + gaining[2]) / (400 + gaining[2]))
    assert result.interval[0] < result.retained < result.interval[1] < 1
    assert result.outcome == "failed"


def test_answers_that_flip_fail_a_plan_that_keeps_their_probability():
    result = judged([row._replace(probabilities=(0.5, 0.5)) for row in graded("t", 100, 100, 70)])
    assert (result.retained, result.right_retained, result.outcome) == (1, 0.7, "failed")
    assert "the count of right answers" in result.reasons[0]


@pytest.mark.parametrize(("built_in", "name"), [(False, "task 2"), (True, "loses")])
def test_a_task_that_may_yet_fail_withholds_the_pass(built_in, name):
    result = judged(graded("large", 400, 400, 400) + graded("loses", 40, 33, 29), built_in)
    assert (result.interval[0] > 0.95, result.passed, result.outcome) == (True, None, "undecided")
    assert f"may be retained in {name} 0.879" in result.reasons[0]


@pytest.mark.parametrize("other", [graded("other", 20, 2, 2), graded("other", 5, 5, 5), []])
def test_a_users_task_with_no_verdict_leaves_the_check_undecided_unless_its_replies_judge_it(other):
    rows, tasks = graded("fine", 80, 80, 80) + other, ["other", "fine"]
    result = judged(rows, tasks=tasks)
    assert (result.retained, result.passed, result.outcome) == (1, None, "undecided")
    assert [(row.task, row.passed) for row in result.by_task] == [("other", None), ("fine", True)]
    assert "task 1" in result.reasons[0]
    assert judged(rows, tasks=tasks, has_replies=True).outcome == "passed"


def test_a_built_in_task_that_the_reference_fails_is_left_out():
    result = judged(graded("easy", 80, 80, 80) + graded("hard", 40, 3, 0), built_in=True)
    assert (result.not_asked, result.questions, result.outcome) == (["hard"], 80, "passed")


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


@pytest.mark.parametrize("purpose", [CONFIRMATION, CALIBRATION])
def test_only_its_fact_gives_an_answer_away(purpose):
    for seed in range(12):
        for drawn in draw_tasks(purpose, "Alice met Boris in Lisbon and Madrid.", seed, np.random.default_rng(seed)):
            for ask in drawn.asks:
                assert find_answer(ask.evidence, [ask.answer])
                assert not find_answer(f"{ask.question} {ask.lead}", [ask.answer])
                assert ask.evidence in [fact for _, fact in drawn.facts]


def planter(tokenizer, context, window=32):
    windows = WindowMaker(tokenizer, 200, 2000).take(Data(filler_texts(3)), 3, 3, "")
    vocabulary = np.arange(2, 2000)
    return Planter(tokenizer=tokenizer, vocabulary=vocabulary, windows=windows, context=context, window=window, sinks=8)


@pytest.mark.parametrize("template", [None, TEMPLATE, NO_SYSTEM])
@pytest.mark.parametrize("context", [400, 512])
def test_built_in_prompts_fill_the_context_with_every_fact_beyond_the_window(template, context):
    tokenizer, asked = word_tokenizer(template), set()
    for planted in map(planter(tokenizer, context).__getitem__, range(6)):
        words = tokenizer.convert_ids_to_tokens(planted.tokens.tolist())
        assert (words[0], words.count("<s>"), words[1] in ("system", "user")) == ("<s>", 1, bool(template))
        assert 0.75 * context <= len(words) < planted.length == context
        assert all(len(question.tokens) + question.most_tokens <= context for question in planted.questions)
        for cloze in (cloze for cloze in planted.clozes if cloze.task not in COPIES):
            answer, length = int(cloze.continuation.labels[0]), len(words) + len(cloze.continuation.tokens)
            places = np.flatnonzero(planted.tokens == answer)
            assert context >= length > length - places[0] > cloze.distance >= 32
            assert places[0] >= 8 or cloze.task == "instruction"
            assert (words[1] == "system") == (template is TEMPLATE) or cloze.task != "instruction"
            assert cloze.asks_system_prompt == (cloze.task == "instruction" and bool(template))
            asked.add(cloze.task)
    assert asked == KINDS


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_tail_holds_each_requests_own_words(is_chat):
    frame = Frame(chat_tokenizer(), is_chat)
    turn = "[user] {}<eos>\n[assistant] {}" if is_chat else "Question: {}\nAnswer: {}"
    assert frame.tail("Who?", "It is").endswith(turn.format("Who?", "It is"))
    assert frame.tail("{Why} \ue002?", "As").endswith(turn.format("{Why} \ue002?", "As"))
    assert turn.format("Where?", "Here.") in frame.tail("When?", "At", [("Where?", "Here.")])
    assert frame.tail("How?").rstrip().endswith(turn.format("How?", "").rstrip())


def test_a_context_with_no_room_beyond_the_window_is_refused():
    with pytest.raises(NoRoomError, match="Raise --context, or use a shorter window"):
        planter(word_tokenizer(), 200, window=180)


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


def test_a_record_needs_no_answer_and_a_log_is_asked_for_its_last_reply():
    prompt = records()[0]["prompt"]
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    asked = [*turns, {"role": "user", "content": prompt}]
    rows = [{"prompt": f"w3 {prompt}", "answer": [" "]}, {"messages": [*asked, turns[1]]}]
    contexts, file = read(records() + [row | {"task": "open"} for row in rows])
    found = [question for context in contexts for question in context.questions if question.task == "open"]
    assert ([question.answers for question in found], list(file.tasks.values())) == ([(), ()], [True, False])
    assert file.tokenizer.decode(found[1].tokens) == f"<s> user w1 assistant w2 user {prompt}"


def test_the_evaluate_module_compares_replies_in_pairs():
    module = strata.eval.load("retained_answers")
    replies = {"references": ["Oslo"] * 18 + ["no"] * 2, "predictions": ["no"] * 4 + ["In Oslo."] * 15 + ["no"]}
    result = module.compute(**replies, answers=["Oslo"] * 10 + [["Kristiania", "Oslo"]] * 10)
    assert [result[key] for key in ("reference", "candidate", "lost", "gained", "changed")] == [0.9, 0.75, 4, 1, 19]
    assert (result["retained"], result["outcome"], result["passed"]) == (15 / 18, "undecided", None)
    assert "questions would decide it, in place of 20" in result["advice"][0]
    for kept, outcome in (80, "passed"), (60, "failed"):
        replies = {"references": ["Oslo"] * 80, "predictions": ["Oslo"] * kept + ["no"] * (80 - kept)}
        assert module.compute(**replies, answers=["Oslo"] * 80)["outcome"] == outcome
    with pytest.raises(StrataError, match="at least 16 questions"):
        module.compute(references=["a"], predictions=["a"], answers=["a"])
