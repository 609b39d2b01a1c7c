"""Training a graph adapter. The backbone is frozen, so it reads each window once.

The write and output projections start from a fit to the embeddings alone, which makes a read copy its node's token.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from strata.configuration_strata import QUESTION_TOKENS
from strata.errors_strata import StrataError
from strata.graph.cases import Pack, Spacing
from strata.graph.generated import is_held_out
from strata.graph.scoring import adapted_logits, adapter_inputs
from strata.graph_adapter_strata import GraphAdapter, unit_scale
from strata.runtime.passes import matrix_of, no_weight_grad
from strata.runtime.progress import track
from strata.runtime.scoring import StrataScorer, evaluating
from strata.step_strata import at_least_float32

_SILENT = 4  # scoped tokens that are kept for each case, of those where no answer is due

_MOST_TOKENS = 2**15
_RIDGE = 1e-4  # of the mean variance

GATE_STEPS, JOINT_STEPS = 1500, 100
_BATCH = 64
_GATE_RATE, _JOINT_RATE = 3e-3, 1e-2  # the second is relative to the size of each weight
_DROPOUT = 0.6  # of the hidden state, on which the gate would otherwise learn the training cases by heart
_GAINS = (0.5, 1, 2, 4, 8, 16)
_CASES_PER_WINDOW = 400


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


def collect_examples(
    scorer: StrataScorer, packs: Sequence[Pack], generator: torch.Generator, progress: bool
) -> Examples:
    """Hidden states are kept in float32."""
    model = scorer.model
    programs, parts, nodes = model.config.programs, [], 0
    for pack in track(packs, "Reading training cases", progress):
        hidden_states, graph = adapter_inputs(scorer, pack.tokens)[0].float(), pack.graph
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


def _output_directions(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """For each token, the direction of the adapter's output that raises its logit."""
    rows, norm = matrix_of(model.get_output_embeddings(), model.dtype)[tokens], model.strata_model.backbone.norm
    if norm is None:
        return rows.cpu().double()
    directions = rows.cpu().double() * norm.weight.cpu()
    return directions - directions.mean(1, keepdim=True) if model.config.norm_type == "layer" else directions


@torch.no_grad()
def fit_copying(adapter: GraphAdapter, model: Any, tokens: torch.Tensor) -> None:
    """Regress the output embeddings of `tokens` on their input embeddings, and whiten the leading directions.

    Whitened, a token's state has a far larger product with its own direction than with any other's. Unwhitened, a
    few frequent tokens would win every read.
    """
    tokens = tokens[:: -(-len(tokens) // _MOST_TOKENS)].to(model.device)
    inputs = unit_scale(model.get_input_embeddings()(tokens).cpu().double())
    outputs, mean = _output_directions(model, tokens), inputs.mean(0)
    inputs, outputs = inputs - mean, outputs - outputs.mean(0)
    covariance = inputs.T @ inputs / len(tokens)
    ridge = _RIDGE * covariance.diag().mean() * torch.eye(len(covariance))
    regression = torch.linalg.solve(covariance + ridge, inputs.T @ outputs / len(tokens))
    variances, axes = torch.linalg.eigh(regression.T @ covariance @ regression)
    rank = min(adapter.out_proj.in_features, len(axes))
    whitening = (axes / (variances.clamp(min=0) + _RIDGE * variances.mean()).sqrt())[:, -rank:]
    write = (regression @ whitening).T
    size = (inputs @ write.T @ whitening.T).square().mean().sqrt()
    for parameter in (*adapter.write_proj.parameters(), adapter.out_proj.weight):
        parameter.zero_()
    adapter.write_proj.weight[:rank, : len(mean)] = write
    adapter.write_proj.bias[:rank] = -write @ mean
    adapter.out_proj.weight[:, :rank] = whitening / size  # a whole read is then as large as the residual stream


def training_spacings(context: int) -> list[Spacing]:
    """No gap, since a state does not age, and several lengths, so that questions stand at every position."""
    return [Spacing(context // part, 0, 0, _CASES_PER_WINDOW) for part in (1, 4, 2, 8, 4)]


@contextmanager
def _standardized(layer: nn.Linear, inputs: torch.Tensor, dropout: float = 0.0) -> Iterator[None]:
    """Train `layer` on standardized inputs, then fold that into its weights. A few channels dwarf all the others."""
    mean, spread = inputs.mean(0), inputs.std(0, correction=0).clamp(min=1e-3)
    with layer.register_forward_pre_hook(lambda _, args: F.dropout((args[0] - mean) / spread, dropout)):
        yield
    with torch.no_grad():
        layer.bias.sub_(layer.weight.div_(spread) @ mean)


class _Trainer:
    def __init__(self, model: Any, adapter: GraphAdapter, examples: Examples, role_tokens: list[int]) -> None:
        self.model, self.adapter, self.examples = model, adapter, examples
        self.role_tokens, seen = torch.tensor(role_tokens, device=model.device), examples.silent.recent.flatten()
        self.others = seen[~torch.isin(seen, self.role_tokens)]

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.model.get_input_embeddings()(tokens).float()

    def blurred(self, recent: torch.Tensor) -> torch.Tensor:
        """Some words give way to others, but never a role's, so that the gate learns the roles and not the forms."""
        rate = torch.rand(len(recent), 1)
        is_kept = torch.isin(recent, self.role_tokens) | (torch.rand(recent.shape) >= rate).to(recent.device)
        others = self.others[torch.randint(len(self.others), recent.shape)]
        return torch.where(is_kept, recent, others)

    def gate(self, readers: Readers, rows: torch.Tensor) -> torch.Tensor:
        """Half of the scopes start earlier than their question, as a caller's may."""
        tokens, inverse = self.blurred(readers.recent[rows]).unique(return_inverse=True)
        earlier = torch.randint(-QUESTION_TOKENS, QUESTION_TOKENS, rows.shape).clamp(min=0).to(tokens.device)
        words = F.embedding(inverse, self.adapter.gate.words(self.embed(tokens)))
        return self.adapter.gate(readers.hidden_states[rows], words, readers.lengths[rows] + earlier)

    def gate_loss(self, rows: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The asked program where an answer is due, and no read at other scoped tokens."""
        silent = self.examples.silent
        others = self.gate(silent, torch.randint(len(silent.lengths), (_BATCH,)))
        return F.cross_entropy(logits, self.examples.programs[rows]) - others.log_softmax(-1)[:, -1].mean()

    def answer_loss(self, rows: torch.Tensor, logits: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        examples, model = self.examples, self.model
        nodes = examples.reached[rows]
        states = self.adapter.write(self.embed(examples.node_tokens[nodes]), examples.node_states[nodes])
        weights = gain * logits.softmax(-1)[:, :-1] * examples.is_reached[rows]
        hidden_states = self.adapter.add(examples.asking.hidden_states[rows], (weights[:, :, None] * states).sum(1))
        scores = adapted_logits(model, hidden_states.to(model.dtype))
        return F.cross_entropy(at_least_float32(scores), examples.answers[rows])

    def draw(self, count: int = _BATCH) -> tuple[torch.Tensor, torch.Tensor]:
        """Some cases, and the gate's logits on them."""
        rows = torch.randint(len(self.examples.answers), (count,))
        return rows, self.gate(self.examples.asking, rows)


def _descend(groups: list[dict[str, Any]], loss: Callable[[], torch.Tensor], steps: Iterable[int], count: int) -> None:
    optimizer = torch.optim.AdamW(groups)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in groups], total_steps=count)
    for _ in steps:
        if not (value := loss()).isfinite():
            raise StrataError("The adapter's loss is not finite. Try --dtype float32, or check the weights.")
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        schedule.step()


def train_adapter(
    scorer: StrataScorer,
    packs: Sequence[Pack],
    vocabulary: np.ndarray,
    role_tokens: list[int],
    seed: int,
    progress: bool,
) -> GraphAdapter:
    """A new adapter in float32 for the programs in the model's config, under the scorer's plan.

    The gate first learns which program each question asks for. Then all parts learn the answer's likelihood over
    the whole vocabulary. No held-out filler enters the fit to the embeddings.
    """
    model = scorer.model
    devices = [] if model.device.type == "cpu" else [model.device]
    with evaluating(model), torch.random.fork_rng(devices, device_type=model.device.type), ExitStack() as training:
        examples = collect_examples(scorer, packs, torch.manual_seed(seed), progress)  # on whole layers of the kernels
        training.enter_context(no_weight_grad(model))
        training.enter_context(torch.enable_grad())
        adapter = GraphAdapter(model.config).to(model.device, torch.float32)
        trainer, gate = _Trainer(model, adapter, examples, role_tokens), adapter.gate
        fit_copying(adapter, model, torch.from_numpy(vocabulary[~is_held_out(vocabulary)]))

        def joint_loss() -> torch.Tensor:
            batch = trainer.draw()
            return trainer.gate_loss(*batch) + trainer.answer_loss(*batch)

        readers = unit_scale(torch.cat([examples.asking.hidden_states, examples.silent.hidden_states]))
        words = unit_scale(trainer.embed(examples.silent.recent.unique()))
        with _standardized(gate.reader_proj, readers, _DROPOUT), _standardized(gate.word_proj, words):
            groups = [{"params": list(gate.parameters()), "lr": _GATE_RATE, "weight_decay": 0.1}]
            steps = track(range(GATE_STEPS), "Training the gate", progress)
            _descend(groups, lambda: trainer.gate_loss(*trainer.draw()), steps, GATE_STEPS)
            with torch.no_grad():
                batch = trainer.draw(2 * _BATCH)
                adapter.out_proj.weight *= min(_GAINS, key=lambda gain: float(trainer.answer_loss(*batch, gain)))
            groups = [{"params": list(gate.parameters()), "lr": _GATE_RATE / 30}] + [
                {"params": list(layer.parameters()), "lr": _JOINT_RATE * float(layer.weight.detach().std())}
                for layer in (adapter.write_proj, adapter.out_proj)
            ]
            _descend(groups, joint_loss, track(range(JOINT_STEPS), "Training the adapter", progress), JOINT_STEPS)
    return adapter.eval()
