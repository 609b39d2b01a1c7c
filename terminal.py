"""Text that is safe to print. Names come from other people's files, and must not drive the terminal."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


def printable(text: str) -> str:
    """`text` with its control characters spelled out. Line breaks stay."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def size(count: int) -> str:
    power = min((count.bit_length() - 1) // 10, 3)
    return f"{count / 1024**power:.1f} {('bytes', 'KiB', 'MiB', 'GiB')[power]}"


@contextmanager
def printable_warnings_and_logs() -> Iterator[None]:
    """Libraries quote file names and labels in theirs. This holds for the whole process, so it is for commands."""
    show_warning, make_record = warnings.showwarning, logging.getLogRecordFactory()

    def show_printable(message: Warning | str, *where: Any, **more: Any) -> None:
        show_warning(printable(str(message)), *where, **more)

    def make_printable(*args: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*args, **keywords)
        with suppress(TypeError, ValueError):  # a message that does not fit its arguments is for a handler to report
            if (text := printable(record.getMessage())) != record.getMessage():
                record.msg, record.args = text, None
        if record.exc_info:
            record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
        return record

    warnings.showwarning = show_printable
    logging.setLogRecordFactory(make_printable)
    try:
        yield
    finally:
        warnings.showwarning = show_warning
        logging.setLogRecordFactory(make_record)
