"""What the model's side of the kernels guards: other people's modes, new fields, and weights that change meanwhile."""

import dataclasses
import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from strata import StrataConfig, StrataForCausalLM, kernels_strata
from strata.kernels import decoder

from helpers.kernels import busy_model, counting_passes, on_any_processor  # noqa: F401
from helpers.tiny import assert_same, left_pad, random_ids, tiny_config

IDS = random_ids(1, 9)


def test_a_function_mode_sees_every_linear_layer_but_a_default_device_keeps_the_kernels():
    class Counter(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += function is torch.nn.functional.linear
            return function(*args, **kwargs or {})

    model = busy_model()
    with Counter() as counter:
        model(IDS)
    assert counter.calls == 4 * 7 + 1
    with torch.device("cpu"), counting_passes() as passes:
        model(IDS)
    assert passes


def test_every_field_of_the_config_is_listed_or_has_no_value_on_our_decoder():
    assert all(default is None for _, default in kernels_strata._unknown_fields(StrataConfig))
    listed = kernels_strata.IMPLEMENTED_FIELDS | kernels_strata.OUTSIDE_FIELDS
    assert listed <= {field.name for field in dataclasses.fields(StrataConfig)}


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_the_kernels_step_aside_once_a_field_that_they_do_not_know_is_set(softcap):
    class Later(StrataConfig):
        attention_softcap: float | None = None

    model = StrataForCausalLM(Later(**tiny_config().to_dict(), attention_softcap=softcap)).eval()
    with counting_passes() as passes:
        model(IDS)
    assert bool(passes) == (softcap is None)


@pytest.mark.parametrize("way", ["assign", "data"])
def test_weights_that_are_replaced_during_a_step_live_until_it_ends(way, monkeypatch):
    model, run = busy_model(), decoder.Pass.run
    expected = model.model(IDS).last_hidden_state
    storages = [StorageWeakRef(weight.untyped_storage()) for weight in model.model.layers.parameters()]

    def replace_then_run(*args):  # as another thread might
        if way == "assign":
            model.load_state_dict({name: own.clone() for name, own in model.state_dict().items()}, assign=True)
        for weight in model.parameters():
            weight.data = weight.data.clone()
        gc.collect()
        assert not any(storage.expired() for storage in storages)
        return run(*args)

    monkeypatch.setattr(decoder.Pass, "run", replace_then_run)
    assert torch.equal(model.model(IDS).last_hidden_state, expected)
    assert all(storage.expired() for storage in storages)


def test_hidden_states_leave_the_kernels_in_the_callers_columns():
    model, (ids, mask) = busy_model(position_embedding="rotary"), left_pad([random_ids(12), random_ids(5, seed=1)])
    with counting_passes() as passes:
        actual = model(ids, mask, output_hidden_states=True).hidden_states
    with model.using_plain_torch():
        expected = model(ids, mask, output_hidden_states=True).hidden_states
    assert passes
    assert_same(*([states[mask.bool()] for states in own] for own in (actual, expected)), 2e-4)
