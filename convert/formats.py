"""Reading what is stored: versioned JSON records, and the files of a folder or of a Hub repository."""

import hashlib
import os
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache

from strata.convert.hub import using_hub
from strata.corpus.readers import parse_json, read_text
from strata.errors_strata import StrataError

# In characters, after decompression. An audit holds a number for each pair of heads: this is room for about 11,000.
MAX_PLAN_SIZE, MAX_AUDIT_SIZE, MAX_JSON_SIZE = 50_000_000, 1_000_000_000, 200_000_000

_CLUTTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def read_json(path: Path, limit: int = MAX_JSON_SIZE, noun: str = "a JSON file") -> Any:
    return parse_json(read_text(path, limit, noun), path)


def check_format(content: Mapping[str, Any], name: str, newest: int, noun: str) -> None:
    """Refuse another format, or a newer version. A file that a person wrote may leave both out."""
    if content.get("format", name) != name:
        raise StrataError(f"its format is {content['format']!r}, not {name!r}.")
    version = content.get("version", newest)
    if type(version) is not int or version < 1:
        raise StrataError(f'"version" must be a whole number such as {newest}; got {version!r}.')
    if version > newest:
        raise StrataError(
            f"the {noun} has version {version}, but this code reads up to {newest}. Upgrade strata-headquotient."
        )


@cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter

    # A dataclass takes these settings only from what holds it.
    return TypeAdapter(tuple[kind], config={"allow_inf_nan": False})


def build_record(kind: Any, value: Any, place: str) -> Any:
    """Stored JSON as the type `kind`, checked against its hints. Keys that a later release added are skipped."""
    from pydantic import ValidationError

    try:
        return _validator(kind).validate_python((value,))[0]
    except ValidationError as error:
        first = error.errors()[0]
        path = [place, *(key for key in first["loc"] if isinstance(key, str))]
        if first["type"] == "missing" and isinstance(first["loc"][-1], str):
            raise StrataError(f"{'.'.join(path[:-1])} lacks a key ({path[-1]!r}).") from None
        raise StrataError(f"{'.'.join(path)} cannot be {reprlib.repr(first['input'])}.") from None


def is_incidental(name: str) -> bool:
    """Hidden files, and what systems and tools leave in a folder. They are no part of a checkpoint."""
    return any(
        part.startswith(".") or part in _CLUTTER or part.endswith(":Zone.Identifier") for part in name.split("/")
    )


def stays_inside(name: str) -> bool:
    """Whether a path that a file gave us names something below its folder, on every system."""
    windows = PureWindowsPath(name)
    return bool(windows.parts) and not windows.anchor and ".." not in windows.parts and "\0" not in name


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def expand(location: str | Path) -> str:
    return str(Path(location).expanduser()) if str(location).startswith("~") else str(location)


def is_folder(location: str) -> bool:
    """True for a folder, and False for what can only be a Hub id."""
    path = Path(location)
    if path.is_dir():
        return True
    if path.exists():
        raise StrataError(f"{location} is a file. Give the model's folder, or a Hub id.")
    if path.is_absolute() or location.startswith(".") or location.count("/") > 1:
        raise StrataError(f"The model folder {location} does not exist.")
    return False


def _walk(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not is_incidental(name)]
        links = [name for name in folders if Path(parent, name).is_symlink()]  # listed, and not followed
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in files + links)


@dataclass(frozen=True)
class Files:
    """Names are relative, with forward slashes. A file on the Hub is downloaded only when asked for."""

    location: str
    revision: str | None = None
    commit: str | None = None  # None for a folder
    folder: Path | None = None  # None while the files are on the Hub; offline, the cache's copy
    remote_names: frozenset[str] = frozenset()

    @classmethod
    def find(cls, location: str | Path, revision: str | None = None, landmarks: Sequence[str] = ()) -> "Files":
        """Offline, any cached file of `landmarks` leads to the cache's copy of a repository."""
        location = expand(location)
        if is_folder(location):
            return cls(location, folder=Path(location))
        with using_hub(location, revision):
            for name in landmarks if constants.HF_HUB_OFFLINE else ():
                if isinstance(cached := try_to_load_from_cache(location, name, revision=revision), str):
                    snapshot = Path(cached).parents[name.count("/")]
                    return cls(location, revision, snapshot.name, snapshot)
            info = HfApi().model_info(location, revision=revision)
        return cls(location, revision, info.sha, None, frozenset(file.rfilename for file in info.siblings or ()))

    @property
    def name(self) -> str:
        """A name for reports. They get published, so it leaves out the user's folders."""
        return self.location if self.commit else Path(self.location).resolve().name

    @cached_property
    def names(self) -> list[str]:
        """Every file but the incidental ones."""
        found = self.remote_names if self.folder is None else _walk(self.folder)
        return sorted(name for name in found if not is_incidental(name))

    def has(self, name: str) -> bool:
        if not stays_inside(name):
            return False
        return name in self.remote_names if self.folder is None else os.path.isfile(self.folder / name)

    def is_at_hand(self, name: str) -> bool:
        """Whether the file can be read without a download."""
        if self.folder is not None:
            return self.has(name)
        return self.has(name) and isinstance(try_to_load_from_cache(self.location, name, revision=self.commit), str)

    def leaves(self, name: str) -> bool:
        """Whether the path, or a link on it, leads out of the folder. The Hub cache's own links do not count."""
        if not stays_inside(name):
            return True
        if self.folder is None:
            return False
        path, root = self.folder / name, Path(os.path.realpath(self.folder))
        if root.parent.name == "snapshots" and path.is_symlink():
            first_step = Path(os.path.realpath((path.parent / path.readlink()).parent))
            if first_step == root.parents[1] / "blobs":
                return False
        return not Path(os.path.realpath(path)).is_relative_to(root)

    def fetch(self, name: str) -> Path:
        if not self.has(name):
            where = f"The cached copy of {self.location}" if self.commit and self.folder else self.location
            raise StrataError(f"{where} has no file {name}.")
        if self.folder is not None:
            return self.folder / name
        with using_hub(self.location, self.revision):
            # By the branch's name, so that the cache can answer for that name offline.
            path = Path(hf_hub_download(self.location, name, revision=self.revision))
            if path.parents[len(PurePosixPath(name).parts) - 1].name != self.commit:  # it has moved on meanwhile
                path = Path(hf_hub_download(self.location, name, revision=self.commit))
        return path
