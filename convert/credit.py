"""Whose weights these are, and under which licence, as the source's own card says."""

import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import RepoCard

from strata.configuration_strata import StrataConfig
from strata.corpus.documents import HUB_ID
from strata.corpus.textfile import open_text
from strata.errors_strata import StrataError

NOTICES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
_LICENCE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")  # what the Hub accepts

CREDIT_KEY = "strata_credit"

FindFile = Callable[[str], Path | None]


def _metadata(path: Path | None) -> dict[str, Any]:
    """A card that cannot be read states nothing. The new card then says that the licence is not known."""
    if path is None:
        return {}
    try:
        with open_text(path) as file:
            text = "\n".join(line.rstrip() for line in file)
        return RepoCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
    except (StrataError, yaml.YAMLError, ValueError, TypeError):
        return {}


def _strings(value: Any, pattern: re.Pattern[str] | str, lower: bool = False) -> list[str]:
    items = [item.strip() for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    return [item for item in (map(str.lower, items) if lower else items) if re.fullmatch(pattern, item)]


@dataclass(frozen=True)
class Credit:
    """Named as in a card's metadata. It is kept in the config, so that it outlasts `save_pretrained`."""

    base_model: str | None = None
    license: list[str] = field(default_factory=list)
    license_name: str | None = None
    license_link: str | None = None
    language: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, stated: Any) -> "Credit":
        """Only values of the forms that the Hub accepts are kept."""

        def first(key: str, pattern: re.Pattern[str] | str, lower: bool = False) -> str | None:
            return next(iter(_strings(stated.get(key), pattern, lower)), None)

        stated = stated if isinstance(stated, dict) else {}
        return cls(
            base_model=first("base_model", HUB_ID),
            license=_strings(stated.get("license"), _LICENCE_ID, lower=True),
            license_name=first("license_name", _LICENCE_ID, lower=True),
            license_link=first("license_link", rf"https?://\S+|{'|'.join(NOTICES)}"),
            language=_strings(stated.get("language"), "[a-z]{2,3}|multilingual|code", lower=True),
        )

    @classmethod
    def of(cls, config: StrataConfig) -> "Credit":
        return cls.parse(getattr(config, CREDIT_KEY, None))

    def stated(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}

    def apply(self, config: StrataConfig) -> None:
        setattr(config, CREDIT_KEY, self.stated())


def read_credit(find_file: FindFile, hub_id: str | None, inherited: Credit | None) -> Credit:
    """`inherited` is that of a Strata source. Its weights are its base model's, so that one keeps the credit."""
    card = Credit.parse(_metadata(find_file("README.md"))).stated()
    if inherited is None:
        return Credit.parse(card | {"base_model": hub_id})
    return Credit.parse({"base_model": hub_id} | card | inherited.stated())


def read_notices(find_file: FindFile) -> dict[str, bytes]:
    """The licence files, which most licences ask to be passed on with the weights."""
    return {name: path.read_bytes() for name in NOTICES if (path := find_file(name))}
