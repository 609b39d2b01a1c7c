"""The files of a folder or a Hub repository, and what goes wrong on the Hub, with the cause and the way out."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath
from textwrap import shorten

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    get_token,
    hf_hub_download,
    try_to_load_from_cache,
)

from strata.corpus.readers import without_page
from strata.errors_strata import StrataError

LOG_IN = "Run `hf auth login`, or set HF_TOKEN."
_QUOTED_CHARACTERS = 300


class HubError(StrataError):
    """The Hub refused, or could not be reached. That says nothing about a checkpoint."""


class NotCachedError(HubError):
    """HF_HUB_OFFLINE is set, and the cache has neither a file nor a record that the repository lacks it."""

    @classmethod
    def of(cls, repo: str, name: str) -> "NotCachedError":
        return cls(
            f"HF_HUB_OFFLINE is set, and the cache cannot tell whether {repo} has {name}. Run the command once "
            f"without it, or `hf download {repo}`."
        )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """transformers and the upload threads wrap the client's errors in their own."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: errors.HfHubHTTPError, repo: str, revision: str | None) -> str | None:
    status, words = error.response.status_code, shorten(without_page(error.server_message or ""), _QUOTED_CHARACTERS)
    said = f" The Hub said: {words}" if words else ""
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no branch, tag or commit {revision or constants.DEFAULT_REVISION!r}. Check --revision."
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Ask for access on its page, with the account of your token. {LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        access = "your token has no access to it." if get_token() else f"it needs a token. {LOG_IN}"
        return f"{repo} is not a folder, and the Hub gave no such model. Check the name. If it is private, {access}"
    if isinstance(error, errors.EntryNotFoundError):
        return None  # the caller knows what the file was for
    if status == 401:
        return f"The Hub does not accept your token for {repo}. {LOG_IN}"
    if status == 403 and get_token() is None:
        return f"The Hub refuses access to {repo}, and no token was found. {LOG_IN}{said}"
    if status == 403:
        return f"Your token has no permission for this on {repo}. To push, it needs write access there.{said}"
    if status == 412:
        return f"Somebody else changed {repo} during the upload, so nothing was committed. Look, and push again."
    if status == 429 or status >= 500:
        return f"The Hub cannot serve {repo} now (HTTP {status}). Try again later.{said}"
    return f"The Hub refused a request for {repo} (HTTP {status}).{said}"


def explain(error: BaseException, repo: str, revision: str | None = None) -> str | None:
    """Why a call to the Hub failed, or None if the Hub is not the cause."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            return _refusal(cause, repo, revision)
        if isinstance(cause, errors.HFValidationError):
            return f"{repo!r} is not a folder, nor a Hub id such as owner/name ({cause})"
        # The base class of the client's network errors, whichever HTTP library this version of it uses.
        if isinstance(cause, errors.HTTPError):
            return (
                f"The connection to the Hub failed for {repo} ({str(cause) or type(cause).__name__}). Check the "
                "network, and run the command again: what was transferred whole is not sent twice."
            )
    if any(isinstance(cause, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError) for cause in causes):
        if constants.HF_HUB_OFFLINE:
            return f"{repo} is not a folder, nor whole in the cache, and HF_HUB_OFFLINE is set. Unset it."
        return f"The connection to the Hub failed, and the cache lacks what is needed of {repo}. Check the network."
    return None


@contextmanager
def using_hub(repo: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except StrataError:
        raise
    except json.JSONDecodeError as error:  # the client parses some answers before it looks at their status
        raise HubError(
            f"The Hub's answer for {repo} is not JSON, so it or a proxy on the way is out of service. Try again later."
        ) from error
    except Exception as error:
        if (message := explain(error, repo, revision)) is None:
            raise
        raise HubError(message) from error


def find_on_hub(repo: str, commit: str, name: str) -> Path | None:
    """A file of one commit, from the cache if it is there. None only if the commit is known not to have it."""
    if (cached := try_to_load_from_cache(repo, name, revision=commit)) is not None:
        return Path(cached) if isinstance(cached, str) else None  # the cache also records what a commit lacks
    with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` stores the commit's list of files
        if all(file.path != name for file in get_cached_repo_tree(repo, revision=commit)):
            return None
    if constants.HF_HUB_OFFLINE:
        raise NotCachedError.of(repo, name)
    with using_hub(repo, commit), suppress(errors.RemoteEntryNotFoundError):
        try:
            return Path(hf_hub_download(repo, name, revision=commit))
        except errors.LocalEntryNotFoundError as error:
            # A mirror's 404 may lack the Hub's error code, and the client then takes it for an outage.
            cause = error.__cause__
            if not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404):
                raise
    return None


def list_on_hub(repo: str, commit: str) -> list[str]:
    """The names of a commit's files. Offline, they may be only those of its cached ones."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    return Files.find(repo, commit, landmarks=[constants.CONFIG_NAME]).names


def tensor_names_on_hub(repo: str, commit: str, name: str) -> list[str]:
    """From the header of a safetensors file, which is not downloaded."""
    with using_hub(repo, commit), suppress(errors.SafetensorsParsingError):
        return list(HfApi().parse_safetensors_file_metadata(repo, name, revision=commit).tensors)
    return []


_CLUTTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def is_incidental(name: str) -> bool:
    """Hidden files, and what systems and tools leave in a folder. They are no part of a checkpoint."""
    return any(
        part.startswith(".") or part in _CLUTTER or part.endswith(":Zone.Identifier") for part in name.split("/")
    )


def stays_inside(name: str) -> bool:
    """Whether a path that a file gave us names something below its folder, on every system."""
    windows = PureWindowsPath(name)
    return bool(windows.parts) and not windows.anchor and ".." not in windows.parts and "\0" not in name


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
                cached = try_to_load_from_cache(location, name, revision=revision)
                if isinstance(cached, str):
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
