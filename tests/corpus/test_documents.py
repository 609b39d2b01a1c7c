"""Which files of a folder are read, which column is the text, and which ids are real."""

import json
from itertools import combinations, islice

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

from strata import StrataError
from strata.corpus import Data

from helpers.documents import CSV, FRAME, LINES, ROWS, TEXTS, names, noted, numpy_file, read, saved


def folder(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        saved(root, name, content)
    return root


def test_a_folder_gives_its_files_in_order_and_names_every_other(tmp_path):
    files = {"b/c.md": "two\r\nlines\r\n".encode("utf-16"), "a.txt": "one", "._a.txt": b"\xff\0", ".git/x.txt": "no"}
    folder(tmp_path, files | {"picture\x1b.png": b"\x89PNG", "README.md": "three"})
    (tmp_path / "link").symlink_to(tmp_path / "b")
    contents, notes = noted(tmp_path)
    assert contents == ["three", "one", "two\nlines"]
    assert notes == (
        "Left out of the folder, as hidden: '._a.txt', '.git' (2 in all). "
        "Left out of the folder, as links that are not followed: 'link' (1 in all). "
        "Left out of the folder, as in no format that can be read: 'picture\\x1b.png' (1 in all)."
    )


def test_a_readme_is_left_out_only_at_the_top_or_beside_tables(tmp_path, caplog):
    folder(tmp_path, {"README.md": "card", "a/README.md": "chapter", "b/LICENSE.txt": "terms", "b/c.csv": CSV})
    assert read(tmp_path) == ["chapter", *TEXTS]
    assert "describe the tables: 'README.md', 'b/LICENSE.txt'" in caplog.text


@names(["a.jsonl", "a.csv", "a.parquet"])
def test_columns_can_be_named(tmp_path, name):
    frame = pd.DataFrame([{"Main Body": "one", "text": "no", "lang": "en", "script": "Latn"}])
    content = {"l": frame.to_json(orient="records", lines=True), "v": frame.to_csv(), "t": frame.to_parquet()}[name[-1]]
    path = saved(tmp_path, name, content)
    assert [(d.content, d.language) for d in Data(path).documents()] == [("no", "en")]
    assert [(d.content, d.language) for d in Data(path, "main_body", "script").documents()] == [("one", "Latn")]


def test_datasets_and_tables_in_python_and_on_disk(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS).class_encode_column("lang")
    splits = datasets.DatasetDict(train=dataset.select([0]), test=dataset)
    dataset.save_to_disk(tmp_path / "one")
    splits.save_to_disk(tmp_path / "two")
    for source in (
        dataset,
        dataset.with_format("pandas"),
        dataset.to_iterable_dataset(),
        tmp_path / "one",
        FRAME,
        ROWS,
    ):
        assert [(d.content, d.language) for d in Data(source).documents()] == [(text, "kk") for text in TEXTS]
    assert read(dataset["text"]) == read({"text": TEXTS}) == TEXTS
    for source in (splits, tmp_path / "two"):
        assert read(source, split="test") == TEXTS
        with pytest.raises(StrataError, match=r"several splits \['train', 'test'\].*--split"):
            read(source)
        with pytest.raises(StrataError, match="no split 'dev'"):
            read(source, split="dev")


@pytest.mark.parametrize("option", [{"split": "test"}, {"config": "en"}, {"language_column": "x"}, {"sample_by": "x"}])
def test_an_option_that_cannot_apply_is_not_ignored(tmp_path, option):
    with pytest.raises(StrataError, match=next(iter(option)).replace("_", "-")):
        read(saved(tmp_path, "a.jsonl", LINES), **option)


CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
STORY = "Once upon a time there was a story"


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ([{"n": 1, "review": None}, {"n": 2, "review": STORY}], ["", STORY]),
        ([{"content": "", "review": STORY}] * 2, [STORY] * 2),
        ([{"document": "doc-17", "story": STORY}] * 2, [STORY] * 2),
        ([{"link": "https://a.example/b", "label": "good", "story": STORY, "tags": ["old"]}] * 2, [STORY] * 2),
    ],
    ids=["blank at first", "known name but empty", "known name but identifiers", "among metadata"],
)
def test_the_only_column_with_words_is_the_text_and_the_choice_is_told(rows, texts):
    contents, notes = noted(rows)
    assert contents == texts
    assert f"The column {'review' if 'review' in rows[0] else 'story'!r} is taken for the text" in notes


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"german": STORY, "english": ""}, {"german": STORY, "english": STORY}], r"\['german', 'english'\]"),
        ([{"chosen": CHAT, "rejected": CHAT}], r"\['chosen', 'rejected'\]"),
        ([{"heading": "One", "paragraphs": [STORY]}], r"\['heading', 'paragraphs'\]"),
        ([{"uuid": "3f2a-91bc"}], "has no column for the text"),
    ],
    ids=["blank at first", "two chats", "list of paragraphs", "only identifiers"],
)
def test_a_column_is_not_taken_for_the_text_while_another_may_be(rows, message):
    with pytest.raises(StrataError, match=message):
        read(rows)


LONG = " ".join([STORY] * 20)
QUESTION = {"id": "mill", "context": LONG, "question": "Who?", "answers": ["A miller"], "task": "explicit"}
UNUSED = "Columns of text that are not used: {}. --text-column takes one instead."
TABLES = {
    "a label": ({"product": "kettle", "review": STORY}, STORY, None),
    "a label under a text's name": ({"document": "Annual report", "story": LONG}, LONG, None),
    "a text under a label's name": ({"source": LONG, "category": "news"}, LONG, None),
    "a title": ({"title": STORY, "text": LONG}, LONG, None),
    "a caption": ({"caption": STORY, "story": LONG}, LONG, "'caption'"),
    "a summary": ({"text": LONG, "summary": STORY}, LONG, "'summary'"),
    "nested text": ({"text": STORY, "meta": {"comments": [LONG]}}, STORY, "'meta'"),
    "questions": (QUESTION, LONG, "'question', 'answers'"),
    "RULER": ({"index": 3, "input": LONG, "outputs": ["7301"], "length": 900}, LONG, "'outputs'"),
}


@names(TABLES)
def test_the_long_text_is_found_and_every_other_is_named(name):
    row, text, unused = TABLES[name]
    contents, notes = noted([row] * 3)
    assert contents == [text] * 3
    assert notes.count("not used") == (unused is not None)
    assert unused is None or UNUSED.format(unused) in notes


def test_a_column_that_begins_after_the_sample_is_named():
    assert noted([{"text": STORY, "reply": None}] * 150 + [{"text": STORY, "reply": LONG}])[1] == UNUSED.format(
        "'reply'"
    )


@pytest.mark.parametrize(
    ("row", "asked", "unused"),
    [
        ({"context": STORY, "prompt": "Why?", "completion": "Because."}, f"{STORY}\n\nWhy?", None),
        ({"context": ["One", "Two"], "messages": CHAT}, "One\n\nTwo\n\nWhy?", None),
        ({"context": STORY, "prompt": f"{STORY}. Why?", "completion": "Because."}, f"{STORY}. Why?", None),
        ({"instruction": "Add 15.", "input": "5", "output": "Because."}, "Add 15.\n\n5", None),
        ({"instruction": "Why?", "input": STORY, "output": "Because."}, f"Why?\n\n{STORY}", None),
        ({"instruction": "Why?", "input": "", "output": "Because."}, "Why?", None),
        ({"instruction": "Why?", "context": STORY, "response": "Because.", "category": "qa"}, f"{STORY}\n\nWhy?", None),
        ({"context": {"sentences": [STORY]}, "system": "", "messages": CHAT}, "Why?", "'context'"),
        ({"prompt": "Why?", "completion": "Because.", "rationale": STORY}, "Why?", "'rationale'"),
    ],
    ids=[
        "context",
        "passages",
        "given twice",
        "by chance",
        "Alpaca",
        "no input",
        "Dolly",
        "not text",
        "another column",
    ],
)
def test_each_part_of_a_conversations_record_is_read_or_named(row, asked, unused):
    (chat,), notes = noted([row])
    assert chat.messages == [{"role": "user", "content": asked}, CHAT[1]]
    assert notes == (UNUSED.format(unused) if unused else "")


def records(path):
    return [record for _, record in Data(path).records()]


def test_squad_gives_its_articles_as_records_and_as_documents(tmp_path):
    paragraphs = [
        {"context": text, "qas": [{"question": "What was there once upon a time?"}]} for text in (LONG, STORY)
    ]
    articles = [{"title": title, "paragraphs": paragraphs} for title in ("One", "Two")]
    path = saved(tmp_path, "a.json", json.dumps({"version": "v2.0", "data": articles}))
    assert records(path) == articles
    contents, notes = noted(path)
    assert contents == [f"{LONG}\n\n{STORY}"] * 2
    assert UNUSED.format("'qas'") in notes


@pytest.mark.parametrize(
    "row",
    [
        QUESTION | {"all_classes": ["a", "b"]},
        {"question": "Who?", "answers": [STORY, LONG]},
        {"input": "Which?", "outputs": ["7301", "7302"]},
        {"messages": CHAT[:1], "answers": ["a"], "tools": [{"name": "find"}]},
    ],
    ids=["context", "long answers", "outputs", "messages"],
)
def test_questions_in_json_are_the_same_alone_wrapped_or_by_column(tmp_path, row):
    assert records(saved(tmp_path, "a.json", json.dumps(row))) == [row]
    frame = pd.DataFrame([row] * 2)
    for content in json.dumps({"task": "qa", "data": [row] * 2}), json.dumps(frame.to_dict("list")), frame.to_json():
        assert records(saved(tmp_path, "a.json", content)) == [row] * 2, content


@names(["context,question,answer", "Question;Answers;level", "task,input,outputs"])
def test_a_header_of_questions_is_found_under_a_title_of_two_cells(tmp_path, name):
    separator = ";" if ";" in name else ","
    path = saved(tmp_path, "a.csv", f"Our questions,2026\n{name}\n{separator.join('abc')}\n")
    assert records(path) == [dict(zip(name.split(separator), "abc", strict=True))]


def test_a_row_with_the_label_question_is_no_header(tmp_path):
    assert read(saved(tmp_path, "a.csv", f"kind,story\nquestion,{STORY}\nanswer,{STORY}\n")) == [STORY] * 2


def test_no_column_hides_another_of_its_name(tmp_path):
    assert UNUSED.format("'remark'") in noted(saved(tmp_path, "a.csv", f"text,remark,remark\na,{STORY},ok\n"))[1]
    with pytest.raises(StrataError, match="names the column 'answer' twice"):
        records(saved(tmp_path, "a.csv", "question,answer,answer\na,b,c\n"))


@names(["[5, 6, 7, 8]", "[5 6\n 7 8]", "5 6 7 8", "5,6,7,8", "tensor([5, 6, 7, 8])"])
def test_ids_that_a_cell_spells_out_are_read_as_ids(tmp_path, name):
    assert read(saved(tmp_path, "a.csv", f'input_ids\n"{name}"\n')) == [[5, 6, 7, 8]]
    assert read(saved(tmp_path, "a.csv", f'row,x\n0,"{name}"\n'), text_column="x") == [[5, 6, 7, 8]]


def test_a_list_that_numpy_shortened_is_refused(tmp_path):
    with pytest.raises(StrataError, match=r"line 2: .* is not a whole list"):
        read(saved(tmp_path, "a.csv", pd.DataFrame({"input_ids": [np.arange(2000)]}).to_csv(index=False)))


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "text\n")])
def test_a_text_of_numbers_alone_is_prose_only_on_request(tmp_path, name, header):
    path = saved(tmp_path, name, header + "5 6 7 8\n9 10 11 12\n")
    with pytest.raises(StrataError, match=r"all numbers\. If they are token ids"):
        read(path)
    assert read(path, text_column="text") == ["5 6 7 8", "9 10 11 12"]
    assert read(saved(tmp_path, name, header + "5 6 7 8\nand words\n")) == ["5 6 7 8", "and words"]


BATCH = {"input_ids": [[9, 9, 5, 6], [7, 8, 5, 9]], "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 0]]}
PADDED = pd.DataFrame(BATCH)
MASKED = {
    "a.jsonl": PADDED.to_json(orient="records", lines=True),
    "records.json": PADDED.to_json(orient="records"),
    "columns.json": json.dumps(BATCH),
    "a.csv": PADDED.to_csv(),
    "a.parquet": PADDED.to_parquet(),
    "a.npz": numpy_file(np.savez, ids=BATCH["input_ids"], mask=np.array(BATCH["attention_mask"], bool)),
}


def test_an_attention_mask_removes_the_padding_in_every_format(tmp_path):
    tensors = {name: torch.tensor(rows) for name, rows in BATCH.items()}
    files = [saved(tmp_path, name, content) for name, content in MASKED.items()]
    for source in (*files, PADDED, BATCH, tensors, datasets.Dataset.from_dict(BATCH).with_format("torch")):
        assert read(source) == [[5, 6], [7, 8, 5]], source


def test_a_mask_of_another_length_is_refused():
    with pytest.raises(StrataError, match="document 1: its attention_mask is not one number for each of its 3 ids"):
        read([{"input_ids": [1, 2, 3], "attention_mask": [1, 1]}])


def test_no_built_in_topic_quotes_another():
    documents = list(islice(Data().documents(), 150))
    topics = [d.content for d in documents if d.origin.startswith("pydoc") and len(d.content) > 2000]
    assert len(topics) > 10
    assert documents[-1].origin.endswith(".py")
    assert not [a[:40] for a, b in combinations(topics, 2) if a in b or b in a]
