"""PredicateGraph: the nodes, events and scopes that a caller gives beside the tokens, and their JSON form."""

import json
import operator
import os
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from .errors_strata import StrataError
from .saving_strata import written_whole

# Characters from the first up to but not including the second, as in a slice. Only a scope's may be open.
Span = tuple[int, int | None]


def read_position(value: Any, what: str) -> int | None:
    """A whole number from 0, also as a tensor, or as the float or the digits that a table makes of it."""
    if value is None:
        return None
    try:
        is_whole = value.isdecimal() if isinstance(value, str) else isinstance(value, float) and value.is_integer()
        position = int(value) if is_whole else operator.index(value)
    except TypeError:
        position = None
    if position is None or isinstance(value, bool):
        raise StrataError(f"{what} must be a whole number; got {value!r:.40}.")
    if position < 0:
        raise StrataError(f"{what} is {position}, which lies outside the text. Positions count from 0.")
    return position


def read_span(value: Any, owner: str, may_be_open: bool = False) -> Span | None:
    if value is None:
        return None
    pair = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(pair, list | tuple) and len(pair) == 2:
        start, end = (read_position(part, f"An end of the span of {owner}") for part in pair)
        if start is not None and (may_be_open if end is None else start < end):
            return start, end
    raise StrataError(f"The span of {owner} must be [start, end], with at least one character; got {value!r:.40}.")


class TokenOffsets:
    """Finds the tokens of character spans. `offsets` are a tokenizer's; special tokens have empty ones."""

    def __init__(self, offsets: Sequence[Sequence[int]], text: str) -> None:
        self._text = text
        self._index = [index for index, (start, end) in enumerate(offsets) if start < end]
        self._starts, self._ends = ([offsets[index][side] for index in self._index] for side in (0, 1))

    @classmethod
    def of(cls, text: str, tokenizer: Any, **options: Any) -> "TokenOffsets":
        if not isinstance(text, str):
            raise StrataError(f"A graph is anchored in one row's text; got a {type(text).__name__}.")
        try:
            encoded = tokenizer(text, **{"verbose": False} | options, return_offsets_mapping=True)
            offsets = encoded["offset_mapping"]
        except (KeyError, NotImplementedError) as error:
            raise StrataError(f"{type(tokenizer).__name__} gives no offsets. Anchor the nodes by token.") from error
        mask = encoded.get("attention_mask", [1] * len(offsets))
        if hasattr(offsets, "tolist"):
            offsets, mask = offsets.tolist()[0], mask.tolist()[0]
        return cls([pair for pair, real in zip(offsets, mask, strict=True) if real], text)

    def tokens(self, span: Span, owner: str) -> tuple[int, int]:
        """The first token that overlaps `span`, and the one after the last."""
        start, end = span[0], len(self._text) if span[1] is None else span[1]
        if start >= len(self._text) or end > len(self._text):
            raise StrataError(
                f"The span {list(span)} of {owner} lies outside the text of {len(self._text)} characters."
            )
        first, after = bisect_right(self._ends, start), bisect_left(self._starts, end)
        if first >= after or (span[1] is not None and self._text[self._ends[-1] : end].strip()):
            raise StrataError(f"The tokenizer drops or truncates the characters in the span {list(span)} of {owner}.")
        return self._index[first], self._index[after - 1] + 1


GRAPH_FORMAT = "strata-graph"
GRAPH_VERSION = 1
MAX_ITEMS = 65_536  # nodes, events and scopes, each
MAX_EDGES = 64  # of one event
MAX_BYTES = 256 << 20  # of the JSON form


def _read_id(value: Any, what: str) -> str:
    if type(value) is int or (isinstance(value, str) and value):
        return str(value)
    raise StrataError(f"{what} must be a name or a whole number; got {value!r:.40}.")


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


@dataclass(frozen=True)
class Node:
    """Anchored at a `token`, which counts the row's real tokens from 0, or at the last token of a character `span`."""

    id: str
    token: int | None = None
    span: Span | None = None

    def __post_init__(self) -> None:
        name = _read_id(self.id, "A node's id")
        if (self.token is None) == (self.span is None):
            raise StrataError(f'Node {name!r} needs exactly one of "token" and "span".')
        token = read_position(self.token, f"The token of node {name!r}")
        vars(self).update(id=name, token=token, span=read_span(self.span, f"node {name!r}"))


@dataclass(frozen=True)
class Event:
    """`roles` maps each role to the id of a node or an event.

    Args:
        node: What a program reads when it ends at this event, such as its verb. By default, nothing.
        untyped: Arguments with no role. A step that finds no edge of its role spreads evenly over them.
    """

    id: str
    roles: Mapping[str, str] = field(default_factory=dict)
    node: str | None = None
    untyped: Sequence[str] = ()

    def __post_init__(self) -> None:
        name = _read_id(self.id, "An event's id")
        pairs = self.roles.pairs if isinstance(self.roles, _JsonObject) else self.roles
        edges: Any = pairs.items() if isinstance(pairs, Mapping) else pairs
        edges = list(edges) if _is_list(edges) else [None]
        if not all(isinstance(edge, list | tuple) and len(edge) == 2 and isinstance(edge[0], str) for edge in edges):
            raise StrataError(f'The roles of event {name!r} must map roles to ids, as in {{"ARG0": "n1"}}.')
        if (role := _repeated(role for role, _ in edges)) is not None:
            raise StrataError(f"Event {name!r} has the role {role!r} twice. A role leads to one node or event.")
        if not _is_list(self.untyped):
            raise StrataError(f"The untyped arguments of event {name!r} must be a list of ids.")
        # A table of graphs gives every event every role, with None for those that it lacks.
        roles = {role: _read_id(to, f"{role} of event {name!r}") for role, to in edges if to is not None}
        untyped = tuple(_read_id(to, f"An untyped argument of event {name!r}") for to in self.untyped)
        if (count := len(roles) + len(untyped)) > MAX_EDGES:
            raise StrataError(f"Event {name!r} has {count} edges, above the limit of {MAX_EDGES}.")
        node = None if self.node is None else _read_id(self.node, f"The node of event {name!r}")
        vars(self).update(id=name, roles=roles, node=node, untyped=untyped)


@dataclass(frozen=True)
class Scope:
    """The tokens from `start` up to but not including `end`, or those of a character `span`, read from `event`.

    With no end it stays open until the next scope starts.
    """

    event: str
    start: int | None = None
    end: int | None = None
    span: Span | None = None

    def __post_init__(self) -> None:
        event = _read_id(self.event, "A scope's event")
        what = f"a scope of event {event!r}"
        if (self.start is None) == (self.span is None) or None not in (self.end, self.span):
            raise StrataError(f'A scope of event {event!r} needs either "start" and "end", or "span".')
        start, end = read_position(self.start, f"The start of {what}"), read_position(self.end, f"The end of {what}")
        if start is not None and end is not None and end <= start:
            raise StrataError(f"A scope of event {event!r} starts at {start} and ends at {end}, so it has no token.")
        vars(self).update(event=event, start=start, end=end, span=read_span(self.span, what, may_be_open=True))

    @property
    def first(self) -> int:
        """`start`, for a scope that is known to be placed by token."""
        return self.start or 0


class _JsonObject(dict):
    """Remembers repeated keys, of which `json` would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _check_keys(content: Any, known: Sequence[str], what: str) -> None:
    if not isinstance(content, Mapping):
        raise StrataError(f"{what} must be an object with the keys {', '.join(known)}; got {content!r:.40}.")
    if unknown := [key for key in content if key not in known]:
        raise StrataError(f"{what} has the unknown key {unknown[0]!r}. It may have {', '.join(known)}.")
    if isinstance(content, _JsonObject) and (key := _repeated(key for key, _ in content.pairs)):
        raise StrataError(f"{what} has the key {key!r} twice.")


def _read_item(kind: Any, item: Any, what: str) -> Any:
    if isinstance(item, kind):
        return item
    _check_keys(item, [part.name for part in fields(kind)], what)
    given = {key: value for key, value in item.items() if value is not None}
    if (required := fields(kind)[0].name) not in given:
        raise StrataError(f'{what} has no "{required}".')
    return kind(**given)


def _write_item(item: Node | Event | Scope) -> dict[str, Any]:
    values = {key: list(value) if isinstance(value, tuple) else value for key, value in vars(item).items()}
    is_open = isinstance(item, Scope) and item.span is None
    written = {key: value for key, value in values.items() if value not in (None, []) or (key == "end" and is_open)}
    return written | {"roles": dict(item.roles)} if isinstance(item, Event) else written


_PARTS = {"nodes": Node, "events": Event, "scopes": Scope}


@dataclass(frozen=True)
class PredicateGraph:
    """One row's graph. Items may also be given in their JSON form.

    An edge may name an id that the graph lacks, since a later turn's graph adds to the one in the cache. The model
    checks the two together.
    """

    nodes: Sequence[Node] = ()
    events: Sequence[Event] = ()
    scopes: Sequence[Scope] = ()

    def __post_init__(self) -> None:
        for part, kind in _PARTS.items():
            items = getattr(self, part)
            if not _is_list(items):
                raise StrataError(f"The graph's {part} must be a list; got {items!r:.40}.")
            items = list(items)
            if len(items) > MAX_ITEMS:
                raise StrataError(f"The graph has {len(items):,} {part}, above the limit of {MAX_ITEMS:,}.")
            vars(self)[part] = tuple(_read_item(kind, item, f"{part}[{i}]") for i, item in enumerate(items))
        if (name := _repeated([node.id for node in self.nodes] + [event.id for event in self.events])) is not None:
            raise StrataError(f"The id {name!r} stands twice. Every node and event needs its own.")
        placed = sorted((scope for scope in self.scopes if scope.span is None), key=lambda scope: scope.first)
        for before, after in pairwise(placed):
            if after.first < (before.end or before.first + 1):
                raise StrataError(
                    f"Token {after.start} lies in two scopes, of events {before.event!r} and {after.event!r}. "
                    "A token reads from one event."
                )

    @classmethod
    def of(cls, graph: Any) -> "PredicateGraph":
        """From the JSON form, as a dict or as text, or from a graph: remote code has its own copy of this class."""
        if isinstance(graph, str | bytes):
            if len(graph) > MAX_BYTES:
                raise StrataError(f"The graph's JSON is larger than the limit of {MAX_BYTES >> 20} MiB.")
            try:
                graph = json.loads(graph, object_pairs_hook=_JsonObject)
            except (ValueError, RecursionError) as error:
                hint = " `PredicateGraph.load` reads a file." if str(graph).endswith(".json") else ""
                raise StrataError(f"The graph is not valid JSON ({error}).{hint}") from error
        elif hasattr(graph, "scopes") and hasattr(graph, "to_dict"):
            graph = graph.to_dict()
        if isinstance(graph, Mapping):
            name, version = graph.get("format", GRAPH_FORMAT), graph.get("version", GRAPH_VERSION)
            if name != GRAPH_FORMAT:
                raise StrataError(f"This is no graph: its format is {name!r:.40}, not {GRAPH_FORMAT!r}.")
            if (read_position(version, "The graph's version") or 0) > GRAPH_VERSION:
                raise StrataError(
                    f"The graph has version {version}, but this code reads up to {GRAPH_VERSION}. "
                    "Upgrade strata-headquotient."
                )
        _check_keys(graph, [*_PARTS, "format", "version"], "A graph")
        return cls(**{part: graph[part] for part in _PARTS if graph.get(part) is not None})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "PredicateGraph":
        try:
            with Path(path).expanduser().open("rb") as file:
                return cls.of(file.read(MAX_BYTES + 1))
        except OSError as error:
            raise StrataError(f"{path} cannot be read: {error.strerror}.") from error
        except StrataError as error:
            raise StrataError(f"{path}: {error}") from error

    def to_dict(self) -> dict[str, Any]:
        parts = {part: [_write_item(item) for item in getattr(self, part)] for part in _PARTS}
        return {"format": GRAPH_FORMAT, "version": GRAPH_VERSION, **parts}

    def save(self, path: str | os.PathLike[str]) -> None:
        with written_whole(path) as partial:
            partial.write_text(json.dumps(self.to_dict(), indent=1) + "\n")

    def anchored(self, text: str, tokenizer: Any, **options: Any) -> "PredicateGraph":
        """This graph with its character spans turned into the tokens of `tokenizer(text, **options)`."""
        offsets = TokenOffsets.of(text, tokenizer, **options)

        def node(item: Node) -> Node:
            return item if item.span is None else Node(item.id, offsets.tokens(item.span, f"node {item.id!r}")[1] - 1)

        def scope(item: Scope) -> Scope:
            if item.span is None:
                return item
            start, end = offsets.tokens(item.span, f"a scope of event {item.event!r}")
            return Scope(item.event, start, None if item.span[1] is None else end)

        return PredicateGraph([node(item) for item in self.nodes], self.events, [scope(item) for item in self.scopes])

    def only(self, roles: Collection[str]) -> "PredicateGraph":
        """This graph without the edges of any other role."""
        kept = [replace(e, roles={role: to for role, to in e.roles.items() if role in roles}) for e in self.events]
        return replace(self, events=kept)

    def check(self, roles: Collection[str] | None = None) -> None:
        """Refuse a graph that is not whole and placed by token, or that has a role outside `roles`."""
        if any(node.span for node in self.nodes) or any(scope.span for scope in self.scopes):
            raise StrataError(
                "The graph has character spans, and the model sees only tokens. Pass "
                "`model.anchor_graph(graph, text, tokenizer)`."
            )
        for event in self.events:
            if roles is not None and (unknown := [role for role in event.roles if role not in roles]):
                raise StrataError(
                    f"Event {event.id!r} has the unknown role {unknown[0]!r}. This model's programs know "
                    f"{', '.join(roles)}; leave out other edges, as `graph.only(model.config.graph_roles)` does."
                )
            for role, to in [*event.roles.items(), *(("an untyped edge", to) for to in event.untyped)]:
                if to not in self.anchors and to not in self.events_by_id:
                    raise StrataError(f"Event {event.id!r} has a dangling edge: {role} leads to the unknown id {to!r}.")
            if event.node is not None and event.node not in self.anchors:
                raise StrataError(f"Event {event.id!r} has a dangling edge: its node {event.node!r} is no node's id.")
        for scope in self.scopes:
            if scope.event not in self.events_by_id:
                raise StrataError(f"The scope at token {scope.start} is dangling: {scope.event!r} is no event's id.")

    @cached_property
    def anchors(self) -> dict[str, int]:
        """Each node's token, by id."""
        return {node.id: node.token for node in self.nodes if node.token is not None}

    @cached_property
    def events_by_id(self) -> dict[str, Event]:
        return {event.id: event for event in self.events}

    def follow(self, event: str, program: Sequence[str]) -> dict[str, float]:
        """The nodes that `program` reaches from `event`, with their shares. It ends with its roles, cycles or not."""
        reached = {event: 1.0}
        for role in program:
            sources, reached = reached, defaultdict(float)
            for name, share in sources.items():
                if source := self.events_by_id.get(name):
                    targets = [source.roles[role]] if role in source.roles else source.untyped
                    for target in targets:
                        reached[target] += share / len(targets)
        nodes: dict[str, float] = defaultdict(float)
        for name, share in reached.items():
            if node := self.events_by_id[name].node if name in self.events_by_id else name:
                nodes[node] += share
        return dict(nodes)

    def extended(self, other: "PredicateGraph") -> "PredicateGraph":
        """Both graphs in one. `other` replaces items of the same id, and its scopes end or replace those they meet."""
        nodes = {node.id: node for node in (*self.nodes, *other.nodes)}
        events = self.events_by_id | other.events_by_id
        new = sorted(other.scopes, key=lambda scope: scope.first)
        starts, kept = [scope.first for scope in new], []
        for scope in self.scopes:
            later = bisect_left(starts, scope.first + 1)
            if later and ((end := new[later - 1].end) is None or end > scope.first):
                continue
            is_cut = later < len(new) and (scope.end is None or scope.end > starts[later])
            kept.append(replace(scope, end=starts[later]) if is_cut else scope)
        return PredicateGraph(list(nodes.values()), list(events.values()), kept + new)
