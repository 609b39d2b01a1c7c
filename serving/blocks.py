"""The scheduler's side: a sliding window that frees the blocks behind it, but never those of the sinks."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import SlidingWindowSpec
from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

Hit = tuple[tuple[list[Any], ...], int]  # the blocks of each cache group, and the tokens that they cover


@dataclass(frozen=True, kw_only=True)
class SinkWindowSpec(SlidingWindowSpec):
    """How a layer tells the scheduler what it keeps."""

    sinks: int

    @property
    def sink_blocks(self) -> int:
        return ceil(self.sinks / self.block_size)

    def max_admission_blocks_per_request(self, *args: Any, **kwargs: Any) -> int:
        return self.sink_blocks + super().max_admission_blocks_per_request(*args, **kwargs)

    def is_uniform_with_collection(self, kv_cache_specs: dict[str, Any]) -> bool:
        return all(spec == self for spec in kv_cache_specs.values())


class SinkWindowManager(SlidingWindowManager):
    @property
    def sink_blocks(self) -> int:
        return self.kv_cache_spec.sink_blocks

    def _remove_blocks_in_range(self, request_id: str, first_block: int, last_block: int) -> None:
        super()._remove_blocks_in_range(request_id, max(first_block, self.sink_blocks), last_block)

    def _behind_window(self, hit: Sequence[Any], tokens: int) -> Sequence[Any]:
        """The sinks' blocks in a prefix hit that the stock manager would neither count nor hold."""
        return hit[: min(self.sink_blocks, self.get_num_skipped_tokens(tokens) // self.block_size)]

    def get_num_blocks_to_allocate(
        self,
        request_id: str,
        num_tokens: int,
        new_computed_blocks: Sequence[Any],
        total_computed_tokens: int,
        *args: Any,
        **kwargs: Any,
    ) -> int:
        needed = super().get_num_blocks_to_allocate(
            request_id, num_tokens, new_computed_blocks, total_computed_tokens, *args, **kwargs
        )
        return needed + self._get_num_evictable_blocks(self._behind_window(new_computed_blocks, total_computed_tokens))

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
KVCacheSpecRegistry.register(SinkWindowSpec, SinkWindowManager)
