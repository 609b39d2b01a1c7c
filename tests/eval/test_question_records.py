"""The shapes in which people have their questions, and taking some of them."""

import json
import random

import pandas as pd
import pytest

from strata.corpus import Data
from strata.eval.tasks.reading import TasksFile
from strata.eval.tasks.records import read_records
from strata.eval.tasks.sampling import count_by_task, sample_questions, split_contexts

from helpers.answering import TEMPLATE, records, word_tokenizer, write_records

TEXT, ASKED = "The mill is in Oslo.", "Where is the mill?"
SPANS = {"text": ["Oslo", "in Oslo", "Oslo"], "answer_start": [15, 12, 15]}
BOTH = f"{TEXT}\n\n{ASKED}"


def read(source):
    data = Data(source)
    return list(read_records(data, data.records()))


def content(record):
    return record.chat.messages[-1]["content"] if record.chat else record.prompt


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"id": "a", "context": TEXT, "question": ASKED, "answers": ["Oslo"], "task": "t"}, (BOTH, ("Oslo",), "any")),
        ({"context": TEXT, "prompt": ASKED, "answer": "Oslo"}, (BOTH, ("Oslo",), "any")),
        ({"context": TEXT, "messages": [{"role": "user", "content": ASKED}], "answer": 7}, (BOTH, ("7",), "any")),
        ({"context": TEXT, "prompt": BOTH, "answer": "Oslo"}, (BOTH, ("Oslo",), "any")),
        ({"passages": [TEXT, TEXT], "query": ASKED, "answer": "Oslo"}, (f"{TEXT}\n\n{BOTH}", ("Oslo",), "any")),
        ({"instruction": ASKED, "input": TEXT, "output": "Oslo"}, (BOTH, ("Oslo",), "any")),
        ({"title": "A b", "context": TEXT, "question": ASKED, "answers": SPANS}, (BOTH, ("Oslo", "in Oslo"), "any")),
        (
            {"input": ASKED, "context": TEXT, "answers": ["Oslo"], "length": 9, "dataset": "qasper", "_id": "1f"},
            (BOTH, ("Oslo",), "any"),
        ),
        (
            {"context": TEXT, "question": ASKED, "choice_A": "Lima", "choice_B": "Oslo", "answer": "B"},
            (f"{BOTH}\nA. Lima\nB. Oslo\nAnswer with the letter.", ("B",), "any"),
        ),
        (
            {"question": ASKED, "choices": ["Lima", "Oslo"], "answer": 1},
            (f"{ASKED}\nA. Lima\nB. Oslo\nAnswer with the letter.", ("B",), "any"),
        ),
        ({"question": ASKED, "answer": "4 and 3 are <<4+3=7>>7.\n#### 1,007"}, (ASKED, ("1,007",), "last_number")),
        ({"index": 0, "input": BOTH, "outputs": ["12", "34"], "length": 9}, (BOTH, ("12", "34"), "all")),
        ({"input": BOTH, "outputs": ["Oslo", "Norway"], "task": "qa_1"}, (BOTH, ("Oslo", "Norway"), "any")),
        (
            {
                "context": TEXT,
                "question": ASKED,
                "answer": ["1", "2"],
                "task": "niah_multivalue",
                "answer_prefix": "So",
            },
            (BOTH, ("1", "2"), "all"),
        ),
        ({"prompt": BOTH, "answers": ["1", "2"], "match": "ALL"}, (BOTH, ("1", "2"), "all")),
    ],
)
def test_a_question_is_read_whole_in_every_shape_and_format(tmp_path, stored, expected):
    frame = pd.DataFrame([stored] * 2)
    frame.to_parquet(tmp_path / "q.parquet")
    frame.to_csv(tmp_path / "q.csv", index=False)
    pd.read_parquet(tmp_path / "q.parquet").to_csv(tmp_path / "numpy.csv", sep=";")
    write_records(tmp_path / "q.jsonl", [stored] * 2)
    for source in [[stored] * 2, *tmp_path.iterdir()]:
        found = [(content(record), record.answers, record.match, record.unread) for record in read(source)]
        assert found == [(*expected, [])] * 2, source


def test_squads_own_file_gives_every_question_of_every_paragraph(tmp_path):
    qas = [
        {"id": "1", "question": ASKED, "answers": [{"text": "Oslo", "answer_start": 15}], "is_impossible": False},
        {"id": "2", "question": "Who?", "answers": [], "is_impossible": True},
    ]
    articles = [{"title": "Mill", "paragraphs": [{"context": TEXT, "qas": qas}] * 2}] * 2
    (tmp_path / "dev.json").write_text(json.dumps({"version": "v2.0", "data": articles}))
    found = read(tmp_path / "dev.json")
    assert [(content(record), record.answers) for record in found] == [(BOTH, ("Oslo",)), (f"{TEXT}\n\nWho?", ())] * 4


def file_of(rows, template=TEMPLATE):
    return TasksFile(Data(rows), word_tokenizer(template), 36, 256, 2)


def as_stories(rows):
    parts = [row["prompt"].rpartition(" ") for row in rows]
    return [{"context": text, "question": word, "answers": ["w1"]} for text, _, word in parts]


@pytest.mark.parametrize(("template", "start", "end"), [(TEMPLATE, "user", None), (None, None, ["Answer", ":"])])
def test_a_chat_model_is_asked_through_its_template_and_a_base_model_plainly(template, start, end):
    file = file_of(as_stories(records()), template)
    contexts = file.read()
    words = file.tokenizer.convert_ids_to_tokens(contexts[0].questions[0].tokens.tolist())
    assert (len(contexts), words[1] == "user", words[-2:] == ["Answer", ":"]) == (8, bool(start), bool(end))


def test_a_column_of_text_that_is_not_asked_is_named():
    file = file_of([row | {"hint": "look at the start", "id": "a 1", "level": "hard"} for row in records()])
    file.read()
    assert file.reading_notes == ["These columns of --tasks hold text that is not asked: 'hint'."]


def test_a_task_is_the_same_in_any_spelling():
    spellings = ["café", "CAFÉ", "cafe\u0301", "café."] * 4
    file = file_of([row | {"task": task} for row, task in zip(records(), spellings, strict=True)])
    assert count_by_task(file.read()) == {"café": 16}


def test_a_question_is_known_by_its_record_under_any_template_and_in_any_shape():
    rows = records(9)
    used = [file_of(as_stories(rows)).read()[0].questions[0].record_sha256]
    as_chats = [{"messages": [{"role": "user", "content": row["prompt"]}], "answer": "w1"} for row in rows]
    for same in rows, as_chats, as_stories(rows):
        file = file_of(same, "Alice " + TEMPLATE)
        file.read(used, skips_selection=True)
        assert file.skipped == {"used to select the plan": 1}


def hashes(contexts):
    return {question.record_sha256 for context in contexts for question in context.questions}


@pytest.mark.parametrize("each", [1, 3])
def test_every_task_is_set_aside_and_sampled_alike_in_any_order(each):
    names = ["a", "b", "c"] * 30 + ["rare"] * 6
    rows = [row | {"task": task} for row, task in zip(records(96 // each, each), names, strict=True)]
    found = []
    for order in rows, sorted(rows, key=lambda row: row["task"]), random.Random(0).sample(rows, 96):
        contexts = file_of(order).read()
        (kept, aside), sample = split_contexts(contexts), sample_questions(contexts, 30)
        assert count_by_task(aside) == {"a": 10, "b": 10, "c": 10}
        assert count_by_task(kept) == {"a": 20, "b": 20, "c": 20, "rare": 6}
        assert count_by_task(sample) == {"a": 8, "b": 8, "c": 8, "rare": 6}
        found.append((hashes(aside), hashes(sample)))
    assert found[0] == found[1] == found[2]
