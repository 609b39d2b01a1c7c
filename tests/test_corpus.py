import gzip
import json
from itertools import combinations, islice

import pytest
from sources import texts, tiny_tokenizer

from strata import StrataError
from strata.corpus import read_documents, split_corpus

TEXTS = ["Қазақстан\u2028line", 'a "quoted"\nsecond line', "中文 🙂"]
LINES = "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(TEXTS))


def read(source, **options):
    return [document.text for document in read_documents(source, **options)]


def split(documents, calibration=None, confirm=10, calibrate=4):
    calibration = None if calibration is None else read_documents(calibration)
    return split_corpus(
        tiny_tokenizer(), 64, read_documents(documents), calibration, confirm=confirm, calibrate=calibrate, at_least=8
    )


def tokens(windows):
    return {tuple(window.tokens.tolist()) for window in windows}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", LINES.encode()),
        ("bom.jsonl", LINES.encode("utf-8-sig")),
        ("windows.JSONL", LINES.replace("}\n", "}\r\n").encode("utf-16")),
        ("blank-lines.ndjson", ("\n" + LINES.replace("}\n", "}\n  \n")).encode()),
        ("no-last-newline.jsonl", LINES.rstrip().encode()),
        ("capital.jsonl", LINES.replace('"text"', '"Text"').encode()),
        ("packed.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("records.json", json.dumps([{"text": text} for text in TEXTS], indent=2).encode()),
        ("lines.json", LINES.encode()),
        ("strings.json", json.dumps(TEXTS).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_gives_the_clean_files_documents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == TEXTS


def test_a_folder_gives_its_text_files_in_order_without_hidden_ones(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "two.md").write_text("two\nlines\n", encoding="utf-16", newline="\r\n")
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "._a.txt").write_bytes(b"\xff\x00\x01")
    (tmp_path / "picture.png").write_bytes(b"\x89PNG")
    assert read(tmp_path) == ["one", "two\nlines"]


def test_another_field_can_be_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "one", "text": "no"}\n')
    assert read(tmp_path / "a.jsonl", text_column="body") == ["one"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "ok"}\n\n{"text": "cut', "a.jsonl, line 3, column 10: not valid JSON"),
        ("a.jsonl", b'{"body": "x"}', r"line 1 has no field 'text', only \['body'\].*--text-column"),
        ("a.jsonl", b'{"text": [1, 2]}', "line 1: the text must be a string"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "surrogate"),
        ("a.txt", "café au lait".encode("latin-1"), "Save it as UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.xlsx", b"PK", "not in a format"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_an_error_that_names_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StrataError, match=message):
        read(tmp_path / name)


def test_one_source_is_split_without_overlap_and_the_rest_is_counted():
    good = texts(14)
    corpus = split(["short", " ", good[0], good[0], good[0] + " another end", *good[1:]])
    assert (len(tokens(corpus.confirmation)), len(tokens(corpus.calibration))) == (10, 4)
    assert not tokens(corpus.confirmation) & tokens(corpus.calibration)
    assert corpus.passed_over == {"short": 1, "empty": 1, "duplicate": 2}
    assert corpus.confirmation[0].tokens.tolist() == tiny_tokenizer()(good[0]).input_ids[:64]


def test_calibration_passes_over_documents_that_confirm():
    corpus = split(texts(10), calibration=texts(12))
    assert (len(corpus.confirmation), len(corpus.calibration), corpus.passed_over["duplicate"]) == (10, 2, 10)
    assert not tokens(corpus.confirmation) & tokens(corpus.calibration)
    with pytest.raises(StrataError, match="not among the confirmation's"):
        split(texts(10), calibration=texts(10))


def test_a_short_supply_still_leaves_enough_to_confirm():
    corpus = split(texts(9), confirm=32, calibrate=30)
    assert (len(corpus.confirmation), len(corpus.calibration)) == (8, 1)
    with pytest.raises(StrataError, match=r"Found 8 usable.*1 short.*--context"):
        split([*texts(8), "short"])


def test_no_built_in_topic_quotes_another():
    documents = list(islice(read_documents(None), 150))
    topics = [d.text for d in documents if d.origin.startswith("pydoc") and len(d.text) > 2000]
    assert len(topics) > 10
    assert documents[-1].origin.endswith(".py")
    assert not [a[:40] for a, b in combinations(topics, 2) if a in b or b in a]
