"""Output folders and files that appear whole or not at all."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError

from strata.errors_strata import StrataError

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
    paths = [Path(item).expanduser().resolve() for item in inputs if isinstance(item, str | os.PathLike)]
    return [path for path in paths if path.exists()]


def _sweep(parent: Path) -> None:
    """Remove what killed jobs left. A running job holds its lock, and `old` may be the only copy of a user's folder."""
    for scratch in parent.glob(f"{_PARTIAL}*"):
        with suppress(OSError):  # a lock's Timeout is one
            if (scratch / "new").is_dir() and not (scratch / "old").exists() and not scratch.is_symlink():
                with FileLock(scratch / "lock", blocking=False):
                    shutil.rmtree(scratch)


class Destination:
    """An output folder, checked before the work begins and again when it is written.

    Args:
        inputs: What the job reads. A folder that holds any of them is never replaced.
    """

    def __init__(self, path: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object] = ()) -> None:
        self.path = Path(path).expanduser().resolve()
        self.overwrite = overwrite
        self._kept = [Path.cwd().resolve(), Path.home().resolve(), *_existing(inputs)]
        self._check()

    def _check(self) -> None:
        if self.path.exists():
            if not self.path.is_dir():
                raise StrataError(f"{self.path} already exists, and is a file. Choose another --out.")
            for kept in self._kept:
                if kept.is_relative_to(self.path):
                    raise StrataError(
                        f"{self.path} already exists, and replacing it would delete {kept}. Choose another --out."
                    )
            if not self.overwrite:
                raise StrataError(f"{self.path} already exists. Choose another --out, or pass --overwrite.")
        if cause := why_unwritable(self.path.parent):
            raise StrataError(f"Cannot create {self.path}: {cause}.")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A hidden folder to fill, which takes the destination's name when the block ends without an error."""
        parent = nearest_existing(self.path.parent)
        _sweep(parent)
        scratch = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=parent))
        new, old, lock = scratch / "new", scratch / "old", FileLock(scratch / "lock")
        try:
            lock.acquire()
            new.mkdir()
            yield new
            # safetensors writes for the owner alone. Give every file what the umask gave the folder.
            for path in new.rglob("*"):
                if path.is_file():
                    path.chmod(new.stat().st_mode & 0o666)
            self._check()
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists():
                self.path.rename(old)
            new.rename(self.path)
        except Exception as error:
            # tokenizers raises a bare Exception when the disk is full.
            if not isinstance(error, OSError | SafetensorError) and "(os error" not in str(error):
                raise
            raise StrataError(f"Cannot write {self.path}: {error}") from error
        finally:
            if old.exists() and not self.path.exists():
                old.rename(self.path)
            lock.release()
            shutil.rmtree(scratch, ignore_errors=True)


class FileDestination:
    """An output file, checked before the work begins and again when it is written. None of `inputs` is replaced."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool, inputs: Iterable[object] = ()) -> None:
        self.path, self.overwrite = Path(path).expanduser().resolve(), overwrite
        self._kept = _existing(inputs)
        self._check()

    def _check(self) -> None:
        if self.path.exists():
            if not self.path.is_file():
                raise StrataError(f"{self.path} already exists, and is not a plain file. Choose another --out.")
            if any(self.path.is_relative_to(kept) for kept in self._kept):
                raise StrataError(f"{self.path} already exists, and belongs to an input. Choose another --out.")
            if not self.overwrite:
                raise StrataError(f"{self.path} already exists. Choose another --out, or pass --overwrite.")
        if cause := why_unwritable(self.path.parent):
            raise StrataError(f"Cannot create {self.path}: {cause}.")

    def write(self, content: Any, indent: int | None = 2) -> None:
        self._check()
        partial = self.path.with_name(f"{_PARTIAL}{uuid.uuid4().hex}")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_json(partial, content, indent)
            partial.replace(self.path)
        except OSError as error:
            raise StrataError(f"Cannot write {self.path}: {error.strerror or error}") from error
        finally:
            partial.unlink(missing_ok=True)
