"""A layer's attention as a list of stages: which kernels run, and in which order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from strata.kernels.codes import row_bytes, table
from strata.kernels.decoding import decoding
from strata.kernels.heads import Attention, writing
from strata.kernels.packing import packing, turning, writing_packed
from strata.kernels.prefill import prefill


class LowBit(NamedTuple):
    """A low-bit cache. Its tensors are float32."""

    exact_window: int
    rotation: torch.Tensor  # that rows are multiplied by
    levels: Sequence[torch.Tensor]  # of the keys and of the values, by code


class Sparse(NamedTuple):
    threshold: float
    counts: bool


class AttentionStages:
    """From the queries, keys and values of `job` to its `out`. The first three are left in the cache's basis.

    Args:
        longest: The most tokens that any row has after the step.
        writes: Whether to update the cache.
        centers: Where a layer's row has the address of its keys' centers.
    """

    def __init__(
        self, job: Attention, longest: int, writes: bool, low_bit: LowBit | None, centers: int, sparse: Sparse | None
    ) -> None:
        decodes, before, after = job.width == 1 and job.writes_rings, [], []
        if sparse is not None:
            tasks = job.batch * job.kv_heads if decodes else prefill(job).tasks
            self._rows = torch.zeros(tasks, 2, dtype=torch.int64, device="cpu")
            self._dropped = torch.zeros(tasks, dtype=torch.float32, device="cpu")
            threshold = max(sparse.threshold, torch.finfo(torch.float32).tiny)  # the kernels take 0 for "off"
            job = job._replace(threshold=threshold, counts=sparse.counts, rows=self._rows, dropped=self._dropped)
        if low_bit is not None:
            job, forward = self._with_codes(job, low_bit), low_bit.rotation.T.contiguous()
            before = [turning(job.query, forward), turning(job.keys, forward, centers, waits=False)]
            before += [turning(job.values, forward, waits=False), packing(job)]
            after = [turning(job.out, low_bit.rotation.contiguous())]
        storing = [writing(job)] if low_bit is None else [writing_packed(job), writing(job, waits=False)]
        if decodes:
            self.stages = [*before, *storing, *decoding(job, longest), *after]
        else:  # a longer step overwrites tokens in a ring that its first queries see
            self.stages = [*before, prefill(job), *(storing if writes else ()), *after]

    def _with_codes(self, job: Attention, low_bit: LowBit) -> Attention:
        key_bits, value_bits = (len(levels).bit_length() - 1 for levels in low_bit.levels)
        size = row_bytes(job.head_dim, key_bits) + row_bytes(job.head_dim, value_bits)
        self._leaving = torch.empty(job.batch, job.kv_heads, job.width, size, dtype=torch.uint8, device="cpu")
        return job._replace(
            exact=min(low_bit.exact_window, job.reach),
            key_bits=key_bits,
            value_bits=value_bits,
            key_levels=table(low_bit.levels[0]),
            value_levels=table(low_bit.levels[1]),
            leaving=self._leaving.data_ptr(),
        )

    def tally(self) -> tuple[int, int, float]:
        """Over the layers so far: the visible rows of values, the skipped ones, and the attention mass dropped."""
        rows, skipped = self._rows.sum(0).tolist()
        return rows, skipped, float(self._dropped.double().sum())
