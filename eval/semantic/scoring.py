"""Scoring one window of cases under all five controls, with one pass of the backbone."""

from typing import Any

import numpy as np
import torch

from strata.eval.scoring import LOGIT_BLOCK, log_probabilities
from strata.eval.semantic.controls import control_graphs
from strata.eval.semantic.packing import Pack
from strata.graph_adapter_strata import GraphMemory
from strata.graph_strata import PredicateGraph

# What is kept of each case under each control.
RIGHT, TOP1, LOSS = range(3)


@torch.no_grad()
def adapter_inputs(model: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The final layer's output and the input embeddings, each `[tokens, hidden]`. Neither depends on a graph."""
    kept: list[torch.Tensor] = []
    tokens = tokens.to(model.device)
    with model.model.norm.register_forward_pre_hook(lambda _, args: kept.append(args[0][0])):
        model.model(tokens[None], use_cache=False)
    return kept[0], model.model.embed_tokens(tokens)


def fillers(pack: Pack) -> torch.Tensor:
    """The distinct tokens that fill a role of any event in the window."""
    graph = pack.graph
    nodes = [node for event in graph.events for role in event.roles for node in graph.follow(event.id, [role])]
    return pack.tokens[[graph.anchors[node] for node in nodes]].unique()


def judge_cases(log_probs: torch.Tensor, answers: torch.Tensor, rivals: torch.Tensor) -> torch.Tensor:
    """`[cases, 3]`: whether the answer outranks every other of `rivals`, whether it is the top token, and its loss."""
    answers, rivals = answers.to(log_probs.device), rivals.to(log_probs.device)
    own = log_probs.gather(1, answers[:, None])
    right = ((log_probs[:, rivals] < own) | (rivals == answers[:, None])).all(1)
    return torch.stack([right, log_probs.argmax(1) == answers, -own[:, 0]], dim=1).cpu()


@torch.no_grad()
def score_pack(model: Any, pack: Pack, rng: np.random.Generator) -> np.ndarray:
    """`[controls, cases, 3]`. The logits are those of `model(tokens, graph=...)`, of which this skips the repeats."""
    hidden_states, embeds = adapter_inputs(model, pack.tokens)
    readers, rivals = [case.reader for case in pack.cases], fillers(pack)
    answers = torch.tensor([case.answer for case in pack.cases]).split(LOGIT_BLOCK)

    def score(graph: PredicateGraph | None) -> torch.Tensor:
        states = hidden_states
        if graph is not None:
            states, _ = model.model.graph_adapter.run(hidden_states, embeds, GraphMemory.of(graph))
        blocks = log_probabilities(model.lm_head, model.model.norm(states[readers]))
        return torch.cat([judge_cases(block, labels, rivals) for block, labels in zip(blocks, answers, strict=True)])

    return torch.stack([score(graph) for graph in control_graphs(pack, model.config.graph_roles, rng).values()]).numpy()
