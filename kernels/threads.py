"""Runs compiled code on several threads at once, by preference on torch's own.

After each operator, torch's OpenMP threads spin for a while. A second pool would fight them for the cores.
"""

import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _openmp() -> Any:
    """The entry point of the OpenMP runtime that torch has loaded, or None."""
    if (parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)) is not None:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="strata")


@cache
def yield_address() -> int:
    """Of the system's function that gives the core to another thread."""
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def run_together(function: int, argument: int, threads: int) -> None:
    """Call the C function at `function` on at most `threads` threads, and return when all have."""
    if threads > 1 and (parallel := _openmp()) is not None:
        parallel(function, argument, threads, 0)
        return
    work = _Work(function)
    others = [_pool(os.getpid()).submit(work, argument) for _ in range(threads - 1)]
    try:
        work(argument)
    finally:  # also after Ctrl-C, since the caller is about to free what they work on
        wait(others)
