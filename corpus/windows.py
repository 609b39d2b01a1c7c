"""Token windows: one from each document, kept on disk, and shared between confirmation and calibration."""

import hashlib
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from strata.corpus.chats import Conversation
from strata.corpus.documents import Data, Document
from strata.corpus.joining import joined, text_sha256
from strata.corpus.readers import Note, warn
from strata.corpus.transcripts import encode_chat, shared_prompt_tokens
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError

# Far above any tokenizer's average, and spares tokenizing a whole book for its first pages.
_CHARACTERS_PER_TOKEN = 64
_PADDING_RUN = 64  # of one id at an end of a row. Even indented code has shorter runs.

ENOUGH_FULL = 32  # with so many documents that fill the context, shorter ones would only dilute the verdict
MAX_SHORTER = 10_000  # that are read in search of longer ones
RESERVED = 8  # documents that are set aside for calibration, whether or not a run needs them
_CHAT_SAMPLE = 100  # what a shared system prompt is judged on


@dataclass(frozen=True, eq=False)
class Window:
    """The first tokens of a document."""

    tokens: torch.Tensor  # [context], or fewer
    text_sha256: str | None  # recognizes the document under another context or tokenizer; None for token ids
    tokens_sha256: str  # recognizes it when only its end differs
    origin: str
    language: str | None = None
    scored: torch.Tensor | None = None  # for each token of a conversation, whether it is the assistant's
    context: int = 0  # the tokens that were asked for, if the document has fewer
    part_hashes: tuple[str, ...] = ()  # recognize each document that it was joined from

    @property
    def hashes(self) -> tuple[str, ...]:
        return tuple(digest for digest in (self.text_sha256, self.tokens_sha256, *self.part_hashes) if digest)

    @property
    def reach(self) -> int:
        """The tokens up to the last scored one."""
        return len(self.tokens) if self.scored is None else len(np.trim_zeros(self.scored.numpy(), "b"))

    @property
    def predicting(self) -> torch.Tensor:
        """For each position, whether its prediction counts. In a text every one does."""
        if self.scored is None:
            return torch.ones(len(self.tokens), dtype=torch.bool)
        return torch.cat([self.scored[1:], torch.tensor([False])])


def tokens_sha256(tokens: torch.Tensor) -> str:
    return hashlib.sha256(tokens.numpy().astype("<i8").tobytes()).hexdigest()


class Windows(Sequence[Window]):
    """Windows whose tokens wait in a temporary file.

    A job can so read its whole corpus first, and meet a broken line before hours of scoring instead of after them.
    """

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries: list[tuple[int, int, bool, dict[str, Any]]] = []
        for window in windows:
            self.append(window)

    def append(self, window: Window) -> None:
        offset, rest = self._file.seek(0, 2), dict(vars(window))
        tokens, scored = rest.pop("tokens"), rest.pop("scored")
        self._file.write(tokens.int().numpy().tobytes() + (b"" if scored is None else scored.numpy().tobytes()))
        self._entries.append((offset, len(tokens), scored is not None, rest))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Windows(self[i] for i in range(len(self))[index])
        offset, count, is_chat, rest = self._entries[index]
        self._file.seek(offset)
        tokens = torch.from_numpy(np.frombuffer(self._file.read(4 * count), np.int32).astype(np.int64))
        scored = torch.tensor(np.frombuffer(self._file.read(count), bool)) if is_chat else None
        return Window(tokens, scored=scored, **rest)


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
) -> Window:
    """The document's first `context` tokens, or all that it has."""
    content, origin, characters = document.content, document.origin, context * _CHARACTERS_PER_TOKEN
    scored, suspect = None, "Is the tokenizer another's?"
    if isinstance(content, np.ndarray):
        ids = content if document.masked else _without_padding(content, tokenizer)
        suspect = "Were these ids made with another tokenizer?"
        if len(ids) < len(content):
            note("Some rows of ids have no attention_mask, and begin or end in a run of one id. It is cut as padding.")
    elif tokenizer is None:
        raise StrataError(
            "The model has no tokenizer, so it cannot read text. Save one beside it with `save_pretrained`, or give "
            "token ids."
        )
    elif isinstance(content, Conversation):
        ids, mask = encode_chat(tokenizer, content, origin, limit=context, characters=characters, note=note)
        scored = torch.from_numpy(mask)
    else:
        ids = np.array(tokenizer(content[:characters], verbose=False)["input_ids"][:context])
    if (outside := (ids < 0) | (ids >= vocab_size)).any():
        raise StrataError(
            f"{origin}: the id {ids[outside.argmax()]} at position {outside.argmax()} is outside the "
            f"vocabulary. The model has only {vocab_size} embeddings. {suspect}"
        )
    tokens = torch.from_numpy(ids[:context].astype(np.int64))
    hashes = None if isinstance(content, np.ndarray) else text_sha256(content), tokens_sha256(tokens)
    asked = context if len(tokens) < context else 0
    return Window(tokens, *hashes, origin, document.language, scored, asked, document.part_hashes)


class _Supply:
    """One source's usable documents, read as far as they are asked for. The shorter ones wait."""

    def __init__(self, maker: "WindowMaker", windows: Iterator[Window]) -> None:
        self.maker, self.windows = maker, windows
        self.shorter, self.waiting = Windows(), dict[int, int]()  # for each index there, its reach

    def _full(self, count: int) -> Iterator[Window]:
        while len(self.waiting) < max(MAX_SHORTER, count) and (window := next(self.windows, None)) is not None:
            if window.context:
                self.waiting[len(self.shorter)] = window.reach
                self.shorter.append(window)
                self.maker.passed_over["short"] += 1
            else:
                yield window

    def take(self, count: int, enough: int, only_unchosen: bool = True) -> Windows:
        """Up to `count` that fill the context. With fewer than `enough`, the longest others make up the number.

        With `only_unchosen` off, documents that chose the plan are given too.
        """
        windows = Windows(islice(self.maker.admitted(self._full(count), only_unchosen), count))
        if len(windows) < min(enough, count):
            longest = self._handed_out(sorted(self.waiting, key=lambda index: -self.waiting[index]))
            for window in islice(self.maker.admitted(longest, only_unchosen), count - len(windows)):
                windows.append(window)
        return windows

    def _handed_out(self, indices: list[int]) -> Iterator[Window]:
        for index in indices:
            del self.waiting[index]
            self.maker.passed_over["short"] -= 1
            yield self.shorter[index]


class WindowMaker:
    """Never gives the same document twice, even from two sources, nor one with any of `selection_hashes`.

    Args:
        beyond: The first tokens, whose scores no plan can change. Given this, a document need not fill the context,
            as long as a later token is scored.
        takes_window: The command has a flag for a shorter window, which an error may then suggest.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase | None,
        context: int,
        vocab_size: int,
        selection_hashes: Collection[str] = (),
        beyond: int | None = None,
        takes_window: bool = True,
    ) -> None:
        self.tokenizer, self.context, self.vocab_size, self.beyond = tokenizer, context, vocab_size, beyond
        self.passed_over = Counter({"short": 0, "empty": 0, "duplicate": 0})  # read and not used, by reason
        self.notes: list[str] = []  # what was guessed or left out
        self.reading_notes: list[str] = []  # those of them that come from the readers, and name files and columns
        self._takes_window = takes_window
        self._selection = frozenset(selection_hashes)
        self._seen: set[str] = set()
        self._too_short = Counter[int]()  # by their reach
        self._opened: dict[Data, Iterator[Document]] = {}
        self._supplies: dict[Data, _Supply] = {}

    def remark(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            warn(note)

    def note(self, note: str) -> None:
        self.remark(note)
        self.reading_notes.append(note)

    def shared_prompt(self, data: Data) -> int:
        """The first tokens that hold a system prompt which the first conversations share, or 0. None is used up."""
        documents, head = data.documents(self.note), []
        for document in islice(documents, _CHAT_SAMPLE):
            head.append(document)
            if not isinstance(document.content, Conversation):
                break
        self._opened[data] = chain(head, documents)  # a source may be readable only once
        chats = [
            (document.origin, document.content)
            for document in head
            if isinstance(document.content, Conversation) and document.content
        ]
        if self.tokenizer is None:
            return 0
        return shared_prompt_tokens(self.tokenizer, chats, self.context, self.context * _CHARACTERS_PER_TOKEN)

    def _windows(self, documents: Iterable[Document]) -> Iterator[Window]:
        for document in documents:
            content = document.content
            if not len(content.strip() if isinstance(content, str) else content):
                self.passed_over["empty"] += 1
                continue
            window = encode(document, self.tokenizer, self.context, self.vocab_size, self.note)
            if window.scored is not None and not window.reach:
                self.passed_over["unanswered"] += 1
            elif self._is_long_enough(window):
                yield window
            else:
                self.passed_over["short"] += 1
                self._too_short[window.reach] += 1

    def _is_long_enough(self, window: Window) -> bool:
        """A context that is itself too short is for the check to refuse. The last token is only a label."""
        if self.beyond is None or self.context - 1 <= self.beyond:
            return not window.context
        return window.reach - 1 > self.beyond

    def chose_plan(self, window: Window) -> bool:
        return not self._selection.isdisjoint(window.hashes)

    def admitted(self, windows: Iterable[Window], only_unchosen: bool = True) -> Iterator[Window]:
        for window in windows:
            if not self._seen.isdisjoint(window.hashes):
                self.passed_over["duplicate"] += 1
            elif only_unchosen and self.chose_plan(window):
                self.passed_over["selection"] += 1
            else:
                self._seen.update(window.hashes)
                yield window

    def give_back(self, windows: Iterable[Window]) -> None:
        self._seen.difference_update(digest for window in windows for digest in window.hashes)

    def supply(self, data: Data) -> _Supply:
        documents = self._opened.pop(data) if data in self._opened else data.documents(self.note)
        if data.join:
            documents = joined(documents, self._count, self.context)
        self._supplies[data] = _Supply(self, self._windows(documents))
        return self._supplies[data]

    def more(self, data: Data, count: int) -> Windows:
        """Up to `count` of those of a source that were not taken yet."""
        return (self._supplies[data] if data in self._supplies else self.supply(data)).take(count, MIN_DOCUMENTS)

    def _count(self, document: Document) -> int:
        return len(encode(document, self.tokenizer, self.context, self.vocab_size, self.note).tokens)

    def check_found(self, found: int, at_least: int, because: str, data: Data) -> None:
        if found >= at_least:
            return
        reasons = ", ".join(f"{count} {reason}" for reason, count in self.passed_over.items())
        longest = f" (the longest short one has {max(self._too_short)} tokens)" if self._too_short else ""
        kind, way_out = f"of at least {self.context} tokens", f", or lower --context{longest}"
        if self.beyond is not None and self.beyond < self.context - 1:
            kind, way_out = f"with a scored token beyond the first {self.beyond}, which every head sees", ""
            reaches = sorted(self._too_short.elements(), reverse=True)[: ENOUGH_FULL + RESERVED - found]
            window = 2 ** reaches[-1].bit_length() // 8 if len(reaches) >= at_least - found else 0
            if window >= 4 and self._takes_window:
                way_out = f", or a shorter window, such as `strata localize --window {window}`"
            way_out += longest
        if self._too_short and not data.join:
            way_out = f", --join the short ones{way_out}"
        raise StrataError(
            f"Found {found} usable documents {kind} (passed over: {reasons}), but {because}. Give more "
            f"documents{way_out}.{data.hint}"
        )

    def take(self, data: Data, count: int, at_least: int, because: str) -> Windows:
        """Up to `count` windows. Fewer than `at_least` is an error, which gives `because` as the reason."""
        windows = self.supply(data).take(count, max(ENOUGH_FULL, at_least))
        self.check_found(len(windows), at_least, because, data)
        return windows


def _spread(count: int, among: int) -> set[int]:
    """In case the source is sorted."""
    return {(2 * i + 1) * among // (2 * count) for i in range(count)}


def split_comparably(
    maker: WindowMaker,
    data: Data,
    calibration_data: Data | None,
    *,
    confirm: int,
    calibrate: int,
    at_least: int,
    calibrate_at_least: int,
) -> tuple[Windows, Windows]:
    """Up to `confirm` and `calibrate` windows that share no document. The former depend on nothing of the latter.

    The same few are always set aside. Calibration takes those, and then whatever comes after the confirmation's.
    """
    supply = maker.supply(data)
    pool = supply.take(confirm + RESERVED, ENOUGH_FULL + RESERVED, only_unchosen=False)
    share = min(max(min(len(pool) // 5, RESERVED), len(pool) - confirm, 1), max(len(pool) - at_least, 0))
    aside, size = _spread(share, len(pool)), len(pool) - share
    order = sorted((i for i, window in enumerate(pool) if not maker.chose_plan(window)), key=aside.__contains__)
    if chosen := len(pool) - len(order):
        maker.passed_over["selection"] += chosen
    calibrating, least = (calibrate, calibrate_at_least) if calibration_data is None else (0, 0)
    for window in supply.take(max(size + calibrating - len(order), 0), ENOUGH_FULL):
        order.append(len(pool))
        pool.append(window)
    needs = f"a verdict needs {at_least}" + (f" and calibration {'one' if least == 1 else least} more" if least else "")
    maker.check_found(len(order), at_least + least, needs, data)

    kept = min(size, len(order) - least)
    if kept < min(size, len(order)):
        maker.remark(
            f"Calibration needs {least} documents, so only {kept} are left to confirm on, not the {size} of other runs "
            f"on this text. For plans that can be compared, give each run --documents {kept}, or more text."
        )
    elif size < confirm and len(order) > kept + calibrating:
        maker.remark(f"{share} documents are always set aside for calibration, so that all runs confirm on the same.")
    confirmation = Windows(pool[i] for i in sorted(order[:kept]))
    if calibration_data is None or not calibrate:
        return confirmation, Windows(pool[i] for i in order[kept : kept + calibrating])
    maker.give_back(pool[i] for i in order[kept:])  # the other source may hold them too
    needs = f"calibration needs {'one' if calibrate_at_least == 1 else calibrate_at_least} not among the confirmation's"
    return confirmation, maker.take(calibration_data, calibrate, calibrate_at_least, needs)
