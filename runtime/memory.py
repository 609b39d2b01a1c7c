"""A device's memory: how much is free, how much a run takes, and how fast it can be read."""

import ctypes
import gc
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from strata.kernels.lookup import find_kernels
from strata.runtime.timing import seconds

BANDWIDTH_BYTES = 2**30  # far more than any processor caches
_ROW = 512  # values
_CGROUP = Path("/sys/fs/cgroup")
# The limit, the use, and the line of memory.stat that counts what can be reclaimed, in versions 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)


def _number_after(label: str, path: Path) -> int:
    if (found := re.search(rf"^{label}\s+(\d+)", path.read_text(), re.MULTILINE)) is None:
        raise OSError(f"{path} has no {label}")
    return int(found[1])


def free_bytes(device: torch.device) -> int:
    """On a CPU this heeds a container's limit, past which the system kills the process without an error."""
    if device.type in ("cuda", "xpu"):
        return getattr(torch, device.type).mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    for limit, used, statistics, reclaimable in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such group, or no limit
            room = int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text())
            free = min(free, room + _number_after(reclaimable, _CGROUP / statistics))
    return free


def settled_bytes(device: torch.device) -> int:
    """The memory in use, once all that is unused has been given back."""
    gc.collect()
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.empty_cache()
        return module.current_allocated_memory() if device.type == "mps" else module.memory_allocated(device)
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return psutil.Process().memory_info().rss


@contextmanager
def _sampling(read: Callable[[], int]) -> Iterator[Callable[[], int]]:
    """For systems that keep no peak which can be reset. It may miss one of less than 10 ms."""
    samples, stop = [read()], threading.Event()

    def sample() -> None:
        while not stop.wait(0.01):
            samples.append(read())

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield lambda: max(*samples, read())
    finally:
        stop.set()
        sampler.join()


def _reset_resident_peak() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


@contextmanager
def watching_peak(device: torch.device) -> Iterator[Callable[[], int]]:
    """Gives a function for the most memory in use since the block began. On a CPU, that is resident memory."""
    if device.type not in ("cpu", "mps"):
        module = torch.get_device_module(device)
        module.reset_peak_memory_stats(device)
        yield lambda: module.max_memory_allocated(device)
    elif device.type == "cpu" and _reset_resident_peak():
        yield lambda: 1024 * _number_after("VmHWM:", Path("/proc/self/status"))
    else:
        resident = psutil.Process().memory_info
        with _sampling(torch.mps.current_allocated_memory if device.type == "mps" else lambda: resident().rss) as peak:
            yield peak


class Bandwidth:
    """Reads a large buffer in each way that the device has, and reports the fastest."""

    def __init__(self, device: torch.device) -> None:
        rows = max(min(BANDWIDTH_BYTES, free_bytes(device) // 8) // (4 * _ROW), 1)
        self.buffer = buffer = torch.ones(rows, _ROW, dtype=torch.float32, device=device)
        self.readers: list[Callable[[], torch.Tensor]] = [buffer.sum]
        if (kernels := find_kernels(device, torch.float32, 1)) is not None:
            self.readers.append(lambda: kernels.linear(buffer[:1], rows, buffer.data_ptr(), 0)[0, 0])

    def measure(self) -> float:
        """Bytes a second."""
        passes = 1 if self.buffer.is_cpu else 16  # an accelerator reads it in less than a millisecond

        def read(reader: Callable[[], torch.Tensor]) -> None:
            float([reader() for _ in range(passes)][-1])  # waits for the device

        return passes * self.buffer.nbytes / min(seconds(partial(read, reader)) for reader in self.readers * 2)
