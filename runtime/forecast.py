"""Before a long job: what it will run, about how long that takes, and the memory that it needs.

Each stage states its `Cost` in tokens. A few short passes give this machine's pace, and the model's shape scales that.
"""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from strata.runtime import memory
from strata.runtime.runner import Runner
from strata.runtime.scoring import LOGIT_BLOCK, StrataScorer, log_probabilities
from strata.terminal import size

_PROBE = 256  # tokens: enough to keep a processor busy
_WARM_UP = 32
_STEPS = 8
_MATRIX = 4096  # rows and columns
_BACKWARD = 5  # passes: forward, again to recompute each layer, back at twice that, and attention in the other mode
_SHORT_STEP = 5  # times the cost of a prompt's attention: each row copies the cache, and few queries share a key
clock = time.perf_counter


@dataclass(frozen=True, kw_only=True)
class Cost:
    """The work of one stage. Lengths are in tokens, with one for each pass."""

    words: str
    dense: Sequence[int] = ()
    planned: Sequence[int] = ()  # under the plan
    backward: Sequence[int] = ()
    continued: int = 0  # tokens that go forward and back after a context
    pairs: int = 0  # of a token in a short step and one of its context, once for each pass
    decoded: int = 0  # steps after the longest context
    logits: int = 0  # tokens whose log-probabilities are taken
    caches: int = 0  # that it holds of the longest context
    token_bytes: int = 0  # that it holds for each token of that, beside caches and activations
    is_optional: bool = False  # the job may find no need for it

    @property
    def longest(self) -> int:
        return max([0, *self.dense, *self.planned, *self.backward])

    def scaled(self, times: float, words: str) -> "Cost":
        """Optional work of the same kind."""
        passes = {name: getattr(self, name) for name in ("dense", "planned", "backward")}
        more: dict[str, Any] = {name: np.resize(of, round(times * len(of))).tolist() for name, of in passes.items()}
        more |= {name: round(times * getattr(self, name)) for name in ("continued", "pairs", "decoded", "logits")}
        return replace(self, words=words, is_optional=True, **more)


def describe_lengths(lengths: Sequence[int]) -> str:
    span = " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))
    return f"{len(lengths)} {'document' if len(lengths) == 1 else 'documents'} of {span} tokens"


def duration(seconds: float) -> str:
    """No more exact than it is known."""
    if seconds < 90:
        return f"{max(round(seconds) if seconds < 10 else 5 * round(seconds / 5), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def describe_span(seconds: Iterable[float]) -> str:
    return " to ".join(dict.fromkeys(map(duration, seconds)))


def _timed(work: Callable[[int], object], tokens: int) -> float:
    """`work` brings its result to the CPU, so a GPU has finished. Its first call may compile."""
    work(min(_WARM_UP, tokens))
    start = clock()
    work(tokens)
    return clock() - start


class _Probe(NamedTuple):
    """Seconds for a pass over the probe, for one token's logits and for one step, and the memory that those took."""

    forward: float
    logit: float
    step: float
    peak: int


def _probe_model(dense: StrataScorer, count: int) -> _Probe:
    tokens = torch.arange(count) % dense.vocab_size
    state = dense.states(tokens[:1])
    with memory.watching_peak(dense.model.device) as peak:
        forward = _timed(lambda n: dense.states(tokens[:n])[-1].cpu(), count)
        block = _timed(lambda n: next(log_probabilities(dense.head, state.repeat(n, 1)))[0].cpu(), count)
        steps = _timed(lambda n: [dense.head(dense.states(tokens[:1]))[0, 0].cpu() for _ in range(n)], _STEPS)
        return _Probe(forward, block / min(count, LOGIT_BLOCK), steps / _STEPS, peak())


def _probe_device(model: Any, device: torch.device, count: int, multiplications: float) -> _Probe:
    """For a model with no weights, from products with one matrix that is too large for the processor's caches."""
    dtype = torch.float32 if device.type == "cpu" else model.dtype  # the CPU kernels are about as quick as that
    weights = sum(weight.nbytes for weight in model.parameters())
    with memory.watching_peak(device) as peak:
        matrix = torch.ones(_MATRIX, _MATRIX, dtype=dtype, device=device)
        product = _timed(lambda n: (matrix[:n] @ matrix)[0].cpu(), count) / (count * matrix.numel())
        byte = _timed(lambda n: [(matrix @ matrix[0]).cpu() for _ in range(n)], _STEPS) / (_STEPS * matrix.nbytes)
        logit = product * model.get_input_embeddings().weight.numel()
        return _Probe(product * multiplications, logit, byte * weights, peak() + weights)


class Pace:
    """How fast this machine runs the model. Measuring it changes no score, and touches no store.

    Args:
        kept: The share of the keys that a query reads under the plan.
        device: Where a model will run that has no weights yet.
    """

    def __init__(self, dense: StrataScorer, context: int, kept: float, device: torch.device | None = None) -> None:
        model, layers = dense.model, dense.model.config.attention_layers
        self._kept, self._probe = kept, min(_PROBE, context)

        # Multiplications for each token, and for each pair of tokens of which one sees the other.
        weights = torch.nn.ModuleList(model.strata_model.decoder_layers).parameters()
        self._per_token = sum(weight.numel() for weight in weights)
        self._per_pair = sum(2 * layer.heads * layer.head_dim for layer in layers if not layer.window)
        # Bytes for each token: of its keys and values, of each layer's input, and of what one layer's matrices give.
        hidden, itemsize = model.get_input_embeddings().weight.shape[1], model.dtype.itemsize
        widened = (
            max(itemsize, 4) if (device or model.device).type == "cpu" else itemsize
        )  # as the kernels keep activations
        self._cache = itemsize * sum(2 * layer.kv_heads * layer.head_dim for layer in layers)
        self._inputs, self._layer = itemsize * hidden * len(layers), widened * self._per_token / (hidden * len(layers))
        self._weights = itemsize * sum(weight.numel() for weight in model.parameters())

        if device is None:
            probe = _probe_model(dense, self._probe)
        else:
            probe = _probe_device(model, device, self._probe, self._multiplications([self._probe]))
        self._pass, self._logit, self._step = probe.forward, probe.logit, probe.step
        self._peak = probe.peak + 4 * 4 * LOGIT_BLOCK * dense.vocab_size  # with KL's four blocks in float32

    def _multiplications(self, lengths: Sequence[int], kept: float = 1.0) -> float:
        tokens = np.asarray(lengths, dtype=float)
        return float(np.sum(tokens * (self._per_token + self._per_pair * kept * tokens / 2)))

    def seconds(self, cost: Cost) -> float:
        work = self._multiplications(cost.dense) + self._multiplications(cost.planned, self._kept)
        work += _BACKWARD * self._multiplications(cost.backward)
        work += 3 * cost.continued * self._per_token + _SHORT_STEP * cost.pairs * self._per_pair
        # A step takes as long as its bytes take to read: the weights, and the cache.
        steps = cost.decoded * (1 + self._cache * cost.longest / self._weights)
        logits = cost.logits + 3 * sum(cost.backward)
        return work / self._multiplications([self._probe]) * self._pass + logits * self._logit + steps * self._step

    def span(self, costs: Sequence[Cost]) -> tuple[float, float]:
        """Seconds without the optional work, and with it."""
        return sum(self.seconds(cost) for cost in costs if not cost.is_optional), sum(map(self.seconds, costs))

    def held_bytes(self, cost: Cost) -> int:
        """Beyond what the probe took."""
        activations = self._inputs + 4 * self._layer if len(cost.backward) else self._layer
        return int(max(cost.longest - self._probe, 0) * (activations + cost.caches * self._cache + cost.token_bytes))

    def peak_bytes(self, costs: Iterable[Cost]) -> int:
        return self._peak + max(map(self.held_bytes, costs), default=0)


def say_forecast(
    costs: Sequence[Cost], dense: StrataScorer, context: int, runner: Runner, kept: float = 1.0, repeats: int = 1
) -> None:
    """Nothing is measured unless it would be shown."""
    if not (runner.progress and runner.processes.is_main and costs):
        return
    pace, device = Pace(dense, context, kept), dense.model.device
    times = [pace.seconds(cost) / runner.processes.count for cost in costs]
    span = describe_span(repeats * seconds / runner.processes.count for seconds in pace.span(costs))
    again = f", for {repeats} times these steps" if repeats > 1 else ""
    lines = [f"This will take about {span} and {size(pace.peak_bytes(costs))} of memory on {device}{again}:"]
    lines += [f"  {duration(seconds):>7}  {cost.words}" for cost, seconds in zip(costs, times, strict=True)]
    if runner.store.folder is not None:
        lines.append("Scores that are in the store already take no time.")
    if (lacking := max(map(pace.held_bytes, costs)) - memory.free_bytes(device)) > 0:
        lines.append(f"That is {size(math.ceil(lacking))} more than is free. Lower --context, or use --dtype bfloat16.")
    runner.say("\n".join(lines))
