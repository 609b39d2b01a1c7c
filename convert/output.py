"""Output folders and files that appear whole or not at all."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock
from safetensors import SafetensorError

from strata.errors_strata import StrataError
from strata.saving_strata import written_whole

_PARTIAL = ".strata-partial-"


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    path.write_text(json.dumps(content, indent=indent, allow_nan=False) + "\n", encoding="utf-8")


def nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())


def why_unwritable(folder: Path) -> str | None:
    """What stands in the way of creating files in `folder`, which need not exist yet."""
    existing = nearest_existing(folder)
    is_writable = existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)
    return None if is_writable else f"{existing} is not a writable folder"


def _existing(inputs: Iterable[object]) -> list[Path]:
    """An input may also be a Hub id or a dataset, or be wrong in a way that its reader will name."""
    paths = [os.path.expanduser(item) for item in inputs if isinstance(item, str | os.PathLike)]
    return [Path(path).resolve() for path in paths if os.path.exists(path)]


def _sweep(parent: Path) -> None:
    """Remove what killed jobs left. A running job holds its lock, and `old` may be the only copy of a user's folder."""
    for scratch in parent.glob(f"{_PARTIAL}*"):
        with suppress(OSError):  # a lock's Timeout is one
            if (scratch / "new").is_dir() and not (scratch / "old").exists() and not scratch.is_symlink():
                with FileLock(scratch / "lock", blocking=False):
                    shutil.rmtree(scratch)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A hidden folder with an empty `new` in it, which no other job removes while the block runs."""
    scratch = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=parent))
    lock = FileLock(scratch / "lock")
    try:
        lock.acquire()
        (scratch / "new").mkdir()
        yield scratch
    finally:
        lock.release()
        if not (scratch / "old").exists():  # which would be the only copy of a user's folder
            shutil.rmtree(scratch, ignore_errors=True)


class _Output:
    """Checked before the work begins, and again when it is written.

    Args:
        inputs: What the job reads. None of it is ever replaced.
        store: A folder that the job fills on its way.
    """

    def __init__(
        self, path: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object] = (), store: Path | None = None
    ) -> None:
        self.overwrite, self._inputs = overwrite, _existing([*inputs, store])
        try:
            self.path = Path(path).expanduser().resolve()
        except (OSError, RuntimeError, ValueError) as error:  # a loop of links, an unknown ~user, a null byte
            raise StrataError(f"Cannot create {path}: {str(error).rstrip('.')}. Choose another --out.") from error
        try:
            self._check()
            if store is not None and store.resolve().is_relative_to(self.path):
                raise StrataError(f"Scores would be saved inside {self.path}. Choose another --out or --store.")
            self._rehearse()
        except OSError as error:
            raise StrataError(f"Cannot write {self.path}: {error.strerror or error}. Choose another --out.") from error

    def _check_replaceable(self) -> None:
        raise NotImplementedError

    def _check(self) -> None:
        if self.path.exists():
            self._check_replaceable()
            # A mount point cannot be renamed, and removing a folder would empty whatever is mounted inside it.
            for mount in (Path(partition.mountpoint) for partition in psutil.disk_partitions(all=True)):
                if mount.is_relative_to(self.path):
                    way_out = f"a new name inside it, such as {self.path / 'out'}" if self.path.is_dir() else "another"
                    raise StrataError(
                        f"{self.path} cannot be replaced, since {mount} is a mount point. For --out, choose {way_out}."
                    )
            if not self.overwrite:
                raise StrataError(f"{self.path} already exists. Choose another --out, or pass --overwrite.")
        if cause := why_unwritable(self.path.parent):
            raise StrataError(f"Cannot create {self.path}: {cause}. Choose another --out.")

    def _rehearse(self) -> None:
        """Ask the file system, since permissions do not show a quota, a name too long, or a sticky or immutable bit."""
        parent = nearest_existing(self.path.parent)
        with _scratch(parent) as scratch:
            (scratch / "new" / self.path.relative_to(parent)).mkdir(parents=True)
            if not self.path.exists():
                return
            try:  # Nothing can replace a folder that is not empty, but the right to move is checked first.
                self.path.rename(scratch / "new")
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EISDIR):
                    raise
            else:  # a file system that does not keep that rule
                (scratch / "new").rename(self.path)


class Destination(_Output):
    """An output folder."""

    def _check_replaceable(self) -> None:
        if not self.path.is_dir():
            raise StrataError(f"{self.path} already exists, and is a file. Choose another --out.")
        for kept in (Path.cwd().resolve(), Path.home().resolve(), *self._inputs):
            if kept.is_relative_to(self.path):
                raise StrataError(
                    f"{self.path} already exists, and replacing it would delete {kept}. Choose another --out."
                )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A hidden folder to fill, which takes the destination's name when the block ends without an error."""
        parent = nearest_existing(self.path.parent)
        _sweep(parent)
        try:
            with _scratch(parent) as scratch:
                yield scratch / "new"
                self._put_in_place(scratch / "new", scratch / "old")
        except Exception as error:
            # tokenizers raises a bare Exception when the disk is full.
            if not isinstance(error, OSError | SafetensorError) and "(os error" not in str(error):
                raise
            raise StrataError(f"Cannot write {self.path}: {error}") from error

    def _put_in_place(self, new: Path, old: Path) -> None:
        # safetensors writes for the owner alone. Give every file what the umask gave the folder.
        for path in new.rglob("*"):
            if path.is_file():
                path.chmod(new.stat().st_mode & 0o666)
        self._check()
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if self.path.exists():
                self.path.rename(old)
            new.rename(self.path)
        finally:
            if old.exists():
                old.rename(old.with_name("replaced") if self.path.exists() else self.path)


class FileDestination(_Output):
    """An output file."""

    def _check_replaceable(self) -> None:
        if not self.path.is_file():
            raise StrataError(f"{self.path} already exists, and is not a plain file. Choose another --out.")
        if any(self.path.is_relative_to(kept) for kept in self._inputs):
            raise StrataError(f"{self.path} already exists, and belongs to an input. Choose another --out.")

    def write(self, content: Any, indent: int | None = 2) -> None:
        self._check()
        with written_whole(self.path) as partial:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_json(partial, content, indent)
