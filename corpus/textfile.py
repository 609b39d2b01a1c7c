"""Opening and parsing a user's text file."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from strata.errors_strata import StrataError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Read UTF-8, UTF-16 or UTF-32 with any line ends, through gzip if the name says so."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            yield io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)))
    except UnicodeError as error:
        raise StrataError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise StrataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """`json.loads`, with an error that names the file and line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise StrataError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg})."
        ) from error
