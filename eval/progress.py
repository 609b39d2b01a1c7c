"""Progress bars, on stderr."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")


def track(items: Sequence[T], description: str, show: bool) -> Iterable[T]:
    """Iterate with a bar and a time estimate, if `show`."""
    return progress.track(items, description, console=Console(stderr=True)) if show else items
