"""What a verification found. It goes on after a failure, so that one run lists them all."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from strata.configuration_strata import GLOBAL, LOCAL, LOCAL_GRAPH, HeadModes
from strata.convert.files import Files, file_sha256
from strata.convert.hub import HubError
from strata.errors_strata import StrataError

VERIFICATION_VERSION = 1
# No loader reads these, and a repository gathers them.
_READING_MATTER = re.compile(
    r"(?!.*(?:vocab|merges)\.txt).*(?:\.(?:md|txt|pdf|png|jpe?g|gif|svg)|LICENSE|NOTICE)", re.I
)


@dataclass(frozen=True)
class Failure:
    file: str
    check: str
    problem: str


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool | None  # None: it could not be run
    detail: str


@dataclass(frozen=True)
class Verification:
    name: str
    commit: str | None
    layout: str  # "strata", "stock" or "release"
    heads: dict[str, int] | None
    checks: list[Check]
    failures: list[Failure]
    notes: list[str]

    @property
    def passed(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {"format": "strata-verification", "version": VERIFICATION_VERSION, "passed": self.passed, **asdict(self)}


def count_modes(modes: HeadModes) -> dict[str, int]:
    flat = [mode for row in modes for mode in row]
    return {
        "global_heads": flat.count(GLOBAL),
        "local_heads": flat.count(LOCAL),
        "graph_heads": flat.count(LOCAL_GRAPH),
    }


def describe_counts(counts: dict[str, Any]) -> str:
    return "{global_heads} {}, {local_heads} {}, {graph_heads} {}".format(GLOBAL, LOCAL, LOCAL_GRAPH, **counts)


@dataclass
class Findings:
    files: Files
    checks: list[Check] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    heads: dict[str, int] | None = None

    def fail(self, check: str, file: str, problem: str) -> None:
        self.failures.append(Failure(file, check, problem))

    def done(self, check: str, detail: str) -> None:
        self.checks.append(Check(check, all(failure.check != check for failure in self.failures), detail))

    def skip(self, check: str, why: str) -> None:
        self.checks.append(Check(check, None, why))

    def fetch(self, check: str, name: str) -> Path | None:
        """None, after a failure, for a file that is absent or not ours to read. A Hub error is no finding."""
        if self.files.leaves(name):
            self.fail(check, name, "leads out of the folder, so it was not read")
        elif not self.files.has(name):
            self.fail(check, name, "is missing")
        else:
            return self.files.fetch(name)
        return None

    @contextmanager
    def reading(self, check: str, name: str) -> Iterator[None]:
        """An error in the block is a failure of the file `name`."""
        try:
            yield
        except HubError:
            raise
        except (StrataError, OSError) as error:
            message = re.sub(rf"^(?:.*/)?{re.escape(name)}[:,]? ", "", str(error), count=1)
            self.fail(check, name, message.rstrip("."))

    def check_hashes(self, hashes: Iterable[tuple[str, str]], lists: list[str], all_listed: bool = True) -> None:
        """`all_listed` makes a file without a hash a failure, unless it is only there to be read by people."""
        listed = dict.fromkeys(hashes)
        for name, digest in listed:
            if path := self.fetch("hashes", name):
                with self.reading("hashes", name):
                    if file_sha256(path) != digest.lower():
                        self.fail("hashes", name, f"has another SHA-256 than {' or '.join(lists)} lists")
        known = {name for name, _ in listed}
        extra = [name for name in self.files.names if name not in known and name not in lists]
        harmless = [name for name in extra if not all_listed or _READING_MATTER.fullmatch(name)]
        for name in sorted(set(extra) - set(harmless)):
            self.fail("hashes", name, f"is not listed in {' or '.join(lists)}")
        if harmless:
            self.notes.append(f"No hash is listed for {', '.join(harmless)}.")
        self.done("hashes", f"{len(known)} files, by {' and '.join(lists)}")

    def result(self, layout: str) -> Verification:
        files, notes = self.files, list(self.notes)
        if files.commit and files.folder:
            notes.append("HF_HUB_OFFLINE is set, so this is the cache's copy. What was never downloaded is missing.")
        return Verification(files.name, files.commit, layout, self.heads, self.checks, self.failures, notes)
