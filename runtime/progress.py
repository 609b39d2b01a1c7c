"""Progress on stderr."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Sequence[T], description: str, show: bool) -> Iterable[T]:
    """Iterate with a bar and a time estimate, if `show`. In a log file the bar is drawn once a minute."""
    # The estimate follows the last few items, since a resumed run passes its stored ones in no time.
    seconds = 0.1 if sys.stderr.isatty() else 60
    return tqdm(items, description, disable=not show, mininterval=seconds, maxinterval=60, miniters=1, smoothing=0.5)


def waiting(description: str, show: bool) -> AbstractContextManager[object]:
    """A line on a terminal for work of unknown length, which is erased at its end. A log file gets none."""
    return tqdm(desc=description, bar_format="{desc}...", leave=False, disable=not (show and sys.stderr.isatty()))
