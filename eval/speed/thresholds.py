"""Decoding speed under several thresholds of sparse V. It needs real text, since what is skipped depends on that."""

import copy
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from strata.eval.progress import track

ROUNDS = 31


@dataclass(frozen=True)
class DecodeSpeed:
    """Medians over the rounds. `gain` is over a threshold of 0 in the same round."""

    prefix: int
    batch: int
    tokens_per_second: float
    gain: float
    gain_quartiles: tuple[float, float]


def prefixes(context: int, thresholds: int) -> list[int]:
    """A short and a long one. A round's steps must fit after them."""
    longest = context - thresholds - 1
    return sorted({min(max(context // 8, 1), longest), longest})


@torch.no_grad()
def time_thresholds(
    model: Any, tokens: torch.Tensor, taus: Sequence[float], prefix: int, batch: int, seed: int, progress: bool
) -> list[DecodeSpeed]:
    """For each of `taus`, of which the first is 0. Each round starts from the prefix, and gives each one step."""
    ids, rng, own = tokens.to(model.device)[None], random.Random(seed), model.config.compression
    times: dict[float, list[float]] = {tau: [] for tau in taus}

    def step(cache: Any, tau: float) -> float:
        token = ids[:, cache.get_seq_length(), None].expand(batch, 1)
        with model.using_compression(*own._replace(sparse_v_threshold=tau)):
            start = time.perf_counter()
            float(model(token, cache=cache).logits[0, 0, 0])  # waits for the device
            return time.perf_counter() - start

    model(ids[:, :prefix], cache=(prompted := model.new_cache(len(tokens))), logits_to_keep=1)
    prompted.batch_repeat_interleave(batch)
    for _ in track(range(ROUNDS), f"Decoding after {prefix} tokens", progress):
        step(cache := copy.deepcopy(prompted), taus[-1])  # the copy has pushed the weights out of the processor
        for tau in rng.sample(taus, len(taus)):
            times[tau].append(step(cache, tau))
    speeds = []
    for tau in taus:
        low, gain, high = statistics.quantiles(
            plain / sparse for plain, sparse in zip(times[0], times[tau], strict=True)
        )
        speeds.append(DecodeSpeed(prefix, batch, batch / statistics.median(times[tau]), gain, (low, high)))
    return speeds
