"""The CPU kernels with a window for each head, against plain torch."""

import pytest
import torch

from helpers.kernels import (
    DTYPES,
    assert_follows_plain_torch,
    assert_reads_a_cache_as_plain_torch,
    busy_model,
    counting_passes,
    on_any_processor,  # noqa: F401
)
from helpers.quantization import with_centers
from helpers.tiny import left_pad, random_ids

# Layers with three, one and no group beyond the two that every layer can have. One group's heads lie apart.
MIXED = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "num_attention_heads": 12,
    "position_embedding": "rotary",
    "head_modes": [["LOCAL"] * 2 + ["GLOBAL"] + ["LOCAL"] * 3, ["LOCAL"] * 6, ["LOCAL", "GLOBAL"] * 3],
    "head_windows": [[20, 1, 5, None, 20, 600], [11] * 6, [None] * 6],
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_layers_with_any_number_of_groups_equal_plain_torch(dtype):
    ids, mask = left_pad([random_ids(70), random_ids(31, seed=1)])
    assert_follows_plain_torch(busy_model(dtype, **MIXED), ids, [35, 1, 1, 9], mask)


@pytest.mark.parametrize(("bits", "tau"), [(None, 0), (None, 0.2), (4, 0), (8, 0.2)])
def test_each_group_is_read_to_its_own_window_exact_quantized_and_sparse(bits, tau):
    model = with_centers(busy_model(**MIXED).set_compression(bits, bits, 9, tau))
    assert_reads_a_cache_as_plain_torch(model, *left_pad([random_ids(640), random_ids(15, seed=1)]))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"use_cache": False}])
@pytest.mark.parametrize("bits", [None, 4])
def test_every_way_to_generate_gives_plain_torchs_text(options, bits):
    model, ids = with_centers(busy_model(**MIXED).set_compression(bits, bits, 3)), random_ids(1, 10).repeat(1, 3)
    with counting_passes() as passes:
        actual = model.generate(ids, max_new_tokens=12, **options)
    with model.using_plain_torch():
        assert passes
        assert torch.equal(actual, model.generate(ids, max_new_tokens=12, **options))
