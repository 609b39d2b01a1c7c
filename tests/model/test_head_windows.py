"""Every invariant holds for any mix of windows."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import StrataError, StrataForCausalLM

from helpers.plans import planned_bytes
from helpers.quantization import compressed_logits
from helpers.tiny import assert_same, chunked_logits, random_ids, random_plan, random_windows, tiny_config, tiny_model

MODES = [["LOCAL", "GLOBAL", "LOCAL"], ["LOCAL", "LOCAL", "LOCAL"]]
WINDOWS = [[3, 50, None], [9, 1, 9]]


def mixed(**overrides):
    return tiny_model(**{"num_hidden_layers": 2, "head_modes": MODES, "head_windows": WINDOWS} | overrides)


@settings(max_examples=30)
@given(
    seed=st.integers(0, 99),
    sinks=st.integers(0, 3),
    sizes=st.lists(st.sampled_from([1, 1, 2, 9, 24]), min_size=1, max_size=4),
    compression=st.sampled_from([(), (4, 8, 4), (8, 8, 2, 0.05)]),
    static=st.booleans(),
)
def test_every_path_equals_the_oracle(seed, sinks, sizes, compression, static):
    modes, ids = random_plan(2, 3, seed), random_ids(2, 24, seed=seed)
    model = mixed(head_modes=modes, head_windows=random_windows(modes, seed), sink_tokens=sinks)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) >= 0.2
    cache = model.set_compression(*compression).new_cache(24, static=static)
    for logits in (chunked_logits(model, ids, sizes, mask, cache), model(ids, mask, use_cache=False).logits):
        for row, real in enumerate(mask):
            assert_same(logits[row, real], compressed_logits(model, ids[row, real]))


def test_each_head_holds_its_own_window_and_heads_of_one_window_share_a_store():
    model = mixed()
    model(random_ids(1, 200), cache=(cache := model.new_cache()))
    held = [[stores[0].states[0].shape[1:3] for stores in layer.stores] for layer in cache.layers]
    assert held == [[(1, 200), (1, 5), (1, 8)], [(1, 3), (2, 11)]]
    assert planned_bytes(model.config, 200, torch.float64) == ((200 + 5 + 8 + 3 + 22) * 128, cache.nbytes)


def test_drafts_are_taken_back_from_every_window():
    model, ids = mixed(), random_ids(1, 6).repeat(1, 3)
    assert torch.equal(*(model.generate(ids, max_new_tokens=16, prompt_lookup_num_tokens=n) for n in (4, None)))


def test_a_cache_belongs_to_the_windows_that_have_an_effect():
    model, ids = mixed(), random_ids(1, 4)
    cache = model.new_cache()
    model.set_head_windows([[3, None, 6], [9, 1, 9]])(ids, cache=cache)
    with pytest.raises(StrataError, match="another window"):
        model.set_head_windows(None)(ids, cache=cache)


def test_a_checkpoint_keeps_its_windows(tmp_path):
    model, ids = mixed(), random_ids(1, 20)
    for windows in (WINDOWS, None):
        model.set_head_windows(windows).save_pretrained(tmp_path)
        config = json.loads((tmp_path / "config.json").read_text())
        assert config["head_windows"] == windows
        assert torch.equal(StrataForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("windows", "message"),
    [
        ([[3, 3, 3]], "lists 1 layers"),
        ([[3], [3]], "layer 0 lists 1 heads"),
        ([[3, 0, 3]] * 2, "head 1 has 0"),
        ([[3, 2**70, 3]] * 2, "from 1 to"),
        (3, "one list"),
    ],
)
def test_bad_windows_are_named(windows, message):
    with pytest.raises(StrataError, match=f"head_windows.*{message}"):
        tiny_config(num_hidden_layers=2, head_modes=MODES).set_plan_fields(head_windows=windows)
