"""Vectors in kernels: `+ - * /`, loads and stores, and a power of two."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from strata.kernels.machine import LANES
from strata.kernels.primitives import (
    F32,
    FLOAT,
    FLOATS,
    I32,
    VECTOR,
    VOID,
    Memory,
    PointerType,
    Value,
    call,
    primitive,
    shuffle,
)

WIDE, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
LOG2_E = float(np.log2(np.e))

# 2**x on [-1/2, 1/2], to float32's precision.
_POWER = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=np.polynomial.Polynomial).coef
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
_SMALLEST, _LARGEST = -100.0, 126.0  # exponents. Smaller results would breed subnormal numbers, which are slow.


def multiply_add(builder: ir.IRBuilder, first: Value, second: Value, addend: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", WIDE, first, second, addend)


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


@primitive(VECTOR, VECTOR, VECTOR)
def zero_below(builder: ir.IRBuilder, vector: Value, least: Value) -> Value:
    """NaN stays."""
    return builder.select(builder.fcmp_ordered("<", vector, least), WIDE(0.0), vector)


def _fold(builder: ir.IRBuilder, vector: Value, join: Callable[..., Any]) -> Value:
    while (half := vector.type.count // 2) > 0:
        vector = join(*(shuffle(builder, vector, vector, list(range(first, first + half))) for first in (0, half)))
    return builder.extract_element(vector, I32(0))


@primitive(FLOAT, VECTOR)
def total(builder: ir.IRBuilder, vector: Value) -> Value:
    return _fold(builder, vector, builder.fadd)


@primitive(FLOAT, VECTOR)
def largest(builder: ir.IRBuilder, vector: Value) -> Value:
    return _fold(builder, vector, partial(_larger, builder))


@primitive(VECTOR, VECTOR)
def exp2(builder: ir.IRBuilder, exponent: Value) -> Value:
    """Zero for a very small exponent, finite for a very large one, and NaN for NaN."""
    exponent = builder.select(builder.fcmp_ordered("<", WIDE(_LARGEST), exponent), WIDE(_LARGEST), exponent)
    shifted = builder.fadd(exponent, WIDE(_ROUNDER + 127))  # 127 is the bias of float32's exponent
    fraction = builder.fsub(exponent, builder.fsub(shifted, WIDE(_ROUNDER + 127)))
    power = WIDE(float(_POWER[-1]))
    for coefficient in _POWER[-2::-1]:
        power = multiply_add(builder, power, fraction, WIDE(float(coefficient)))
    whole = builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), WIDE)
    return builder.select(builder.fcmp_ordered("<", exponent, WIDE(_SMALLEST)), WIDE(0.0), builder.fmul(power, whole))
