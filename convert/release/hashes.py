"""The release's own list of hashes. Its description says that there is one, but not its name or form."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from strata.convert.files import Files, read_json
from strata.convert.release.heads import field
from strata.convert.release.trees import words
from strata.corpus.textfile import open_text

_LIST_NAME = re.compile(
    r"(?:artifacts/)?[^/]*(?:manifest|sha256|checksum|hashes)[^/]*(?<!\.py)(?<!\.md)", re.IGNORECASE
)
_DIGEST = re.compile(r"(?:sha256:)?([0-9a-f]{64})", re.IGNORECASE)
_GNU = re.compile(r"(?P<digest>[0-9a-fA-F]{64})[ \t]+\*?(?P<name>.+)")
_BSD = re.compile(r"SHA256 ?\((?P<name>.+)\) ?= (?P<digest>[0-9a-fA-F]{64})")


def _is_path(key: object) -> bool:
    """Not a label such as "dense_sha256", whose file is not known."""
    return bool(re.search(r"[./\\]", str(key))) or (str(key).isupper() and "sha" not in words(key))


def _in_json(value: Any, key: object = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        if _is_path(key) and (digest := _DIGEST.fullmatch(value)):
            yield str(key), digest[1]
    elif isinstance(value, list):
        for item in value:
            yield from _in_json(item)
    elif isinstance(value, Mapping):
        name = field(value, "(?:relative_)?path|file(?:_?name)?") or field(value, "name") or key
        yield from _in_json(
            own if isinstance(own := field(value, "sha_?256|hash|digest|checksum"), str) else None, name
        )
        for inner, item in value.items():
            yield from _in_json(item, inner)


def read_hashes(path: Path) -> list[tuple[str, str]]:
    """Names and hashes from JSON, or from the output of sha256sum."""
    if path.suffix.lower() == ".json":
        found = list(_in_json(read_json(path)))
    else:
        with open_text(path) as file:
            matches = [_GNU.fullmatch(line.strip()) or _BSD.fullmatch(line.strip()) for line in file]
        found = [(match["name"], match["digest"]) for match in matches if match]
    return [(name.replace("\\", "/").removeprefix("./"), digest.lower()) for name, digest in found]


def hash_lists(files: Files) -> list[str]:
    """Those at the top. Only if there are none, those among the artifacts, which may describe other folders."""
    found = [name for name in files.names if _LIST_NAME.fullmatch(name)]
    return [name for name in found if "/" not in name] or found
