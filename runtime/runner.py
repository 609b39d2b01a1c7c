"""Going through documents: with a store of results, a progress bar, and under `torchrun` a share for each process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from strata.errors_strata import StrataError
from strata.runtime.processes import Processes
from strata.runtime.progress import track
from strata.runtime.store import ResultCache
from strata.terminal import printable

T = TypeVar("T")


@dataclass(frozen=True)
class Runner:
    store: ResultCache = field(default_factory=ResultCache)
    processes: Processes = field(default_factory=Processes)
    progress: bool = False

    def say(self, message: str) -> None:
        if self.progress and self.processes.is_main:
            print(printable(message), file=sys.stderr)

    def say_how_to_resume(self) -> None:
        if self.store.folder is not None:
            self.say(f"Scores are saved in {self.store.folder}. If this run stops, the same command resumes it.")

    def map(self, job: Callable[[int], T], count: int, description: str) -> list[T]:
        """`job(i)` for each `i` below `count`. Every process does a share, and gets all the results in order."""
        share = range(self.processes.index, count, self.processes.count)
        reused = self.store.reused
        done = [(i, job(i)) for i in track(share, description, self.progress and self.processes.is_main)]
        if self.store.reused > reused:
            self.say(f"Reused {self.store.reused - reused} stored scores.")
        return [result for _, result in sorted(self.processes.gather(done), key=lambda item: item[0])]


@contextmanager
def naming(origin: str) -> Iterator[None]:
    """Say in an error which document was being scored."""
    try:
        yield
    except StrataError as error:
        raise StrataError(f"{origin}: {error}") from error
