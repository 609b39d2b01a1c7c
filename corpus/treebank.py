"""Predicate graphs from CoNLL-U: from its PropBank columns, or else from its dependency relations."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from strata.corpus.readers import COMPRESSED, read_text
from strata.errors_strata import StrataError
from strata.graph_strata import Event, Node, PredicateGraph

# The dependents of a clause's head, without their subtypes. All others modify a noun, or join and mark clauses.
_SUBJECTS = {"nsubj", "csubj", "cop"}
RELATIONS = _SUBJECTS | {"obj", "iobj", "obl", "ccomp", "xcomp", "advcl", "advmod", "aux", "expl", "vocative"}
_STANDARD = 10  # columns
_NO_ROLE = ("_", "", "V", "C-V")
MAX_TREEBANK_SIZE = 250_000_000  # in characters, or about four million words


@dataclass(frozen=True)
class Sentence:
    """`graph` is anchored by character span in `text`. An event's node is its predicate's word."""

    text: str
    graph: PredicateGraph
    origin: str
    repeated: int  # edges that were left out, since their event had that role already

    @property
    def digest(self) -> str:
        """Short, since a report lists thousands."""
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]


class _Line(NamedTuple):
    origin: str
    id: Any  # a word's number, or a tuple for a multiword token or an empty node
    form: str
    upos: str
    head: int | None
    deprel: str
    misc: str
    is_predicate: bool  # it has a PropBank roleset
    roles: list[str]  # one for each predicate of its sentence


class _Block(NamedTuple):
    text: str | None
    lines: list[_Line]


def is_treebank(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and COMPRESSED.sub("", str(source).lower()).endswith(".conllu")


def _parse_line(line: str, origin: str, is_flagged: bool) -> _Line:
    from conllu.exceptions import ParseException
    from conllu.parser import DEFAULT_FIELDS, parse_id_value, parse_int_value

    # Editors turn tabs into spaces. Only where a line has no tab do spaces divide it, as a word may hold one.
    cells = [cell.strip() for cell in line.split("\t")] if "\t" in line else line.split()
    while len(cells) > _STANDARD and not cells[-1]:
        cells.pop()
    if len(cells) < _STANDARD:
        raise StrataError(f"{origin} has {len(cells)} columns, where CoNLL-U has {_STANDARD}, divided by tabs.")
    if is_flagged:  # these files have no DEPS and no MISC, and write A0 and AM-TMP for ARG0 and ARGM-TMP
        cells = [*cells[:8], "_", "_", cells[9], *(re.sub(r"\bA(?=\d|M-|A$)", "ARG", role) for role in cells[10:])]
    named, (roleset, *roles) = dict(zip(DEFAULT_FIELDS, cells, strict=False)), cells[_STANDARD:] or ["_"]
    try:
        number, head = parse_id_value(named["id"]), parse_int_value(named["head"])
    except ParseException as error:
        raise StrataError(f"{origin} is not CoNLL-U: {error}") from error
    if number is None or not named["form"]:
        raise StrataError(f"{origin} has no id or no word.")
    form, upos, deprel, misc = (named[field] for field in ("form", "upos", "deprel", "misc"))
    return _Line(origin, number, form, upos, head, deprel, misc, roleset not in ("_", ""), roles)


def _blocks(path: Path) -> Iterator[_Block]:
    from conllu.parser import parse_comment_line

    content, text, lines = read_text(path, MAX_TREEBANK_SIZE, "a treebank") + "\n", None, list[_Line]()
    # Universal Propositions has a second layout, as for German, which flags a predicate with Y in column 9.
    is_flagged = bool(re.search(r"^ *\d+(?:(?:\t[^\t\n]*){7}\t|(?: +\S+){7} +)Y\s", content, re.MULTILINE))
    for number, match in enumerate(re.finditer("^.*", content, re.MULTILINE), 1):
        line = match[0].lstrip("\ufeff ")  # files that were joined keep their byte order marks
        if line.startswith("#") or not line.strip():
            if lines:
                yield _Block(text, lines)
                text, lines = None, []
            if line.strip():
                text = dict(parse_comment_line(line)).get("text", text)
        else:
            lines.append(_parse_line(line, f"{path}, line {number}", is_flagged))


def _place(block: _Block, words: list[_Line]) -> tuple[str, list[tuple[int, int]]]:
    """The sentence's text, and each word's span. Without a `# text` that holds the words, they are joined."""
    joined = {line.id[0]: line for line in block.lines if isinstance(line.id, tuple) and line.id[1] == "-"}
    surface: list[tuple[_Line, list[_Line]]] = []
    index = 0
    while index < len(words):
        token = joined.get(index + 1, words[index])
        parts = words[index : token.id[2] if isinstance(token.id, tuple) else index + 1]
        surface.append((token, parts))
        index += len(parts)
    text = block.text or ""
    if "".join(text.split()) != "".join("".join(token.form.split()) for token, _ in surface):
        text = "".join(token.form + ("" if "SpaceAfter=No" in token.misc else " ") for token, _ in surface).rstrip()
    visible, spans, done = [match.start() for match in re.finditer(r"\S", text)], [], 0
    for token, parts in surface:
        length = len("".join(token.form.split()))
        start, end = visible[done], visible[done + length - 1] + 1
        done += length
        is_spelled_out = "".join(part.form for part in parts) == text[start:end]  # unlike "du" for "de le"
        for part in parts:
            spans.append((start, start + len(part.form)) if is_spelled_out else (start, end))
            start += len(part.form) * is_spelled_out
    return text, spans


def _propbank_edges(words: list[_Line]) -> dict[int, list[tuple[str, int]]]:
    """Column 11 names a predicate's roleset, and one column for each predicate follows."""
    predicates = [word.id for word in words if word.is_predicate]
    edges: dict[int, list[tuple[str, int]]] = {predicate: [] for predicate in predicates}
    for word in words:
        roles = word.roles
        if len(roles) < len(predicates) or any(role not in _NO_ROLE for role in roles[len(predicates) :]):
            raise StrataError(
                f"{word.origin} has {len(roles)} role columns, but its sentence has {len(predicates)} predicates."
            )
        for predicate, role in zip(predicates, roles, strict=False):
            if role not in _NO_ROLE:
                edges[predicate].append((role, word.id))
    return edges


def _dependency_edges(words: list[_Line]) -> dict[int, list[tuple[str, int]]]:
    """An event is a verb, or any other word with a subject or a copula."""
    edges: dict[int, list[tuple[str, int]]] = {word.id: [] for word in words}
    for word in words:
        if word.head and word.head not in edges:
            raise StrataError(f"{word.origin} has the head {word.head}, but its sentence has {len(words)} words.")
        if word.head and (relation := word.deprel.partition(":")[0]) in RELATIONS:
            edges[word.head].append((relation, word.id))
    return {
        word.id: edges[word.id]
        for word in words
        if word.upos == "VERB" or any(relation in _SUBJECTS for relation, _ in edges[word.id])
    }


def _sentence(block: _Block, number: int, has_roles: bool) -> Sentence:
    words = [line for line in block.lines if isinstance(line.id, int)]
    for expected, word in enumerate(words, 1):
        if word.id != expected:
            raise StrataError(f"{word.origin} has the id {word.id}, where {expected} is due. Check the blank lines.")
    text, spans = _place(block, words)
    edges = _propbank_edges(words) if has_roles else _dependency_edges(words)
    events, used = [], set(edges)
    for predicate, arguments in edges.items():
        first: dict[str, int] = {}
        for role, word_id in arguments:
            first.setdefault(role, word_id)
        used.update(first.values())
        roles = {role: f"s{number}.{'e' if to in edges else 'w'}{to}" for role, to in first.items()}
        events.append(Event(f"s{number}.e{predicate}", roles, node=f"s{number}.w{predicate}"))
    nodes = [Node(f"s{number}.w{word_id}", span=spans[word_id - 1]) for word_id in sorted(used)]
    repeated = sum(map(len, edges.values())) - sum(len(event.roles) for event in events)
    return Sentence(text, PredicateGraph(nodes, events), block.lines[0].origin, repeated)


def read_conllu(path: str | os.PathLike[str]) -> list[Sentence]:
    """Every sentence of a CoNLL-U file, also compressed, with its graph. No two sentences share an id.

    If any word has a PropBank roleset, the roles are PropBank's throughout. An event that has a role twice
    keeps the first.
    """
    blocks = list(_blocks(Path(path).expanduser()))
    if not blocks:
        raise StrataError(f"{path} holds no sentence.")
    has_roles = any(line.is_predicate for block in blocks for line in block.lines)
    return [_sentence(block, number, has_roles) for number, block in enumerate(blocks, 1)]


def count_roles(sentences: list[Sentence]) -> Counter[str]:
    return Counter(role for sentence in sentences for event in sentence.graph.events for role in event.roles)
