"""What the model's side of the kernels guards: other people's modes, new fields, and weights that change meanwhile."""

import copy
import dataclasses
import gc
import pickle

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from strata import StrataConfig, StrataError, StrataForCausalLM
from strata.kernels import cpu_backend, cpu_weights
from strata.kernels.cpu import decoder, interface

from helpers.kernels import busy_model, counting_passes, on_any_processor  # noqa: F401
from helpers.tiny import assert_same, chunked_logits, left_pad, random_ids, tiny_config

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
    assert all(default is None for _, default in cpu_backend._unknown_fields(StrataConfig))
    listed = cpu_backend.IMPLEMENTED_FIELDS | cpu_backend.OUTSIDE_FIELDS
    assert "verdict_reach" in listed  # which every confirmed folder sets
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
            model.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True)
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
    assert_same(*([states[mask.bool()] for states in layers] for layers in (actual, expected)), 2e-4)


def _swap(model):
    weight = model.model.layers[1].mlp.up_proj.weight
    torch.utils.swap_tensors(weight, torch.nn.Parameter(2 * weight))


def _exchange(model):
    model.model.layers[0].mlp, model.model.layers[1].mlp = model.model.layers[1].mlp, model.model.layers[0].mlp


def _replace_store(model, cache):
    states = cache.layers[2].parts[0].stores[0].states
    states[1] = 2 * states[1]


BETWEEN_TOKENS = {
    "written": lambda model, cache: model.model.layers[1].mlp.up_proj.weight.mul_(2),
    "data": lambda model, cache: setattr(model.model.norm.weight, "data", 2 * model.model.norm.weight),
    "swapped": lambda model, cache: _swap(model),
    "exchanged": lambda model, cache: _exchange(model),
    "head": lambda model, cache: setattr(model, "lm_head", torch.nn.Linear(*model.lm_head.weight.shape[::-1])),
    "norm's hook": lambda model, cache: model.model.norm.register_forward_hook(lambda module, args, output: -output),
    "store": _replace_store,
}


@pytest.mark.parametrize("change", BETWEEN_TOKENS)
def test_a_change_between_two_tokens_is_seen(change):
    model = busy_model()
    chunked_logits(model, IDS, [7, 1], cache=(cache := model.new_cache()))
    unchanged = copy.deepcopy(model)(IDS[:, :1], cache=copy.deepcopy(cache)).logits
    BETWEEN_TOKENS[change](model, cache)
    with model.using_plain_torch():
        expected = model(IDS[:, :1], cache=copy.deepcopy(cache)).logits
    with counting_passes() as passes:
        assert_same(model(IDS[:, :1], cache=cache).logits, expected, 1e-4)
    assert passes
    assert not torch.allclose(expected, unchanged, atol=1e-3)


def test_a_plan_that_is_edited_in_place_between_two_tokens_is_refused():
    model = busy_model()
    chunked_logits(model, IDS, [7, 1], cache=(cache := model.new_cache()))
    modes = model.config.head_modes[0]
    modes[0] = "LOCAL" if modes[0] == "GLOBAL" else "GLOBAL"
    with pytest.raises(StrataError, match="other head modes"):
        model(IDS[:, :1], cache=cache)


def test_a_later_token_neither_walks_the_layers_nor_builds_a_program(monkeypatch):
    model = busy_model()
    chunked_logits(model, IDS, [7, 1], cache=(cache := model.new_cache()))
    for owner, name in [(cpu_weights.Weights, "fields"), (decoder, "Program"), (interface, "tabulate")]:
        monkeypatch.setattr(owner, name, None)
    with counting_passes() as passes:
        model(IDS[:, :1], cache=cache)
    assert passes


def test_plans_of_other_windows_take_turns_without_a_walk_of_the_layers(monkeypatch):
    model = busy_model()
    chunked_logits(model, IDS, [7, 1], cache=model.new_cache())
    monkeypatch.setattr(cpu_weights.Weights, "fields", None)
    model.config.local_window += 1
    model.config.sink_tokens += 1
    with counting_passes() as passes:
        model(IDS[:, :1], cache=model.new_cache())
    assert passes


def test_what_is_remembered_keeps_no_module_or_cache_alive_and_is_not_copied():
    model = busy_model()
    chunked_logits(model, IDS, [7, 1], cache=(cache := model.new_cache()))
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)
    tensors = [model.model.layers[0].mlp.up_proj.weight, cache.layers[0].parts[0].stores[0].states[0]]
    storages = [StorageWeakRef(tensors.pop().untyped_storage()) for _ in range(2)]
    model.model.layers[0].mlp = torch.nn.Identity()
    cache.reset()
    assert all(storage.expired() for storage in storages)


def test_logits_of_one_token_outlive_the_next():
    model, cache = busy_model(), busy_model().new_cache()
    first = model(IDS[:, :1], cache=cache, output_hidden_states=True)
    kept = [tensor.clone() for tensor in (first.logits, *first.hidden_states)]
    model(IDS[:, 1:2], cache=cache)
    assert all(map(torch.equal, kept, (first.logits, *first.hidden_states)))
