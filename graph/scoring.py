"""Scoring a window of cases under five controls. Each is another graph, so one pass of the backbone serves all."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from strata.graph.cases import Pack
from strata.graph_adapter_strata import GraphMemory
from strata.graph_strata import Event, PredicateGraph
from strata.runtime.scoring import LOGIT_BLOCK, StrataScorer, block_logits, log_probabilities

CONTROLS = ("typed", "untyped", "wrong_role", "wrong_event", "graph_off")

# What is kept of each case under each control.
RIGHT, TOP1, LOSS = range(3)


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


@torch.no_grad()
def adapter_inputs(scorer: StrataScorer, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The states before the adapter and the input embeddings, each `[tokens, hidden]`. Neither depends on a graph."""
    model, ids = scorer.model, tokens.to(scorer.model.device)
    output = model.strata_model(ids[None], use_cache=False, plan=scorer.plan, final_norm=False)
    return output.last_hidden_state[0], model.get_input_embeddings()(ids)


def adapted_logits(model: Any, states: torch.Tensor) -> torch.Tensor:
    """From the states that the adapter returns."""
    return block_logits(model, model.strata_model.backbone.final_norm(states))


def fillers(pack: Pack) -> torch.Tensor:
    """The distinct tokens that fill a role of any event in the window."""
    graph = pack.graph
    nodes = [node for event in graph.events for role in event.roles for node in graph.follow(event.id, [role])]
    return pack.tokens[[graph.anchors[node] for node in nodes]].unique()


def judge_cases(log_probs: torch.Tensor, answers: torch.Tensor, rivals: torch.Tensor) -> torch.Tensor:
    """`[cases, 3]`: whether the answer outranks every other of `rivals`, whether it is the top token, and its loss."""
    answers, rivals = answers.to(log_probs.device), rivals.to(log_probs.device)
    of_answers = log_probs.gather(1, answers[:, None])
    right = ((log_probs[:, rivals] < of_answers) | (rivals == answers[:, None])).all(1)
    return torch.stack([right, log_probs.argmax(1) == answers, -of_answers[:, 0]], dim=1).cpu()


@torch.no_grad()
def score_pack(scorer: StrataScorer, pack: Pack, rng: np.random.Generator) -> np.ndarray:
    """`[controls, cases, 3]`. The logits are those of `model(tokens, graph=...)`, of which this skips the repeats."""
    model = scorer.model
    hidden_states, embeds = adapter_inputs(scorer, pack.tokens)
    readers, rivals = [case.reader for case in pack.cases], fillers(pack)
    answers = torch.tensor([case.answer for case in pack.cases]).split(LOGIT_BLOCK)

    def score(graph: PredicateGraph | None) -> torch.Tensor:
        states = hidden_states
        if graph is not None:
            states, _ = model.strata_model.graph_adapter.run(hidden_states, embeds, GraphMemory.of(graph))
        blocks = log_probabilities(partial(adapted_logits, model), states[readers])
        return torch.cat([judge_cases(block, labels, rivals) for block, labels in zip(blocks, answers, strict=True)])

    return torch.stack([score(graph) for graph in control_graphs(pack, model.config.graph_roles, rng).values()]).numpy()
