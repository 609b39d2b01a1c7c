"""From a source to documents: which files are read, and which column of a record is the text."""

import os
import re
import reprlib
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from strata.corpus import readers
from strata.corpus.chats import Conversation, chat_columns, read_conversation
from strata.corpus.readers import Note, Records, explained, is_conversation, matching, normal
from strata.corpus.treebank import is_treebank
from strata.errors_strata import StrataError

# A file, a folder or a Hub id; a dataset, or the texts or records themselves; or None for the built-in text.
DocumentSource = str | os.PathLike[str] | Iterable[Any] | None

_JSON, _CSV, _IDS, _PLAIN = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".npz", ".npy"), (".txt", ".md")
_FORMATS = (*_JSON, *_CSV, ".parquet", *_IDS, *_PLAIN)
_SUPPORTED = f"Give a {', '.join(_FORMATS)} file (also compressed), a folder of such files, or a dataset."
_SAMPLE_BY = ("line", "paragraph", "document")
BUILT_IN_TEXT = "Python's built-in documentation and sources"
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)

_SAMPLE_RECORDS, _SAMPLE_SIZE = 100, 500_000  # what the text's column is judged on: whichever is reached first
_SPELLED_IDS = re.compile(r"\s*+((tensor\()?\[[-\d\s,.]*+\]\)?|\d++([\s,;]++\d++){3,}+)\s*+")  # as CSV holds a list
_IDENTIFIER = re.compile(r"(?=\D*\d)[\w.:/#+-]{1,100}|https?://\S+", re.ASCII)  # also a count or a date

# Not the standard library, the topics over again, or tables that are nearly the same from file to file.
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "pydoc_data", "encodings", "test", "tests", "idle_test"}


@dataclass(frozen=True, eq=False)
class Document:
    origin: str  # where a message can point the user to
    content: str | np.ndarray | Conversation  # an array holds token ids
    language: str | None = None
    masked: bool = False  # an attention mask has said which ids are real


@dataclass(frozen=True, eq=False)
class Data:
    """A source of documents, and how to read it. What is left as None is found out, or is an error if ambiguous."""

    source: DocumentSource = None
    text_column: str | None = None
    language_column: str | None = None
    sample_by: str | None = None  # what a document is in a text file
    split: str | None = None
    config: str | None = None
    revision: str | None = None
    streaming: bool = False  # concerns the Hub alone; files are always read as far as needed
    template_kwargs: Mapping[str, Any] | None = None  # for the chat template, under a record's `chat_template_kwargs`

    @property
    def _path(self) -> Path | None:
        return Path(self.source).expanduser() if isinstance(self.source, str | os.PathLike) else None

    @property
    def hub_id(self) -> str | None:
        path = Path(self.source) if isinstance(self.source, str) and HUB_ID.fullmatch(self.source) else None
        return None if not path or path.exists() or _format(path) in _FORMATS or is_treebank(path) else str(self.source)

    @property
    def name(self) -> str:
        """A name for reports. They get shared, so it leaves out the user's folders."""
        if self.source is None:
            return BUILT_IN_TEXT
        if self._path is not None:
            name = self.hub_id or Path(os.path.abspath(self._path)).name
        else:
            name = "a dataset given in Python" if _is_dataset(self.source) else "texts given in Python"
        details = ", ".join(part for part in (self.config, self.split, self.revision) if part)
        return f"{name} ({details})" if details else name

    @property
    def hint(self) -> str:
        """What to add when the source gave too few documents."""
        if self._path is None or not self._path.is_file() or _format(self._path) not in _PLAIN:
            return ""
        return f" {self.name} was read as one document for each {self.sample_by or 'line'}; --sample-by changes that."

    def documents(self, note: Note = readers.warn) -> Iterator[Document]:
        """Documents in their stored order, read as they are asked for. `note` is told what was guessed or left out."""
        if self.sample_by not in (None, *_SAMPLE_BY):
            raise StrataError(f"--sample-by must be one of {', '.join(_SAMPLE_BY)}; got {self.sample_by!r}.")
        if (records := self._table()) is not None:
            return _to_documents(records, self, note)
        if (path := self._path) is None:
            return (Document(*named) for named in builtin_texts())
        sample_by = self.sample_by or ("document" if path.is_dir() else "line")
        return (document for file in _files(path, note) for document in self._read_file(file, sample_by, note))

    def records(self, note: Note = readers.warn) -> Records:
        """Whole rows, for a table that holds something other than documents."""
        if (records := self._table()) is not None:
            return records
        files = [] if self._path is None else _files(self._path, note)
        if others := [file for file in files if _format(file) in (*_IDS, *_PLAIN)]:
            raise StrataError(f"{others[0]} has no columns. Save the records as JSON Lines, CSV or Parquet.")
        return chain.from_iterable(_read_table(file, self.text_column, note) for file in files)

    def _table(self) -> Records | None:
        """None for files, and for the built-in text."""
        path = self._path
        if self.hub_id:
            return readers.read_hub(self.hub_id, self.config, self.split, self.revision, self.streaming)
        if self.config is not None or self.revision is not None:
            raise StrataError(f"A dataset's config and revision apply to a Hub id, which {self.name} is not.")
        if path is not None and _is_saved_dataset(path):
            return readers.read_saved(path, self.split)
        if _is_dataset(self.source):
            return readers.dataset_records(self.source, "the dataset", self.split)
        if self.split is not None:
            raise StrataError(f"A split applies to a dataset, which {self.name} is not. Give the split's own file.")
        return None if path is not None or self.source is None else _given_records(self.source)

    def _read_file(self, path: Path, sample_by: str, note: Note) -> Iterator[Document]:
        column, language, kind = self.text_column, self.language_column, _format(path)
        if kind in _IDS:
            records, column = readers.read_arrays(path, column), "input_ids"
        elif kind in _PLAIN:
            records = ((origin, {"text": text}) for origin, text in readers.read_plain(path, sample_by, note))
            column, language = column and "text", None
        else:
            records = _read_table(path, column, note)
        return _to_documents(records, replace(self, text_column=column, language_column=language), note)


def _read_table(path: Path, column: str | None, note: Note) -> Records:
    if (kind := _format(path)) == ".parquet":
        return readers.read_parquet(path)
    return (readers.read_json_records if kind in _JSON else readers.read_csv)(path, column, note)


def _is_saved_dataset(folder: Path) -> bool:
    names = [["dataset_dict.json"], ["dataset_info.json", "state.json"]]
    return any(all((folder / name).is_file() for name in group) for group in names)


def _is_dataset(source: object) -> bool:
    """Without importing `datasets`, which a list of strings does not need."""
    return any(kind.__module__.startswith("datasets.") and "Dataset" in kind.__name__ for kind in type(source).__mro__)


def _given_records(source: Any) -> Records:
    # Iterating over a DataFrame or a dict would give its column names as texts.
    if hasattr(source, "columns"):
        source = source.astype(object).where(source.notna(), None).to_dict("list")
    if isinstance(source, Mapping):
        return readers.column_records(source, "the table")
    return ((f"document {number}", record) for number, record in enumerate(source, 1))


def _format(path: Path) -> str:
    return Path(readers.COMPRESSED.sub("", path.name.lower())).suffix


def _entries(folder: Path) -> Iterator[Path]:
    """Everything below the folder, in name order. A hidden or linked folder stands for what it holds."""
    with explained(f"{folder} cannot be read"):
        for path in sorted(folder.iterdir()):
            is_entered = path.is_dir() and not path.is_symlink() and not path.name.startswith(".")
            yield from _entries(path) if is_entered else [path]


def _files(path: Path, note: Note) -> list[Path]:
    if not path.exists():
        raise StrataError(f"{path} does not exist. {_SUPPORTED}")
    if is_treebank(path):
        raise StrataError(f"{path} holds graphs, not documents. `strata eval semantic` and `graph train` read it.")
    if not path.is_dir():
        if _format(path) not in _FORMATS:
            raise StrataError(f"{path} is not in a format that can be read. {_SUPPORTED}")
        return [path]
    entries, files, skipped = list(_entries(path)), [], dict[str, list[str]]()
    tables = {file.parent for file in entries if _format(file) in set(_FORMATS) - set(_PLAIN) and file.name[0] != "."}
    for file in entries:
        is_card = file.name.lower().split(".")[0] in ("readme", "license", "licence", "dataset_infos")
        reasons = {
            "hidden": file.name.startswith("."),
            "links that are not followed": not file.is_file(),
            "in no format that can be read": _format(file) not in _FORMATS,
            "taken to describe the tables": is_card and bool(tables) and file.parent in {path, *tables},
        }
        if reason := next((reason for reason, holds in reasons.items() if holds), None):
            skipped.setdefault(reason, []).append(file.relative_to(path).as_posix())
        else:
            files.append(file)
    for reason, names in skipped.items():
        note(f"Left out of the folder, as {reason}: {', '.join(map(repr, names[:5]))} ({len(names)} in all).")
    if not files:
        raise StrataError(f"{path} holds no documents. {_SUPPORTED}")
    return files


def _sample(records: Records) -> list[tuple[str, Any]]:
    sample, size = [], 0
    for origin, record in records:
        sample.append((origin, record))
        values = record.values() if isinstance(record, Mapping) else [record]
        size += sum(len(value) for value in values if isinstance(value, str | list | np.ndarray))
        if len(sample) == _SAMPLE_RECORDS or (size >= _SAMPLE_SIZE and len(sample) > 1):
            break
    return sample


def _prose(value: Any) -> int:
    """How many characters of words a value holds: as a string, or in a list of strings or of turns."""
    if isinstance(value, str):
        return len(value) * (any(map(str.isalpha, value)) and not _IDENTIFIER.fullmatch(value.strip()))
    items = value if isinstance(value, list) else []
    parts = chain.from_iterable(item.values() if isinstance(item, Mapping) else [item] for item in items)
    return sum(_prose(part) for part in parts if isinstance(part, str))


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_label(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value.strip())))


def _columns(sample: list[tuple[str, Any]]) -> dict[str, list[Any]]:
    """The values that are not blank."""
    columns: dict[str, list[Any]] = {}
    for _, record in sample:
        for name, value in record.items() if isinstance(record, Mapping) else ():
            columns.setdefault(name, []).extend([] if _is_blank(value) else [value])
    return columns


def _unlabelled(columns: dict[str, list[Any]]) -> list[str]:
    # Under a name like "tokens" or "article", there may be a count or an identifier.
    labels = {name for name, values in columns.items() if 2 * sum(map(_is_label, values)) >= len(values)}
    return [name for name in columns if normal(name) == "text" or name not in labels]


def _find_chats(columns: dict[str, list[Any]], asked: str | None, note: Note) -> list[str]:
    """The columns that hold conversations. A column that is named as text comes first."""
    found = chat_columns(columns, asked)
    if asked is None and (texts := matching(_unlabelled(columns), None, readers.TEXT_NAMES)):
        if len(found) == 1 and found != texts:
            note(f"The column {texts[0]!r} is scored as text. --text-column {found[0]} takes the conversations.")
        elif matching(columns, "role"):
            note("Each record looks like one turn, and is scored as text. A chat needs its turns in one `messages`.")
        return chat_columns(columns, texts[0]) if len(texts) == 1 else []
    if asked is None and len(found) == 1 and normal(found[0]) not in readers.CHAT_NAMES:
        note(f"The column {found[0]!r} is taken, as the only one with conversations. --text-column names another.")
    return found


def _find_text(columns: dict[str, list[Any]]) -> list[str]:
    """The columns with a known name, or else all that hold words and are not known to be something else."""
    names = _unlabelled(columns)
    if found := matching(names, None, readers.TEXT_NAMES):
        return found
    sizes = {name: sum(map(_prose, columns[name])) for name in names if normal(name) not in readers.METADATA}
    strings = [name for name, size in sizes.items() if size and isinstance(columns[name][0], str)]
    most = max((sizes[name] for name in strings), default=0)  # a list of tags is no rival to a text
    return [name for name in sizes if name in strings or sizes[name] > most or is_conversation(columns[name][0])]


def _one(found: list[str], names: Iterable[str], origin: str, asked: str | None, role: str) -> str:
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"has several columns that could hold the {role}, {found}"
    else:
        cause = f"has no column {f'for the {role}' if asked is None else repr(asked)}, only {list(names)}"
    raise StrataError(f"{origin} {cause}. Name one with --{role}-column.")


def _choose_column(sample: list[tuple[str, Any]], asked: str | None, note: Note) -> tuple[str | None, bool]:
    """The text's column, and whether its strings spell out token ids."""
    if not (rows := [(origin, record) for origin, record in sample if isinstance(record, Mapping)]):
        return asked, False
    columns = _columns(sample)
    found = _find_text(columns) if asked is None else matching(columns, asked)
    name = _one(found, columns, rows[0][0], asked, "text")
    if asked is None and not matching([name], None, readers.TEXT_NAMES):
        note(f"The column {name!r} is taken for the text, as the only one with words. --text-column names another.")
    values = columns[name]
    is_spelled = bool(values) and all(isinstance(value, str) and _SPELLED_IDS.fullmatch(value) for value in values)
    if normal(name) != "text":
        return name, is_spelled or (normal(name) in readers.ID_NAMES and not any(map(_prose, values)))
    if is_spelled and asked is None:
        raise StrataError(
            f"{rows[0][0]}: the text is all numbers. If they are token ids, save them in a column `input_ids` or as "
            ".npy. To score them as text, give --text-column text."
        )
    return name, False


def _numbers(value: Any, origin: str) -> Any:
    """The list of whole numbers that a string spells out."""
    if not isinstance(value, str):
        return value
    with explained(f"{origin}: {value!r:.40} is not a whole list of whole numbers"):
        return [int(number) for number in re.findall(r"[^\s,;()\[\]]+", value.replace("tensor", ""))]


def _content(value: Any, origin: str, data: Data) -> str | np.ndarray | Conversation:
    if value is None:
        return ""
    readers.check_size(len(value) if isinstance(value, str | list) else 0, origin)
    if isinstance(value, str):
        return readers.check_text(value, origin)
    if isinstance(value, list) and all(type(item) is int for item in value):
        return np.array(value)
    if hasattr(value, "__array__") and (ids := np.asarray(value)).ndim == 1 and ids.dtype.kind in "iu":
        return ids
    if is_conversation(value):
        return read_conversation({"messages": value}, ["messages"], origin, data.template_kwargs)
    raise StrataError(f"{origin}: the text must be a string or a list of token ids, not {reprlib.repr(value):.60}.")


def _language(record: Mapping[str, Any], asked: str | None, origin: str) -> str | None:
    found = matching(record, asked, readers.LANGUAGE_NAMES)
    language = record[_one(found, record, origin, asked, "language")] if found or asked is not None else None
    label = "" if language is None else language.decode() if isinstance(language, bytes) else str(language)
    return label.strip() or None


def _to_documents(records: Records, data: Data, note: Note) -> Iterator[Document]:
    """The documents of one table."""
    asked = data.text_column
    chats = _find_chats(_columns(sample := _sample(records)), asked, note)
    column, is_spelled = (None, False) if chats else _choose_column(sample, asked, note)
    for origin, record in chain(sample, records):
        if not isinstance(record, Mapping):
            yield Document(origin, _content(record, origin, data))
            continue
        language = _language(record, data.language_column, origin)
        if chats:
            yield Document(origin, read_conversation(record, chats, origin, data.template_kwargs), language)
            continue
        value = record[_one(matching(record, column, readers.TEXT_NAMES), record, origin, column, "text")]
        content, mask = _content(_numbers(value, origin) if is_spelled else value, origin, data), None
        found = matching(record, None, readers.MASK_NAMES)
        if found and not _is_blank(record[found[0]]) and isinstance(content, np.ndarray):
            with explained(f"{origin}: its {found[0]} is not one number for each of its {len(content)} ids"):
                mask = np.asarray(_numbers(record[found[0]], origin)).astype(float).reshape(content.shape)
            content = content[mask != 0]
        yield Document(origin, content, language, mask is not None)


def builtin_texts() -> Iterator[tuple[str, str]]:
    """Names and texts of the documentation topics, then of the standard library's sources."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    # Some topics quote others whole, which would put the same text in calibration and confirmation.
    for name, text in sorted(topics.items(), key=lambda topic: (len(topic[1]), topic[0])):
        paragraphs = {paragraph for paragraph in text.split("\n\n") if len(paragraph) >= 200}
        if seen.isdisjoint(paragraphs):
            seen |= paragraphs
            yield f"pydoc topic {name}", text
    yield from _sources(Path(sysconfig.get_paths()["stdlib"]))


def _sources(folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.glob("*.py")):
        if not path.name.startswith("_sysconfigdata"):
            with tokenize.open(path) as file:
                yield f"{folder.name}/{path.name}", file.read()
    for path in sorted(folder.iterdir()):
        if path.name not in _SKIPPED_FOLDERS and (path / "__init__.py").is_file():
            yield from _sources(path)
