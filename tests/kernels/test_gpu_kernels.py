"""The Triton kernels equal plain torch, and take turns with it on one cache."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from strata.plan_strata import WIDTHS

from helpers.gpu import DEVICE, UNSHRUNK, assert_equals_plain_torch, cases, needs_kernels, one_layer, small_blocks

pytestmark = needs_kernels


@settings(max_examples=6, phases=UNSHRUNK)
@given(case=cases(), prompt=st.sampled_from([1, 7, 45, 70]))
def test_decoding_equals_plain_torch(case, prompt):
    model, keywords = case
    with small_blocks():
        names = assert_equals_plain_torch(model, [(prompt, False), (1, True), (3, False), (1, True)], **keywords)
    assert names[-1] == "decode"


@pytest.mark.parametrize("code", ["plain", "calibrated"])
def test_decoding_reads_every_width_in_one_launch(code):
    model = one_layer([None] * 4 + [9] * 3, code, repeats=1, head_dim=13)
    model.set_compression(exact_window=2, head_bits=[[*zip(WIDTHS, reversed(WIDTHS), strict=True), None]])
    assert assert_equals_plain_torch(model, [(25, False), (1, True)]) == ["decode"]


@pytest.mark.parametrize("code", [None, "calibrated"])
def test_a_prompt_equals_plain_torch_and_fills_the_cache(code):
    model = one_layer([None, 21], code, repeats=1, head_dim=5)
    with small_blocks():
        assert assert_equals_plain_torch(model, [(50, True), (2, False)], (None, 9)) == ["prefill", "write"]


def test_a_later_chunk_reads_a_wrapped_ring():
    with small_blocks():
        names = assert_equals_plain_torch(one_layer([35, None], repeats=1), [(60, False), (18, True), (2, False)])
    assert names == ["prefill", "write"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_half_precision_equals_plain_torch_to_its_rounding(dtype, tolerance):
    if dtype == torch.bfloat16 and DEVICE.type == "cpu":
        pytest.skip("the interpreter has no arithmetic for bfloat16")
    model = one_layer([None, 6], "plain", dtype=dtype)
    assert assert_equals_plain_torch(model, [(20, True), (1, True)], tolerance=tolerance)[-1] == "decode"


def test_slots_that_are_not_filled_are_not_read():
    model, ids = one_layer([None, 30], key_bits=4, exact_window=12), torch.ones(1, 20, dtype=torch.long, device=DEVICE)
    model.set_attn_implementation("strata_triton")
    logits = []
    for filler in (0, 1):
        with torch.no_grad():
            model(ids, cache=(cache := model.new_cache(300, static=True)))
            for part in cache.layers[0].parts:
                for rows in part.stores[1].states:
                    rows[:, :, 7:] = 255 * filler  # a scale that is NaN
            logits.append(model(ids[:, :1], cache=cache).logits)
    assert torch.equal(*logits)
