"""`explain_backend` names the backend that ran, and the reason of each faster one."""

import copy
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from strata import StrataError, backend_strata
from strata.backend_strata import Backend

from helpers.hosted import hosted_model
from helpers.kernels import (
    busy_model,
    counting_attention,
    counting_passes,
    counting_products,
    on_any_processor,  # noqa: F401
)
from helpers.tiny import assert_same, random_ids

IDS = random_ids(1, 12)


def explained(model, **inputs):
    """Of one step, once it is clear that the kernels did what it says."""
    with counting_passes() as layers, counting_attention() as attention:
        model(IDS, **inputs)
    report = model.explain_backend()
    assert (bool(layers), bool(attention)) == (report.backend == "cpu_layers", report.backend == "cpu_attention")
    return report


def test_before_the_first_step_there_is_nothing_to_explain():
    with pytest.raises(StrataError, match="has not run yet"):
        busy_model().explain_backend()


def test_an_untouched_model_runs_whole_layers():
    assert str(explained(busy_model())) == "Backend: cpu_layers"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda layer: layer.mlp.register_forward_hook(lambda *call: None), "in layer 2, mlp has a hook"),
        (
            lambda layer: setattr(layer.mlp, "up_proj", torch.nn.Sequential(layer.mlp.up_proj)),
            "in layer 2, up_proj was replaced by a torch.nn.modules.container.Sequential",
        ),
        (lambda layer: setattr(layer.input_layernorm, "eps", 0.5), "input_layernorm has another eps"),
    ],
)
def test_a_changed_layer_is_named(change, reason):
    model = busy_model()
    change(model.model.layers[2])
    report = explained(model)
    assert (report.backend, list(report.declined)) == ("cpu_attention", ["cpu_layers"])
    assert reason in report.declined["cpu_layers"]


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda model: torch.enable_grad(), "gradients are enabled"),
        (lambda model: torch.autocast("cpu"), "autocast is on"),
        (lambda model: model.using_plain_torch(), "using_plain_torch"),
        (lambda model: model.using_compression(cache_dtype="float8_e5m2"), "FP8"),
    ],
)
def test_plain_torch_has_the_reason_of_both_cpu_backends_and_the_next_step_its_own(block, reason):
    model = busy_model()
    with block(model):
        report = explained(model)
    assert (report.backend, list(report.declined)) == ("torch", ["cpu_layers", "cpu_attention"])
    assert all(reason in given for given in report.declined.values())
    assert explained(model).backend == "cpu_layers"


def test_the_dtype_the_switch_and_packed_rows_are_reasons(monkeypatch):
    assert "torch.float64" in explained(busy_model(torch.float64)).declined["cpu_attention"]
    packed = {"position_ids": torch.arange(12)[None] % 6, "use_cache": False}
    assert "packed" in explained(busy_model(), **packed).declined["cpu_attention"]
    monkeypatch.setenv("STRATA_KERNELS", "0")
    assert "STRATA_KERNELS=0" in explained(busy_model()).declined["cpu_attention"]


def test_layers_that_are_left_to_torch_are_listed():
    model = busy_model()
    model.model.layers[1].self_attn.router.dropout = torch.nn.Dropout(0.5)
    report = explained(model)
    assert (report.backend, list(report.torch_layers)) == ("cpu_attention", [1])
    assert "Attention on torch in layer 1: dropout is active" in str(report)


def test_a_backend_that_left_every_layer_to_torch_has_not_run():
    report = explained(hosted_model("gemma4_text"))
    assert (report.backend, report.torch_layers) == ("torch", {})
    assert report.declined == {
        "cpu_layers": "a hosted model runs its source's own layers",
        "cpu_attention": "another layer shares the keys",
    }


def test_linear_layers_on_the_kernels_are_reported_under_any_backend():
    model = hosted_model("qwen2").set_compression(cache_dtype="float8_e5m2")
    assert not explained(model).linear_kernels
    with counting_products() as products:
        report = explained(model)
    assert products
    assert str(report).startswith("Backend: torch, with the CPU kernels for large linear layers")


def test_flex_attention_is_asked_first_and_leaves_later_steps_to_the_cpu_kernels():
    model = busy_model(attn_implementation="flex_attention", head_dim=16, local_window=30)
    cache = model.new_cache()
    assert "nothing to skip" in explained(model, cache=cache).declined["flex_attention"]
    report = explained(model, cache=cache)
    assert (report.backend, list(report.declined)) == ("cpu_layers", ["flex_attention"])


def test_a_compiled_step_is_explained_at_every_call():
    model, counter = busy_model(), CompileCounter()
    torch.compiler.reset()
    step = torch.compile(model.forward, backend=counter, fullgraph=True)
    for _ in range(2):
        model(IDS, cache=(cache := model.new_cache(16, static=True)))
        assert model.explain_backend().backend == "cpu_layers"
        step(IDS[:, :1].clone(), cache=cache)
        assert "compiled" in model.explain_backend().declined["cpu_layers"]
    assert counter.frame_count == 1


def test_a_backend_that_is_passed_in_gets_every_layer():
    class Counting(Backend):
        name, layers = "counting", []

        def attend(self, call):
            self.layers.append(call.layer_idx)
            return super().attend(call)

    model = busy_model()
    assert_same(copy.deepcopy(model)(IDS).logits, model(IDS, backend=Counting()).logits, 1e-4)
    assert (Counting.layers, model.explain_backend().backend) == ([0, 1, 2, 3], "counting")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("installed", "reason"), [(None, "not installed"), (0, "the package has 0")])
def test_without_a_package_of_this_interface_torch_runs_and_triton_is_an_error(monkeypatch, installed, reason):
    package = None if installed is None else type("Other", (), {"INTERFACE": installed})
    model = busy_model()
    monkeypatch.setitem(sys.modules, "strata.backend_strata", package)
    monkeypatch.setattr(backend_strata, "_import_cpu_backends", backend_strata._import_cpu_backends.__wrapped__)
    assert reason in explained(model).declined["cpu_attention"]
    with pytest.raises(StrataError, match=reason):
        model.set_attn_implementation("strata_triton")
    assert model.config._attn_implementation == "sdpa"
