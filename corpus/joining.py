"""Joining short chats into one long conversation, and short texts into one long text, so that they reach a context."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from strata.corpus.chats import Conversation, Message
from strata.corpus.documents import Document

_MOST_WAITING = 1000  # groups. Chats with different tools cannot be joined, so each set of tools has its own.
_INSTRUCTING = ("system", "developer")


def text_sha256(content: str | Conversation) -> str:
    return hashlib.sha256((content if isinstance(content, str) else content.canonical).encode()).hexdigest()


def _instructions(chat: Conversation) -> list[Message]:
    return list(takewhile(lambda message: message["role"] in _INSTRUCTING, chat.messages))


def _turns(chat: Conversation) -> list[Message]:
    """After its system prompt, and up to its last reply."""
    last = max((place for place, message in enumerate(chat.messages) if message["role"] == "assistant"), default=-1)
    return chat.messages[len(_instructions(chat)) : last + 1]


def _joined_chat(chats: Sequence[Conversation]) -> Conversation:
    """Many templates take one system prompt, so any other goes before its chat's first words."""
    first = _instructions(chats[0])
    messages = list(first)
    for chat in chats:
        opening, *rest = _turns(chat)
        if (instructions := _instructions(chat)) != first:
            opening = opening | {"content": "\n\n".join(turn["content"] for turn in (*instructions, opening))}
        messages += [opening, *rest]
    return replace(chats[0], messages=messages)


def _kind(document: Document) -> str | None:
    """Documents of one kind can be joined. None for token ids, and for a chat with assistant's turns in its prompt."""
    content = document.content
    if isinstance(content, str):
        return json.dumps([document.language]) if content.strip() else None
    if not isinstance(content, Conversation) or [turn["role"] for turn in _turns(content)[:1]] != ["user"]:
        return None
    if any(message["role"] == "assistant" for message in content.messages[: content.first_scored]):
        return None
    return json.dumps([document.language, content.tools, content.template_kwargs], sort_keys=True, default=str)


@dataclass
class _Group:
    needed: int  # tokens of its members, at which it is worth counting those of the whole
    members: list[Document] = field(default_factory=list)
    hashes: list[str] = field(default_factory=list)

    @property
    def document(self) -> Document:
        first, contents = self.members[0], [member.content for member in self.members]
        if len(contents) == 1:
            return first
        content = "\n\n".join(contents) if isinstance(first.content, str) else _joined_chat(contents)  # type: ignore[arg-type]
        origin = f"{first.origin} and {len(contents) - 1} more"
        return Document(origin, content, first.language, part_hashes=tuple(self.hashes))


def joined(documents: Iterable[Document], count: Callable[[Document], int], context: int) -> Iterator[Document]:
    """Each short document is in one of the results, however often it occurs. `count` gives tokens, up to `context`."""
    groups, seen = dict[str, _Group](), set[str]()
    for document in documents:
        kind = _kind(document)
        if kind is None or (tokens := count(document)) >= context:
            yield document
            continue
        digest = text_sha256(document.content)  # type: ignore[arg-type]
        if digest in seen:
            continue
        seen.add(digest)
        group = groups.setdefault(kind, _Group(context))
        group.members.append(document)
        group.hashes.append(digest)
        group.needed -= tokens
        if group.needed <= 0:  # the whole is shorter than its parts, by their repeated openings
            group.needed = context - count(group.document)
        if group.needed <= 0:
            yield groups.pop(kind).document
        elif len(groups) > _MOST_WAITING:
            yield groups.pop(next(iter(groups))).document
    yield from (group.document for group in groups.values())
