"""Going through documents: with a store of scores, a progress bar, and under `torchrun` a share for each process.

The store is on disk, so that a killed run resumes and one dense pass serves many plans.
"""

import hashlib
import io
import json
import os
import sys
import uuid
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from rich.console import Console
from tqdm import tqdm

from strata.convert.output import why_unwritable
from strata.errors_strata import StrataError
from strata.terminal import printable

# Names the folder. Raise it when a stored array's meaning changes, or when a wrong score is corrected.
STORE_VERSION = 2

T = TypeVar("T")

_OWNER_ONLY = 0o700

# A process that finds its share in the store waits for the others' whole run. torchrun ends the job if one dies.
_PATIENCE = timedelta(days=7)


def default_store() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("STRATA_STORE") or caches / "strata")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class ScoreStore:
    """One file for each array, named by a hash of everything that it depends on. Processes may share the folder.

    Replies and hidden states can give a text away, so only its owner can read it.

    Args:
        folder: None keeps nothing.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser() / f"scores-v{STORE_VERSION}"
        self.reused = 0
        if self.folder is not None and (cause := why_unwritable(self.folder)):
            raise self._unwritable(cause)
        for existing in self.folder.parent.glob("scores-v*") if self.folder else ():
            with suppress(OSError):  # it is another user's
                existing.chmod(_OWNER_ONLY)

    def _unwritable(self, cause: object) -> StrataError:
        return StrataError(f"Cannot save scores in {self.folder}: {cause}. Choose another --store, or pass --no-store.")

    def _path(self, key: Sequence[str]) -> Path | None:
        name = digest(*key)
        return None if self.folder is None else self.folder / name[:2] / f"{name}.npz"

    def get(self, key: Sequence[str]) -> np.ndarray | None:
        """The stored array. A damaged file fails its zip checksum, and counts as absent."""
        if (path := self._path(key)) is None:
            return None
        try:
            with zipfile.ZipFile(path) as archive:
                values = np.load(io.BytesIO(archive.read("values.npy")), allow_pickle=False)
        except (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return None
        self.reused += 1
        return values

    def put(self, key: Sequence[str], values: np.ndarray) -> np.ndarray:
        if (path := self._path(key)) is not None:
            partial = path.with_name(f".partial-{uuid.uuid4().hex}.npz")
            try:
                for folder in path.parents[2], path.parents[1], path.parent:
                    folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
                partial.touch(0o600)
                np.savez(partial, values=values)
                partial.replace(path)
            except OSError as error:
                raise self._unwritable(error.strerror or error) from error
            finally:
                partial.unlink(missing_ok=True)
        return values

    def remember(self, key: Sequence[str], compute: Callable[[], np.ndarray]) -> np.ndarray:
        stored = self.get(key)
        return self.put(key, compute()) if stored is None else stored


def _launched() -> int:
    """How many processes a `torchrun` started, or 1 without one."""
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


@dataclass(frozen=True)
class Processes:
    """The processes that share a run, and this one's place among them."""

    index: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device) -> tuple["Processes", torch.device]:
        """Meet the other processes of a `torchrun`, if there are any. Each gets its own GPU, unless one is named."""
        if (expected := _launched()) == 1:
            return cls(), device
        on_cpu = device.type == "cpu"
        state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
        if state.num_processes != expected:
            raise StrataError(
                f"WORLD_SIZE is {expected}, but {state.num_processes} process joined. Start the command with torchrun."
            )
        return cls(state.process_index, expected), device if on_cpu or device.index is not None else state.device

    @classmethod
    def alone(cls) -> "Processes":
        """For a job that cannot be shared. It is not refused, since one process of a larger program may run it."""
        if (launched := _launched()) > 1:
            warnings.warn(
                f"This job does not split: each of the {launched} processes that runs it does all of the work. "
                "Start it without torchrun. `strata audit`, `confirm` and `eval` do split.",
                stacklevel=2,
            )
        return cls()

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, in the order of the processes."""
        return items if self.count == 1 else list(gather_object(items))

    def check_same(self, what: str, value: object) -> None:
        values = self.gather([value])
        if others := [index for index, other in enumerate(values) if other != values[0]]:
            raise StrataError(f"Process {others[0]} has other {what} than process 0. Give every machine the same.")


def track(items: Sequence[T], description: str, show: bool) -> Iterable[T]:
    """Iterate with a bar and a time estimate, if `show`. In a log file the bar is drawn once a minute."""
    # The estimate follows the last few items, since a resumed run passes its stored ones in no time.
    seconds = 0.1 if sys.stderr.isatty() else 60
    return tqdm(items, description, disable=not show, mininterval=seconds, maxinterval=60, miniters=1, smoothing=0.5)


def waiting(description: str, show: bool) -> AbstractContextManager[object]:
    """A spinner on a terminal, for work of unknown length."""
    console = Console(stderr=True)
    return console.status(description) if show and console.is_terminal else nullcontext()


@dataclass(frozen=True)
class Runner:
    store: ScoreStore = field(default_factory=ScoreStore)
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
