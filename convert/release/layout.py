"""Where the release keeps what, its list of hashes, and the figures that its authors publish (CC BY 4.0)."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from strata.convert.formats import read_json
from strata.convert.hub import Files, expand, is_folder
from strata.convert.release.plans import field, words
from strata.corpus.readers import open_text
from strata.errors_strata import StrataError

RELEASE_ID = "nur-dev/strata-headquotient-q25"

EXPORT = "checkpoints/q25_export.pt"
DENSE = "checkpoints/dense_model.pt"
ADAPTER = "scoped_adapter/adapter.pt"
PLAN = "selection/Q25/plan.json"
SETTINGS = "config/headquotient.json"
BUNDLE = "evaluation/q25_470_documents.npz"
TOKENIZER = "tokenizer/strata_sp48k.model"
RECORD = "artifacts/postreview.json"
REPLICATIONS = "replications/"
LANDMARKS = (EXPORT, DENSE, TOKENIZER)  # any import leaves one of them in the cache

LAYERS, HEADS, LOCAL_HEADS, GRAPH_HEADS = 24, 16, 81, 15
COUNTS = (LAYERS * HEADS - LOCAL_HEADS - GRAPH_HEADS, LOCAL_HEADS, GRAPH_HEADS)
DOCUMENTS, CONTEXT, WINDOW = 470, 8192, 1024


@dataclass(frozen=True)
class Figures:
    """Perplexity of the export over that of the dense checkpoint."""

    ratio: float
    interval: tuple[float, float]
    second_half_ratio: float


FROZEN = Figures(1.001463, (1.001315, 1.001611), 1.002006)

_ALIASES = {"q25": EXPORT, "export": EXPORT, "dense": DENSE}


def replications(files: Files) -> list[str]:
    """The replications' checkpoints, without their adapters and audits."""
    pickles = [name for name in files.names if name.startswith(REPLICATIONS) and name.endswith((".pt", ".pth"))]
    return [name for name in pickles if not re.search("adapter|audit", PurePosixPath(name).name.lower())]


def is_release(files: Files) -> bool:
    return files.has(EXPORT) or files.has(DENSE) or files.has(PLAN) or bool(replications(files))


def open_release(location: str | Path, revision: str | None = None) -> Files:
    files = Files.find(location, revision, LANDMARKS)
    if not is_release(files):
        raise StrataError(f"{location} is not the release: it has neither {EXPORT} nor {DENSE}. Give its top folder.")
    return files


def find_release(location: str | Path, revision: str | None = None) -> Files | None:
    """None if `location` is anything else. Whoever opens it as an ordinary model then says what is wrong with it."""
    if not is_folder(expand(location)) and location == RELEASE_ID:
        return open_release(location, revision)
    try:
        return open_release(location, revision)
    except StrataError:
        return None


def choose_checkpoint(files: Files, asked: str | None) -> str:
    """`asked` is q25, dense, replication-N, a path in the release, or a part of one path alone."""
    others = replications(files)
    known = [name for name in (EXPORT, DENSE) if files.has(name)] + others
    wanted = "q25" if asked is None else asked.replace("\\", "/")
    if wanted.lower() in _ALIASES:
        found = [name for name in known if name == _ALIASES[wanted.lower()]]
    elif files.has(wanted):
        found = [PurePosixPath(wanted).as_posix()]
    else:
        found = [name for name in known if wanted.lower() in name.lower()]
        if not found and (number := re.fullmatch(r"replication[-_ ]?([1-9])", wanted.lower())):
            found = others[int(number[1]) - 1 : int(number[1])]
    if len(found) != 1:
        cause = f"{wanted!r} fits several checkpoints" if found else f"there is no checkpoint {wanted!r}"
        raise StrataError(
            f"{files.location}: {cause}. Name one with --checkpoint: {', '.join(found or known) or 'it has none'}."
        )
    return found[0]


def plans_for(files: Files, checkpoint: str) -> list[str]:
    """The plan files that may describe `checkpoint`. A replication never takes the original's."""
    if checkpoint == EXPORT:
        return [PLAN] if files.has(PLAN) else []
    plans = [name for name in files.names if re.search(r"plan[^/]*\.json$", name.lower())]
    for folder in PurePosixPath(checkpoint).parents if checkpoint.startswith(REPLICATIONS) else ():
        below = [name for name in plans if PurePosixPath(name).is_relative_to(folder)]
        if below and folder.parts:
            siblings = [name for name in replications(files) if PurePosixPath(name).is_relative_to(folder)]
            # Where campaigns share a folder, only the numbers in their names pair a plan with its checkpoint.
            if len(siblings) > 1:
                below = [name for name in below if _numbers(name) == _numbers(checkpoint)]
            return [name for name in below if "q25" in name.lower()] or below
    return []


def _numbers(name: str) -> set[str]:
    return set(re.findall(r"\d+", name.lower().replace("q25", "")))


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
        listed = field(value, "sha_?256|hash|digest|checksum")
        yield from _in_json(listed if isinstance(listed, str) else None, name)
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
