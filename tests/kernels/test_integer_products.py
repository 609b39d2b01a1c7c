"""The calibrated code's integer dot products, against float64 on the same rows."""

import copy

import pytest
import torch

from strata.kernels.cpu import codec, pairwise

from helpers.kernels import assert_integer_products_are_exact, busy_model, on_any_processor  # noqa: F401
from helpers.quantization import with_calibration
from helpers.tiny import random_ids

pytestmark = pytest.mark.skipif(not pairwise.CAN_PAIR, reason="needs AVX2 or AVX-512")


def test_every_width_and_code_is_read_to_the_precision_of_the_dtype():
    assert_integer_products_are_exact(examples=20)


def test_only_calibrated_heads_of_whole_vectors_take_integers():
    assert [codec.compile_readers(4, size)[0] for size in (None, 64, 80)] == [False, True, False]


@pytest.mark.parametrize("poisoned", ["query", "key", "value"])
def test_nan_survives_the_rounding_to_integers(poisoned):
    model = with_calibration(busy_model(head_dim=64, num_hidden_layers=1, head_modes=None).set_compression(4, 4, 1))
    model(random_ids(1, 40), cache=(cache := model.new_cache()))
    assert model(random_ids(1, 1), cache=copy.deepcopy(cache)).logits.isfinite().all()
    if poisoned == "query":
        model.model.layers[0].self_attn.q_proj.weight[0, 0] = torch.nan
    else:
        cache.layers[0].stores[0][1].states[poisoned == "value"][0, 0, 9, -2:] = 255
    assert model(random_ids(1, 1), cache=cache).logits.isnan().all()
