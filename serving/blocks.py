"""The scheduler's side: what a slab tells it, and a window that frees the blocks behind it, but never the sinks'."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from vllm.v1.core.kv_cache_utils import resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec
from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

from strata.configuration_strata import StrataConfig
from strata.errors_strata import StrataError
from strata.serving.settings import logger
from strata.serving.slabs import Layout, Sizing, Slab

Hit = tuple[tuple[list[Any], ...], int]  # the blocks of each cache group, and the tokens that they cover


@dataclass(frozen=True)
class Reach:
    """The length that the folder's verdict speaks for, and what to say of a request beyond it."""

    tokens: int
    warning: str

    @classmethod
    def of(cls, config: StrataConfig) -> "Reach | None":
        tokens = config.verdict_reach or 0
        warning = config.reach_warning(tokens + 1)
        return None if warning is None else cls(tokens, warning)


@dataclass(frozen=True, kw_only=True)
class _SlabSpec:
    """No two are equal, so the engine gives each slab its own block table, and all of them the same memory."""

    number: int

    @classmethod
    def merge(cls, specs: list[Any]) -> Any:
        if any(spec != specs[0] for spec in specs):
            raise AssertionError("Slabs share no block table.")  # the engine asks by catching this
        return specs[0]

    def is_uniform_with_collection(self, kv_cache_specs: dict[str, Any]) -> bool:
        return all(spec == self for spec in kv_cache_specs.values())


@dataclass(frozen=True, kw_only=True)
class GlobalSpec(_SlabSpec, FullAttentionSpec):
    pass


@dataclass(frozen=True, kw_only=True)
class WindowSpec(_SlabSpec, SlidingWindowSpec):
    slab: Slab
    sizing: Sizing
    alignment: int
    lone_blocks: int  # of all slabs, for a lone request, which gets all of a step's tokens. 0 if the engine checks it
    reach: Reach | None = None

    @property
    def sink_blocks(self) -> int:
        return ceil(self.slab.kind.sinks / self.block_size)

    def max_admission_blocks_per_request(self, max_in_flight_tokens: int, max_model_len: int) -> int:
        return self.sizing._replace(context=max_model_len).blocks(self.slab, self.alignment)


def spec_of(layout: Layout, number: int, sizing: Sizing, step_tokens: int, reach: Reach | None = None) -> Any:
    """Of one slab, as rows of plain bytes. `step_tokens` is the most that a step has of all requests."""
    slab = layout.slabs[number]
    common: dict[str, Any] = {"number": number, "block_size": slab.block_size, "dtype": torch.uint8}
    common |= {"num_kv_heads": 1, "head_size": 1, "state_content_bytes": layout.page_bytes // slab.block_size}
    if slab.kind.window is None:
        return GlobalSpec(**common)
    return WindowSpec(
        sliding_window=slab.kind.window,
        slab=slab,
        sizing=sizing,
        alignment=layout.alignment,
        lone_blocks=layout.request_blocks(sizing._replace(chunk=step_tokens)) if step_tokens > sizing.chunk else 0,
        reach=reach,
        **common,
    )


class WindowManager(SlidingWindowManager):
    def __init__(self, kv_cache_spec: WindowSpec, **settings: Any) -> None:
        super().__init__(kv_cache_spec, **settings)
        self.sink_blocks = kv_cache_spec.sink_blocks
        self._freed: dict[str, int] = {}  # for each request, the block up to which it holds only the sinks
        if (blocks := self.block_pool.num_gpu_blocks - 1) < kv_cache_spec.lone_blocks:
            raise StrataError(
                f"The cache has {blocks} blocks, but a request of {kv_cache_spec.sizing.context} tokens needs "
                f"{kv_cache_spec.lone_blocks} while it runs alone. Lower --max-num-batched-tokens or --max-model-len, "
                "or give the cache more memory."
            )

    def _needed(self, first: int, tokens: int) -> Sequence[int]:
        """From `first` on, the blocks that a step needs which ends at `tokens`.

        Exact tokens need one only if a later step can read them: the sinks, the latest, and those before a point at
        which a prefix hit can end.
        """
        spec, size = self.kv_cache_spec, self.block_size
        blocks = range(first, ceil(tokens / size))
        if not spec.slab.kind.is_exact or len(blocks) <= 1:
            return blocks
        latest = (tokens - (self.sliding_window - 1) - spec.sizing.drafts) // size
        period, for_hit = spec.alignment // size, self.enable_caching * ceil((self.sliding_window - 1) / size)
        return [block for block in blocks if not self.sink_blocks <= block < latest or (-block - 1) % period < for_hit]

    def _behind_window(self, hit: Sequence[Any], tokens: int) -> Sequence[Any]:
        """The sinks' blocks in a prefix hit that the stock manager would neither count nor hold."""
        return hit[: min(self.sink_blocks, self.get_num_skipped_tokens(tokens) // self.block_size)]

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[Any],
        total_computed_tokens: int,
        num_local_computed_tokens: int,
        num_tokens_main_model: int,
        apply_admission_cap: bool = False,
        prefill_end: int = 0,
    ) -> int:
        hit = new_computed_blocks
        needed = len(self._needed(len(self.req_to_blocks.get(request_id, ())) + len(hit), num_tokens))
        if hit:
            in_window = hit[self.get_num_skipped_tokens(total_computed_tokens) // self.block_size :]
            needed += self._get_num_evictable_blocks([*self._behind_window(hit, total_computed_tokens), *in_window])
        return min(needed, self.max_admission_blocks_per_request) if apply_admission_cap else needed

    def allocate_new_blocks(self, request_id: str, num_tokens: int, num_tokens_main_model: int) -> list[Any]:
        if (reach := self.kv_cache_spec.reach) and num_tokens_main_model > reach.tokens:
            logger.warning_once("Strata: %s", reach.warning)
        blocks = self.req_to_blocks[request_id]
        first, needed = len(blocks), self._needed(len(blocks), num_tokens)
        if needed:
            blocks.extend([self._null_block] * (needed[-1] + 1 - first))
            for number, block in zip(needed, self.block_pool.get_new_blocks(len(needed)), strict=True):
                blocks[number] = block
        return blocks[first:]

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        """The stock one would stop at the first gap."""
        blocks, first = self.req_to_blocks[request_id], self._freed.get(request_id, self.sink_blocks)
        if first < last_block:
            self.block_pool.free_blocks([block for block in reversed(blocks[first:last_block]) if not block.is_null])
            blocks[first:last_block] = [self._null_block] * (last_block - first)
            self._freed[request_id] = last_block

    def pop_blocks_for_free(self, request_id: str) -> list[Any]:
        self._freed.pop(request_id, None)
        return super().pop_blocks_for_free(request_id)

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[Any],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        assert not num_external_computed_tokens, "KV connectors are refused at start-up"
        super().add_local_computed_blocks(request_id, new_computed_blocks, num_local_computed_tokens, 0)
        if sinks := self._behind_window(new_computed_blocks, num_local_computed_tokens):
            self.block_pool.touch(sinks)
            self.req_to_blocks[request_id][: len(sinks)] = sinks

    @classmethod
    def reachable_block_mask(cls, **asked: Any) -> list[bool] | None:
        """The blocks that are worth keeping for later prefix hits. None is all of them."""
        mask, sink_blocks = super().reachable_block_mask(**asked), asked["kv_cache_spec"].sink_blocks
        return mask and [is_kept or block < sink_blocks for block, is_kept in enumerate(mask, asked["start_block"])]

    @classmethod
    def find_longest_cache_hit(cls, *, max_length: int, **search: Any) -> Hit:
        """The longest prefix hit that has both its window and its sinks in the cache."""
        pool, spec = search["block_pool"], search["kv_cache_spec"]
        hashes = resolve_block_hashes(
            search["block_hashes"],
            pool.hash_block_size,
            spec.block_size,
            supports_fine_grained_hash_lookup=False,
            alignment_tokens=search["alignment_tokens"],
        )
        sinks = []
        for index in range(min(spec.sink_blocks, max_length // spec.block_size)):
            cached = pool.get_cached_block(hashes[index], search["kv_cache_group_ids"])
            if not cached:
                max_length = index * spec.block_size
                break
            sinks.append(cached)
        groups, tokens = super().find_longest_cache_hit(max_length=max_length, **search)
        for index, cached in enumerate(sinks[: tokens // spec.block_size]):
            for blocks, block in zip(groups, cached, strict=True):
                blocks[index] = block
        return groups, tokens


# The scheduler's process imports this file when it unpickles a spec. An empty registry would take ours for all.
KVCacheSpecRegistry._ensure_registered()
KVCacheSpecRegistry.register(GlobalSpec, FullAttentionManager)
KVCacheSpecRegistry.register(WindowSpec, WindowManager)
