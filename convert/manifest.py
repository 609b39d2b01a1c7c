"""manifest.json: the SHA-256 of every other file of a finished folder."""

from pathlib import Path

from strata.convert.files import Files, file_sha256, read_json
from strata.convert.folder import write_json
from strata.convert.versions import check_format
from strata.errors_strata import StrataError

MANIFEST = "manifest.json"
MANIFEST_FORMAT = "strata-manifest"
MANIFEST_VERSION = 1


def write_manifest(folder: Path) -> None:
    """An earlier manifest stays whole until the new one is."""
    names = [name for name in Files(str(folder), folder=folder).names if name != MANIFEST]
    hashes = {name: file_sha256(folder / name) for name in names}
    partial = folder / f".{MANIFEST}.partial"
    try:
        write_json(partial, {"format": MANIFEST_FORMAT, "version": MANIFEST_VERSION, "sha256": hashes})
        partial.replace(folder / MANIFEST)
    finally:
        partial.unlink(missing_ok=True)


def read_manifest(path: Path) -> dict[str, str]:
    """Each file's hash. The names are as stored: nothing says yet that they stay inside the folder."""
    content = read_json(path)
    check_format(content if isinstance(content, dict) else {}, MANIFEST_FORMAT, MANIFEST_VERSION, "manifest")
    hashes = content.get("sha256") if isinstance(content, dict) else None
    if not isinstance(hashes, dict) or not all(isinstance(digest, str) for digest in hashes.values()):
        raise StrataError('a manifest needs "sha256": a map from file names to their hashes.')
    return hashes
