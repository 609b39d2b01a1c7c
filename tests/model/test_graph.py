"""PredicateGraph: its JSON form, its checks, its programs and its character spans."""

import json
import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from strata import Event, Node, PredicateGraph, Scope, StrataError
from strata.graph_strata import MAX_EDGES, MAX_ITEMS

from helpers.graphs import random_graph, simple_graph
from helpers.sources import tiny_tokenizer


def test_the_typed_form_and_the_json_form_are_one_graph():
    nodes = [Node("n1", "3"), Node("n2", token=np.int64(5)), Node("n3", 8.0)]
    graph = PredicateGraph(nodes, [Event("e1", {"ARG0": "n1", "ARG1": "n2"})], [Scope("e1", 20)])
    assert graph == PredicateGraph.of(simple_graph()) == PredicateGraph.of(json.dumps(simple_graph()))
    assert graph.to_dict() == {"format": "strata-graph", "version": 1, **simple_graph()}


@given(seed=st.integers(0, 10**6))
def test_a_graph_survives_json_and_pickle(seed):
    graph = PredicateGraph.of(random_graph(30, seed))
    assert PredicateGraph.of(json.dumps(graph.to_dict())) == graph == pickle.loads(pickle.dumps(graph))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_loads_in_any_unicode_encoding(tmp_path, encoding):
    graph = PredicateGraph([Node("Қазақ", span=(0, 5))], [Event("e", {"рөл": "Қазақ"})], [Scope("e", span=(6, None))])
    graph.save(path := tmp_path / "graph.json")
    path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False), encoding=encoding, newline="\r\n")
    assert PredicateGraph.load(path) == graph
    assert [file.name for file in tmp_path.iterdir()] == ["graph.json"]


def test_a_file_error_names_the_file(tmp_path):
    (tmp_path / "cut.json").write_text('{"nodes": [')
    with pytest.raises(StrataError, match=r"cut\.json: The graph is not valid JSON .*line 1"):
        PredicateGraph.load(tmp_path / "cut.json")
    with pytest.raises(StrataError, match=r"absent\.json cannot be read"):
        PredicateGraph.load(tmp_path / "absent.json")
    with pytest.raises(StrataError, match="cannot be written"):
        PredicateGraph().save(tmp_path / "absent" / "graph.json")


def test_the_gaps_that_a_table_fills_with_none_are_no_edges():
    graph = simple_graph(ARG0="n1", ARG1="n2", ARG2=None)
    graph["nodes"][0]["span"] = None
    assert PredicateGraph.of(graph) == PredicateGraph.of(simple_graph())


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ('{"events": [{"id": "e", "roles": {"ARG0": "a", "ARG0": "b"}}]}', "Event 'e' has the role 'ARG0' twice"),
        ({"events": [{"id": "e", "roles": [["ARG0", "a"], ["ARG0", "b"]]}]}, "has the role 'ARG0' twice"),
        ('{"nodes": [], "nodes": []}', "has the key 'nodes' twice"),
        ({"nodes": [{"id": "a", "token": 1}], "events": [{"id": "a"}]}, "The id 'a' stands twice"),
        ({"nodes": [{"id": "a", "token": -1}]}, "is -1, which lies outside the text"),
        ({"nodes": [{"id": "a", "token": 1.5}]}, "must be a whole number; got 1.5"),
        ({"nodes": [{"id": "a", "token": True}]}, "must be a whole number; got True"),
        ({"nodes": [{"id": "a"}]}, 'exactly one of "token" and "span"'),
        ({"nodes": [{"token": 1}]}, 'nodes[0] has no "id"'),
        ({"nodes": [{"id": "a", "span": [4, 4]}]}, "at least one character"),
        ({"nodes": [{"id": "a", "span": [4, None]}]}, "at least one character"),
        ({"nodes": {"a": 1}}, "nodes must be a list"),
        ({"events": [{"id": "e", "role": {}}]}, "events[0] has the unknown key 'role'"),
        ({"events": [{"id": "e", "roles": ["ARG0"]}]}, "must map roles to ids"),
        ({"events": [{"id": "e", "roles": {"ARG0": ["a", "b"]}}]}, "ARG0 of event 'e' must be a name"),
        ({"events": [{"id": "e", "untyped": "ab"}]}, "must be a list of ids"),
        ({"events": [{"id": "e", "untyped": list(range(MAX_EDGES + 1))}]}, "65 edges, above the limit of 64"),
        ({"nodes": [{}] * (MAX_ITEMS + 1)}, "65,537 nodes, above the limit of 65,536"),
        ({"scopes": [{"event": "e", "start": 5, "end": 5}]}, "so it has no token"),
        ({"scopes": [{"event": "e", "end": 5}]}, 'needs either "start" and "end", or "span"'),
        ({"scopes": [{"event": "e", "start": 2, "end": 6}, {"event": "f", "start": 5}]}, "Token 5 lies in two scopes"),
        ({"scopes": [{"event": "e", "start": 2}, {"event": "f", "start": 2}]}, "Token 2 lies in two scopes"),
        ({"version": 2, "frames": []}, "Upgrade strata-headquotient"),
        ({"format": "strata-plan"}, "This is no graph"),
        ("graph.json", "`PredicateGraph.load` reads a file"),
        (7, "A graph must be an object"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_malformed_graph_is_refused_by_cause(graph, message):
    with pytest.raises(StrataError, match=re.escape(message)):
        PredicateGraph.of(graph)


def test_a_program_follows_its_roles_and_a_cycle_ends():
    events = [Event("say", {"A": "n1", "B": "sell"}), Event("sell", {"A": "n2", "B": "say"}, node="verb")]
    graph = PredicateGraph([Node("n1", 0), Node("n2", 1), Node("verb", 2)], [*events, Event("loop", {"B": "loop"})])
    graph.check()
    assert [graph.follow("say", path) for path in ("A", "BA", "B")] == [{"n1": 1}, {"n2": 1}, {"verb": 1}]
    assert [graph.follow("say", path) for path in ("C", "AA", "BB")] == [{}, {}, {}]
    assert graph.follow("loop", "BB") == {}


def test_a_read_spreads_evenly_over_untyped_arguments():
    graph = PredicateGraph([Node(name, 0) for name in "abc"], [Event("e", {"A": "a"}, untyped=["b", "c"])])
    assert (graph.follow("e", "A"), graph.follow("e", "B")) == ({"a": 1}, {"b": 0.5, "c": 0.5})


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ([], [(2, 5), (10, None)]),
        ([(20, None)], [(2, 5), (10, 20), (20, None)]),
        ([(10, 14)], [(2, 5), (10, 14)]),
        ([(6, 8)], [(2, 5), (6, 8), (10, None)]),
        ([(3, None)], [(2, 3), (3, None)]),
        ([(2, 5), (10, None)], [(2, 5), (10, None)]),
    ],
)
def test_later_scopes_end_or_replace_those_they_meet(new, expected):
    held, later = (
        PredicateGraph(scopes=[Scope("e", *pair) for pair in pairs]) for pairs in ([(2, 5), (10, None)], new)
    )
    assert sorted((scope.start, scope.end) for scope in held.extended(later).scopes) == expected


def test_a_span_anchors_at_its_last_token_and_a_scope_covers_all_of_its_own():
    tokenizer, text = tiny_tokenizer(), "kazu Қазақ mitor elan"
    graph = PredicateGraph([Node("n", span=(5, 10)), Node("t", 1)], [], [Scope("e", span=(11, 16))])
    anchored, ids = graph.anchored(text, tokenizer), tokenizer(text)["input_ids"]
    assert (tokenizer.decode(ids[: anchored.anchors["n"] + 1]), anchored.anchors["t"]) == ("kazu Қазақ", 1)
    assert tokenizer.decode(ids[anchored.scopes[0].start : anchored.scopes[0].end]) == " mitor"
    tokenizer.pad_token, padding = "<eos>", {"padding": "max_length", "max_length": 40, "padding_side": "left"}
    assert graph.anchored(text, tokenizer, **padding, return_tensors="pt") == anchored
    with pytest.raises(StrataError, match=r"\[11, 16\] of a scope of event 'e' lies outside the text of 12 characters"):
        graph.anchored(text[:12], tokenizer)
    with pytest.raises(StrataError, match="drops or truncates"):
        graph.anchored(text, tokenizer, truncation=True, max_length=2)
    with pytest.raises(StrataError, match="drops or truncates"):  # the span's last token is gone, and its first is not
        graph.anchored(text, tokenizer, truncation=True, max_length=anchored.scopes[0].end - 1)
