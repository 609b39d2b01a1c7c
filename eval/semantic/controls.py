"""The five controls. Each is another graph for the same tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from strata.eval.semantic.packing import Pack
from strata.graph_strata import Event, PredicateGraph

CONTROLS = ("typed", "untyped", "wrong_role", "wrong_event", "graph_off")


def untyped(graph: PredicateGraph) -> PredicateGraph:
    """Every event keeps its arguments, and loses their roles."""
    return replace(graph, events=[replace(e, roles={}, untyped=[*e.roles.values(), *e.untyped]) for e in graph.events])


def wrong_role(graph: PredicateGraph, roles: Sequence[str], rng: np.random.Generator) -> PredicateGraph:
    """Each event's fillers trade roles, and none keeps its own. A lone filler takes another of `roles`.

    An edge to an event with no node stays, so that a two-step program still reads a filler, and the wrong one.
    """

    def permuted(event: Event) -> Event:
        filled = [role for role in event.roles if graph.follow(event.id, [role])]
        links = {role: to for role, to in event.roles.items() if role not in filled}
        if len(filled) == 1:
            labels = rng.permutation([role for role in roles if role not in event.roles]).tolist()
        else:
            filled = rng.permutation(filled).tolist()
            labels = filled[1:] + filled[:1]
        return replace(event, roles=links | {new: event.roles[old] for old, new in zip(filled, labels, strict=False)})

    return replace(graph, events=[permuted(event) for event in graph.events])


def wrong_event(pack: Pack, rng: np.random.Generator) -> PredicateGraph:
    """Each scope moves to another event: if there is one, to one where the asked program reads another word."""
    graph, scopes = pack.graph, []
    for scope, case in zip(graph.scopes, pack.cases, strict=True):
        others = [graph.events[index].id for index in rng.permutation(len(graph.events))]
        others.remove(scope.event)
        rivals = (
            event
            for event in others
            if any(pack.tokens[graph.anchors[node]] != case.answer for node in graph.follow(event, case.program))
        )
        scopes.append(replace(scope, event=next(rivals, others[0])))
    return replace(graph, scopes=scopes)


def control_graphs(pack: Pack, roles: Sequence[str], rng: np.random.Generator) -> dict[str, PredicateGraph | None]:
    graphs = pack.graph, untyped(pack.graph), wrong_role(pack.graph, roles, rng), wrong_event(pack, rng), None
    return dict(zip(CONTROLS, graphs, strict=True))
