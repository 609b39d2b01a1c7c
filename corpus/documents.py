"""Reading documents from files, folders and lists of strings."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata.corpus.builtin import builtin_texts
from strata.corpus.textfile import open_text, parse_json
from strata.errors_strata import StrataError

# A file or folder, the texts themselves, or None for the built-in text.
DocumentSource = str | os.PathLike[str] | Iterable[str] | None

_JSON = (".jsonl", ".ndjson", ".json")
_FORMATS = (*_JSON, ".txt", ".md")
_SUPPORTED = f"Give a {', '.join(_FORMATS)} file (also gzipped), or a folder of such files."


@dataclass(frozen=True)
class Document:
    origin: str  # where a message can point the user to
    text: str


def describe_source(source: DocumentSource) -> str:
    """A name for reports. They get published, so it leaves out the user's folders."""
    if source is None:
        return "Python's built-in documentation and sources"
    if isinstance(source, str | os.PathLike):
        return Path(source).resolve().name
    return "texts given in Python"


def read_documents(source: DocumentSource, text_column: str = "text") -> Iterator[Document]:
    """Documents in their stored order, read as they are asked for. A text file is one document."""
    if source is None:
        return (Document(origin, text) for origin, text in builtin_texts())
    if not isinstance(source, str | os.PathLike):
        return (_document(text, f"document {number}", text_column) for number, text in enumerate(source, 1))
    return (document for path in _files(Path(source).expanduser()) for document in _read_file(path, text_column))


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise StrataError(f"{path} does not exist. {_SUPPORTED}")
    if not path.is_dir():
        if _format(path) not in _FORMATS:
            raise StrataError(f"{path} is not in a format that can be read. {_SUPPORTED}")
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file()
        and _format(file) in _FORMATS
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise StrataError(f"{path} holds no documents. {_SUPPORTED}")
    return files


def _read_file(path: Path, text_column: str) -> Iterator[Document]:
    with open_text(path) as file:
        if _format(path) not in _JSON:
            # Editors differ in what they leave after the last line.
            yield Document(str(path), file.read().strip())
            return
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            # `datasets` and pandas also write JSON Lines under the name .json, so the content decides.
            if line.strip() == "{" or line.lstrip().startswith("["):
                records = parse_json(line + file.read(), path, number)
                for index, record in enumerate(records if isinstance(records, list) else [records], 1):
                    yield _document(record, f"{path}, record {index}", text_column)
            else:
                yield _document(parse_json(line.rstrip(), path, number), f"{path}, line {number}", text_column)


def _document(record: Any, origin: str, text_column: str) -> Document:
    text = record
    if isinstance(record, dict):
        names = [name for name in record if name.strip().lower() == text_column.lower()]
        if text_column not in record and len(names) != 1:
            raise StrataError(
                f"{origin} has no field {text_column!r}, only {list(record)}. Name the text's field with --text-column."
            )
        text = record[text_column if text_column in record else names[0]]
    if text is None:
        return Document(origin, "")
    if not isinstance(text, str):
        raise StrataError(f"{origin}: the text must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise StrataError(f"{origin}: character {error.start} is half of a surrogate pair. Repair it.") from error
    return Document(origin, text)
