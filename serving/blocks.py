"""The scheduler's side: a sliding window that frees the blocks behind it, but never those of the sinks."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import resolve_block_hashes
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager

Hit = tuple[tuple[list[Any], ...], int]  # the blocks of each cache group, and the tokens that they cover


class KeepsSinks(SlidingWindowManager):
    """What is alike in every version. `versions.SinkWindowManager` completes it."""

    @property
    def sink_blocks(self) -> int:
        raise NotImplementedError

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


def mask_with_sinks(mask: list[bool] | None, start_block: int, sink_blocks: int) -> list[bool] | None:
    """Of the blocks that are worth keeping for later prefix hits. None is all of them."""
    return mask and [is_kept or block < sink_blocks for block, is_kept in enumerate(mask, start_block)]


def hit_with_sinks(
    find: Callable[..., Hit],
    sink_blocks: int,
    size: int,
    /,
    *,
    max_length: int,
    **search: Any,
) -> Hit:
    """The longest prefix hit that has both its window and its sinks in the cache. `find` looks for the window."""
    pool, sinks = search["block_pool"], []
    hashes = resolve_block_hashes(
        search["block_hashes"],
        pool.hash_block_size,
        size,
        supports_fine_grained_hash_lookup=False,
        alignment_tokens=search["alignment_tokens"],
    )
    for index in range(min(sink_blocks, max_length // size)):
        if not (cached := pool.get_cached_block(hashes[index], search["kv_cache_group_ids"])):
            max_length = index * size
            break
        sinks.append(cached)
    groups, tokens = find(max_length=max_length, **search)
    for index, cached in enumerate(sinks[: tokens // size]):
        for blocks, block in zip(groups, cached, strict=True):
            blocks[index] = block
    return groups, tokens
