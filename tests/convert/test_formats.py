"""Stored JSON: its size limits, and records checked against their types."""

import gzip
import tracemalloc
from dataclasses import dataclass, field

import pytest

from strata import StrataConfig, StrataError
from strata.convert import formats
from strata.convert.formats import build_record, read_json
from strata.convert.plan import read_plan
from strata.eval.report import read_report
from strata.selection.headquotient import audit


@dataclass(frozen=True)
class Inner:
    interval: tuple[float, float]


@dataclass(frozen=True)
class Outer:
    count: int
    inner: Inner | None = None
    notes: list[str] = field(default_factory=list)


def test_a_record_gets_its_types_and_skips_keys_of_later_releases():
    stored = {"count": 2, "inner": {"interval": [1, 2.5], "later": 0}, "later": 0}
    assert build_record(Outer, stored, "x") == Outer(2, Inner((1.0, 2.5)))


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({}, "x lacks a key ('count')."),
        ({"count": 1.5}, "x.count cannot be 1.5."),
        ({"count": 1, "notes": [3]}, "x.notes cannot be 3."),
        ({"count": 1, "inner": {"interval": [0, float("inf")]}}, "x.inner.interval cannot be inf."),
        ({"count": 1, "inner": {"interval": [0]}}, "x.inner.interval cannot be [0]."),
        ([], "x cannot be []."),
    ],
)
def test_a_wrong_value_is_refused_by_its_place(stored, message):
    with pytest.raises(StrataError) as error:
        build_record(Outer, stored, "x")
    assert str(error.value) == message


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[" * 50_000, "nested too deeply"),
        ("9" * 5000, "too many digits"),
        ("{\n\n1}", "line 3, column 1"),
        ("", "line 1"),
    ],
    ids=["deep", "digits", "syntax", "empty"],
)
def test_json_that_cannot_be_parsed_is_refused(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(StrataError, match=message):
        read_json(tmp_path / "a.json")


@pytest.fixture
def huge(tmp_path):
    """Two gigabytes of spaces, in two megabytes."""
    (tmp_path / "huge.json").write_bytes(gzip.compress(b" " * 2**23) * 256)
    return tmp_path / "huge.json"


def test_a_plan_is_read_no_further_than_its_limit(huge):
    tracemalloc.start()
    with pytest.raises(StrataError, match="longer than the limit of 50,000,000 characters for a plan"):
        read_plan(huge, StrataConfig().plan)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * formats.MAX_PLAN_SIZE


def test_a_report_and_an_audit_have_limits_too(huge, monkeypatch):
    with pytest.raises(StrataError, match="longer than the limit of 200,000,000 characters"):
        read_report(huge)
    monkeypatch.setattr(audit, "MAX_AUDIT_SIZE", 10**6)
    with pytest.raises(StrataError, match="1,000,000 characters for an audit"):
        audit.read_audit(huge)
