"""Runs a list of stages for each of several layers, in one call that never returns to Python.

Threads draw numbered tasks from one counter, and count the finished ones in another. A task starts once all tasks of
the stages that it depends on are counted. Unlike a barrier, that works with however many threads turn up.

The threads are by preference torch's own. After each operator they spin for a while, and a second pool would fight
them for the cores.
"""

import ctypes
import math
import os
import sys
import threading
from array import array
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from llvmlite import ir

from strata.kernels.cpu.compiling import Kernel, address_of, kernel_address
from strata.kernels.cpu.intrinsics import (
    I64,
    INT,
    VOID,
    Floats,
    Value,
    call_at,
    call_kernel,
    integers_at,
    pack,
    primitive,
    reader,
)
from strata.kernels.cpu.machine import LINE

_SPINS = 20_000  # looks at the counter before a waiting thread starts to offer its core to others
_DRAWN, _FINISHED, _THREADS = 0, 2 * LINE, 4 * LINE  # the counters' offsets, apart so that they share no line
_ALWAYS_MAPPED = 2**23  # floats, from which malloc takes fresh pages. numpy asks for huge ones, which fault far less.
_RECENT = 8  # programs that a thread keeps
_Made = TypeVar("_Made")
_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Stage(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]  # the kernel's record
    tasks: int
    scratch: int = 0  # floats that a task needs
    waits: bool = True  # False lets it run beside the stage before it


class _Entry(NamedTuple):
    kernel: int
    arguments: int
    first: int  # its tasks' numbers within a layer
    end: int
    needs: int  # the tasks of its layer that must have finished


class _Job(NamedTuple):
    entries: int
    layer_tasks: int
    scratch: Floats
    scratch_size: int
    give_way: int


class _Call(NamedTuple):
    job: int
    table: int
    row_bytes: int
    layers: int
    counters: int


_read_entry, _read_job, _read_call, _ENTRY_BYTES = reader(_Entry), reader(_Job), reader(_Call), 8 * len(_Entry._fields)


@primitive(INT, INT)
def _count(builder: ir.IRBuilder, address: Value) -> Value:
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), I64(1), "acq_rel")


@primitive(INT, INT)
def _look(builder: ir.IRBuilder, address: Value) -> Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@primitive(VOID, INT)
def _call(builder: ir.IRBuilder, address: Value) -> None:
    call_at(builder, address)


def _work(address: int) -> None:
    call = _read_call(address)
    job = _read_job(call.job)
    scratch = job.scratch + _count(call.counters + _THREADS) * job.scratch_size
    while True:
        layer, task = divmod(_count(call.counters + _DRAWN), job.layer_tasks)
        if layer >= call.layers:
            return
        place = job.entries
        while task >= _read_entry(place).end:
            place += _ENTRY_BYTES
        entry, spins = _read_entry(place), 0
        while _look(call.counters + _FINISHED) < layer * job.layer_tasks + entry.needs:
            spins += 1
            if spins > _SPINS:
                _call(job.give_way)
        row = integers_at(call.table + layer * call.row_bytes)
        call_kernel(entry.kernel, entry.arguments, row, task - entry.first, scratch)
        _count(call.counters + _FINISHED)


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
def _yield_address() -> int:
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


def _address(buffer: "array[int]") -> int:
    return buffer.buffer_info()[0]


def floats(*shape: int) -> torch.Tensor:
    """Unset working memory, whatever torch's default dtype and device are."""
    if (count := math.prod(shape)) < _ALWAYS_MAPPED:
        return torch.empty(shape, dtype=torch.float32, device="cpu")
    memory = torch.from_numpy(np.empty(count + LINE // 4, np.float32))
    return memory.narrow(0, -memory.data_ptr() % LINE // 4, count).view(shape)


def prepare_threads() -> None:
    """Compile the loop in which they draw their tasks."""
    address_of(_work, VOID(INT))
    _yield_address()


class Table:
    """A row of integers for each layer, which tells the stages where its tensors lie."""

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        self.layers, self.size = len(rows), max(map(len, rows))
        self.values = array("q", chain(*([*row, *[0] * (self.size - len(row))] for row in rows)))


class Program:
    """Stages, packed for the threads. It can run again and again, in one call at a time."""

    def __init__(self, stages: Sequence[Stage], dtype: torch.dtype) -> None:
        records, self._stages = [pack(stage.arguments) for stage in stages], stages  # which keep their tensors alive
        self._arguments, self._entries = array("q", b"".join(records)), array("q")
        place, tasks, needs = _address(self._arguments), 0, 0
        for stage, record in zip(stages, records, strict=True):
            needs = tasks if stage.waits else needs
            self._entries.extend(_Entry(kernel_address(stage.kernel, dtype), place, tasks, tasks + stage.tasks, needs))
            place, tasks = place + len(record), tasks + stage.tasks
        self._threads, size = torch.get_num_threads(), -(-max(stage.scratch for stage in stages) // LINE) * LINE
        self._scratch, self._work = floats(self._threads, size), address_of(_work, VOID(INT))
        self._job = array("q", pack(_Job(_address(self._entries), tasks, self._scratch, size, _yield_address())))

    def run(self, table: Table, first: int = 0, layers: int | None = None) -> None:
        """Run all stages for one row of `table`, then for the next: for so many `layers`, or for all."""
        counters, row_bytes = array("q", bytes(6 * LINE)), 8 * table.size
        rows = _address(table.values) + first * row_bytes
        call = array("q", _Call(_address(self._job), rows, row_bytes, layers or table.layers, _address(counters)))
        run_together(self._work, _address(call), self._threads)


def run_stages(stages: Sequence[Stage], rows: Sequence[Sequence[int]], dtype: torch.dtype) -> None:
    Program(stages, dtype).run(Table(rows))


class _Recent(threading.local):
    def __init__(self) -> None:
        self.made: dict[Hashable, Any] = {}


_recent = _Recent()


def reused(key: Hashable, make: Callable[[], _Made]) -> _Made:
    """What `make` last gave this thread for `key`. For the programs of brief steps, which take long to build."""
    made, key = _recent.made, (key, torch.get_num_threads())
    if (found := made.get(key)) is None:
        if len(made) >= _RECENT:
            del made[next(iter(made))]
        with torch.inference_mode(False):  # or a later step, outside that mode, could not write its buffers
            found = made[key] = make()
    return found
