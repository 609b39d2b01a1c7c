"""Token windows: one from each document, kept on disk, and shared between confirmation and calibration."""

import hashlib
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus.documents import Data, Document
from strata.corpus.readers import Note, warn
from strata.errors_strata import StrataError

# Far above any tokenizer's average, and spares tokenizing a whole book for its first pages.
_CHARACTERS_PER_TOKEN = 64
_PADDING_RUN = 64  # of one id at an end of a row. Even indented code has shorter runs.


@dataclass(frozen=True, eq=False)
class Window:
    """The first tokens of a document."""

    tokens: torch.Tensor  # [context]
    text_sha256: str | None  # recognizes the document under another context or tokenizer; None for token ids
    tokens_sha256: str  # recognizes it when only its end differs
    origin: str
    language: str | None = None

    @property
    def hashes(self) -> tuple[str, ...]:
        return tuple(digest for digest in (self.text_sha256, self.tokens_sha256) if digest)


def tokens_sha256(tokens: torch.Tensor) -> str:
    return hashlib.sha256(tokens.numpy().astype("<i8").tobytes()).hexdigest()


class Windows(Sequence[Window]):
    """Windows whose tokens wait in a temporary file.

    A job can so read its whole corpus first, and meet a broken line before hours of scoring instead of after them.
    """

    def __init__(self, windows: Iterable[Window]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries: list[tuple[Any, ...]] = []
        for window in windows:
            tokens, *rest = vars(window).values()
            self._entries.append((self._file.tell(), self._file.write(tokens.int().numpy().tobytes()), *rest))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Windows(self[i] for i in range(len(self))[index])
        offset, size, *rest = self._entries[index]
        self._file.seek(offset)
        return Window(torch.from_numpy(np.frombuffer(self._file.read(size), np.int32).astype(np.int64)), *rest)


def _without_padding(ids: np.ndarray, tokenizer: PreTrainedTokenizerBase | None) -> np.ndarray:
    """For ids that came with no mask. Padding is a run at either end: a long one, or any of an id that pads."""
    pads = (0, -1, -100, tokenizer.pad_token_id, tokenizer.eos_token_id) if tokenizer is not None else (0, -1, -100)
    for _ in range(2):
        run = int(np.append(ids != ids[:1], True).argmax())
        is_padding = run >= _PADDING_RUN or (run > 1 and int(ids[0]) in pads)
        ids = ids[run * is_padding :][::-1]
    return ids


def encode(
    document: Document, tokenizer: PreTrainedTokenizerBase | None, context: int, vocab_size: int, note: Note = warn
) -> torch.Tensor:
    """The document's first `context` tokens, or all that it has."""
    if not isinstance(document.content, str):
        ids = document.content if document.masked else _without_padding(document.content, tokenizer)
        suspect = "Were these ids made with another tokenizer?"
        if len(ids) < len(document.content):
            note("Some rows of ids have no attention_mask, and begin or end in a run of one id. It is cut as padding.")
    elif tokenizer is None:
        raise StrataError(
            "The model has no tokenizer, so it cannot read text. Save one beside it with `save_pretrained`, or give "
            "token ids."
        )
    else:
        head = document.content[: context * _CHARACTERS_PER_TOKEN]
        ids, suspect = np.array(tokenizer(head, verbose=False)["input_ids"][:context]), "Is the tokenizer another's?"
    if (outside := (ids < 0) | (ids >= vocab_size)).any():
        raise StrataError(
            f"{document.origin}: the id {ids[outside.argmax()]} at position {outside.argmax()} is outside the "
            f"vocabulary. The model has only {vocab_size} embeddings. {suspect}"
        )
    return torch.from_numpy(ids[:context].astype(np.int64))


class WindowMaker:
    """Never gives the same document twice, even from two sources, nor one with any of `selection_hashes`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        context: int,
        vocab_size: int,
        selection_hashes: Collection[str] = (),
    ) -> None:
        self.tokenizer, self.context, self.vocab_size = tokenizer, context, vocab_size
        self.passed_over = Counter({"short": 0, "empty": 0, "duplicate": 0})  # read and not used, by reason
        self.notes: list[str] = []  # what was guessed or left out in reading
        self._selection = frozenset(selection_hashes)
        self._seen: set[str] = set()
        self._longest_short = 0

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            warn(note)

    def _windows(self, documents: Iterable[Document]) -> Iterator[Window]:
        for document in documents:
            content = document.content
            if not len(content.strip() if isinstance(content, str) else content):
                self.passed_over["empty"] += 1
                continue
            tokens = encode(document, self.tokenizer, self.context, self.vocab_size, self._note)
            text_sha256 = hashlib.sha256(content.encode()).hexdigest() if isinstance(content, str) else None
            window = Window(tokens, text_sha256, tokens_sha256(tokens), document.origin, document.language)
            if len(tokens) < self.context:
                self.passed_over["short"] += 1
                self._longest_short = max(self._longest_short, len(tokens))
            elif not self._seen.isdisjoint(window.hashes):
                self.passed_over["duplicate"] += 1
            elif not self._selection.isdisjoint(window.hashes):
                self.passed_over["selection"] += 1
            else:
                self._seen.update(window.hashes)
                yield window

    def take(self, data: Data, count: int, at_least: int, because: str) -> Windows:
        """Up to `count` windows. Fewer than `at_least` is an error, which gives `because` as the reason."""
        windows = Windows(islice(self._windows(data.documents(self._note)), count))
        if len(windows) < at_least:
            reasons = ", ".join(f"{count} {reason}" for reason, count in self.passed_over.items())
            longest = f" (the longest short one has {self._longest_short} tokens)" if self._longest_short else ""
            raise StrataError(
                f"Found {len(windows)} usable documents of at least {self.context} tokens (passed over: {reasons}), "
                f"but {because}. Give more documents, or lower --context{longest}.{data.hint}"
            )
        return windows


def split_corpus(
    maker: WindowMaker,
    data: Data,
    calibration_data: Data | None,
    *,
    confirm: int,
    calibrate: int,
    at_least: int,
    calibrate_at_least: int = 1,
    purpose: str = "calibration",
) -> tuple[Windows, Windows]:
    """Up to `confirm` and `calibrate` windows that share no document; confirmation gets `at_least` its number."""
    least, needs = calibrate_at_least, f"a verdict needs {at_least}"
    if not calibrate:
        return maker.take(data, confirm, at_least, needs), Windows([])
    others = "one" if least == 1 else str(least)
    if calibration_data is not None:
        return (
            maker.take(data, confirm, at_least, needs),
            maker.take(calibration_data, calibrate, least, f"{purpose} needs {others} not among the confirmation's"),
        )
    pool = maker.take(data, confirm + calibrate, at_least + least, f"{needs} and {purpose} {others} more")
    # A short supply is shared in proportion. Calibration is spread over the pool, in case the source is sorted.
    share = min(max(len(pool) * calibrate // (confirm + calibrate), least), len(pool) - at_least)
    chosen = {(2 * i + 1) * len(pool) // (2 * share) for i in range(share)}
    return Windows(window for i, window in enumerate(pool) if i not in chosen), Windows(pool[i] for i in sorted(chosen))
