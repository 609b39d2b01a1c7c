"""Turns a kernel into machine code, once for each dtype, and keeps that code on disk."""

import hashlib
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import torch
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from strata.kernels.cpu.intrinsics import FLOATS, INT, INTEGERS, VOID, PointerType
from strata.kernels.cpu.machine import FEATURES

# Sums may be reordered, so that plain loops vectorize. Infinities and NaN keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_LOCK = threading.Lock()
_compiled: dict[tuple[Any, str], Any] = {}

# kernel(arguments, layer, task, scratch, stored) does one task of a stage. `arguments` is the address of its record,
# `layer` a row of the layer table, and `scratch` the thread's own memory. `stored` points nowhere: its type is the
# dtype of the weights and the cache.
Kernel = Callable[[int, Any, int, Any, Any], None]
KERNELS: dict[str, list[Kernel]] = {}  # by kit: those that are compiled together, before the first step that needs any
_DTYPE_FREE: set[Kernel] = set()


def kernel(kit: str, reads_stored: bool = True) -> Callable[[Kernel], Kernel]:
    """Lists a function in a kit. One that reads neither weights nor exact tokens is compiled once for all dtypes."""

    def register(function: Kernel) -> Kernel:
        KERNELS.setdefault(kit, []).append(function)
        if not reads_stored:
            _DTYPE_FREE.add(function)
        return function

    return register


def helper(function: Callable[..., Any]) -> Any:
    """Lets kernels call `function`."""
    return register_jitable(**_OPTIONS)(function)


@cache
def _digest() -> str:
    """Numba would notice a change in a kernel's own file, but not in the files that it draws on."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources + " ".join([numba.__version__, *sorted(FEATURES)]).encode()).hexdigest()[:12]


def _checksum(files: list[Path]) -> bytes:
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest().encode()


def _compile_cached(function: Any, signature: Any) -> Any:
    """Numba runs whatever its files hold, so damaged code would crash the process. Here they get a checksum."""
    folder, name = Path(FunctionCache(function).cache_path), function.__qualname__
    record, pattern = folder / f"{name}.sha256", f"*.{name}-*.nb[ic]"
    files = sorted(folder.glob(pattern))
    if not record.exists() or record.read_bytes() != _checksum(files):
        for path in files:
            path.unlink(missing_ok=True)
    compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
    if not compiled.cache_hits:
        record.write_bytes(_checksum(sorted(folder.glob(pattern))))
    return compiled


def _compile(function: Any, signature: Any, variant: str) -> Any:
    # A cache file for each variant, so that processes which compile different ones never write the same index.
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{variant}_{_digest()}"
    try:
        return _compile_cached(named, signature)
    except Exception:  # no folder can be written, or the disk is full. An error in the code comes again.
        return numba.cfunc(signature, **_OPTIONS)(named)


def address_of(function: Any, signature: Any, variant: str = "any") -> int:
    """Where the machine code of `function` lies, for as long as the process lives."""
    with _LOCK:
        if (function, variant) not in _compiled:
            _compiled[function, variant] = _compile(function, signature, variant)
        return _compiled[function, variant].address


@cache
def kernel_address(function: Kernel, dtype: torch.dtype) -> int:
    name = "float32" if function in _DTYPE_FREE else str(dtype).removeprefix("torch.")
    return address_of(function, VOID(INT, INTEGERS, INT, FLOATS, PointerType(name)), name)
