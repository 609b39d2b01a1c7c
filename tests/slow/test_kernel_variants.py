"""The CPU kernels on many more shapes and bit widths, and as they are compiled for other processors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata.kernels.cpu import machine

from helpers.kernels import (
    assert_random_compression_follows_plain_torch,
    assert_random_layers_follow_plain_torch,
    on_any_processor,  # noqa: F401
)


def test_layers_of_many_shapes_equal_plain_torch():
    assert_random_layers_follow_plain_torch(examples=100)


def test_layers_and_counts_equal_plain_torch_under_many_kinds_of_compression():
    assert_random_compression_follows_plain_torch(examples=100)


# Runs in a new process. With "wide" it takes AVX-512's tile shapes, which LLVM then splits to fit this processor,
# and the order of reading and the search of codes that this processor does not take.
_ELSEWHERE = """
import sys, torch
from strata.kernels.cpu import machine
if sys.argv[1] == "wide":
    machine.LANES, machine.ROWS, machine.FEATURES = 16, 8, machine.FEATURES | {"wide"}
    machine.IS_AMD = machine.READS_IN_ORDER = not machine.READS_IN_ORDER
from strata.kernels.cpu import readiness
readiness.is_faster = lambda *step: True
from helpers.kernels import assert_follows_plain_torch, assert_reads_a_cache_as_plain_torch, busy_model, on_threads
from helpers.kernels import assert_integer_products_are_exact, assert_pairs_are_close
from helpers.quantization import with_calibration
from helpers.tiny import left_pad, random_ids
with torch.no_grad(), on_threads(2):
    model = busy_model(position_embedding="rotary", head_dim=86, hidden_size=41, local_window=50)
    ids, mask = left_pad([random_ids(180), random_ids(77, seed=1)])
    assert_follows_plain_torch(model, ids, [150, 1, 1, 2, 9], mask)
    for bits in [(2, 3), (3, 4), (4, 5), (5, 6), (6, 8), (8, 2)] * (sys.argv[2] == "quantized"):
        model = with_calibration(model) if bits == (5, 6) else model
        assert_reads_a_cache_as_plain_torch(model.set_compression(*bits, 9, 0.01), ids, mask)
    if sys.argv[2] == "quantized" and machine.LANES == 8:
        assert_integer_products_are_exact(examples=10)
        assert_pairs_are_close(examples=10)
    for group in [1, 2, 3, 4, 7] * (sys.argv[1] == "wide"):
        model = busy_model(head_dim=64, num_attention_heads=2 * group, num_key_value_heads=2, head_modes=None)
        assert_follows_plain_torch(model, ids[:1], [170, 1, 1, 2, 3], mask[:1])
    if sys.argv[1] == "wide":
        assert_reads_a_cache_as_plain_torch(model.set_compression(8, 8, 9), ids, mask)
print(machine.LANES)
"""


def lanes_elsewhere(tiles, steps, cache, **environment):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)} | environment
    command = [sys.executable, "-c", _ELSEWHERE, tiles, steps]
    return int(subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment))


def test_the_widest_tiles_and_the_other_order_of_reading_give_the_same(tmp_path):
    assert lanes_elsewhere("wide", "exact", tmp_path) == 16


def test_the_narrowest_tiles_give_the_same(tmp_path):
    assert lanes_elsewhere("own", "quantized", tmp_path, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == 4


@pytest.mark.skipif("avx512f" not in machine.FEATURES, reason="the other tests run this processor's own tiles")
def test_the_tiles_and_the_lookup_of_avx2_give_the_same(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    assert lanes_elsewhere("own", "quantized", tmp_path, **avx2) == 8


# AVX-512's tiles of codes. Of its instructions that LLVM cannot split, two act on each half apart, as AVX2's do, and
# the third is spelled out.
_IN_HALVES = """
from llvmlite import ir
from strata.kernels.cpu import machine
machine.LANES, machine.ROWS, machine.FEATURES = 16, 8, machine.FEATURES | {"avx512bw"}
from strata.kernels.cpu import intrinsics
HALVES = {"llvm.x86.avx512.pshuf.b.512": "pshuf.b", "llvm.x86.avx512.pmaddw.d.512": "pmadd.wd"}
def permutation(module, words):
    if "permutation" not in module.globals:
        function = ir.Function(module, ir.FunctionType(words, [words, words]), "permutation")
        function.linkage, builder = "internal", ir.IRBuilder(function.append_basic_block())
        function.attributes.add("noinline")  # a copy in each place takes minutes to compile
        found, indices = words(None), builder.and_(function.args[1], words(31))
        for lane in map(intrinsics.I32, range(32)):
            level = builder.extract_element(function.args[0], builder.extract_element(indices, lane))
            found = builder.insert_element(found, level, lane)
        builder.ret(found)
    return module.globals["permutation"]
def call(builder, name, result, *args, whole=intrinsics.call):
    if name == "llvm.x86.avx512.permvar.hi.512":
        return builder.call(permutation(builder.module, result), args)
    if name not in HALVES:
        return whole(builder, name, result, *args)
    size, half = args[0].type.count // 2, ir.VectorType(result.element, result.count // 2)
    parts = [[intrinsics.shuffle(builder, own, own, [*range(at, at + size)]) for own in args] for at in (0, size)]
    found = [whole(builder, "llvm.x86.avx2." + HALVES[name], half, *part) for part in parts]
    return intrinsics.shuffle(builder, *found, [*range(result.count)])
intrinsics.call = call
"""
_CODES = """
from strata.kernels.cpu.codec import compile_readers
from helpers.kernels import assert_integer_products_are_exact
assert compile_readers(4, 64)[0] and not compile_readers(4, 32)[0]
assert_integer_products_are_exact(examples=10)
"""
# And its tiles of long steps, with the two instructions that VNNI has as one.
_LONG_STEPS = """
from strata.kernels.cpu import pairwise
pairwise.HAS_PAIRS = True
from helpers.kernels import assert_pairs_are_close
from helpers.outliers import IN_ATTENTION, IN_PRODUCTS, LIMIT, SCALES, attention_ratio, product_ratios
assert_pairs_are_close(examples=10)
for scale in SCALES:
    assert max(ratio for kind in IN_PRODUCTS for ratio in product_ratios(kind, scale)) < LIMIT
    assert max(attention_ratio(kind, scale) for kind in IN_ATTENTION) < LIMIT
"""


@pytest.mark.skipif(machine.LANES != 8 or "avx2" not in machine.FEATURES, reason="it stands in for AVX-512 on AVX2")
@pytest.mark.parametrize("check", [_CODES, _LONG_STEPS], ids=["codes", "long steps"])
def test_integer_products_in_the_shapes_of_avx512_give_the_same(tmp_path, check):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", _IN_HALVES + check]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)


@pytest.mark.skipif("avx512vbmi" not in machine.FEATURES, reason="the other tests run this processor's own")
def test_integer_dot_products_of_the_first_avx512_give_the_same(tmp_path):
    features = ",".join(f"+{name}" for name in ["avx", "avx2", "fma", "avx512f", "avx512bw", "avx512dq", "avx512vl"])
    variables = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": features}
    check = "from helpers.kernels import assert_integer_products_are_exact as check; check(examples=10)"
    subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[1], env=os.environ | variables, check=True)
