"""Finding and reading rows in a serving engine's pages. `kernels/pages.py` says how those are laid out."""

from typing import Any, NamedTuple

from llvmlite import ir

from strata.kernels.cpu.compiling import helper
from strata.kernels.cpu.intrinsics import (
    I8,
    I16,
    I32,
    I64,
    INT,
    Floats,
    Integers,
    Pointer,
    Value,
    load,
    pointer_like,
    primitive,
    reader,
    store,
)
from strata.kernels.cpu.machine import LANES


class Pages(NamedTuple):
    address: int
    page_bytes: int
    slabs: Integers  # for each: the address of its block table, the entries of a request there, and its block size
    exact_bytes: int  # of an exact channel
    is_looked_up: bool  # whether that is neither float32 nor bfloat16, so that its value is found among the
    numbers: Floats


read_pages = reader(Pages)


def _unsigned_at(kind: ir.Type) -> Any:
    def read(builder: ir.IRBuilder, address: Value) -> Value:
        return builder.zext(builder.load(builder.inttoptr(address, kind.as_pointer())), I64)

    return primitive(INT, INT)(read)


_byte_at, _half_at, _word_at = map(_unsigned_at, (I8, I16, I32))


@helper
def exact_bytes(address: int) -> int:
    return read_pages(address).exact_bytes


@helper
def find_run(address: int, slab: int, request: int, index: int, offset: int, size: int) -> tuple[int, int]:
    """The address of a token's row of `size` bytes, in page 0 if it has no block, and the rows from there on."""
    pages = read_pages(address)
    table, entries, block_size = pages.slabs[3 * slab], pages.slabs[3 * slab + 1], pages.slabs[3 * slab + 2]
    column, slot = divmod(index, block_size)
    block = _word_at(table + 4 * (request * entries + column))
    return pages.address + block * pages.page_bytes + offset + slot * size, block_size - slot


@helper
def has_block(address: int, row: int) -> bool:
    pages = read_pages(address)
    return row >= pages.address + pages.page_bytes


@helper
def read_exact(address: int, target: Pointer, source: int, count: int, stored: Pointer) -> None:
    """So many exact channels, from the address `source` on, as float32."""
    pages, channels, whole = read_pages(address), pointer_like(stored, source), count - count % LANES
    if pages.is_looked_up:
        for place in range(count):
            bits = _byte_at(source + place) if pages.exact_bytes == 1 else _half_at(source + 2 * place)
            target[place] = pages.numbers[bits]
    else:
        for place in range(0, whole, LANES):
            store(target + place, load(channels + place))
        for place in range(whole, count):
            target[place] = channels[place]
