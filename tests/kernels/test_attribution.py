"""The sums by window that the estimator takes from a gradient, on the kernels against plain torch."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from strata.attention_strata import Scoring
from strata.selection.attribution import Rounding, WindowMasks, attribute
from strata.selection.masked_attention import Keys
from strata.selection.prefix_cache import seen_by

from helpers.kernels import DTYPES, on_any_processor  # noqa: F401


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=12)
@given(
    shared=st.sampled_from([0, 5, 128, 300]),
    rows=st.sampled_from([1, 3]),
    width=st.sampled_from([1, 24, 140]),
    group=st.sampled_from([1, 3]),
    sharpness=st.sampled_from([1, 4]),
    is_rounded=st.booleans(),
)
@example(shared=300, rows=3, width=24, group=3, sharpness=4, is_rounded=True)
def test_the_kernels_find_torchs_sums(dtype, shared, rows, width, group, sharpness, is_rounded):
    torch.manual_seed(shared)
    seen = [seen_by(shared, torch.empty(rows, width), window, 2).visible for window in (8, 32, 130, None)]
    masks = WindowMasks(sum((~visible).to(torch.uint8) for visible in seen), seen[0], len(seen))
    gradient, query = sharpness * torch.randn(2, 1, 2 * group, rows * width, 16).to(dtype)
    keys = Keys(*(list(torch.randn(2, 1, 2, tokens, 16).to(dtype)) for tokens in (shared, rows * width)))
    rounding = Rounding(torch.rand(2, 2, len(seen[0].T)), torch.randn(2, len(seen[0].T), 16)) if is_rounded else None
    expected = attribute(gradient, query, keys, masks, Scoring(), rounding)
    assert masks.bands is None
    actual = attribute(gradient, query, keys, masks, None, rounding)
    assert masks.bands is not None
    torch.testing.assert_close(
        actual[: 1 + is_rounded], expected[: 1 + is_rounded], rtol=1e-3, atol=2e-5 * sharpness**2
    )
