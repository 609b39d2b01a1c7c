"""One token for each row: a single launch stores it and attends, over all of a layer's groups of heads.

A program takes one part of one KV head's filled slots, and all of that head's queries as one product, as in
Flash-Decoding (Dao and others, 2023). Each head cuts its own length, which it reads from the device, so a local head
starts few programs and a CUDA graph replays at any length. The last part to finish merges all, always in one order.
"""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl

from strata.kernels.gpu.dequantize import row_bytes
from strata.kernels.gpu.quantized import absorb_codes, with_tables
from strata.kernels.gpu.softmax import LOG2_E, absorb, absorb_one, begin, merge_parts, product, to_scores
from strata.kernels.gpu.stores import (
    find_seat,
    head_of,
    opaque,
    open_store,
    padded,
    pick,
    pick_number,
    row_stride,
    seats_of,
    slot_of,
    stores_of,
    with_strides,
)

LEAST_PART = 256  # keys
MOST_PARTS = 64  # of one head
_PROGRAMS_PER_PROCESSOR = 4
_BLOCK_BYTES = 16384  # of a block of keys


@triton.jit
def _exact_part(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    span: tl.tuple,
    new_slot: tl.tensor,
    softcap: tl.tensor,
    head_dim: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """The slots of `span`, but for `new_slot`, which another program may be writing."""
    channel = tl.arange(0, query.shape[1])[None, :]
    for first in range(span[0], span[1], block):
        slot = first + tl.arange(0, block)
        seen = (slot < span[1]) & (slot != new_slot)
        places, wanted = slot.to(tl.int64)[:, None] * head_dim + channel, seen[:, None] & (channel < head_dim)
        scores = to_scores(product(query, tl.trans(tl.load(keys + places, wanted, 0))), softcap, head_dim)
        state = absorb(state, tl.where(seen[None, :], scores, -float("inf")), tl.load(values + places, wanted, 0))
    return state


@triton.jit
def _quantized_part(
    state: tl.tuple,
    query: tl.tensor,
    codes: tl.tuple,
    group: tl.tensor,
    before: tl.tensor,
    span: tl.tuple,
    waves: tl.tuple,
    softcap: tl.tensor,
    head_dim: tl.constexpr,
    block: tl.constexpr,
) -> tl.tuple:
    """The quantized tokens of `span`, counted from the first that was ever quantized. `waves` ends with the sinks."""
    stores, key_levels, value_levels, key_bits, value_bits, _ = codes
    slots = pick_number(stores[2], group)
    key_width, value_width = pick_number(key_bits, group), pick_number(value_bits, group)
    key_bytes, value_bytes = row_bytes(key_width, head_dim), row_bytes(value_width, head_dim)
    keys, values = pick(stores[0], group), pick(stores[1], group)
    code = pick(key_levels, group), pick(value_levels, group), key_width, value_width
    frequencies, of_cos, of_sin, sinks = waves
    tabled = with_tables(frequencies, of_cos, of_sin, query, block)
    for first in tl.range(span[0], span[1], block, num_stages=1):  # or each level would pass through shared memory
        token = first + tl.arange(0, block)
        seen, slot = token < span[1], before * slots + token % slots
        rows = keys + slot * key_bytes, values + slot * value_bytes, seen
        state = absorb_codes(state, query, rows, seen[None, :], code, tabled, first + sinks, softcap, head_dim)
    return state


@triton.jit(do_not_specialize=["index_stride", "real_stride", "sinks", "least_part"])
def decode_kernel(
    output: tl.tensor,
    query: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    key_strides: tl.tuple,
    values: tl.tensor,
    value_strides: tl.tuple,
    index: tl.tensor,
    index_stride: tl.tensor,
    real: tl.tensor,
    real_stride: tl.tensor,
    seats: tl.tuple,
    stores: tl.tuple,
    sinks: tl.tensor,
    softcap: tl.tensor,
    sink_logits: tl.tensor,
    codes: tl.tuple,
    calibrated: tl.tuple,
    workspace: tl.tuple,
    least_part: tl.tensor,
    repeats: tl.constexpr,
    queries: tl.constexpr,
    head_dim: tl.constexpr,
    channels: tl.constexpr,
    frequency_count: tl.constexpr,
    frequency_block: tl.constexpr,
    block: tl.constexpr,
    most_parts: tl.constexpr,
) -> None:
    kv_head, row, part, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    group, before = find_seat(seats, row, kv_head)
    held_keys, held_values, slots = open_store(stores, group, before, head_dim)
    token = tl.load(index + row * index_stride).to(tl.int32)

    # The exact parts come first. The cut between the two stores can cost one part more.
    exact = tl.minimum(token + 1, slots)
    if codes is None:
        size = tl.cdiv(tl.maximum(tl.cdiv(exact, splits), least_part), block) * block
        parts = tl.cdiv(exact, size)
    else:
        ever = tl.maximum(token + 1 - pick_number(codes[5], group), 0)
        coded = tl.minimum(ever, pick_number(codes[0][2], group))
        size = tl.cdiv(tl.maximum(tl.cdiv(exact + coded, splits - 1), least_part), block) * block
        parts = tl.cdiv(exact, size) + tl.cdiv(coded, size)
    exact_parts = tl.cdiv(exact, size)
    if part >= parts:
        return

    member, channel = tl.arange(0, queries), tl.arange(0, channels)
    head, pair = kv_head * repeats + member, row.to(tl.int64) * tl.num_programs(0) + kv_head
    wanted = (member < repeats)[:, None] & (channel < head_dim)[None, :]
    places = (pair * repeats + member)[:, None] * head_dim + channel[None, :]  # in an output
    query_tile = tl.load(head_of(query, query_strides, row, head)[:, None] + channel[None, :], wanted, 0)

    state, new_slot = begin(queries, channels), slot_of(token, slots, sinks)
    if part == 0:
        key = tl.load(head_of(keys, key_strides, row, kv_head) + channel, channel < head_dim, 0)
        value = tl.load(head_of(values, value_strides, row, kv_head) + channel, channel < head_dim, 0)
        kept = (channel < head_dim) & (tl.load(real + row * real_stride) != 0)
        tl.store(held_keys + new_slot.to(tl.int64) * head_dim + channel, key, kept)
        tl.store(held_values + new_slot.to(tl.int64) * head_dim + channel, value, kept)
        new_score = tl.sum(query_tile.to(tl.float32) * key.to(tl.float32)[None, :], 1)[:, None]
        state = absorb_one(state, tl.sum(to_scores(new_score, softcap, head_dim), 1), value.to(tl.float32)[None, :])
        if sink_logits is not None:
            state = absorb_one(state, tl.load(sink_logits + head, member < repeats, 0).to(tl.float32) * LOG2_E, 0.0)
    span = part * size, tl.minimum((part + 1) * size, exact)
    state = _exact_part(state, query_tile, held_keys, held_values, span, new_slot, softcap, head_dim, block)

    if codes is not None:  # noqa: SIM102 - decided when it compiles
        if part >= exact_parts:
            first = ever - coded + (part - exact_parts) * size
            coded_span = first, tl.minimum(first + size, ever)
            _, coded_query, wave_weights, frequencies, value_means = calibrated
            number = tl.arange(0, frequency_block)
            is_wave = (member < repeats)[:, None] & (number < frequency_count)[None, :]
            of_cos = wave_weights + (pair * repeats + member)[:, None] * (2 * frequency_count) + number[None, :]
            waves = (
                tl.load(frequencies + number, number < frequency_count, 0),
                tl.load(of_cos, is_wave, 0),
                tl.load(of_cos + frequency_count, is_wave, 0),
                sinks,
            )
            turned = tl.load(coded_query + places, wanted, 0).to(query_tile.dtype)
            coded_top, coded_total, coded_sums = _quantized_part(
                state, turned, codes, group, before, coded_span, waves, softcap, head_dim, block
            )
            mean = tl.load(value_means + 2 * kv_head * head_dim + channel, channel < head_dim, 0)
            state = coded_top, coded_total, coded_sums + coded_total[:, None] * mean[None, :]

    top, total, sums = state
    if workspace is None:
        tl.store(output + places, sums / total[:, None], wanted)
    else:
        all_sums, all_stats, arrivals = workspace
        entry = (pair * repeats + member) * splits + part
        tl.store(all_sums + entry[:, None] * channels + channel[None, :], sums, (member < repeats)[:, None])
        tl.store(all_stats + 2 * entry, top, member < repeats)
        tl.store(all_stats + 2 * entry + 1, total, member < repeats)
        tl.debug_barrier()  # one thread announces the writes of all
        if tl.atomic_add(arrivals + pair, 1, sem="acq_rel", scope="gpu") == parts - 1:
            for other in range(repeats):
                line = pair * repeats + other
                coded_output = None
                if calibrated is not None:
                    coded_output = calibrated[0] + line * head_dim
                merge_parts(
                    output + line * head_dim,
                    coded_output,
                    all_sums + line * splits * channels,
                    all_stats + line * splits * 2,
                    exact_parts,
                    parts,
                    head_dim,
                    channels,
                    most_parts,
                )


@cache
def busy_programs(device: torch.device) -> int:
    """How many keep the device busy. The interpreter cuts heads as finely as any device could."""
    if device.type != "cuda":
        return 2**31
    return _PROGRAMS_PER_PROCESSOR * torch.cuda.get_device_properties(device).multi_processor_count


def _splits(stores: Sequence[torch.Tensor], rows: Sequence[torch.Tensor]) -> int:
    """The most parts of any head, such that a part of the longest has one program's share of all the slots."""
    slots = [store.shape[2] for store in stores[::2]]
    if rows:
        slots = [exact + packed.shape[2] for exact, packed in zip(slots, rows[::2], strict=True)]
    total = sum(count * store.shape[0] * store.shape[1] for count, store in zip(slots, stores[::2], strict=True))
    splits = max(slots) // max(total // busy_programs(stores[0].device), LEAST_PART)
    return min(max(splits, 1) + bool(rows), MOST_PARTS)


def decode(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    index: torch.Tensor,
    real: torch.Tensor,
    owners: list[int],
    stores: list[torch.Tensor],
    sinks: int,
    softcap: float | None,
    sink_logits: torch.Tensor | None,
    rows: list[torch.Tensor],
    levels: list[torch.Tensor],
    lags: list[int],
    calibration: list[torch.Tensor],
) -> torch.Tensor:
    """Store the token's `keys` and `values`, and attend. Nothing is checked. The result is shaped like `query`.

    Args:
        query: `[batch, heads, 1, head_dim]`, as `keys` and `values` are with KV heads.
        index: `[batch or 1, 1]`, the token's index in its row. `real`, shaped likewise, says whether to store it.
        owners: The group of each KV head.
        stores: Each group's exact keys and values in turn, contiguous and with room for the token.
        sinks: The tokens in front of each ring.
        softcap: With `sink_logits`, `[heads]`, as in `Scoring`.
        rows: In a low-bit cache, each group's quantized keys and values in turn, with the token that has just left
            the exact window. Those of a group that is not quantized have no slots.
        levels: For each of `rows`, the float32 level of every code.
        lags: For each group, the tokens that are not quantized.
        calibration: With `rows`, a `CalibratedCodec`'s tensors for all KV heads: the keys' `turns`,
            `inverse` and `means`, and the values' `inverse` and `means`.
    """
    (batch, heads, _, head_dim), kv_heads = query.shape, keys.shape[1]
    repeats, channels, splits = heads // kv_heads, padded(head_dim), _splits(stores, rows)
    output = query.new_empty(query.shape, dtype=torch.float32 if calibration else None)
    codes = calibrated = workspace = None
    if rows:
        bits = tuple([opaque(len(table).bit_length() - 1) for table in levels])
        tables = tuple(levels[::2]), tuple(levels[1::2])
        codes = stores_of(rows), *tables, bits[::2], bits[1::2], tuple(map(opaque, lags))
    if calibration:
        frequencies, key_inverse, key_means, value_inverse, value_means = calibration
        turned = query.float().reshape(batch, kv_heads, repeats, head_dim) @ key_inverse.mT
        coded_output = torch.empty_like(turned)
        calibrated = coded_output, turned, turned @ key_means.mT, frequencies, value_means
    if splits > 1:
        sums, stats = (output.new_empty(batch, heads, splits, size, dtype=torch.float32) for size in (channels, 2))
        workspace = sums, stats, output.new_zeros(batch, kv_heads, dtype=torch.int32)
    waves = len(calibration[0]) if calibration else 0
    block = min(max(_BLOCK_BYTES // (channels * query.itemsize), 16), 32 if rows else 64)
    with torch.cuda.device_of(query):
        decode_kernel[kv_heads, batch, splits](
            output,
            *with_strides(query, keys, values),
            *(index, row_stride(index), real, row_stride(real), seats_of(owners), stores_of(stores), sinks),
            *(softcap, sink_logits, codes, calibrated, workspace, LEAST_PART),
            *(repeats, padded(repeats), head_dim, channels, waves, padded(waves), block, MOST_PARTS),
            num_warps=4,
            num_stages=3 if query.itemsize == 2 and channels <= 128 else 2,
        )
    if calibration:
        return (output + (coded_output @ value_inverse).view_as(output)).to(query.dtype)
    return output


# For `torch.compile`, which then knows what the call writes. A direct call costs less.
decode_operator = torch.library.custom_op("strata::gpu_decode", decode, mutates_args=["stores"])
decode_operator.register_fake(lambda query, *others: query.new_empty(query.shape))
