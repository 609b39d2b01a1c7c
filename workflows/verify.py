"""`strata verify`: check a checkpoint's files."""

import os

from strata.convert.hub import Files
from strata.convert.release import layout
from strata.convert.release.names import read_key_map
from strata.convert.release.verify import verify_release
from strata.convert.verify import CONFIG, Verification, verify_checkpoint
from strata.errors_strata import StrataError
from strata.workflows.option_types import takes
from strata.workflows.options import VerifyOptions


@takes(VerifyOptions)
def verify(options: VerifyOptions) -> Verification:
    """Check a checkpoint or the published release, as a folder or a Hub id, without building a model.

    A failed check is no error: `passed` is False, and `failures` names every file.

    Raises:
        StrataError: If `model` cannot be reached, or is no checkpoint at all.
    """
    if not isinstance(options.model, str | os.PathLike):
        raise StrataError("verify checks files. Save the model with `save_pretrained`, and give that folder.")
    files = Files.find(options.model, options.revision, landmarks=(CONFIG, *layout.LANDMARKS))
    if layout.is_release(files):
        return verify_release(files, read_key_map(options.key_map))
    if options.key_map is not None:
        raise StrataError(f"--key-map applies to the published release, which {options.model} is not.")
    return verify_checkpoint(files)
