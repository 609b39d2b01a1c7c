"""One group's code for its keys or its values, as the kernels find it."""

from array import array
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from strata.kernels.cpu.code_tiles import SPAN, byte_table
from strata.kernels.cpu.compiling import address_of, helper
from strata.kernels.cpu.dequantize import row_bytes, table
from strata.kernels.cpu.integer_readers import add_integers, score_integers
from strata.kernels.cpu.intrinsics import (
    ADDRESS,
    FLOATS,
    INT,
    VOID,
    Floats,
    Memory,
    Pointer,
    PointerType,
    Value,
    call_at,
    pack,
    primitive,
    reader,
)
from strata.kernels.cpu.kv_cache import Attention, Head, find_codec
from strata.kernels.cpu.pairwise import CAN_PAIR
from strata.kernels.cpu.readers import add, expand, score
from strata.kernels.cpu.turning import phase_tables


class Calibrated(NamedTuple):
    """A row holds `vector @ basis - phases(index) @ means`. The first three are contiguous and float32."""

    basis: torch.Tensor  # [heads of the group, head_dim, head_dim]
    inverse: torch.Tensor
    means: torch.Tensor  # [heads of the group, 2 * frequencies, head_dim]
    turns: torch.Tensor  # [frequencies], in 2**32 parts of a turn. For values, just 0.


class Code(NamedTuple):
    bits: int
    levels: Floats  # their `table`
    factors: Floats  # the same, or their `byte_table`, for `score` and `add`
    edges: Floats  # between the positive ones
    score: int  # the addresses of its readers
    add: int
    expand: int
    frequencies: int
    basis: Floats
    inverse: Floats
    means: Floats
    turns: Floats
    phases: Floats


def compile_readers(bits: int, head_dim: int | None = None) -> tuple[bool, list[int]]:
    """Whether they take integers, and their addresses. `head_dim` is given for integer levels."""
    takes_integers = CAN_PAIR and head_dim is not None and head_dim % SPAN == 0
    variant = f"codes{bits}x{head_dim}" if takes_integers else f"codes{bits}"
    signature = VOID(FLOATS, FLOATS, INT, PointerType(variant), FLOATS, INT, INT, FLOATS, INT)
    functions = (score_integers, add_integers, expand) if takes_integers else (score, add, expand)
    return takes_integers, [address_of(function, signature, variant) for function in functions]


@lru_cache(maxsize=256)
def _level_fields(levels: torch.Tensor, head_dim: int | None) -> tuple[Any, ...]:
    """A `Code`'s first fields, which all groups of one width share."""
    bits, positive, floats = len(levels).bit_length() - 1, levels[: len(levels) // 2], table(levels)
    takes_integers, readers = compile_readers(bits, head_dim)
    edges = (positive[1:] + positive[:-1]) / 2
    return bits, floats, byte_table(levels) if takes_integers else floats, edges, *readers


class Codec:
    """For float32 `levels`, by code. Integer ones are a unit times whole numbers to 127, or odd ones to 255."""

    def __init__(self, levels: torch.Tensor, calibrated: Calibrated, has_integer_levels: bool = True) -> None:
        basis, inverse, means, turns = calibrated
        shared = _level_fields(levels, basis.shape[-1] if has_integer_levels else None)
        self.code = Code._make((*shared, len(turns), basis, inverse, means, *phase_tables(tuple(turns.tolist()))))
        self._record = array("q", pack(self.code))
        self.address = self._record.buffer_info()[0]


_read_code = reader(Code)


@helper
def find_code(job: Attention, layer: Any, head: Head, which: int) -> tuple[Code, int]:
    """The code of a head's keys for 0, or of its values for 1, and the bytes of a row."""
    code = _read_code(find_codec(layer, head, which))
    return code, row_bytes(job.head_dim, code.bits)


@helper
def find_matrices(job: Attention, code: Code, head: Head) -> tuple[Pointer, Pointer, Pointer]:
    """Its basis, the inverse of that, and its means."""
    square = head.place * job.head_dim * job.head_dim
    return code.basis + square, code.inverse + square, code.means + head.place * 2 * code.frequencies * job.head_dim


@primitive(VOID, INT, FLOATS, FLOATS, INT, INT, FLOATS, INT, INT, FLOATS, INT)
def call_reader(
    builder: ir.IRBuilder,
    function: Value,
    out: Memory,
    inputs: Memory,
    group: Value,
    rows: Value,
    levels: Memory,
    depth: Value,
    count: Value,
    scratch: Memory,
    digits: Value,
) -> None:
    pointer = builder.inttoptr(rows, ADDRESS)
    call_at(builder, function, out, inputs, group, pointer, levels, depth, count, scratch, digits)
