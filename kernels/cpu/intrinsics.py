"""What kernels need and Numba's language lacks: raw pointers, bfloat16, vectors, and records of arguments.

Each operation is a `primitive`: a function that emits a few LLVM instructions.
"""

import inspect
import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Annotated, Any, get_args, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from strata.kernels.cpu.machine import LANES, LINE, READS_IN_ORDER

Value = Any  # an LLVM value while code is emitted; in a kernel, the number, vector or pointer that it stands for

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
ADDRESS = I8.as_pointer()


class PointerType(types.Type):
    """Points at float32, bfloat16 or int8 values, which are read as float32. The first two are also written so.

    Or at the bytes of quantized rows, as in "codes5" or "codes5x64". Their width, and their channels if those are
    named, are then constants of the compiled code.
    """

    def __init__(self, element: str) -> None:
        bits, _, channels = element.removeprefix("codes").partition("x")
        self.bits, self.channels = (
            {"float32": 32, "bfloat16": 16, "int8": 8}.get(element) or int(bits),
            int(channels or 0),
        )
        super().__init__(f"strata.Pointer({element})")


class VectorType(types.Type):
    """`LANES` float32 values in one register."""


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, ADDRESS)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(F32, LANES))


FLOATS, VECTOR, INTEGERS = PointerType("float32"), VectorType("strata.Vector"), types.CPointer(types.int64)
INT, FLOAT, VOID = types.int64, types.float32, types.void


def shaped(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: Value) -> Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def shuffle(builder: ir.IRBuilder, first: Value, second: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def bfloat16_bits(builder: ir.IRBuilder, value: Value) -> Value:
    """Rounded to the nearest, and ties to even, as torch does."""
    bits = builder.bitcast(value, I32)
    odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, I32(0x7FFF))), I32(16))
    return builder.select(builder.fcmp_unordered("uno", value, value), I32(0x7FC0), rounded)


@dataclass(frozen=True)
class Memory:
    """A pointer, as the code that emits instructions sees it. Offsets count values, not bytes."""

    builder: ir.IRBuilder
    address: Value
    bits: int
    channels: int = 0

    @property
    def itemsize(self) -> int:
        return -(-self.bits // 8)

    def __add__(self, offset: Value) -> "Memory":
        size = self.builder.mul(I64(offset) if isinstance(offset, int) else offset, I64(self.itemsize))
        return replace(self, address=self.builder.gep(self.address, [size]))

    def _as(self, kind: ir.Type) -> Value:
        return self.builder.bitcast(self.address, kind.as_pointer())

    def read(self, kind: ir.Type) -> Value:
        """The bits as they lie, at any address."""
        return self.builder.load(self._as(kind), align=1)

    def load(self, lanes: int = 1) -> Value:
        builder, floats, words = self.builder, shaped(F32, lanes), shaped(I32, lanes)
        if self.itemsize == 4:
            return builder.load(self._as(floats), align=4)
        if self.itemsize == 1:
            return builder.sitofp(builder.load(self._as(shaped(I8, lanes)), align=1), floats)
        halves = builder.load(self._as(shaped(I16, lanes)), align=2)
        return builder.bitcast(builder.shl(builder.zext(halves, words), words(16)), floats)

    def load_run(self, lanes: int, vectors: int) -> list[Value]:
        """So many vectors, one after the other."""
        return [(self + vector * lanes).load(lanes) for vector in range(vectors)]

    def store(self, value: Value) -> None:
        """Only single values can be narrowed to bfloat16."""
        if self.itemsize == 2:
            value = self.builder.trunc(bfloat16_bits(self.builder, value), I16)
        self.builder.store(value, self._as(value.type), align=self.itemsize)

    def prefetch(self, distance: Value, is_early: bool = False, is_read_once: bool = False) -> None:
        """Ask for the line that lies `distance` bytes on. An address outside the buffer does no harm.

        It goes to the first-level cache, or if it `is_early` to the second. One that `is_read_once` evicts little else.
        """
        line = self.builder.gep(self.address, [distance])
        locality = 0 if is_read_once else 2 if READS_IN_ORDER or is_early else 3
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(locality), I32(1))


def _formal(wanted: Any, given: types.Type) -> types.Type | None:
    """The type in which an argument is passed, or None if it does not fit."""
    if wanted is PointerType:
        return given if isinstance(given, PointerType) else None
    families = {INT: types.Integer | types.Boolean, FLOAT: types.Float}
    return wanted if given == wanted or isinstance(given, families.get(wanted, ())) else None


def primitive(result: Any, *parameters: Any, operator: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that emits instructions callable from kernels, which leave out its first argument, the builder.

    `PointerType` stands for either kind of pointer, and as the result for the kind of the first argument.
    With `operator`, kernels call it by that operator.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def typer(*given: types.Type) -> Any:
            formal: list[Any] = [_formal(*pair) for pair in zip(parameters, given, strict=True)]
            return None if None in formal else (formal[0] if result is PointerType else result)(*formal)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: list[Value]) -> Value:
            args = [
                Memory(builder, arg, kind.bits, kind.channels) if isinstance(kind, PointerType) else arg
                for arg, kind in zip(args, signature.args, strict=True)
            ]
            emitted = emit(builder, *args)
            return context.get_dummy_value() if result is VOID else emitted

        names = list(inspect.signature(emit).parameters.values())[1:]
        typer.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
        type_callable(operator or emit)(lambda context: typer)
        lower_builtin(operator or emit, *parameters)(lower)
        return emit

    return register


# Pointers: `pointer + n` and `pointer[i]`, and the records in which a kernel gets its arguments.

# Fields of a record. Python puts a contiguous tensor there, and the kernel finds a pointer to its values.
Floats = Annotated[Any, FLOATS]
Integers = Annotated[Any, INTEGERS]
Pointer = Any  # to values of any of those kinds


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


@primitive(PointerType("int8"), INT)
def int8_at(builder: ir.IRBuilder, address: Value) -> Value:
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


@primitive(INT, PointerType)
def bits_of(builder: ir.IRBuilder, memory: Memory) -> Value:
    return I64(memory.bits)


@primitive(INT, PointerType)
def channels_of(builder: ir.IRBuilder, memory: Memory) -> Value:
    return I64(memory.channels)


@primitive(INT, PointerType)
def address_in(builder: ir.IRBuilder, memory: Memory) -> Value:
    return builder.ptrtoint(memory.address, I64)


@primitive(VOID, INT, INT, INT)
def copy_bytes(builder: ir.IRBuilder, target: Value, source: Value, count: Value) -> None:
    cgutils.raw_memcpy(builder, builder.inttoptr(target, ADDRESS), builder.inttoptr(source, ADDRESS), count, 1)


@primitive(INT, INT, INT)
def fetch(builder: ir.IRBuilder, address: Value, size: Value) -> Value:
    """Ask early for the lines that begin within so many bytes. Returns the address after those."""
    first, end = builder.and_(builder.add(address, I64(LINE - 1)), I64(-LINE)), builder.add(address, size)
    with cgutils.for_range_slice(builder, first, end, I64(LINE)) as (line, _):
        Memory(builder, builder.inttoptr(line, ADDRESS), 8).prefetch(I64(0), is_early=True)
    return end


@primitive(VOID, INT, INT)
def fetch_lines(builder: ir.IRBuilder, address: Value, count: Value) -> None:
    """So many from `address` on. Unlike `fetch`, it takes the same branches wherever that lies."""
    with cgutils.for_range_slice(builder, I64(0), builder.mul(count, I64(LINE)), I64(LINE)) as (distance, _):
        Memory(builder, builder.inttoptr(address, ADDRESS), 8).prefetch(distance, is_early=True)


def call_at(builder: ir.IRBuilder, address: Value, *args: Value) -> None:
    """Call compiled code that returns nothing."""
    args = tuple(arg.address if isinstance(arg, Memory) else arg for arg in args)
    kind = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(builder.inttoptr(address, kind.as_pointer()), args)


@primitive(VOID, INT, INT, INTEGERS, INT, FLOATS)
def call_kernel(
    builder: ir.IRBuilder, address: Value, arguments: Value, layer: Value, task: Value, scratch: Memory
) -> None:
    call_at(builder, address, arguments, layer, task, scratch, ADDRESS(None))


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


# Vectors: `+ - * /`, loads and stores, and a power of two.

WIDE, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
LOG2_E = float(np.log2(np.e))

# 2**x on [-1/2, 1/2], to float32's precision.
_POWER = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=np.polynomial.Polynomial).coef
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_SMALLEST, _LARGEST = -100.0, 126.0  # exponents. Smaller results would breed subnormal numbers, which are slow.


def multiply_add(builder: ir.IRBuilder, first: Value, second: Value, addend: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", WIDE, first, second, addend)


def polynomial(builder: ir.IRBuilder, coefficients: Any, vector: Value) -> Value:
    """The lowest power comes first."""
    result = WIDE(float(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        result = multiply_add(builder, result, vector, WIDE(float(coefficient)))
    return result


def _larger(builder: ir.IRBuilder, first: Value, second: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _arithmetic(instruction: str, builder: ir.IRBuilder, first: Value, second: Value) -> Value:
    return getattr(builder, instruction)(first, second, flags=["contract"])


for _operator, _name in {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul"}.items():
    primitive(VECTOR, VECTOR, VECTOR, operator=_operator)(partial(_arithmetic, _name))
primitive(VECTOR, VECTOR, VECTOR, operator=operator.truediv)(partial(_arithmetic, "fdiv"))
maximum = primitive(VECTOR, VECTOR, VECTOR)(_larger)


@primitive(VECTOR, PointerType)
def load(builder: ir.IRBuilder, memory: Memory) -> Value:
    return memory.load(LANES)


@primitive(VOID, FLOATS, VECTOR)
def store(builder: ir.IRBuilder, memory: Memory, vector: Value) -> None:
    memory.store(vector)


@primitive(VECTOR, FLOAT)
def splat(builder: ir.IRBuilder, value: Value) -> Value:
    single = builder.insert_element(WIDE(None), value, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


@primitive(VECTOR, VECTOR)
def magnitude(builder: ir.IRBuilder, vector: Value) -> Value:
    return call(builder, f"llvm.fabs.v{LANES}f32", WIDE, vector)


@primitive(VECTOR, VECTOR, VECTOR)
def zero_below(builder: ir.IRBuilder, vector: Value, least: Value) -> Value:
    """NaN stays."""
    return builder.select(builder.fcmp_ordered("<", vector, least), WIDE(0.0), vector)


@primitive(VECTOR, VECTOR, VECTOR)
def falls_short(builder: ir.IRBuilder, vector: Value, least: Value) -> Value:
    """1 where the magnitude is below `least`, or either is NaN. Elsewhere 0."""
    return builder.select(builder.fcmp_unordered("<", magnitude(builder, vector), least), WIDE(1.0), WIDE(0.0))


def fold(builder: ir.IRBuilder, vector: Value, join: Callable[..., Any]) -> Value:
    while (half := vector.type.count // 2) > 0:
        vector = join(*(shuffle(builder, vector, vector, list(range(first, first + half))) for first in (0, half)))
    return builder.extract_element(vector, I32(0))


@primitive(FLOAT, VECTOR)
def total(builder: ir.IRBuilder, vector: Value) -> Value:
    return fold(builder, vector, builder.fadd)


@primitive(FLOAT, VECTOR)
def largest(builder: ir.IRBuilder, vector: Value) -> Value:
    return fold(builder, vector, partial(_larger, builder))


@primitive(VECTOR, VECTOR)
def exp2(builder: ir.IRBuilder, exponent: Value) -> Value:
    """Zero for a very small exponent, finite for a very large one, and NaN for NaN."""
    exponent = builder.select(builder.fcmp_ordered("<", WIDE(_LARGEST), exponent), WIDE(_LARGEST), exponent)
    shifted = builder.fadd(exponent, WIDE(ROUNDER + 127))  # 127 is the bias of float32's exponent
    fraction = builder.fsub(exponent, builder.fsub(shifted, WIDE(ROUNDER + 127)))
    power = polynomial(builder, _POWER, fraction)
    whole = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), WIDE)
    return builder.select(builder.fcmp_ordered("<", exponent, WIDE(_SMALLEST)), WIDE(0.0), builder.fmul(power, whole))
