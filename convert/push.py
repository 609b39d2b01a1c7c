"""Uploading a folder to the Hub as one commit."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from strata.convert.hub import LOG_IN, Files, using_hub
from strata.errors_strata import StrataError
from strata.saving_strata import CARD, without_claims

PUSH_VERSION = 1
# What an earlier checkpoint in the repository may have left, and a loader would mix up with this one.
_CHECKPOINT_FILE = re.compile(
    r"model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?|\w+_strata\.py|(?:head_map|frontier)\.png|merges\.txt"
    r"|(?:manifest|plan|report|generation_config|vocab|added_tokens|special_tokens_map|adapter_config)\.json"
    r"|(?:adapter_model|calibration)\.safetensors"
    r"|(?:fast_tokenizer/)?(?:tokenizer(?:_config)?\.json|tokenizer\.model|chat_template\.jinja)"
)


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


def _open_branch(api: HfApi, repo: str, branch: str, private: bool) -> Any:
    """The branch as it stands, after creating the repository and the branch if need be."""
    repo = api.create_repo(repo, private=private or None, exist_ok=True).repo_id
    if private and not api.model_info(repo).private:
        raise StrataError(
            f"{repo} exists and is public, so nothing was pushed. Make it private on its settings page, or choose "
            "another name."
        )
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


def upload(files: Files, repo: str, private: bool, revision: str | None, message: str | None) -> Upload:
    """The Hub shows the commit whole or not at all."""
    api, branch = HfApi(), revision or constants.DEFAULT_REVISION
    with using_hub(repo, revision):
        try:
            before = _open_branch(api, repo, branch, private)
        except RepositoryNotFoundError as error:
            raise StrataError(
                f"The Hub cannot create {repo}. Does its owner exist, and may your token see it?"
            ) from error
        others = [name for name in sorted(file.rfilename for file in before.siblings or ()) if name not in files.names]
        removed = [name for name in others if _CHECKPOINT_FILE.fullmatch(name)]
        operations: list[Any] = [CommitOperationAdd(name, files.fetch(name)) for name in files.names]
        if CARD in others:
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
    kept = [name for name in others if name not in removed + written and not name.startswith(".")]
    return Upload(before.id, branch, commit.oid, commit.commit_url, bool(before.private), written, removed, kept)
