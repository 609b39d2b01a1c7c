"""From a source to documents: which files are read, and which column of a record is the text."""

import os
import re
import reprlib
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from strata.corpus import columns, readers
from strata.corpus.chats import RECORD_FIELDS, Conversation, read_conversation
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
_QUOTATION = 32  # characters. A shorter text may stand in a turn by chance.

# Not the standard library, the topics over again, or tables that are nearly the same from file to file.
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "pydoc_data", "encodings", "test", "tests", "idle_test"}


@dataclass(frozen=True, eq=False)
class Document:
    origin: str  # where a message can point the user to
    content: str | np.ndarray | Conversation  # an array holds token ids
    language: str | None = None
    masked: bool = False  # an attention mask has said which ids are real
    part_hashes: tuple[str, ...] = ()  # of the documents that it was joined from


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
    join: bool = False  # short documents, until they reach the context
    label: str | None = None  # its name, where it was taken from another source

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
        if self.source is None or self.label:
            return self.label or BUILT_IN_TEXT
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
    language = (
        record[columns.only_column(found, record, origin, asked, "language")] if found or asked is not None else None
    )
    label = "" if language is None else language.decode() if isinstance(language, bytes) else str(language)
    return label.strip() or None


def _conversation(record: Mapping[str, Any], chats: Sequence[str], origin: str, data: Data) -> Conversation:
    """With the record's `context` before the user's first words, and its `input` after them."""
    chat = read_conversation(record, chats, origin, data.template_kwargs)
    messages = list(chat.messages)
    for name in columns.context_columns(record, chats) if chat else []:
        text = readers.check_text(columns.passages(record[name]) or "", origin)
        readers.check_size(len(text), origin)
        is_held = any(text.strip() in turn["content"] for turn in messages if turn["role"] != "assistant")
        if not text or (is_held and len(text) >= _QUOTATION):
            continue
        first = next((number for number, turn in enumerate(messages) if turn["role"] == "user"), None)
        if first is None:
            raise StrataError(f"{origin} has no turn of the user's that its {name!r} could join. Add one.")
        words = messages[first]["content"]
        joined = f"{text}\n\n{words}" if normal(name) == "context" else f"{words}\n\n{text}"
        messages[first] = messages[first] | {"content": joined}
    return replace(chat, messages=messages)


def _text_document(
    record: Mapping[str, Any], column: str | None, is_spelled: bool, origin: str, data: Data
) -> Document:
    value = record[columns.only_column(matching(record, column, readers.TEXT_NAMES), record, origin, column, "text")]
    content, mask = _content(_numbers(value, origin) if is_spelled else value, origin, data), None
    found = matching(record, None, readers.MASK_NAMES)
    if found and not columns.is_blank(record[found[0]]) and isinstance(content, np.ndarray):
        with explained(f"{origin}: its {found[0]} is not one number for each of its {len(content)} ids"):
            mask = np.asarray(_numbers(record[found[0]], origin)).astype(float).reshape(content.shape)
        content = content[mask != 0]
    return Document(origin, content, _language(record, data.language_column, origin), mask is not None)


def _to_documents(records: Records, data: Data, note: Note) -> Iterator[Document]:
    """The documents of one table."""
    records = ((origin, columns.flattened(record)) for origin, record in records)
    sample = columns.take_sample(records)
    sampled, judged = columns.filled_columns(sample), set[str]()
    chats = columns.find_chats(sampled, data.text_column, note)
    column, is_spelled = (None, False) if chats else columns.choose_column(sample, data.text_column, note)
    for origin, record in chain(sample, records):
        if not isinstance(record, Mapping):
            yield Document(origin, _content(record, origin, data))
            continue
        # A column may have its first value after the sample.
        filled = {name: sampled.get(name) or [value] for name, value in record.items() if not columns.is_blank(value)}
        if fresh := {name: values for name, values in filled.items() if name not in judged}:
            judged.update(fresh)
            beside = [*RECORD_FIELDS, *columns.context_columns(record, chats)]
            used = [*chats, *beside] if chats else matching(record, column, readers.TEXT_NAMES)
            columns.note_unused(fresh, used, note)
        if chats:
            chat = _conversation(record, chats, origin, data)
            yield Document(origin, chat, _language(record, data.language_column, origin))
        else:
            yield _text_document(record, column, is_spelled, origin, data)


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
