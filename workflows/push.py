"""`strata push`: verify a folder, and upload it."""

from pathlib import Path

from strata.convert.formats import Files
from strata.convert.push import Upload, check_target, upload
from strata.convert.release.layout import is_release
from strata.convert.save import write_manifest
from strata.convert.verify import Verification, verify_checkpoint
from strata.errors_strata import StrataError, VerificationError


def _require(result: Verification, files: Files) -> None:
    lines = [f"{failure.file}: {failure.problem}" for failure in result.failures]
    lines += [
        f"{name}: is no file inside the folder" for name in files.names if files.leaves(name) or not files.has(name)
    ]
    if lines:
        only_hashes = {failure.check for failure in result.failures} == {"hashes"}
        advice = "\nIf you changed or added these files on purpose, pass --rehash." if only_hashes else ""
        raise VerificationError(
            "\n  ".join([f"{files.location} does not verify, so nothing was pushed:", *lines]) + advice
        )


def push(
    folder: str | Path,
    repo: str,
    *,
    private: bool = False,
    revision: str | None = None,
    message: str | None = None,
    rehash: bool = False,
) -> Upload:
    """Verify `folder`, and upload all of it but hidden files to `repo` in one commit.

    Args:
        private: Create the repository as private. One that exists and is public is refused.
        revision: The branch, which is created if it does not exist.
        rehash: Accept the files as they are now: write manifest.json anew, if everything else verifies.

    Raises:
        StrataError: On bad input or a refusal by the Hub, or as VerificationError if the folder does not verify.
    """
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise StrataError(f"{folder} is not a folder. The arguments are the folder, and then the Hub id.")
    files = Files.find(path)
    if is_release(files):
        raise StrataError(f"{folder} has the release's layout, which transformers cannot load. Run `strata convert`.")
    check_target(repo, revision)
    if rehash:
        _require(verify_checkpoint(files, hashes=False), files)
        write_manifest(path)
        files = Files.find(path)
    _require(verify_checkpoint(files), files)
    return upload(files, repo, private, revision, message)
