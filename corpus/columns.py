"""Which columns of a table hold its documents, and which other text is left unused."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from strata.corpus import readers
from strata.corpus.chats import chat_columns, holds_turns
from strata.corpus.readers import Note, Records, is_conversation, matching, normal
from strata.errors_strata import StrataError

_SAMPLE_RECORDS, _SAMPLE_SIZE = 100, 500_000  # what the text's column is judged on: whichever is reached first
_SPELLED_IDS = re.compile(r"\s*+((tensor\()?\[[-\d\s,.]*+\]\)?|\d++([\s,;]++\d++){3,}+)\s*+")  # as CSV holds a list
_IDENTIFIER = re.compile(r"(?=\D*\d)[\w.:/#+-]{1,100}|https?://\S+", re.ASCII)  # also a count or a date
_LABEL_WORDS, _LABEL_SIZE = 3, 24  # the most words and characters that a label has on average
_SHORT_TEXT = 64  # characters on average
_LONGER, _FAR_LONGER = 3, 10  # how many times longer the text is than a short rival, and than any other


def take_sample(records: Records) -> list[tuple[str, Any]]:
    sample, size = [], 0
    for origin, record in records:
        sample.append((origin, record))
        values = record.values() if isinstance(record, Mapping) else [record]
        size += sum(len(value) for value in values if isinstance(value, str | list | np.ndarray))
        if len(sample) == _SAMPLE_RECORDS or (size >= _SAMPLE_SIZE and len(sample) > 1):
            break
    return sample


def _strings(value: Any) -> Iterator[str]:
    """Those with words in a value, however deep: in a list of passages, of turns or of answers."""
    if isinstance(value, str):
        if any(map(str.isalpha, value)) and not _IDENTIFIER.fullmatch(value.strip()):
            yield value
    elif isinstance(value, Mapping):
        yield from _strings(list(value.values()))
    elif (isinstance(value, list) or getattr(value, "ndim", 0) == 1) and not _holds_numbers(value):
        for item in value:
            yield from _strings(item)


def _holds_numbers(values: Any) -> bool:
    return len(values) > 0 and isinstance(values[0], int | float | np.number)


def _prose(value: Any) -> int:
    """How many characters of words a value holds."""
    return sum(map(len, _strings(value)))


def _mean_size(values: list[Any]) -> float:
    return sum(map(_prose, values)) / max(len(values), 1)


def _are_labels(values: list[Any]) -> bool:
    """Whether a column holds no more than names, classes or tags."""
    strings = list(_strings(values))
    words, characters = sum(len(string.split()) for string in strings), sum(map(len, strings))
    return words <= _LABEL_WORDS * len(strings) and characters <= _LABEL_SIZE * len(strings)


def _is_metadata(name: str, values: list[Any]) -> bool:
    """Under a name like "source", there may be the text itself."""
    return normal(name) in readers.METADATA and _mean_size(values) < readers.LONG_TEXT


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _is_label(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value.strip())))


def filled_columns(sample: list[tuple[str, Any]]) -> dict[str, list[Any]]:
    """The values that are not blank."""
    columns: dict[str, list[Any]] = {}
    for _, record in sample:
        for name, value in record.items() if isinstance(record, Mapping) else ():
            columns.setdefault(name, []).extend([] if is_blank(value) else [value])
    return columns


def _unlabelled(columns: dict[str, list[Any]]) -> list[str]:
    """Under a name like "tokens" or "article", there may be a count, an identifier or a heading."""
    labels = {name for name, values in columns.items() if 2 * sum(map(_is_label, values)) >= len(values)}
    if any(_mean_size(values) >= readers.LONG_TEXT for values in columns.values()):
        words = {name: values for name, values in columns.items() if _mean_size(values)}
        labels |= {name for name, values in words.items() if isinstance(values[0], str) and _are_labels(values)}
    return [name for name in columns if normal(name) == "text" or name not in labels]


def _instruction_columns(columns: dict[str, list[Any]]) -> list[str]:
    """The prompt's and the completion's, as Alpaca and Dolly name them."""
    pair = matching(columns, "instruction") + matching(columns, None, [["output"], readers.COMPLETION_NAMES])
    return pair if len(pair) == 2 and normal(pair[0]) == "instruction" else []


def find_chats(columns: dict[str, list[Any]], asked: str | None, note: Note) -> list[str]:
    """The columns that hold conversations. A column that is named as text comes first."""
    found = chat_columns(columns, asked) or ([] if asked else _instruction_columns(columns))
    if asked is None and (texts := matching(_unlabelled(columns), None, readers.TEXT_NAMES)):
        if len(found) == 1 and found != texts:
            note(f"The column {texts[0]!r} is scored as text. --text-column {found[0]} takes the conversations.")
        elif matching(columns, "role"):
            note("Each record looks like one turn, and is scored as text. A chat needs its turns in one `messages`.")
        return chat_columns(columns, texts[0]) if len(texts) == 1 else []
    if asked is None and len(found) == 1 and normal(found[0]) not in readers.CHAT_NAMES:
        note(f"The column {found[0]!r} is taken, as the only one with conversations. --text-column names another.")
    return found


def _find_text(columns: dict[str, list[Any]]) -> list[str]:
    """The columns with a known name, or else the one that is clearly the longest, or else all that hold words."""
    names = _unlabelled(columns)
    if found := matching(names, None, readers.TEXT_NAMES):
        return found
    sizes = {name: sum(map(_prose, columns[name])) for name in names if not _is_metadata(name, columns[name])}
    strings = [name for name, size in sizes.items() if size and isinstance(columns[name][0], str)]
    most = max((sizes[name] for name in strings), default=0)  # a list of tags is no rival to a text
    lists = [name for name in sizes if isinstance(columns[name][0], list)]
    found = [
        name
        for name in sizes
        if name in strings or (name in lists and sizes[name] > most) or is_conversation(columns[name][0])
    ]
    longest = max(strings, key=sizes.__getitem__, default="")

    def is_no_rival(name: str) -> bool:
        if is_conversation(columns[name][0]):
            return False
        is_question = normal(longest) == "context" and normal(name) in readers.QUESTION_NAMES
        is_label = _are_labels(columns[name]) and not _are_labels(columns[longest])
        if is_question or is_label:
            return most > sizes[name]
        return most > sizes[name] * (_LONGER if _mean_size(columns[name]) <= _SHORT_TEXT else _FAR_LONGER)

    return [longest] if strings and all(is_no_rival(name) for name in found if name != longest) else found


def only_column(found: list[str], names: Iterable[str], origin: str, asked: str | None, role: str) -> str:
    if len(found) == 1:
        return found[0]
    if found:
        cause = f"has several columns that could hold the {role}, {found}"
    else:
        cause = f"has no column {f'for the {role}' if asked is None else repr(asked)}, only {list(names)}"
    raise StrataError(f"{origin} {cause}. Name one with --{role}-column.")


def choose_column(sample: list[tuple[str, Any]], asked: str | None, note: Note) -> tuple[str | None, bool]:
    """The text's column, and whether its strings spell out token ids."""
    if not (rows := [(origin, record) for origin, record in sample if isinstance(record, Mapping)]):
        return asked, False
    columns = filled_columns(sample)
    found = _find_text(columns) if asked is None else matching(columns, asked)
    name = only_column(found, columns, rows[0][0], asked, "text")
    if asked is None and not matching([name], None, readers.TEXT_NAMES):
        note(f"The column {name!r} is taken for the text, as the one with the most words. --text-column names another.")
    values = columns[name]
    is_spelled = bool(values) and all(isinstance(value, str) and _SPELLED_IDS.fullmatch(value) for value in values)
    if normal(name) != "text":
        return name, is_spelled or (normal(name) in readers.ID_NAMES and not any(map(_prose, values)))
    if is_spelled and asked is None:
        raise StrataError(
            f"{rows[0][0]}: the text is all numbers. If they are token ids, save them in a column `input_ids` or as "
            ".npy. To score them as text, give --text-column text."
        )
    return name, False


def context_columns(record: Mapping[str, Any], chats: Sequence[str]) -> list[str]:
    """The columns of a record whose text belongs to the user's first turn."""
    names = ["context", "input"] if len(chats) == 2 else ["context"]
    return [
        name for name in matching(record, None, [names]) if name not in chats and passages(record[name]) is not None
    ]


def passages(value: Any) -> str | None:
    """A cell's text, or its list of texts joined. None if it holds something else."""
    items = list(value) if isinstance(value, list | np.ndarray) else [value]
    if not all(isinstance(item, str | int | None) for item in items) or holds_turns(value):
        return None
    return "\n\n".join(str(item) for item in items if not is_blank(item))


def flattened(record: Any) -> Any:
    """An article of SQuAD as one `context`, beside its questions. Any other record as it is."""
    paragraphs = record.get("paragraphs") if isinstance(record, Mapping) else None
    if not isinstance(paragraphs, list | np.ndarray) or "context" in record or not len(paragraphs):
        return record
    if not all(
        isinstance(paragraph, Mapping) and isinstance(paragraph.get("context"), str) for paragraph in paragraphs
    ):
        return record
    columns = {key: [paragraph.get(key) for paragraph in paragraphs] for key in paragraphs[0]}
    rest = {key: value for key, value in record.items() if key != "paragraphs"}
    return rest | columns | {"context": "\n\n".join(columns["context"])}


def note_unused(columns: dict[str, list[Any]], used: Collection[str], note: Note) -> None:
    """Names the columns of text that are not `used`. Titles, labels and the like are no text."""

    def is_text(name: str, values: list[Any]) -> bool:
        if normal(name) in (*readers.QUESTION_NAMES, *readers.PROMPT_NAMES, *readers.COMPLETION_NAMES):
            return bool(values)
        return not _is_metadata(name, values) and not _are_labels(values)

    taken = set(map(normal, used))
    if unused := [name for name, values in columns.items() if normal(name) not in taken and is_text(name, values)]:
        note(f"Columns of text that are not used: {', '.join(map(repr, unused))}. --text-column takes one instead.")
