"""Uploading a folder to the Hub as one commit, which replaces any earlier checkpoint there."""

import json
import re
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from strata.convert.formats import INDEX, OTHER_FILES, file_sha256, read_json, read_manifest, read_other_files
from strata.convert.hub import LOG_IN, Files, is_incidental, using_hub
from strata.convert.save import NOTICES
from strata.convert.verify import READING_MATTER
from strata.errors_strata import StrataError
from strata.saving_strata import CARD, MANIFEST, without_claims

PUSH_VERSION = 1
# What a loader or `verify` reads, and would mix up with the files of another checkpoint.
_CHECKPOINT_FILE = re.compile(
    r"model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?|(?:adapter_model|calibration)\.safetensors|\w+_strata\.py"
    r"|(?:manifest|plan|report|(?:(?:generation|adapter|(?:video_)?(?:pre)?processor)_)?config)\.json"
    r"|(?:fast_tokenizer/)?(?:"
    r"(?:tokenizer(?:_config)?|vocab|tekken|added_tokens|special_tokens_map|chat_template)\.json"
    r"|(?:tokenizer|spiece|spm|sentencepiece(?:\.bpe)?)\.model|(?:vocab|merges)\.txt"
    r"|(?:chat_template|additional_chat_templates/[^/]+)\.jinja)"
)
# What Strata's commands write beside a checkpoint.
_RECORD = re.compile(
    r"(?:audit|prices)\.json|(?:head_map|frontier)\.png"
    r"|replications/seed-\d+/(?:(?:audit|plan)\.json|calibration\.safetensors)"
)
_STOCK_CODE = re.compile(r"(?:configuration|modeling|tokenization)_\w+\.py")


@dataclass(frozen=True)
class Upload:
    repo: str
    revision: str
    commit: str
    url: str
    private: bool
    files: list[str]
    removed: list[str]  # of an earlier checkpoint; the repository's history keeps them
    kept: list[str]  # the repository's other files
    left_out: list[str]  # the folder's files that are no part of its checkpoint

    def to_dict(self) -> dict[str, Any]:
        return {"format": "strata-push", "version": PUSH_VERSION, **asdict(self)}


def check_target(repo: str, revision: str | None) -> None:
    """All that can be refused without asking the Hub."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise StrataError(f"{repo!r} is no Hub id such as owner/name. {error}") from error
    if revision is not None and (not revision.strip() or re.fullmatch("[0-9a-f]{40}", revision)):
        raise StrataError(f"--revision must name a branch to push to; got {revision!r}.")
    if constants.HF_HUB_OFFLINE:
        raise StrataError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it.")
    if get_token() is None:
        raise StrataError(f"Pushing needs a Hugging Face token with write access, and none was found. {LOG_IN}")


def checkpoint_files(files: Files) -> list[str]:
    """Those that the manifest lists. Without one: the weights, the tokenizer, the code, the card and the licence."""
    if files.has(MANIFEST):
        listed = {MANIFEST, *read_manifest(files.fetch(MANIFEST))}
        return [name for name in files.names if name in listed]
    known = {CARD, *NOTICES, *(read_json(files.fetch(INDEX))["weight_map"].values() if files.has(INDEX) else ())}
    return [
        name for name in files.names if name in known or _CHECKPOINT_FILE.fullmatch(name) or _STOCK_CODE.fullmatch(name)
    ]


def _check_visibility(repo: str, is_private: bool, private: bool | None) -> None:
    """It is never changed. That would publish a repository's whole history, or hide it from those who use it."""
    if private is None and not is_private:
        warnings.warn(f"{repo} exists and is public, so anyone can read this push. --private refuses it.", stacklevel=2)
    elif private is not None and private != is_private:
        actual, asked = ("private", "public") if is_private else ("public", "private")
        raise StrataError(
            f"{repo} exists and is {actual}, so nothing was pushed. Make it {asked} on its settings page, choose "
            f"another name, or leave out --{asked}."
        )


def _open_branch(api: HfApi, repo: str, branch: str, private: bool | None) -> Any:
    """The branch as it stands, after creating the repository and the branch if need be."""
    repo = api.create_repo(repo, private=private is not False, exist_ok=True).repo_id
    _check_visibility(repo, bool(api.model_info(repo).private), private)
    try:
        return api.model_info(repo, revision=branch)
    except RevisionNotFoundError:
        if branch.startswith("refs/"):  # a pull request cannot be made by naming it
            raise
    api.create_branch(repo, branch=branch, exist_ok=True)
    return api.model_info(repo, revision=branch)


def _withdrawn_card(api: HfApi, repo: str, commit: str) -> list[CommitOperationAdd]:
    """A folder without a card must not inherit an earlier model's verdict with the repository's."""
    card = without_claims(Path(api.hf_hub_download(repo, CARD, revision=commit)))
    return [] if card is None else [CommitOperationAdd(CARD, card.encode())]


def _earlier_licences(api: HfApi, repo: str, commit: str, names: list[str]) -> list[str]:
    """Of the licence files `names`, those that the repository's manifest lists as they are. The others are a user's."""

    def fetch(name: str) -> Path:
        return Path(api.hf_hub_download(repo, name, revision=commit))

    try:
        with using_hub(repo, commit):
            hashes = read_manifest(fetch(MANIFEST))
            return [name for name in names if name in hashes and hashes[name] == file_sha256(fetch(name))]
    except (StrataError, EntryNotFoundError) as error:
        warnings.warn(f"{', '.join(names)} may be an earlier model's, and stays in {repo}. {error}", stacklevel=2)
        return []


def _stale_files(api: HfApi, before: Any, names: list[str]) -> list[str]:
    """The files of an earlier checkpoint that an upload of `names` does not replace."""
    remote = {file.rfilename for file in before.siblings or ()}
    others = sorted(remote.difference(names))
    if not any(map(_CHECKPOINT_FILE.fullmatch, remote)):
        return []
    stale = [name for name in others if _CHECKPOINT_FILE.fullmatch(name) or _RECORD.fullmatch(name)]
    # Only a folder that Strata wrote has its source's licence. One from `save_pretrained` lives on the repository's.
    if (licences := [name for name in others if name in NOTICES]) and MANIFEST in remote and "plan.json" in names:
        stale += _earlier_licences(api, before.id, before.sha, licences)
    return sorted(stale)


def _content(files: Files, name: str, kept: list[str]) -> Path | bytes:
    """The manifest also names the repository's other files, which `verify` would otherwise take for tampering."""
    path, others = files.fetch(name), [other for other in kept if not READING_MATTER.fullmatch(other)]
    if name != MANIFEST or others == read_other_files(path):
        return path
    return f"{json.dumps(read_json(path) | {OTHER_FILES: others}, indent=2)}\n".encode()


def upload(files: Files, repo: str, private: bool | None, revision: str | None, message: str | None) -> Upload:
    """The Hub shows the commit whole or not at all.

    Args:
        private: What the repository must be. With None, a new one is private, and any other is taken as it is.
    """
    api, branch, names = HfApi(), revision or constants.DEFAULT_REVISION, checkpoint_files(files)
    with using_hub(repo, revision):
        try:
            before = _open_branch(api, repo, branch, private)
        except RepositoryNotFoundError as error:
            raise StrataError(
                f"The Hub cannot create {repo}. Does its owner exist, and may your token see it?"
            ) from error
        removed = _stale_files(api, before, names)
        others = {file.rfilename for file in before.siblings or ()}.difference(names, removed)
        kept = sorted(name for name in others if not is_incidental(name))
        operations: list[Any] = [CommitOperationAdd(name, _content(files, name, kept)) for name in names]
        if CARD in kept:
            operations += _withdrawn_card(api, before.id, before.sha)
        written = sorted(operation.path_in_repo for operation in operations)
        try:
            commit = api.create_commit(
                before.id,
                operations + [CommitOperationDelete(name) for name in removed],
                commit_message=message or "Upload with strata push",
                revision=branch,
                parent_commit=before.sha,
            )
        except ValueError as error:
            if not str(error).startswith(f"Invalid metadata in {CARD}"):
                raise
            raise StrataError(f"The Hub refuses the card. {' '.join(str(error).split())}") from error
    return Upload(
        repo=before.id,
        revision=branch,
        commit=commit.oid,
        url=commit.commit_url,
        private=bool(before.private),
        files=written,
        removed=removed,
        kept=[name for name in kept if name not in written],
        left_out=[name for name in files.names if name not in names],
    )
