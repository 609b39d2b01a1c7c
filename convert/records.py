"""Dataclasses from stored JSON, checked against their type hints."""

import math
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from strata.errors_strata import StrataError


def build_record(kind: Any, value: Any, place: str) -> Any:
    """`value` as the type `kind`. Keys that a later release added are passed over."""
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and NoneType in inner):
        return value
    if origin is UnionType:
        return build_record(inner[0], value, place)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints, names = get_type_hints(kind), [field.name for field in fields(kind) if field.name in value]
        try:
            return kind(**{name: build_record(hints[name], value[name], f"{place}.{name}") for name in names})
        except TypeError as error:
            raise StrataError(f"{place} lacks a key ({str(error).rpartition(': ')[2]}).") from error
    if origin is dict and isinstance(value, dict):
        return {key: build_record(inner[1], item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list) and (origin is list or (origin is tuple and len(value) == len(inner))):
        return origin(build_record(inner[0], item, place) for item in value)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise StrataError(f"{place} cannot be {value!r:.40}.")
