"""`strata push`: verify a folder, and upload it."""

from pathlib import Path

from strata.convert.formats import write_manifest
from strata.convert.hub import Files
from strata.convert.push import Upload, check_target, upload
from strata.convert.release.layout import is_release
from strata.convert.verify import Verification, verify_checkpoint
from strata.errors_strata import StrataError, VerificationError
from strata.workflows.option_types import takes
from strata.workflows.options import PushOptions

_REHASH = (
    "\nIf you changed or added these files on purpose, pass --rehash. That uploads every file of the folder but the "
    "hidden ones, so first move out any that is private."
)


def _require(result: Verification, files: Files) -> None:
    lines = [f"{failure.file}: {failure.problem}" for failure in result.failures]
    lines += [
        f"{name}: is no file inside the folder" for name in files.names if files.leaves(name) or not files.has(name)
    ]
    if lines:
        only_hashes = {failure.check for failure in result.failures} == {"hashes"}
        advice = _REHASH if only_hashes else ""
        raise VerificationError(
            "\n  ".join([f"{files.location} does not verify, so nothing was pushed:", *lines]) + advice
        )


@takes(PushOptions)
def push(options: PushOptions) -> Upload:
    """Verify `folder`, and upload its checkpoint to `repo` in one commit. A new repository is private unless `public`.

    Raises:
        StrataError: On bad input or a refusal by the Hub, or as VerificationError if the folder does not verify.
    """
    if options.private and options.public:
        raise StrataError("--private and --public contradict each other. Pass one of them.")
    private = options.private if options.private or options.public else None
    folder, path = options.folder, Path(options.folder).expanduser()
    if not path.is_dir():
        raise StrataError(f"{folder} is not a folder. The arguments are the folder, and then the Hub id.")
    files = Files.find(path)
    if is_release(files):
        raise StrataError(f"{folder} has the release's layout, which transformers cannot load. Run `strata convert`.")
    check_target(options.repo, options.revision)
    if options.rehash:
        _require(verify_checkpoint(files, hashes=False), files)
        write_manifest(path)
        files = Files.find(path)
    _require(verify_checkpoint(files), files)
    return upload(files, options.repo, private, options.revision, options.message)
