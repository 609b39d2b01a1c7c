"""A card's claims hold for the files that were measured. Saving another model in their place withdraws them."""

import json
import os
import re
import shutil
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils.sha import sha_fileobj
from torch import distributed
from transformers import PreTrainedModel

CARD, MANIFEST, REPORT = "README.md", "manifest.json", "report.json"
MEASUREMENTS = (MANIFEST, REPORT, "head_map.png", "frontier.png")
SUPERSEDED = ".superseded"  # hidden, so that `strata verify` and `strata push` skip it

_CLAIMS = re.compile(r"(?<=, as a Strata model\n).*?`report\.json` has the full figures.*?(?=^## Use$)", re.S | re.M)
_FIGURES = re.compile(r"^model-index:\n(?:[- ].*(?<!---)\n)*|^- The verdict speaks for .*\n", re.M)
_WITHDRAWN = """
**No confirmation was run on this model.** Its weights or its config were changed, as by fine-tuning, after Strata
wrote this card, so the figures were taken out. `config.json` has each head's mode, and `strata confirm` measures it.

"""


def without_claims(path: Path) -> str | None:
    """The card without its verdict and figures. Its use, limits and credit stay. None if it has no such claims."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    card, found = _CLAIMS.subn(_WITHDRAWN, text, count=1)
    return _FIGURES.sub("", card) if found else None


def _is_as_listed(folder: Path, manifest: Path) -> bool:
    """Whether the folder's config and weights are those of `manifest`."""

    def sha256(path: Path) -> str:
        with path.open("rb") as file:
            return sha_fileobj(file).hex()

    try:
        listed = json.loads(manifest.read_bytes())["sha256"]
        return all(
            listed[path.name] == sha256(path) for path in (folder / "config.json", *folder.glob("*.safetensors"))
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def withdraw_claims(folder: Path) -> None:
    """If a finished folder's model has changed, move what was measured, and the card as it was, to SUPERSEDED."""
    card, report = without_claims(folder / CARD), folder / REPORT
    is_finished = card is not None or (report.is_file() and b'"strata-report"' in report.read_bytes())
    if not is_finished or _is_as_listed(folder, folder / MANIFEST):
        return
    (kept := folder / SUPERSEDED).mkdir(exist_ok=True)
    if card is not None:
        shutil.copyfile(folder / CARD, kept / CARD)
        (folder / CARD).write_text(card, encoding="utf-8")
    for name in MEASUREMENTS:
        with suppress(FileNotFoundError):
            (folder / name).replace(kept / name)


class CardMixin:
    """For a `PreTrainedModel`, which saves and pushes over an earlier card without a look at it."""

    @wraps(PreTrainedModel.save_pretrained)
    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        if rank == 0 and (args[0] if args else kwargs.get("is_main_process", True)):
            withdraw_claims(Path(save_directory))

    def _upload_modified_files(
        self, working_dir: str | os.PathLike[str], repo_id: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Both ways of pushing end here, with the repository's own card copied into `working_dir`."""
        folder, is_same = Path(working_dir), False
        if (card := without_claims(folder / CARD)) is not None:
            with suppress(RemoteEntryNotFoundError):
                is_same = _is_as_listed(folder, Path(hf_hub_download(repo_id, MANIFEST, token=kwargs.get("token"))))
            if not is_same:
                (folder / CARD).write_text(card, encoding="utf-8")
        return super()._upload_modified_files(working_dir, repo_id, *args, **kwargs)  # type: ignore[misc]
