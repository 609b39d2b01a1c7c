"""Looking through JSON whose schema is not known."""

import argparse
import re
from collections.abc import Iterator, Mapping
from typing import Any


def words(key: object) -> str:
    """A key in lower case with "_" between its words, however it was spelled."""
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)).lower()))


def entries(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every value that is no mapping, with the keys that lead to it. Dotted keys count as several."""
    tree = vars(tree) if isinstance(tree, argparse.Namespace) else tree
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from entries(value, (*path, *str(key).split(".")))
    else:
        yield path, tree
