"""What adapter training needs of its cases. The backbone is frozen, so it passes over each window once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from strata.configuration_strata import QUESTION_TOKENS
from strata.eval.progress import track
from strata.eval.semantic.packing import Pack
from strata.eval.semantic.scoring import adapter_inputs

_SILENT = 4  # scoped tokens that are kept for each case, of those where no answer is due


@dataclass(frozen=True, eq=False)
class Readers:
    """Scoped tokens."""

    hidden_states: torch.Tensor  # [readers, hidden]
    recent: torch.Tensor  # [readers, QUESTION_TOKENS] ids, the reader's own first
    lengths: torch.Tensor  # how many tokens of its scope each has behind it, itself included


@dataclass(frozen=True, eq=False)
class Examples:
    asking: Readers
    silent: Readers
    programs: torch.Tensor  # [cases] the number of the program that each asks for
    answers: torch.Tensor  # [cases]
    reached: torch.Tensor  # [cases, programs] the node that each program reaches
    is_reached: torch.Tensor  # [cases, programs] whether it reaches any
    node_tokens: torch.Tensor  # [nodes]
    node_states: torch.Tensor  # [nodes, hidden]


def _readers(pack: Pack, hidden_states: torch.Tensor, places: torch.Tensor) -> list[torch.Tensor]:
    tokens, starts = places.to(hidden_states.device).T
    back = tokens[:, None] - torch.arange(QUESTION_TOKENS, device=tokens.device)
    return [hidden_states[tokens], pack.tokens.to(tokens.device)[back.clamp(min=0)], tokens - starts + 1]


def collect_examples(model: Any, packs: Sequence[Pack], generator: torch.Generator, progress: bool) -> Examples:
    """Under the plan that the model has now. Hidden states are kept in float32."""
    programs, parts, nodes = model.config.programs, [], 0
    for pack in track(packs, "Reading training cases", progress):
        hidden_states, graph = adapter_inputs(model, pack.tokens)[0].float(), pack.graph
        asked = list(zip(graph.scopes, pack.cases, strict=True))
        scoped = [(token, s.first) for s, case in asked for token in range(s.first, s.end or 0) if token != case.reader]
        silent = torch.tensor(scoped)[torch.randperm(len(scoped), generator=generator)[: _SILENT * len(asked)]]
        numbers, anchors = {name: nodes + i for i, name in enumerate(graph.anchors)}, list(graph.anchors.values())
        targets = [[[numbers[node] for node in graph.follow(s.event, path)] for path in programs] for s, _ in asked]
        nodes += len(anchors)
        parts.append(
            [
                *_readers(pack, hidden_states, torch.tensor([(case.reader, scope.first) for scope, case in asked])),
                *_readers(pack, hidden_states, silent),
                torch.tensor([programs.index(case.program) for case in pack.cases]),
                torch.tensor([case.answer for case in pack.cases]),
                torch.tensor([[sum(found) for found in row] for row in targets]),
                torch.tensor([[bool(found) for found in row] for row in targets]),
                pack.tokens[anchors],
                hidden_states[anchors],
            ]
        )
    joined = [torch.cat(column).to(model.device) for column in zip(*parts, strict=True)]
    return Examples(Readers(*joined[:3]), Readers(*joined[3:6]), *joined[6:])
