"""Where documents come from, and which reader each source gets."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata.corpus import arrow
from strata.corpus.builtin import builtin_texts
from strata.corpus.csvfile import read_csv
from strata.corpus.jsonfile import read_json
from strata.corpus.records import Document, Records, column_records, to_documents
from strata.corpus.textfile import read_plain
from strata.corpus.tokenfile import read_token_ids
from strata.corpus.treebank import is_treebank
from strata.errors_strata import StrataError

# A file, a folder or a Hub id; a dataset, or the texts or records themselves; or None for the built-in text.
DocumentSource = str | os.PathLike[str] | Iterable[Any] | None

_JSON, _CSV, _IDS, _PLAIN = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".npz", ".npy"), (".txt", ".md")
_FORMATS = (*_JSON, *_CSV, ".parquet", *_IDS, *_PLAIN)
_SUPPORTED = f"Give a {', '.join(_FORMATS)} file (also gzipped), a folder of such files, or a dataset."
_SAMPLE_BY = ("line", "paragraph", "document")
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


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

    @property
    def _path(self) -> Path | None:
        return Path(self.source).expanduser() if isinstance(self.source, str | os.PathLike) else None

    @property
    def _is_hub_id(self) -> bool:
        path = Path(self.source) if isinstance(self.source, str) and HUB_ID.fullmatch(self.source) else None
        return path is not None and not path.exists() and _format(path) not in _FORMATS and not is_treebank(path)

    @property
    def hub_id(self) -> str | None:
        return str(self.source) if self._is_hub_id else None

    @property
    def name(self) -> str:
        """A name for reports. They get published, so it leaves out the user's folders."""
        if self.source is None:
            return "Python's built-in documentation and sources"
        if self._path is not None:
            name = str(self.source) if self._is_hub_id else Path(os.path.abspath(self._path)).name
        else:
            name = "a dataset given in Python" if arrow.is_dataset(self.source) else "texts given in Python"
        details = ", ".join(part for part in (self.config, self.split, self.revision) if part)
        return f"{name} ({details})" if details else name

    @property
    def hint(self) -> str:
        """What to add when the source gave too few documents."""
        if self._path is None or not self._path.is_file() or _format(self._path) not in _PLAIN:
            return ""
        return f" {self.name} was read as one document for each {self.sample_by or 'line'}; --sample-by changes that."

    def documents(self) -> Iterator[Document]:
        """Documents in their stored order, read as they are asked for."""
        if self.sample_by not in (None, *_SAMPLE_BY):
            raise StrataError(f"--sample-by must be one of {', '.join(_SAMPLE_BY)}; got {self.sample_by!r}.")
        if self._is_hub_id:
            return self._from(arrow.read_hub(str(self.source), self.config, self.split, self.revision, self.streaming))
        if self.config is not None or self.revision is not None:
            raise StrataError(f"A dataset's config and revision apply to a Hub id, which {self.name} is not.")
        if self._path is not None and arrow.is_saved_dataset(self._path):
            return self._from(arrow.read_saved(self._path, self.split))
        if arrow.is_dataset(self.source):
            return self._from(arrow.dataset_records(self.source, "the dataset", self.split))
        if self.split is not None:
            raise StrataError(f"A split applies to a dataset, which {self.name} is not. Give the split's own file.")
        if self.source is None:
            return self._from(builtin_texts())
        if isinstance(self.source, str | os.PathLike):
            path = Path(self.source).expanduser()
            sample_by = self.sample_by or ("document" if path.is_dir() else "line")
            return (document for file in _files(path) for document in self._read_file(file, sample_by))
        return self._from(_given_records(self.source))

    def _from(self, records: Records) -> Iterator[Document]:
        return to_documents(records, self.text_column, self.language_column)

    def _read_file(self, path: Path, sample_by: str) -> Iterator[Document]:
        kind = _format(path)
        if kind in _IDS:
            return read_token_ids(path, self.text_column, self.language_column)
        if kind in _JSON:
            return self._from(read_json(path, self.text_column))
        if kind in _CSV:
            return self._from(read_csv(path, self.text_column))
        return self._from(read_plain(path, sample_by) if kind in _PLAIN else arrow.read_parquet(path))


def _given_records(source: Any) -> Records:
    # Iterating over a DataFrame or a dict would give its column names as texts.
    if hasattr(source, "columns"):
        source = source.astype(object).where(source.notna(), None).to_dict("list")
    if isinstance(source, Mapping):
        return column_records(source, "the table")
    return ((f"document {number}", record) for number, record in enumerate(source, 1))


def _format(path: Path) -> str:
    return Path(re.sub(r"\.gz(ip)?$", "", path.name.lower())).suffix


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise StrataError(f"{path} does not exist. {_SUPPORTED}")
    if is_treebank(path):
        raise StrataError(f"{path} holds graphs, not documents. `strata eval semantic` and `graph train` read it.")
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
    if any(_format(file) not in _PLAIN for file in files):  # these describe the tables beside them
        return [file for file in files if file.stem.lower() not in ("readme", "license", "dataset_infos")]
    return files
