"""The calibrated code's means and bases, from calibration text.

Only `q·k` and what later layers make of a value matter. So each head's basis balances the spread of its keys or values
against the second moment of what reads them: its queries, or the gradient that comes back through the output
projection. Moments are taken before the rotation by RoPE, and then averaged over the context's positions, so a few runs
from all along each document calibrate a long context. They are read with that context's rotary frequencies.

A key or a value counts by the attention that it gets from afar. Heads park much of that on a few kinds of token with
almost no value, and a plain mean would give just those a large rounding error.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.corpus import Window, tokens_sha256
from strata.errors_strata import StrataError
from strata.plan_strata import is_visible
from strata.quantization_strata import Calibration, rotation_matrix
from strata.runtime.forecast import Cost, describe_lengths
from strata.runtime.passes import Backward, rope_key, sample_labels
from strata.runtime.progress import track
from strata.runtime.runner import Runner, naming
from strata.runtime.scoring import StrataScorer
from strata.runtime.store import digest

CALIBRATION_DOCUMENTS = 8
_PIECE = 1024  # tokens of each document, where positions are rotary
_RUNS = 4  # that they are taken in
_NEAR = 32  # tokens, which stay exact
_SAMPLED_QUERIES = 256
_EVEN_SHARE = 0.1  # of each moment that is spread over all directions, since other text uses others


class Rope(NamedTuple):
    """Rotary positions: at position `p`, channel `c` is `x[c] cos(w[c] p) + x[partners[c]] sin(w[c] p)`."""

    frequencies: torch.Tensor  # `w`, with the signs
    partners: torch.Tensor

    def _phases(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles = positions[:, None] * self.frequencies.double()
        return angles.cos(), angles.sin()

    def undo(self, states: torch.Tensor) -> torch.Tensor:
        cos, sin = self._phases(torch.arange(states.shape[-2]))
        return states * cos - states[..., self.partners] * sin

    def averaged(self, moment: torch.Tensor, context: int) -> torch.Tensor:
        """A second moment of unturned vectors, as it is once they stand anywhere in the context."""
        cos, sin = self._phases(torch.arange(context))
        sides = ((cos, torch.arange(len(self.partners))), (sin, self.partners))
        terms = [moment[:, rows][:, :, columns] * (one.T @ other) for one, rows in sides for other, columns in sides]
        return torch.stack(terms).sum(0) / context


def _ropes(model: Any, head_dim: int) -> Iterator[Rope]:
    """None, and each way in which a family may apply any of its frequencies. A layer's keys tell which it is."""
    channels = torch.arange(head_dim)
    yield Rope(torch.zeros(head_dim), channels)
    tables = model.strata_model.backbone.rotary_frequencies()
    for table in (table.float().cpu() for table in tables if table.ndim == 1 and 2 * len(table) <= head_dim):
        turned = channels[: 2 * len(table)]
        for first, second in (turned.view(2, -1), turned.view(-1, 2).T):
            for sign in (1, -1):
                frequencies, partners = torch.zeros(head_dim), channels.clone()
                frequencies[first], frequencies[second] = -sign * table, sign * table
                partners[first], partners[second] = second, first
                yield Rope(frequencies, partners)


def _attention_from_afar(query: torch.Tensor, keys: torch.Tensor, window: int | None) -> torch.Tensor:
    """What each token gets of a sample of the queries: `[kv_heads, tokens]`. None gets nothing at all."""
    index = torch.arange(keys.shape[1])
    asking = index.flip(0)[:: -(-len(index) // _SAMPLED_QUERIES), None]
    scores = query[:, asking[:, 0]].float().unflatten(0, (len(keys), -1)) @ keys[:, None].float().mT
    weights = (scores * keys.shape[2] ** -0.5).masked_fill(~is_visible(asking, index, window), -torch.inf).softmax(-1)
    return (weights * (asking - index >= min(_NEAR, len(index) // 8))).sum((1, 2)).double() + 1e-6


class _Moments:
    """Sums over tokens, for each KV head of one layer. The sinks are left out, since they are never quantized."""

    def __init__(self, rope: Rope, sinks: int) -> None:
        self.rope, self.sinks = rope, sinks
        self.sums: dict[str, list[Any]] = {}

    def add(self, name: str, states: torch.Tensor, weights: torch.Tensor, rotates: bool) -> None:
        """`weights` is `[kv_heads, tokens]`, and `states` may have several heads for each of those."""
        states = (self.rope.undo(states) if rotates else states).unflatten(0, (len(weights), -1))[:, :, self.sinks :]
        weights = weights[:, None, self.sinks :, None].expand(*states.shape[:3], 1).flatten(1, 2)
        rows = states.flatten(1, 2)
        new = [weights.sum(1), (weights * rows).sum(1), (weights * rows).mT @ rows]
        self.sums[name] = [old + added for old, added in zip(self.sums.get(name, [0, 0, 0]), new, strict=True)]

    def mean(self, name: str) -> torch.Tensor:
        return self.sums[name][1] / self.sums[name][0]

    def second(self, name: str) -> torch.Tensor:
        return self.sums[name][2] / self.sums[name][0][..., None]

    def spread(self, name: str) -> torch.Tensor:
        return self.second(name) - self.mean(name)[:, :, None] * self.mean(name)[:, None]

    def tensors(self, context: int) -> dict[str, torch.Tensor]:
        (frequencies, partners), mean = self.rope, self.mean("keys")
        for_keys = (self.rope.averaged(moment, context) for moment in (self.spread("keys"), self.second("queries")))
        return {
            "frequencies": frequencies.abs(),
            "key_means": torch.stack([mean, mean[:, partners] * frequencies.sign()], dim=1).float(),
            "value_means": self.mean("values").float(),
            "key_bases": balanced_basis(*for_keys).half(),
            "value_bases": balanced_basis(self.spread("values"), self.second("gradients")).half(),
        }


def _evened(moment: torch.Tensor) -> torch.Tensor:
    """With a mean eigenvalue of about 1. A head that nothing reads gets the identity."""
    size = moment.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    return moment / size.clamp(min=1e-30) + _EVEN_SHARE * torch.eye(moment.shape[1])


def balanced_basis(spread: torch.Tensor, readers: torch.Tensor) -> torch.Tensor:
    """To multiply rows by. Of all bases, it lets equal noise in every channel change the readers' products least."""
    sizes, axes = torch.linalg.eigh(_evened(readers))
    root = (axes * sizes.sqrt()[:, None]) @ axes.mT
    sizes, axes = torch.linalg.eigh(root @ _evened(spread) @ root)
    return root @ (axes * sizes[:, None] ** -0.25) @ rotation_matrix(spread.shape[1])


def calibration_length(dense: StrataScorer, context: int) -> int:
    is_learned = dense.model.config.position_embedding == "learned"
    return context if is_learned else min(context, _PIECE + dense.plan.sinks)


def moments_bytes(config: Any) -> int:
    """What taking a layer's moments holds for each token: about 3 copies of its scores, and 6 of its queries."""
    return max(layer.heads * (3 * 4 * _SAMPLED_QUERIES + 6 * 8 * layer.head_dim) for layer in config.attention_layers)


def _sample_runs(tokens: torch.Tensor, length: int, sinks: int, offset: float) -> torch.Tensor:
    """At most `length` tokens: the sinks, and a run from each of `_RUNS` equal parts of the rest.

    `offset`, from 0 to 1, places the runs in their parts.
    """
    if len(tokens) <= length:
        return tokens
    runs, counts = [tokens[:sinks]], map(len, tokens[sinks:length].tensor_split(_RUNS))
    for part, count in zip(tokens[sinks:].tensor_split(_RUNS), counts, strict=True):
        start = round(offset * (len(part) - count))
        runs.append(part[start : start + count])
    return torch.cat(runs)


def calibrate(dense: StrataScorer, windows: Sequence[Window], context: int, runner: Runner) -> Calibration:
    """From one backward pass over a sample of each window, for caches of `context` tokens."""
    model, layers = dense.model, dict[int, _Moments]()
    length = calibration_length(dense, context)
    sinks = min(max(dense.plan.sinks, 1), min(len(window.tokens) for window in windows) - 1)
    samples = [
        _sample_runs(window.tokens, length, sinks, offset=(number + 0.5) / len(windows))
        for number, window in enumerate(windows)
    ]

    def tap(backward: Backward, router: Any, args: tuple[Any, ...], output: torch.Tensor) -> torch.Tensor:
        def receive(gradient: torch.Tensor, _: torch.Tensor, *given: torch.Tensor) -> None:
            gradient, query, keys, values = (states[0].cpu().double() for states in (gradient, *given))
            if not all(states.isfinite().all() for states in (gradient, query, keys, values)):
                raise StrataError(f"The model's states are not finite in {model.dtype}. Try --dtype float32.")
            if router.layer_idx not in layers:
                rope = max(
                    _ropes(model, keys.shape[-1]), key=lambda candidate: candidate.undo(keys)[:, sinks:].mean(1).norm()
                )
                layers[router.layer_idx] = _Moments(rope, sinks)
            moments, window = layers[router.layer_idx], model.config.attention_layers[router.layer_idx].window
            weights = _attention_from_afar(query, keys, window)
            moments.add("keys", keys, weights, rotates=True)
            moments.add("values", values, weights, rotates=False)
            moments.add("queries", query, torch.ones_like(weights), rotates=True)
            moments.add("gradients", gradient, torch.ones_like(weights), rotates=False)

        return backward.tap(receive, output, args[0], *args[1])

    def measure() -> np.ndarray:
        backward, generator = Backward(model), torch.Generator().manual_seed(0)
        with model.using_rope_context(context), ExitStack() as hooks:
            for router in filter(None, model.strata_model.routers):
                hooks.enter_context(router.register_forward_hook(lambda *call: tap(backward, *call)))
            for window, tokens in zip(track(windows, "Calibrating the code", runner.progress), samples, strict=True):
                with naming(window.origin):
                    backward.run(dense.plan, tokens, lambda log_probs, _: sample_labels(log_probs, generator))
        tensors = {
            f"{i}.{name}": tensor for i, layer in layers.items() for name, tensor in layer.tensors(context).items()
        }
        return np.frombuffer(Calibration.of(tensors).data, dtype=np.uint8)

    text = digest(list(map(tokens_sha256, samples)), context, sinks)
    key = ["calibrated code", dense.key, text, *rope_key(model.config, context)]
    # One process alone, since another device could round it to another hash.
    data = runner.store.remember(key, measure).tobytes() if runner.processes.is_main else b""
    return Calibration.from_bytes(runner.processes.agreed(data))


def calibration_cost(dense: StrataScorer, windows: Sequence[Window], context: int) -> Cost:
    lengths = [min(len(window.tokens), calibration_length(dense, context)) for window in windows]
    words = f"calibrate the quantizer on {describe_lengths(lengths)}"
    return Cost(words=words, backward=lengths, token_bytes=moments_bytes(dense.model.config))
