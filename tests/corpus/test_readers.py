"""Every format, as people really save it, and broken."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from strata import StrataError
from strata.corpus import Data, readers

from helpers.documents import CSV, FRAME, IDS, LINES, ROWS, TEXTS, jsonl, names, noted, numpy_file, read, saved


def packed(content, codec):
    return pa.compress(content, codec=codec, asbytes=True)


def zipped(**files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


BYTES = LINES.encode()
GAPS = [row | {"score": float("nan")} for row in ROWS]
SAVED = {
    "clean.jsonl": LINES,
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "joined.jsonl": LINES.replace("}\n", "}\n\ufeff"),
    "windows.JSONL": LINES.replace("}\n", "}\r\n").encode("utf-16"),
    "big-endian.json": ("\ufeff" + json.dumps([row | {"id": "Ü"} for row in ROWS], ensure_ascii=False)).encode(
        "utf-16-be"
    ),
    "blank-lines.ndjson": "\n" + LINES.replace("}\n", "}\n  \n"),
    "no-last-newline.jsonl": LINES.rstrip(),
    "capital.jsonl": LINES.replace('"text"', '"Text"'),
    "content.jsonl": LINES.replace('"text"', '"content"').replace('"id"', '"article"'),
    "only-prose.jsonl": LINES.replace('"text"', '"story"'),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "unmarked-gzip.jsonl": gzip.compress(BYTES),
    "packed.jsonl.bz2": bz2.compress(BYTES),
    "packed.jsonl.XZ": lzma.compress(BYTES),
    "packed.jsonl.lzma": lzma.compress(BYTES, lzma.FORMAT_ALONE),
    "packed.jsonl.lz4": packed(BYTES, "lz4"),
    "two-frames.jsonl.zst": packed(BYTES[:70], "zstd") + packed(BYTES[70:], "zstd"),
    "packed.jsonl.zip": zipped(a=LINES),
    "packed.parquet.zst": packed(FRAME.to_parquet(), "zstd"),
    "shard [1]*.jsonl": LINES,
    "nan.jsonl": jsonl(GAPS),
    "nan.json": json.dumps(GAPS),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "pasted.csv": f"```csv\n{CSV}```\n",
    "dirty-numbers.csv": FRAME.assign(id=[1.5, "n/a", 2, 3]).to_csv(index=False, header=["score", "story", "lang"]),
    "long-title.csv": "A title that goes on " * 5 + "\n" + CSV,
    "two-cell-title.csv": "My corpus, 2026\n" + FRAME[["id", "text"]].to_csv(index=False),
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
        patch.setattr(readers, "_CHUNK", chunk)
        assert read(saved(tmp_path_factory.getbasetemp(), "chunks.json", content)) == texts


@given(st.lists(st.text('ab ,;|\t"\n', max_size=12), max_size=6), st.sampled_from(",;\t|"))
def test_csv_gives_back_any_text_under_any_separator(tmp_path_factory, texts, separator):
    content = pd.DataFrame({"text": texts, "n": range(len(texts))}).to_csv(index=False, sep=separator)
    assert read(saved(tmp_path_factory.getbasetemp(), "any.csv", content)) == texts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café au lait", "cp1252"),
        ("It\u2019s a “test” \u2013 for 5 €", "cp1252"),
        ("Größe und Übung", "cp1252"),
        ("El niño comió mañana", "cp1252"),
        ("plain words " * 30_000 + "café", "cp1252"),
        ("Привет, как ваши дела сегодня", "cp1251"),
        ("今天天气很好我们一起去公园散步吧", "gbk"),
    ],
    ids=lambda value: ascii(value[:8]),
)
def test_a_file_in_a_windows_code_page_is_read_and_the_guess_is_told(tmp_path, text, encoding):
    contents, notes = noted(saved(tmp_path, "a.csv", f'id;text\r\n1;"{text}"\r\n'.encode(encoding)))
    assert contents == [text]
    assert "'a.csv' is not Unicode, and was read as" in notes


@names(["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"])
def test_unicode_is_read_with_or_without_its_mark(tmp_path, name):
    lines = ["The first line", "Вторая строка, Übung 🙂"]
    assert noted(saved(tmp_path, "a.txt", "".join(line + "\n" for line in lines).encode(name))) == (lines, "")


@names(["utf-16-le", "utf-16-be", "utf-32-le"])
def test_wide_text_that_does_not_begin_in_ascii_needs_its_mark(tmp_path, name):
    lines = ["Привет мир", "Вторая строка"]
    assert read(saved(tmp_path, "a.txt", ("\ufeff" + "\n".join(lines)).encode(name))) == lines
    with pytest.raises(StrataError, match="has zero bytes, as UTF-16 without a BOM has"):
        read(saved(tmp_path, "a.txt", "\n".join(lines).encode(name)))


def test_a_config_in_any_unicode_needs_no_library(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "bs4.dammit", None)
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        assert readers.read_text(saved(tmp_path, "a.json", '"café"'.encode(encoding)), 99, "a config") == '"café"'
    with pytest.raises(StrataError, match=r"a\.json is not utf-8 text"):
        readers.read_text(saved(tmp_path, "a.json", '"café"'.encode("cp1252")), 99, "a config")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), st.integers(1, 9))
@example('№ 5 ℃ <meta charset="koi8-r"> ~{<:Ky~} +AGE- Ã©', 9)
def test_valid_utf8_is_read_as_utf8_wherever_its_sample_ends(tmp_path_factory, text, words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_CHUNK", 4 * words)
        path = saved(tmp_path_factory.getbasetemp(), "any.txt", text)
        assert noted(path, sample_by="document") == ([text.strip()], "")


def test_a_stray_zero_byte_does_not_change_the_encoding(tmp_path):
    text = "A fixed-width export of one caf\xe9\0 with its padding"
    assert noted(saved(tmp_path, "a.txt", text)) == ([text], "")


def test_a_row_that_holds_the_word_text_is_not_the_header(tmp_path):
    path = saved(tmp_path, "a.csv", "type,message\nimage,First one\ntext,Second one\n")
    with pytest.raises(StrataError, match=r"the header may be line 1, .* or line 3, .*--text-column"):
        read(path)
    assert read(path, text_column="message") == ["First one", "Second one"]


def test_lines_above_the_header_are_not_skipped_without_a_word(tmp_path):
    assert noted(saved(tmp_path, "a.csv", "Title\n\n" + CSV))[1].startswith(
        "The header of 'a.csv' is taken to be line 3"
    )


def test_one_json_object_is_a_record_and_its_tags_are_not_documents(tmp_path):
    assert read(saved(tmp_path, "a.json", json.dumps({"story": "Once upon a time", "tags": ["old"]}))) == [
        "Once upon a time"
    ]


def test_a_single_column_keeps_its_unquoted_commas_and_empty_documents(tmp_path):
    assert read(saved(tmp_path, "a.csv", 'text\none, two\n\n""\nthree; four\n')) == ["one, two", "", "three; four"]


def test_a_text_file_gives_lines_paragraphs_or_itself(tmp_path):
    path = saved(tmp_path, "a.txt", "\r\none\r\ntwo \r\n\r\n\r\nthree".encode("utf-16"))
    assert read(path) == ["one", "two", "three"]
    assert read(path, sample_by="paragraph") == ["one\ntwo", "three"]
    assert read(path, sample_by="document") == ["one\ntwo \n\n\nthree"]


PADDED = np.pad(IDS, [(0, 0), (2, 0)])
TOKEN_FILES = {
    "plain.npy": numpy_file(np.save, IDS),
    "by-columns.npy": numpy_file(np.save, np.asfortranarray(IDS.astype(">i8"))),
    "packed.npy.zst": packed(numpy_file(np.save, IDS), "zstd"),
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
    "cut.jsonl": ('{"text": "ok"}\n\n{"text": "cut', "line 3, column 10: not valid JSON (Unterminated string"),
    "open.jsonl": ('{"text": "ok"\n{"text": "ok"}\n' + LINES, "line 2: not valid JSON"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "line 21: not valid JSON (parse error: premature EOF"),
    "twice.json": ('["a"]\n["b"]', "line 2: not valid JSON (parse error: trailing"),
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
    "late-header.csv": (f"{'word ' * 30}\n" * 5 + "Short one\nAnother\n", "has no header"),
    "sentences.csv": ("It was late.\nNobody came.\n", "has no header"),
    "two-encodings.txt": ("café ".encode() * 400_000 + "café".encode("cp1252"), "not utf-8 text throughout"),
    "deep.jsonl": ('{"text": "a", "m": ' + "[" * 50_000 + "]" * 50_000 + "}", "nested too deeply"),
    "deep.json": ("[" * 5000 + "]" * 5000, "the text must be a string"),
    "digits.jsonl": ('{"text": "a", "n": ' + "9" * 5000 + "}", "a number has too many digits"),
    "digits.json": ('[{"text": "a", "n": ' + "9" * 5000 + "}]", "integer overflow"),
    "two.jsonl.zip": (zipped(a=LINES, b=LINES), "holds 2 files"),
    "cut.jsonl.zst": (packed(BYTES, "zstd")[:-9], "cannot be read"),
    "cut.jsonl.xz": (lzma.compress(BYTES)[:-30], "cannot be read"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot be read"),
    "cut.parquet": (FRAME.to_parquet()[:-20], "cannot be read as Parquet"),
    "pickled.npy": (numpy_file(np.save, np.array([[1], [1, 2]], dtype=object)), "Pickled objects are never loaded"),
    "floats.npy": (numpy_file(np.save, IDS / 2), "holds: float64 [3, 20]"),
    "two.npz": (numpy_file(np.savez, a=IDS, b=IDS), "a uint16 [3, 20], b uint16 [3, 20]. Name one"),
    "cut.npy": (numpy_file(np.save, IDS)[:-3], "not a whole NumPy file"),
    "cut.npz": (numpy_file(np.savez, a=IDS)[:-30], "not a zip file"),
    "sheet.xlsx": (b"PK", "not in a format"),
}


@names(BROKEN)
def test_a_broken_or_ambiguous_file_is_an_error_that_names_the_place(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(StrataError, match=f"{re.escape(name)}.*{re.escape(message)}"):
        read(saved(tmp_path, name, content))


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
    monkeypatch.setattr(readers, "MAX_DOCUMENT_SIZE", len(book) - 1)
    with pytest.raises(StrataError, match="longer than the limit of 5,000,002 characters"):
        read(tmp_path / name)


@names(TABLES)
def test_reading_a_file_does_not_hold_it(tmp_path, name):
    path = saved(tmp_path, name, table(name, [f"{i} {'word ' * 1000}" for i in range(5000)]))
    tracemalloc.start()
    count = sum(1 for _ in Data(path).documents())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < 12e6) == (5000, True)  # the text is 25 MB
