"""The CPU kernels with a window for each head, against plain torch."""

import pytest
import torch

from strata.kernels import interface
from strata.quantization_strata import find_coder

from helpers.kernels import (
    DTYPES,
    assert_follows_plain_torch,
    assert_reads_a_cache_as_plain_torch,
    busy_model,
    counting_passes,
    on_any_processor,  # noqa: F401
)
from helpers.quantization import with_centers
from helpers.tiny import chunked_logits, left_pad, random_ids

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


@pytest.mark.parametrize("bits", [None, 4])
def test_a_checkpoint_that_describes_its_groups_in_their_first_form_gets_the_same(bits, monkeypatch):
    model, ids = with_centers(busy_model(**MIXED).set_compression(bits, bits, 9)), random_ids(1, 30)
    expected, make = chunked_logits(model, ids, [20, 1]), interface.Pass
    coder = bits and find_coder(model.config.plan.quantizer, model.config.head_size, ids.device, torch.float32)
    low_bit = bits and interface.LowBit(9, coder.rotation, [coder.by_width[bits].levels] * 2)

    def first_form(layer):
        rings = [own for own in layer.heads if own.window]
        whole = next((own for own in layer.heads if not own.window), interface.Heads(None, ()))
        numbers = [own + 2 + len(rings) - len(layer.heads) if layer.heads[own].window else 0 for own in layer.local]
        stores, groups = [whole.exact, (), whole.quantized, ()], [interface.Group(*own[:3]) for own in rings]
        return interface.Layer(layer.weights[:22], numbers, stores, layer.centers, groups)

    monkeypatch.setattr(interface, "tabulate", lambda layers: list(map(first_form, layers)))
    monkeypatch.setattr(interface, "Pass", lambda *args: make(*args[:7], low_bit))
    cache = model.new_cache(30)  # which never grows, as such a checkpoint's code would make a new table
    assert torch.equal(chunked_logits(model, ids, [20, 1], cache=cache), expected)
