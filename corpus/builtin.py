"""The text that every Python installation holds, for runs with no data of their own."""

import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

# Not the standard library, the topics over again, or tables that are nearly the same from file to file.
_SKIPPED_FOLDERS = {"site-packages", "dist-packages", "pydoc_data", "encodings", "test", "tests", "idle_test"}
_LONG_PARAGRAPH = 200


def builtin_texts() -> Iterator[tuple[str, str]]:
    """Names and texts of the documentation topics, then of the standard library's sources."""
    seen: set[str] = set()
    # Some topics quote others whole, which would put the same text in calibration and confirmation.
    for name, text in sorted(topics.items(), key=lambda topic: (len(topic[1]), topic[0])):
        paragraphs = {paragraph for paragraph in text.split("\n\n") if len(paragraph) >= _LONG_PARAGRAPH}
        if seen.isdisjoint(paragraphs):
            seen |= paragraphs
            yield f"pydoc topic {name}", text
    yield from _sources(Path(sysconfig.get_paths()["stdlib"]))


def _sources(folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(folder.glob("*.py")):
        if not path.name.startswith("_sysconfigdata"):
            with tokenize.open(path) as file:
                yield f"{folder.name}/{path.name}", file.read()
    for path in sorted(folder.iterdir()):
        if path.name not in _SKIPPED_FOLDERS and (path / "__init__.py").is_file():
            yield from _sources(path)
