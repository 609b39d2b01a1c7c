"""The `format` and `version` that every stored JSON file carries."""

from collections.abc import Mapping
from typing import Any

from strata.errors_strata import StrataError


def check_format(content: Mapping[str, Any], name: str, newest: int, noun: str) -> None:
    """Refuse another format, or a newer version. A file that a person wrote may leave both out."""
    if content.get("format", name) != name:
        raise StrataError(f"its format is {content['format']!r}, not {name!r}.")
    version = content.get("version", newest)
    if type(version) is not int or version < 1:
        raise StrataError(f'"version" must be a whole number such as {newest}; got {version!r}.')
    if version > newest:
        raise StrataError(
            f"the {noun} has version {version}, but this code reads up to {newest}. Upgrade strata-headquotient."
        )
