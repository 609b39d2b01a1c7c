"""From a file or a dataset to records: one reader for each format. Libraries decompress, decode and parse."""

import csv
import io
import json
import logging
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TextIO

import numpy as np

from strata.errors_strata import StrataError

# In characters or token ids. A long novel has about three million characters.
MAX_DOCUMENT_SIZE = 100_000_000
LONG_TEXT = 200  # characters, which a title or a remark does not have

# Names of columns, each from the surest group down.
ID_NAMES = ("input_ids", "token_ids", "tokens")
TEXT_NAMES = (("text",), ("texts", "content", "contents", "body", "article", "document", "raw_content"), ID_NAMES)
CHAT_NAMES = ("messages", "conversations", "conversation", "chat")
PROMPT_NAMES, COMPLETION_NAMES = ("prompt",), ("completion", "response")
_DOCUMENT_NAMES = (*TEXT_NAMES, CHAT_NAMES, PROMPT_NAMES + COMPLETION_NAMES)
_ASKING_NAMES, _ANSWERING_NAMES = ("question", "input", "instruction"), ("answer", "answers", "output", "outputs")
QUESTION_NAMES = ("context", *_ASKING_NAMES, *_ANSWERING_NAMES)
LANGUAGE_NAMES = (("lang",), ("language",), ("langs", "languages"))
MASK_NAMES = (("attention_mask", "mask"),)
METADATA = {"", "id", "title", "name", "url", "date", "source", "author", "label", "lang", "language"}
_KNOWN_NAMES = METADATA.union(*_DOCUMENT_NAMES, QUESTION_NAMES, ("system", "tools", "chat_template_kwargs", "task"))

COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|lzma|zst|lz4|zip)$", re.IGNORECASE)
_CHUNK = 2**20

Records = Iterator[tuple[str, Any]]  # each with its origin
Note = Callable[[str], None]  # is told what was guessed or left out

warn: Note = logging.getLogger(__name__).warning


def normal(name: object) -> str:
    """A column's name without the differences that people do not mean."""
    return "_".join(str(name).replace("\ufeff", "").replace("-", " ").casefold().split())


def matching(names: Iterable[str], asked: str | None, known: Sequence[Sequence[str]] = ()) -> list[str]:
    """The names that equal `asked`. With nothing asked, those in the first group of `known` that has any."""
    names = list(names)
    if asked in names:
        return [name for name in names if name == asked]
    for group in known if asked is None else [[normal(asked)]]:
        if found := [name for name in names if normal(name) in group]:
            return found
    return []


def check_size(size: int, origin: str) -> None:
    if size > MAX_DOCUMENT_SIZE:
        raise StrataError(f"{origin} is longer than the limit of {MAX_DOCUMENT_SIZE:,} characters for one document.")


def check_text(text: str, origin: str) -> str:
    if half := re.search("[\ud800-\udfff]", text):
        raise StrataError(f"{origin}: character {half.start()} is half of a surrogate pair. Repair it.")
    return text


def without_page(message: str) -> str:
    """An error's text up to the web page in it, which a gateway sent in place of an answer."""
    return re.split(r"<(?:!doctype|\?xml|html|head|body|h1|div|p)\b", message, maxsplit=1, flags=re.IGNORECASE)[0]


@contextmanager
def explained(prefix: str) -> Iterator[None]:
    """Each codec, parser and HTTP client has errors of its own for bad input."""
    try:
        yield
    except (StrataError, MemoryError):
        raise
    except Exception as error:
        cause = error.__cause__ if type(error).__name__.startswith("DatasetGeneration") and error.__cause__ else error
        detail = " ".join(without_page(str(getattr(cause, "strerror", None) or cause)).split()).rstrip(".")
        raise StrataError(f"{prefix}: {detail or type(cause).__name__}.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """A file's content, decompressed."""
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    with explained(f"{path} cannot be read"), path.open("rb") as raw:
        codec = infer_compression(path.name)
        # Names say little about gzip: browsers unpack a .gz, and pandas gives plain Parquet that name.
        codec = "gzip" if raw.peek(2).startswith(b"\x1f\x8b") else None if codec == "gzip" else codec
        if codec == "zip":  # fsspec would read the first member, whatever else there is
            names = [name for name in zipfile.ZipFile(raw).namelist() if not name.startswith("__MACOSX/")]
            if len(names) != 1:
                raise StrataError(f"{path} holds {len(names)} files. Unpack it, and give the folder.")
        with io.BufferedReader(compr[codec](raw, mode="rb"), 2 * _CHUNK) as file:
            yield file


@contextmanager
def open_text(path: Path, detect_encoding: Callable[[bytes], str] = json.detect_encoding) -> Iterator[TextIO]:
    """A file's text, with every line end as a newline. By default it must be Unicode, as what programs write is."""
    with open_bytes(path) as raw:
        encoding = detect_encoding(raw.peek())
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeError as error:
            raise StrataError(f"{path} is not {encoding} text throughout ({error}). Save it as UTF-8.") from error


@contextmanager
def _open_saved(path: Path, note: Note) -> Iterator[TextIO]:
    """The text of a file that a person saved, perhaps in a code page of Windows."""
    from bs4.dammit import UnicodeDammit

    def detect_encoding(head: bytes) -> str:
        sample = head[: next((i for i in range(_CHUNK, 0, -4) if head[i : i + 2].isascii()), 0)]  # whole characters
        return UnicodeDammit(sample, [json.detect_encoding(head)]).original_encoding or "utf-8"

    with open_text(path, detect_encoding) as file:
        if not file.encoding.startswith("utf"):
            note(f"{path.name!r} is not Unicode, and was read as {file.encoding}. If that is wrong, save it as UTF-8.")
        yield file


def read_text(path: Path, limit: int, noun: str) -> str:
    """A whole file, which may have `limit` characters after decompression."""
    chunks, size = [], 0
    with open_text(path) as file:
        while chunk := file.read(_CHUNK):
            if (size := size + len(chunk)) > limit:
                raise StrataError(f"{path} is longer than the limit of {limit:,} characters for {noun}.")
            chunks.append(chunk)
    return "".join(chunks)


def _lines(file: TextIO, path: Path, start: int = 1) -> Iterator[tuple[int, str]]:
    """Numbered lines, without the byte order marks that joined files keep. None is read beyond the limit."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_SIZE + 1), ""), start):
        check_size(len(line) - line.endswith("\n"), f"{path}, line {number}")
        if line.startswith("\0") or line.endswith("\0\n"):
            raise StrataError(f"{path}, line {number} has zero bytes, as UTF-16 without a BOM has. Save it as UTF-8.")
        yield number, line.lstrip("\ufeff")


def read_plain(path: Path, sample_by: str, note: Note) -> Records:
    """A text file's lines, its paragraphs, or the whole as one document, without the blank space around each."""
    with _open_saved(path, note) as file:
        lines: list[str] = []
        origin, size = str(path), 0
        for number, line in _lines(file, path):
            if not lines and sample_by != "document":
                if not line.strip():
                    continue
                origin = f"{path}, line {number}"
            lines.append(line)
            check_size((size := size + len(line)) - 1, origin)
            if sample_by == "line" or (sample_by == "paragraph" and not line.strip()):
                yield origin, "".join(lines).strip()
                lines, size = [], 0
        if lines or sample_by == "document":
            yield origin, "".join(lines).strip()


def parse_json(text: str, path: Path, line: int = 1) -> Any:
    """`json.loads` of a text that starts on this line of the file."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}, column {error.colno}"
        raise StrataError(f"{path}, {place}: not valid JSON ({error.msg.removesuffix(' at')}).") from error
    except (RecursionError, ValueError) as error:
        cause = "a number has too many digits" if isinstance(error, ValueError) else "it is nested too deeply"
        raise StrataError(f"{path}, line {line}: this JSON cannot be read, since {cause}.") from error


def _stream_json(pieces: Iterable[str], prefix: str, path: Path, line: int) -> Records:
    """The values at ijson's `prefix`, each with the line on which it ends."""
    import ijson

    found, pending, count = ijson.sendable_list(), 0, 0
    parser = ijson.items_coro(found, prefix, use_float=True, multiple_values=not prefix)
    try:
        for piece in pieces:
            # Python writes a missing value as NaN, which JSON does not have.
            parser.send(re.sub(r'(\w": ?)(?:NaN|-?Infinity)', r"\1null", piece).encode())
            pending = 0 if found else pending + len(piece)
            check_size(pending, f"{path}, line {line}")
            yield from ((f"{path}, line {line}, record {i}", value) for i, value in enumerate(found, count + 1))
            count, line = count + len(found), line + piece.endswith("\n")
            found.clear()
        parser.close()
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise StrataError(f"{path}, line {line}: not valid JSON ({str(error).splitlines()[0]}).") from error


def column_records(columns: Mapping[str, Any], name: str) -> Records:
    """The rows of a table that is stored as lists, or as pandas' maps from row label to value."""
    table = {
        column: values if isinstance(values, Mapping) else dict(enumerate(values))
        for column, values in columns.items()
        if isinstance(values, Mapping | list) or getattr(values, "ndim", 0) > 0
    }
    labels = dict.fromkeys(label for values in table.values() for label in values)
    for number, label in enumerate(labels, 1):
        yield f"{name}, record {number}", {column: values.get(label) for column, values in table.items()}


def _is_one_record(content: dict[str, Any]) -> bool:
    """Whether an object is a conversation or a question. Its lists are then tools or answers, and not records."""
    strings = [key for key, value in content.items() if isinstance(value, str)]
    is_asked = matching(strings, None, [PROMPT_NAMES + _ASKING_NAMES])
    is_answered = matching(content, None, [COMPLETION_NAMES + _ANSWERING_NAMES])
    has_context = any(is_asked or is_answered or len(content[key]) >= LONG_TEXT for key in matching(strings, "context"))
    return has_context or bool(is_asked and is_answered) or any(map(is_conversation, content.values()))


def _unwrap(content: dict[str, Any], path: Path, text_column: str | None) -> Records | None:
    """The records of a file that is one object: a table by columns, or a list under some key."""
    if _is_one_record(content):
        return None
    tables = [key for key, value in content.items() if isinstance(value, dict | list)]
    known = (*_DOCUMENT_NAMES, *([name] for name in QUESTION_NAMES))
    if named := matching(content, text_column, TEXT_NAMES) or matching(tables, text_column, known):
        column = content[named[0]]
        values = list(column.values()) if isinstance(column, dict) else column
        if not isinstance(values, list) or all(type(value) is int for value in values):
            return None
        if not any(isinstance(value, dict) for value in values):
            return column_records(content, str(path))
    lists = [key for key, value in content.items() if isinstance(value, list) and value]
    if len(lists) > 1:
        raise StrataError(f"{path} holds several lists, {lists}. Save the one with the documents on its own.")
    rows = content[lists[0]] if lists else []
    is_field = len(str(rows[:100])) < max((len(text) for text in content.values() if isinstance(text, str)), default=0)
    if not rows or type(rows[0]) is int or (is_field and not isinstance(rows[0], dict)):
        return None
    return ((f"{path}, record {i}", record) for i, record in enumerate(rows, 1))


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1)
    turns = takewhile(lambda turn: isinstance(turn, Mapping), value[:2] if is_list else [])
    keys = {normal(key) for turn in turns for key in turn}  # the first turn may hold only tools, or only calls
    return {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys


def read_json_records(path: Path, text_column: str | None, note: Note) -> Records:
    """JSON or JSON Lines. The content tells them apart, since names do not."""
    with _open_saved(path, note) as file:
        pieces, line = iter(lambda: file.readline(_CHUNK), ""), 1
        while (first := next(pieces, "").lstrip("\ufeff")).isspace():
            line += 1
        if first.lstrip().startswith("["):
            yield from _stream_json(chain([first], pieces), "item", path, line)
            return
        first += "" if first.endswith("\n") else file.readline(MAX_DOCUMENT_SIZE)
        check_size(len(first) - 1, f"{path}, line {line}")
        if re.fullmatch(r'\{.*\}|".*"|', first.strip()):
            lines = ((n, text.rstrip()) for n, text in chain([(line, first)], _lines(file, path, line + 1)))
            records: Records = ((f"{path}, line {n}", parse_json(text, path, n)) for n, text in lines if text)
        else:
            records = _stream_json(chain([first], pieces), "", path, line)
        head = list(islice(records, 2))
        is_one_object = len(head) == 1 and isinstance(head[0][1], dict)
        yield from (is_one_object and _unwrap(head[0][1], path, text_column)) or chain(head, records)


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return _trimmed([cell.strip().strip('"') for cell in self.cells])

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def names_questions(self) -> bool:
        """One such word among others may be a label in a row."""
        known = {normal(name) for name in self.names if name} & _KNOWN_NAMES
        return not known.isdisjoint(QUESTION_NAMES) and len(known) >= min(self.width, 2)


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells = cells[:-1]
    return cells


def _find_header(head: list[tuple[int, str]], path: Path, text_column: str | None) -> _Header:
    """Titles may stand above a header, but no row of the table."""
    rows = []
    for number, line in head:
        if line.count('"') % 2:  # a text has begun that runs over lines, so the header is behind us
            break
        splits = [_Header(number, mark, next(csv.reader([line], delimiter=mark))) for mark in ",;\t|"]
        row = max(splits, key=lambda split: len(split.cells))
        if row.width and not re.fullmatch(r'"?sep=."?\s*', line):  # Excel's hint
            rows.append(row)
    named = [row for row in rows if matching(row.names, text_column, _DOCUMENT_NAMES) or row.names_questions]
    # A title is one cell, and may itself read "Text".
    if candidates := [row for row in named or rows if row.width > 1] or named or rows:
        header = candidates[0]
        above = [row for row in rows[: rows.index(header)] if row.width >= header.width and row.cells[0][:1] != "#"]
        if named and header.width > 1 and all(normal(name) in _KNOWN_NAMES for name in header.names):
            return header
        # Above a single column, two lines may still be a title and a subtitle.
        if named and text_column is None and len(above) > (2 if header.width == 1 else 0):
            raise StrataError(
                f"{path}: the header may be line {above[0].line}, {above[0].names!r:.80}, or line {header.line}, "
                f"{header.names!r:.80}. Name the text's column with --text-column."
            )
        if named or not any(len(name) > 64 or re.search(r"\s.*[.!?]$", name) for name in header.names):
            return header
    raise StrataError(f"{path} has no header in its first {len(head)} lines. Add one that names a column `text`.")


def read_csv(path: Path, text_column: str | None, note: Note) -> Records:
    """CSV as spreadsheets save it: any common separator, and title rows above the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_SIZE))
    with _open_saved(path, note) as file:
        lines = _lines(file, path)
        head = list(islice(lines, 30))
        if not any(line.strip() for _, line in head):
            return
        header = _find_header(head, path, text_column)
        names = header.names
        if header.line > 1:
            note(f"The header of {path.name!r} is taken to be line {header.line}, and the lines above it are skipped.")
        for found in (
            matching(names, text_column, TEXT_NAMES),
            matching(names, None, LANGUAGE_NAMES),
            matching(names, None, [QUESTION_NAMES + CHAT_NAMES + PROMPT_NAMES + COMPLETION_NAMES]),
        ):
            if twice := [name for name in found if found.count(name) > 1]:
                raise StrataError(f"{path}, line {header.line} names the column {twice[0]!r} twice. Rename one.")
        keys = [f"{name} ({i + 1})" if name in names[:i] else name for i, name in enumerate(names)]
        reader = csv.reader(
            (line for _, line in chain(head[header.line :], lines)),
            delimiter=header.separator if len(header.cells) > 1 else "\x1f",  # one column keeps its commas
            skipinitialspace=len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:]),
            strict=True,
        )
        while True:
            origin = f"{path}, line {header.line + reader.line_num + 1}"
            try:
                if (row := next(reader, None)) is None:
                    return
            except csv.Error as error:
                raise StrataError(f"{origin}: not valid CSV ({error}). Check the quotes of this row.") from error
            filled = _trimmed(row)
            is_blank = not filled and not (row == [""] and len(names) == 1)  # a lone "" is an empty document
            if is_blank or [cell.strip() for cell in filled] in (names, ["```"]):  # of joined or pasted files
                continue
            if not len(filled) <= len(names) <= len(row):
                raise StrataError(
                    f"{origin} has {len(filled)} cells, but the header on line {header.line} has {len(names)}. "
                    "Quote each text that holds a separator or a line break."
                )
            yield origin, dict(zip(keys, row, strict=False))


def _map_arrays(path: Path, scratch: Path) -> dict[str, np.ndarray]:
    """Only a plain .npy can be mapped, so any other is unpacked into `scratch`. Pickled objects are left out."""
    with open_bytes(path) as raw:
        if raw.peek().startswith(b"PK"):
            archive = zipfile.ZipFile(raw)
            files = {n[:-4]: Path(archive.extract(n, scratch)) for n in archive.namelist() if n.endswith(".npy")}
        elif isinstance(getattr(raw.raw, "raw", None), io.FileIO):
            files = {"": path}
        else:
            files = {"": scratch / "ids"}
            with files[""].open("wb") as copy:
                shutil.copyfileobj(raw, copy)
    arrays = {}
    with explained(f"{path} is not a whole NumPy file"):
        for name, file in files.items():
            try:
                arrays[name] = np.lib.format.open_memmap(file, "r")
            except ValueError as error:
                if "Python objects" not in str(error):
                    raise
    return arrays


def _find_ids(arrays: dict[str, np.ndarray], path: Path, asked: str | None) -> str:
    """The name of the one integer matrix that can hold documents."""
    tables = [name for name, array in arrays.items() if array.ndim == 2 and array.dtype.kind in "iu"]
    found = matching(tables, asked, TEXT_NAMES)
    if tables == [""] or (asked is None and not found):
        tables = [name for name in tables if normal(name) not in MASK_NAMES[0]]
        found = [name for name in tables if arrays[name].shape[1] == max(arrays[other].shape[1] for other in tables)]
    if len(found) == 1:
        return found[0]
    held = ", ".join(f"{name} {array.dtype} {list(array.shape)}".strip() for name, array in arrays.items())
    if found:
        raise StrataError(f"{path} has several arrays that could be the ids: {held}. Name one with --text-column.")
    raise StrataError(
        f"{path} needs an integer array{f' {asked!r}' if asked else ''} of shape [documents, tokens], but holds: "
        f"{held or 'nothing'}. Pickled objects are never loaded."
    )


def read_arrays(path: Path, text_column: str | None) -> Records:
    """One record for each row of a .npy or .npz: its `input_ids`, and its part of the other arrays."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        arrays = _map_arrays(path, Path(scratch))
        name = _find_ids(arrays, path, text_column)
        ids = arrays.pop(name)
        place = f"{path}, array {name!r}" if name else str(path)
        check_size(ids.shape[1], f"{place}, row 0")
        for index, row in enumerate(ids):
            beside = {key: array[index] for key, array in arrays.items() if array.shape[:1] == ids.shape[:1]}
            yield f"{place}, row {index}", beside | {"input_ids": np.array(row)}


def read_parquet(path: Path) -> Records:
    from pyarrow import parquet

    with open_bytes(path) as raw, explained(f"{path} cannot be read as Parquet"):
        # Without these settings a whole row group is read ahead. Each row may be a book.
        file = parquet.ParquetFile(raw, buffer_size=_CHUNK, pre_buffer=False)
        rows = (row for batch in file.iter_batches(16, use_threads=False) for row in batch.to_pylist())
        yield from ((f"{path}, row {index}", row) for index, row in enumerate(rows))


def _choose_split(splits: Sequence[str], split: str | None, name: str) -> str:
    if split in splits or (split is None and len(splits) == 1):
        return split or splits[0]
    cause = "several splits" if split is None else f"no split {split!r}, only"
    raise StrataError(f"{name} has {cause} {list(map(str, splits))}. Name one with --split.")


def dataset_records(dataset: Any, name: str, split: str | None) -> Records:
    """The rows of a `Dataset`, an `IterableDataset`, or one split of a dictionary of either."""
    if isinstance(dataset, Mapping):
        split = _choose_split(list(dataset), split, name)
        dataset, name = dataset[split], f"{name}, split {split}"
    elif split is not None:
        raise StrataError(f"{name} is a single split, so --split {split} does not apply.")
    with explained(f"Cannot read {name}"):
        features = dataset.features or {}
        # Pictures and sound would be decoded for nothing.
        dataset = dataset.with_format(None).remove_columns([c for c in features if hasattr(features[c], "decode")])
        classes = {column: feature for column, feature in features.items() if hasattr(feature, "int2str")}
        for index, row in enumerate(dataset):
            labels = {c: feature.int2str(row[c]) for c, feature in classes.items() if row[c] not in (None, -1)}
            yield f"{name}, row {index}", row | labels


def read_saved(folder: Path, split: str | None) -> Records:
    import datasets

    with explained(f"Cannot read the saved dataset {folder}"):
        dataset = datasets.load_from_disk(str(folder))
    return dataset_records(dataset, str(folder), split)


def read_hub(name: str, config: str | None, split: str | None, revision: str | None, streaming: bool) -> Records:
    import datasets

    with explained(f"{name} is not a file or a folder, and cannot be loaded from the Hub"):
        if split is None:  # settled first, since loading without one downloads them all
            builder = datasets.load_dataset_builder(name, config, revision=revision)
            split = _choose_split(list(builder.config.data_files or builder.info.splits or ["train"]), None, name)
        dataset = datasets.load_dataset(name, config, split=split, revision=revision, streaming=streaming)
    return dataset_records(dataset, f"{name}, split {split}", None)
