"""The gross faults of a free reply: a loop, no end, and a tool call that does not parse."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

LOOPS, RUNS_ON, BREAKS_CALL = FAULTS = ("loops", "runs on", "breaks a tool call")

_GRAM, _STRETCH, _SHORTEST = 4, 128, 32  # tokens
_FRESH = 0.5  # of the n-grams in a reply's last stretch, below which it loops
_EARLY = 2 / 3  # of the limit. Where the other reply ends later than this, one that meets the limit is only long.
_TAGGED_CALL = re.compile(r"<function=([\w.-]+)>.*?</function>|<invoke name=\"([\w.-]+)\">.*?</invoke>", re.DOTALL)
_PYTHON_CALL = re.compile(r"\[\s*([\w.]+)\(.*\)\s*\]", re.DOTALL)


class FreeReply(NamedTuple):
    tokens: int
    limit: int
    has_ended: bool
    loops: bool
    has_call: bool

    def faults_beside(self, other: "FreeReply") -> set[str]:
        """Those that the other model's reply to the same prompt does not have."""
        found = {
            LOOPS: self.loops and not other.loops,
            RUNS_ON: not self.has_ended and other.has_ended and other.tokens <= _EARLY * self.limit,
            BREAKS_CALL: other.has_call and not self.has_call,
        }
        return {fault for fault, holds in found.items() if holds}


def is_loop(tokens: Sequence[int]) -> bool:
    last = list(tokens[-_STRETCH:])
    grams = [tuple(last[start : start + _GRAM]) for start in range(len(last) - _GRAM + 1)]
    return len(last) >= _SHORTEST and len(set(grams)) < _FRESH * len(grams)


def has_call(answer: str, prompt: str) -> bool:
    """Whether `answer` calls a tool that `prompt` names, in JSON, in tags or as Python.

    A JSON object with no name counts too, since some formats give the name before it.
    """
    if (start := answer.find("{")) >= 0:
        with suppress(ValueError, RecursionError):
            call, _ = json.JSONDecoder().raw_decode(answer, start)
            call = call.get("function") if isinstance(call.get("function"), dict) else call
            is_named = not {"arguments", "parameters"}.isdisjoint(call)
            return not is_named or (isinstance(call.get("name"), str) and call["name"] in prompt)
    if tagged := _TAGGED_CALL.search(answer):
        return (tagged[1] or tagged[2]) in prompt
    if called := _PYTHON_CALL.search(answer):
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            return bool(ast.parse(called[0], mode="eval")) and called[1] in prompt
    return False
