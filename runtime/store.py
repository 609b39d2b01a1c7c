"""The store of results. It is on disk, so that a killed run resumes and one dense pass serves many plans."""

import hashlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from strata.convert.output import why_unwritable
from strata.errors_strata import StrataError
from strata.saving_strata import written_whole

# Names the folder. Raise it when a stored array's meaning changes, or when a wrong score is corrected.
STORE_VERSION = 8

_OWNER_ONLY = 0o700


def default_store() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("STRATA_STORE") or caches / "strata")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class ResultCache:
    """One file for each array, named by a hash of everything that it depends on. Processes may share the folder.

    Replies and hidden states can give a text away, so only its owner can read it.

    Args:
        folder: None keeps nothing.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser() / f"scores-v{STORE_VERSION}"
        self.reused = 0
        self._small: dict[tuple[str, ...], np.ndarray] = {}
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
            try:
                with written_whole(path) as partial:
                    for folder in path.parents[2], path.parents[1], path.parent:
                        folder.mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
                    partial.touch(0o600)
                    with partial.open("wb") as file:
                        np.savez(file, values=values)
            except StrataError as error:
                raise self._unwritable(error.__cause__) from error
        return values

    def remember(self, key: Sequence[str], compute: Callable[[], np.ndarray], is_small: bool = False) -> np.ndarray:
        """A small array also stays in memory, so a job can ask for it again even with no folder."""
        if (values := self._small.get(tuple(key))) is None and (values := self.get(key)) is None:
            values = self.put(key, compute())
        if is_small:
            self._small[tuple(key)] = values
        return values
