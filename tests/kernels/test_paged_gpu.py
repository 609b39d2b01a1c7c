"""The Triton kernels over an engine's pages, against the reference in plain torch, in Triton's interpreter."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings

pytest.importorskip("triton")

from strata.kernels.gpu import launch, paged_attention
from strata.plan_strata import WIDTHS

from helpers.gpu import UNSHRUNK
from helpers.paged import Case, assert_equals_the_reference, cases, one_layer

pytestmark = pytest.mark.skipif(not launch.IS_INTERPRETED, reason="the pages of these tests are on the CPU")
prepare = partial(paged_attention.PagedAttention, device=torch.device("cpu"))


@pytest.fixture(autouse=True, scope="module")
def _small_parts():
    """So that a few dozen tokens make several blocks and parts."""
    with mock.patch.multiple(paged_attention, LEAST_PART=16, _BLOCK_BYTES=0, _MOST_SPLITS=2):
        yield


@settings(max_examples=3, phases=UNSHRUNK)
@given(cases(head_dims=(5, 13, 24), widths=WIDTHS, most_tokens=35))
def test_any_step_writes_the_references_bytes_and_gives_its_attention(case):
    assert_equals_the_reference(prepare, case, torch.float32)


@pytest.mark.parametrize(
    ("dtype", "stored", "bits", "tolerance"),
    [
        (torch.float32, torch.float32, [(3, 8), (5, 2)], 3e-5),
        (torch.float16, torch.float16, [(4, 6), None], 4e-3),
        (torch.float32, torch.float8_e4m3fn, None, 3e-5),
    ],
)
def test_a_prompt_and_then_decoding_in_parts(dtype, stored, bits, tolerance):
    model = one_layer([None, 40], bits, head_dim=16, exact_window=5, repeats=1)
    assert_equals_the_reference(prepare, Case(model, [(50, 1), (1, 3)], 2.0, True), dtype, stored, tolerance)
