"""The processor that Numba compiles for, and the register tiles that suit it."""

from numba import config
from numba.core.codegen import get_host_cpu_features

_CHOSEN = config.CPU_FEATURES  # type: ignore[attr-defined]
_LISTED = get_host_cpu_features() if _CHOSEN is None else _CHOSEN
FEATURES = frozenset(name[1:] for name in _LISTED.split(",") if name.startswith("+"))

LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4  # float32 values in a vector register
LINE = 64  # bytes in a cache line

# A tile keeps ROWS x COLUMNS sums in registers, and needs COLUMNS + 1 more for its operands: 28 of 32, or all 16.
ROWS = 8 if FEATURES & {"avx512f", "neon"} else 4
COLUMNS = 3

FEW_TOKENS = 32  # up to here, a step waits for memory more than for arithmetic

HAS_BFLOAT16 = "avx512bf16" in FEATURES  # products, which torch then takes through oneDNN

IS_AMD = "sse4a" in FEATURES

# AMD's processors with AVX-512 read memory fastest as one run, strictly in order, or with a prefetch of every line into
# the second-level cache. Intel's, and AMD's older ones, are given a few distant runs at once.
READS_IN_ORDER = IS_AMD and "avx512f" in FEATURES

# They also multiply pairs of bfloat16 as quickly as single floats. Intel's have that instruction at half the rate.
PAIRS_BFLOAT16 = READS_IN_ORDER and HAS_BFLOAT16
