"""Every source of documents, as people really save it, and broken."""

import csv
import gzip
import io
import json
import re
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata import StrataError
from strata.corpus import Data, jsonfile, records

TEXTS = ["Қазақстан\u2028line", 'a "quoted"; text,\n\nsecond line', "中文 🙂", "NA"]
ROWS = [{"id": i, "text": text, "lang": "kk"} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FRAME = pd.DataFrame(ROWS)
CSV = FRAME.to_csv(index=False)
IDS = np.arange(60, dtype=np.uint16).reshape(3, 20)


def read(source, **options):
    contents = [document.content for document in Data(source, **options).documents()]
    return [content if isinstance(content, str) else content.tolist() for content in contents]


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def numpy_file(save, *args, **arrays):
    save(file := io.BytesIO(), *args, **arrays)
    return file.getvalue()


def names(cases):
    return pytest.mark.parametrize("name", cases)


SAVED = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "joined.jsonl": LINES.replace("}\n", "}\n\ufeff"),
    "windows.JSONL": LINES.replace("}\n", "}\r\n").encode("utf-16"),
    "blank-lines.ndjson": "\n" + LINES.replace("}\n", "}\n  \n"),
    "no-last-newline.jsonl": LINES.rstrip(),
    "capital.jsonl": LINES.replace('"text"', '"Text"'),
    "content.jsonl": LINES.replace('"text"', '"content"').replace('"id"', '"article"'),
    "only-prose.jsonl": LINES.replace('"text"', '"story"'),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "records.json": json.dumps(ROWS, indent=2),
    "lines.json": LINES,
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "pandas.json": FRAME.to_json(),
    "columns.json": json.dumps(FRAME.to_dict("list")),
    "clean.csv": CSV,
    "index.csv": FRAME.to_csv(),
    "excel.csv": FRAME.to_csv(index=False, sep=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text.tsv": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "hint.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "title.csv": "My corpus, 2026\n\n" + CSV.replace("id,text", "ID, Text "),
    "title-named-text.csv": "Text,,\n,,\n" + CSV + ",,\n",
    "title-and-unknown-name.csv": "My corpus\n" + CSV.replace("id,text", "id,story"),
    "count-named-tokens.csv": CSV.replace("id,text", "tokens,story"),
    "two-labels.csv": CSV.replace("id,text", "language,text"),
    "all-quoted.csv": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "one-column.csv": FRAME[["text"]].to_csv(index=False),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.parquet": FRAME.to_parquet(),
    "packed.parquet.gz": gzip.compress(FRAME.to_parquet()),
    "pandas.parquet.gzip": FRAME.to_parquet(compression="gzip"),
}


@names(SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_documents(tmp_path, name):
    assert read(saved(tmp_path, name, SAVED[name])) == TEXTS


@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=30), max_size=6), st.integers(1, 40), st.booleans())
def test_json_is_read_the_same_wherever_its_chunks_end(tmp_path_factory, texts, chunk, as_list):
    rows = [{"n": -1.5e-7, "text": text, "ok": False} for text in texts]
    content = json.dumps(rows, indent=1) if as_list else "".join(json.dumps(row) + "\n" for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonfile, "_CHUNK", chunk)
        assert read(saved(tmp_path_factory.getbasetemp(), "chunks.json", content)) == texts


@given(st.lists(st.text('ab ,;|\t"\n', max_size=12), max_size=6), st.sampled_from(",;\t|"))
def test_csv_gives_back_any_text_under_any_separator(tmp_path_factory, texts, separator):
    content = pd.DataFrame({"text": texts, "n": range(len(texts))}).to_csv(index=False, sep=separator)
    assert read(saved(tmp_path_factory.getbasetemp(), "any.csv", content)) == texts


def test_a_single_column_keeps_its_unquoted_commas_and_empty_documents(tmp_path):
    assert read(saved(tmp_path, "a.csv", 'text\none, two\n\n""\nthree; four\n')) == ["one, two", "", "three; four"]


def test_a_text_file_gives_lines_paragraphs_or_itself(tmp_path):
    path = saved(tmp_path, "a.txt", "\r\none\r\ntwo \r\n\r\n\r\nthree".encode("utf-16"))
    assert read(path) == ["one", "two", "three"]
    assert read(path, sample_by="paragraph") == ["one\ntwo", "three"]
    assert read(path, sample_by="document") == ["one\ntwo \n\n\nthree"]


def test_a_folder_gives_its_files_in_order_without_hidden_ones(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "README.md").write_text("two\nlines\n", encoding="utf-16", newline="\r\n")
    for name, content in {"a.txt": "one", "._a.txt": b"\xff\x00\x01", "picture.png": b"\x89PNG"}.items():
        saved(tmp_path, name, content)
    assert read(tmp_path) == ["one", "two\nlines"]
    saved(tmp_path, "c.csv", CSV)
    assert read(tmp_path) == ["one", *TEXTS]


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


PADDED = np.pad(IDS, [(0, 0), (2, 0)])
TOKEN_FILES = {
    "plain.npy": numpy_file(np.save, IDS),
    "by-columns.npy": numpy_file(np.save, np.asfortranarray(IDS.astype(">i8"))),
    "packed.npy.gz": gzip.compress(numpy_file(np.save, IDS)),
    "release.npz": numpy_file(np.savez_compressed, spans=IDS[:, :2], x=IDS, n=np.arange(3), meta=np.array([{}])),
    "named.npz": numpy_file(np.savez, labels=IDS + 1, input_ids=IDS),
    "padded.npz": numpy_file(np.savez, x=PADDED, attention_mask=np.pad(np.ones_like(IDS), [(0, 0), (2, 0)])),
    "ids.jsonl": "".join(json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist()),
}


@names(TOKEN_FILES)
def test_token_ids_are_found_by_their_shape(tmp_path, name):
    assert read(saved(tmp_path, name, TOKEN_FILES[name])) == IDS.tolist()


def test_an_array_can_be_named_and_labelled(tmp_path):
    path = saved(tmp_path, "a.npz", numpy_file(np.savez, a=IDS, b=IDS + 1, languages=np.array(["kk", "de", "kk"])))
    assert [(d.content[0], d.language) for d in Data(path, "b").documents()] == [(1, "kk"), (21, "de"), (41, "kk")]


BROKEN = {
    "cut.jsonl": ('{"text": "ok"}\n\n{"text": "cut', "line 3: not valid JSON (Unterminated string"),
    "open.jsonl": ('{"text": "ok"\n{"text": "ok"}\n' + LINES, "line 1: not valid JSON"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "line 21: not valid JSON (the file ends"),
    "twice.json": ('["a"]\n["b"]', "line 2: more follows the list"),
    "lists.json": (json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
    "two.jsonl": ('{"question": "x", "answer": "y"}', "several columns that could hold the text"),
    "none.jsonl": ('{"id": 3}', "line 1 has no column for the text, only ['id']. Name one with --text-column"),
    "later.jsonl": ('{"text": "x"}\n{"body": "y"}', "line 2 has no column 'text'"),
    "number.jsonl": ('{"text": "x"}\n{"text": 1.5}', "line 2: the text must be a string"),
    "paragraphs.jsonl": ('{"text": ["a", "b"]}\n' * 2, "line 1: the text must be a string"),
    "half.jsonl": (r'{"text": "\ud83d"}', "surrogate"),
    "unquoted.csv": (CSV + "9,one, two,kk\n", "line 8 has 4 cells, but the header on line 1 has 3"),
    "broken-row.csv": ("text,lang\nfirst half\nsecond half,en\n", "line 2 has 1 cells"),
    "open-quote.csv": ('Title\nid,text\n1,ok\n2,"cut\n3,more\n', "line 4: not valid CSV"),
    "twice.csv": ("text,text\na,b\n", "names the column 'text' twice"),
    "headless.csv": (f"1,{'word ' * 30}\n", "has no header"),
    "latin.txt": ("café au lait".encode("latin-1"), "Save it as UTF-8"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot be read"),
    "cut.parquet": (FRAME.to_parquet()[:-20], "cannot be read as Parquet"),
    "pickled.npy": (numpy_file(np.save, np.array([[1], [1, 2]], dtype=object)), "Pickled objects are never loaded"),
    "floats.npy": (numpy_file(np.save, IDS / 2), "holds: float64 [3, 20]"),
    "two.npz": (numpy_file(np.savez, a=IDS, b=IDS), "a uint16 [3, 20], b uint16 [3, 20]. Name one"),
    "cut.npy": (numpy_file(np.save, IDS)[:-3], "ends before its last row"),
    "cut.npz": (numpy_file(np.savez, a=IDS)[:-30], "not a whole NumPy file"),
    "sheet.xlsx": (b"PK", "not in a format"),
}


@names(BROKEN)
def test_a_broken_or_ambiguous_file_is_an_error_that_names_the_place(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(StrataError, match=f"{re.escape(name)}.*{re.escape(message)}"):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize("option", [{"split": "test"}, {"config": "en"}, {"language_column": "x"}, {"sample_by": "x"}])
def test_an_option_that_cannot_apply_is_not_ignored(tmp_path, option):
    with pytest.raises(StrataError, match=next(iter(option)).replace("_", "-")):
        read(saved(tmp_path, "a.jsonl", LINES), **option)


def table(name, texts):
    frame = pd.DataFrame({"text": texts})
    writers = {
        "a.jsonl": lambda: frame.to_json(orient="records", lines=True),
        "a.json": lambda: frame.to_json(orient="records"),
        "a.csv": frame.to_csv,
        "a.parquet": frame.to_parquet,
        "a.txt": lambda: "\n".join(texts),
    }
    return writers[name]()


TABLES = ["a.jsonl", "a.json", "a.csv", "a.parquet", "a.txt"]


@names(TABLES)
def test_a_book_fits_and_a_document_above_the_limit_is_refused(tmp_path, monkeypatch, name):
    book = "word " * 1_000_000 + "end"
    assert read(saved(tmp_path, name, table(name, [book, book]))) == [book, book]
    monkeypatch.setattr(records, "MAX_DOCUMENT_SIZE", len(book) - 1)
    with pytest.raises(StrataError, match="longer than the limit of 5,000,002 characters"):
        read(tmp_path / name)


@names(TABLES)
def test_reading_a_file_does_not_hold_it(tmp_path, name):
    path = saved(tmp_path, name, table(name, [f"{i} {'word ' * 1000}" for i in range(2000)]))
    tracemalloc.start()
    count = sum(1 for _ in Data(path).documents())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 2e6) == (2000, True)  # the text is 10 MB
