"""Adds operations to Numba's language, each as a few LLVM instructions. Its own has no vectors and no bfloat16."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from strata.kernels.machine import LANES, READS_IN_ORDER

Value = Any  # an LLVM value while code is emitted; in a kernel, the number, vector or pointer that it stands for

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
ADDRESS = I8.as_pointer()


class PointerType(types.Type):
    """Points at float32 or bfloat16 values. Either kind is read and written as float32."""

    def __init__(self, element: str) -> None:
        self.itemsize = {"float32": 4, "bfloat16": 2}[element]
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
    itemsize: int

    def __add__(self, offset: Value) -> "Memory":
        size = self.builder.mul(I64(offset) if isinstance(offset, int) else offset, I64(self.itemsize))
        return Memory(self.builder, self.builder.gep(self.address, [size]), self.itemsize)

    def _as(self, kind: ir.Type) -> Value:
        return self.builder.bitcast(self.address, kind.as_pointer())

    def load(self, lanes: int = 1) -> Value:
        builder, floats, words = self.builder, shaped(F32, lanes), shaped(I32, lanes)
        if self.itemsize == 4:
            return builder.load(self._as(floats), align=4)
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

    def prefetch(self, distance: Value) -> None:
        """Ask for the line that lies `distance` bytes on. An address outside the buffer does no harm."""
        line = self.builder.gep(self.address, [distance])
        locality = 2 if READS_IN_ORDER else 3  # into the second-level cache, or the first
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
                Memory(builder, arg, kind.itemsize) if isinstance(kind, PointerType) else arg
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
