"""A model that does not fit one device, on stand-in devices whose tensors refuse to mix."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata
from strata import StrataError
from strata.convert.spreading import connect
from strata.runtime import device as devices
from strata.runtime import memory
from strata.runtime.scoring import StrataScorer

from helpers.commands import plant_few_contexts
from helpers.stand_in_device import DEVICE, stand_in_device
from helpers.tiny import assert_same, left_pad, random_ids, tiny_model

QUICK = {"documents": 8, "calibration_documents": 1, "recall_probes": 1, "times": 3, "margin": 9, "store": False}
QUICK |= {"questions": 0, "calibration_questions": 0, "replies": False, "generation": False, "fp8": False}


@pytest.fixture
def room(monkeypatch):
    """Makes the stand-in the accelerator. Call it with each device's free bytes."""
    plant_few_contexts(monkeypatch)

    def give(free):
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: DEVICE)
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
        monkeypatch.setattr(memory, "free_bytes", lambda device: int(free))

    return give


@pytest.fixture
def used(monkeypatch):
    """The devices of the weights, in each pass that is scored."""
    seen, states = set(), StrataScorer.states

    def noted(scorer, tokens):
        seen.update([frozenset(str(weight.device) for weight in scorer.model.parameters())])
        return states(scorer, tokens)

    monkeypatch.setattr(StrataScorer, "states", noted)
    return seen


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize(("free", "indices"), [(2, [0, 0, 0, 0]), (1, [0, 0, 1, 1]), (0.4, [0, 1, 2, 2])])
def test_the_fewest_devices_are_taken_and_each_holds_its_layers_cache(room, free, indices):
    model = tiny_model(torch.float32, position_embedding="rotary", key_bits=8, exact_window=3)
    ids, mask = left_pad([random_ids(20), random_ids(13, seed=1)])
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, attention_mask=mask, **options).logits
    room(free * weight_bytes(model))
    with stand_in_device(3):
        devices.place(model, DEVICE, None, may_spread=True)
        cache = model.new_cache()
        for _ in range(2):  # the second goes back
            found = model.generate(ids.to(DEVICE), attention_mask=mask.to(DEVICE), cache=cache, **options).logits
            assert_same(torch.stack(found).cpu(), torch.stack(expected), 0.05)
        assert [layer.stores[0][0].states[0].device.index for layer in cache.layers] == indices


def test_weights_that_fit_on_no_devices_are_refused(room):
    room(1000)
    with stand_in_device(2), pytest.raises(StrataError, match=r"The weights take .* 2 lazy devices have"):
        devices.place(tiny_model(torch.float32), DEVICE, None, may_spread=True)


@pytest.mark.parametrize("hosted", [False, True])
def test_shrink_spreads_a_model_or_takes_it_as_it_was_spread(source, data, tmp_path, room, used, hosted):
    expected = strata.shrink(source, tmp_path / "cpu", data=data, device="cpu", hosted=hosted, **QUICK)
    model = AutoModelForCausalLM.from_pretrained(source)
    room(weight_bytes(model))
    with stand_in_device(2):
        used.clear()
        if hosted:
            model.to(DEVICE).model.layers[-1].to("lazy:1")
            given = {"model": connect(model), "tokenizer": AutoTokenizer.from_pretrained(source)}
        else:
            given = {"model": source}
        found = strata.shrink(**given, out=tmp_path / "spread", data=data, hosted=hosted, **QUICK)
    assert used == {frozenset({"lazy:0", "lazy:1"})}
    assert found.perplexity.reference == pytest.approx(expected.perplexity.reference, rel=1e-4)
    assert found.selection.estimated_kl == pytest.approx(expected.selection.estimated_kl, rel=0.1)
    assert strata.verify(tmp_path / "spread").failures == []
