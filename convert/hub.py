"""What goes wrong on the Hub, in words that name the cause and the way out."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors, get_token

from strata.errors_strata import StrataError

LOG_IN = "Run `hf auth login`, or set HF_TOKEN."


class HubError(StrataError):
    """The Hub refused, or could not be reached. That says nothing about a checkpoint."""


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """transformers and the upload threads wrap the client's errors in their own."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(error: errors.HfHubHTTPError, repo: str, revision: str | None) -> str | None:
    status = error.response.status_code
    said = f" The Hub said: {' '.join(error.server_message.split())}" if error.server_message else ""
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
    except Exception as error:
        if (message := explain(error, repo, revision)) is None:
            raise
        raise HubError(message) from error
