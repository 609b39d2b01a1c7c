"""Raw memory in kernels: `pointer + n`, `pointer[i]`, and the records in which a kernel gets its arguments."""

import operator
import struct
from functools import cache
from typing import Annotated, Any, get_args, get_type_hints

from llvmlite import ir
from numba import types
from numba.core import cgutils

from strata.kernels.primitives import (
    ADDRESS,
    F32,
    FLOAT,
    FLOATS,
    I32,
    I64,
    INT,
    INTEGERS,
    VOID,
    Memory,
    PointerType,
    Value,
    bfloat16_bits,
    primitive,
)

# Fields of a record. Python puts a contiguous tensor there, and the kernel finds a pointer to its values.
Floats = Annotated[Any, FLOATS]
Integers = Annotated[Any, INTEGERS]
Pointer = Any  # to float32 or bfloat16 values


@primitive(PointerType, PointerType, INT, operator=operator.add)
def _advance(builder: ir.IRBuilder, memory: Memory, offset: Value) -> Value:
    return (memory + offset).address


@primitive(FLOAT, PointerType, INT, operator=operator.getitem)
def _get(builder: ir.IRBuilder, memory: Memory, offset: Value) -> Value:
    return (memory + offset).load()


@primitive(VOID, PointerType, INT, FLOAT, operator=operator.setitem)
def _set(builder: ir.IRBuilder, memory: Memory, offset: Value, value: Value) -> None:
    (memory + offset).store(value)


@primitive(PointerType, PointerType, INT)
def pointer_like(builder: ir.IRBuilder, like: Memory, address: Value) -> Value:
    return builder.inttoptr(address, ADDRESS)


@primitive(INTEGERS, INT)
def integers_at(builder: ir.IRBuilder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


@primitive(INTEGERS, FLOATS)
def integers_in(builder: ir.IRBuilder, memory: Memory) -> Value:
    """Working memory, to be used for integers of two floats each."""
    return builder.bitcast(memory.address, I64.as_pointer())


@primitive(INT, PointerType)
def itemsize(builder: ir.IRBuilder, memory: Memory) -> Value:
    return I64(memory.itemsize)


@primitive(FLOAT, PointerType, FLOAT)
def rounded_like(builder: ir.IRBuilder, like: Memory, value: Value) -> Value:
    """What would be read back after storing `value` there."""
    return value if like.itemsize == 4 else builder.bitcast(builder.shl(bfloat16_bits(builder, value), I32(16)), F32)


@cache
def _field_types(record: type) -> list[types.Type]:
    hints = get_type_hints(record, include_extras=True).values()
    return [{int: INT, bool: INT, float: FLOAT}.get(hint) or get_args(hint)[1] for hint in hints]


@cache
def _packer(record: type) -> struct.Struct:
    return struct.Struct("=" + "".join("f4x" if kind is FLOAT else "q" for kind in _field_types(record)))


def pack(record: tuple[Any, ...]) -> bytes:
    """A NamedTuple, eight bytes to a field."""
    fields = [field if isinstance(field, (int, float)) else field.data_ptr() for field in record]
    return _packer(type(record)).pack(*fields)


def reader(record: type) -> Any:
    """The kernel function that turns the address of a packed `record` back into one."""
    kinds = _field_types(record)
    stored = {INT: I64, FLOAT: F32, FLOATS: ADDRESS, INTEGERS: I64.as_pointer()}
    result = types.BaseTuple.from_types(kinds, record)

    @primitive(result, INT)
    def read(builder: ir.IRBuilder, address: Value) -> Value:
        fields = [
            builder.load(builder.inttoptr(builder.add(address, I64(8 * place)), stored[kind].as_pointer()))
            for place, kind in enumerate(kinds)
        ]
        return (cgutils.pack_array if len(set(kinds)) == 1 else cgutils.pack_struct)(builder, fields)

    return read
