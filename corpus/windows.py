"""Token windows, and their split into confirmation and calibration."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus.documents import Document
from strata.errors_strata import StrataError

# Far above any tokenizer's average, and spares tokenizing a whole book for its first pages.
_CHARACTERS_PER_TOKEN = 64


@dataclass(frozen=True, eq=False)
class Window:
    """The first tokens of a document."""

    tokens: torch.Tensor  # [context]
    text_sha256: str  # recognizes the document under another context or tokenizer
    tokens_sha256: str  # recognizes it when only its end differs

    @property
    def hashes(self) -> tuple[str, str]:
        return self.text_sha256, self.tokens_sha256


@dataclass(frozen=True)
class Corpus:
    confirmation: list[Window]
    calibration: list[Window]
    passed_over: dict[str, int]  # documents that were read and not used, by reason


class _WindowMaker:
    """Never gives the same document twice, even from two sources."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context: int) -> None:
        self.tokenizer = tokenizer
        self.context = context
        self.passed_over = Counter({"short": 0, "empty": 0, "duplicate": 0})
        self._seen: set[str] = set()

    def windows(self, documents: Iterable[Document]) -> Iterator[Window]:
        for document in documents:
            if not document.text.strip():
                self.passed_over["empty"] += 1
                continue
            head = document.text[: self.context * _CHARACTERS_PER_TOKEN]
            ids = np.array(self.tokenizer(head, verbose=False)["input_ids"][: self.context], dtype="<i8")
            window = Window(
                torch.from_numpy(ids),
                hashlib.sha256(document.text.encode()).hexdigest(),
                hashlib.sha256(ids.tobytes()).hexdigest(),
            )
            if len(ids) < self.context:
                self.passed_over["short"] += 1
            elif not self._seen.isdisjoint(window.hashes):
                self.passed_over["duplicate"] += 1
            else:
                self._seen.update(window.hashes)
                yield window

    def too_few(self, found: int, needed: str) -> StrataError:
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.passed_over.items())
        return StrataError(
            f"Found {found} usable documents of at least {self.context} tokens (passed over: {reasons}), but "
            f"{needed}. Give more documents, or lower --context."
        )


def split_corpus(
    tokenizer: PreTrainedTokenizerBase,
    context: int,
    documents: Iterable[Document],
    calibration_documents: Iterable[Document] | None,
    *,
    confirm: int,
    calibrate: int,
    at_least: int,
) -> Corpus:
    """Up to `confirm` and `calibrate` windows that share no document; confirmation gets `at_least` its number."""
    maker = _WindowMaker(tokenizer, context)
    if calibration_documents is not None:
        confirmation = list(islice(maker.windows(documents), confirm))
        if len(confirmation) < at_least:
            raise maker.too_few(len(confirmation), f"a verdict needs {at_least}")
        calibration = list(islice(maker.windows(calibration_documents), calibrate))
        if not calibration:
            raise maker.too_few(0, "calibration needs one that is not among the confirmation's")
        return Corpus(confirmation, calibration, dict(maker.passed_over))

    pool = list(islice(maker.windows(documents), confirm + calibrate))
    if len(pool) <= at_least:
        raise maker.too_few(len(pool), f"a verdict needs {at_least} and calibration one more")
    # A short supply is shared in proportion. Calibration is spread over the pool, in case the source is sorted.
    share = min(max(len(pool) * calibrate // (confirm + calibrate), 1), len(pool) - at_least)
    chosen = {(2 * i + 1) * len(pool) // (2 * share) for i in range(share)}
    return Corpus(
        [window for i, window in enumerate(pool) if i not in chosen],
        [pool[i] for i in sorted(chosen)],
        dict(maker.passed_over),
    )
