"""The CPU kernels over an engine's pages, against the reference in plain torch."""

import pytest
import torch
from hypothesis import given, settings

from strata.kernels.cpu_paged import prepare

from helpers.paged import Case, assert_equals_the_reference, cases, one_layer


@settings(max_examples=40)
@given(cases(head_dims=(5, 24, 64), widths=(3, 8), most_tokens=150))
def test_any_step_writes_the_references_bytes_and_gives_its_attention(case):
    assert_equals_the_reference(prepare, case, torch.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.bfloat16, 2e-2)])
def test_heads_of_several_chunks_decode_beside_a_long_prompt(dtype, tolerance):
    bits = [(3, 3), (8, 3), None, None]
    model = one_layer([None, 1200, None, 1100], bits, head_dim=64, exact_window=32, sink_tokens=4, repeats=3)
    case = Case(model, [(1500, 3, 0), (1, 300, 2), (5, 1, 1)])
    assert_equals_the_reference(prepare, case, dtype, tolerance=tolerance)


@pytest.mark.parametrize(
    ("dtype", "stored", "bits"),
    [
        (torch.float16, torch.float16, [(3, 8), None]),
        (torch.float32, torch.float8_e4m3fn, None),
        (torch.bfloat16, torch.float8_e5m2, None),
    ],
)
def test_pages_in_float16_and_fp8_are_read(dtype, stored, bits):
    case = Case(one_layer([None, 21], bits, head_dim=64, exact_window=5), [(40, 1), (1, 30), (2, 1)])
    assert_equals_the_reference(prepare, case, dtype, stored, tolerance=max(torch.finfo(dtype).eps, 3e-5))
