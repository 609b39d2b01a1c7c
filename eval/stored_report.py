"""Reading report.json back."""

import math
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from strata.convert.files import read_json
from strata.convert.versions import check_format
from strata.errors_strata import StrataError
from strata.eval.report import REPORT_FORMAT, REPORT_VERSION, Report


def _build(kind: Any, value: Any, place: str) -> Any:
    """`value` as the type `kind`. Keys that a later release added are passed over."""
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any or (value is None and NoneType in inner):
        return value
    if origin is UnionType:
        return _build(inner[0], value, place)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        hints, names = get_type_hints(kind), [field.name for field in fields(kind) if field.name in value]
        try:
            return kind(**{name: _build(hints[name], value[name], f"{place}.{name}") for name in names})
        except TypeError as error:
            raise StrataError(f"{place} lacks a key ({str(error).rpartition(': ')[2]}).") from error
    if origin is dict and isinstance(value, dict):
        return {key: _build(inner[1], item, f"{place}.{key}") for key, item in value.items()}
    if isinstance(value, list) and (origin is list or (origin is tuple and len(value) == len(inner))):
        return origin(_build(inner[0], item, place) for item in value)
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise StrataError(f"{place} cannot be {value!r:.40}.")


def read_report(path: Path) -> Report:
    """`path` is the file, or the folder that holds it."""
    path = path / "report.json" if path.is_dir() else path
    content = read_json(path)
    try:
        check_format(content if isinstance(content, dict) else {}, REPORT_FORMAT, REPORT_VERSION, "report")
        return _build(Report, content, "report")
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error


def read_confirmation(path: Path) -> Report:
    """A report with a verdict, and with the names that a card gives beside it."""
    report = read_report(path)
    try:
        names = [
            report.provenance["data"]["confirmation"]["name"],
            report.provenance.get("reference", {"name": ""})["name"],
        ]
    except (KeyError, TypeError):
        names = [None]
    if report.verdict is None or not all(isinstance(name, str) for name in names):
        raise StrataError(f"{path} holds no confirmation. Give the --out folder of `strata confirm`.")
    return report
