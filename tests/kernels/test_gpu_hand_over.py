"""When the Triton kernels run, when they step aside, and what asking for them in vain says."""

import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

pytest.importorskip("triton")

from strata import StrataError, StrataForCausalLM
from strata.backend_strata import TRITON

from helpers.gpu import DEVICE, launches, needs_kernels, one_layer
from helpers.hosted import hosted_model
from helpers.tiny import assert_same, chunked_logits, random_ids

pytestmark = needs_kernels


def both_ways(model, run):
    """The launches of `run`, once it is clear that they change nothing."""
    expected = run()
    model.set_attn_implementation(TRITON)
    with launches() as names:
        assert_same(run(), expected, 1e-4)
    return names


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "gemma4_text"])
def test_a_hosted_model_runs_on_the_kernels(family):
    """These have a softcap, learned sinks and shared keys, and all have the source's windows."""
    model, ids = hosted_model(family).to(DEVICE), random_ids(1, 13).to(DEVICE)
    names = both_ways(model, lambda: chunked_logits(model, ids, [10, 2, 1]))
    assert names.count("decode") == model.config.num_hidden_layers <= names.count("prefill")


@pytest.mark.parametrize("make", [lambda: one_layer([None, 3]), lambda: hosted_model("qwen2", num_hidden_layers=1)])
@torch.no_grad()
def test_they_are_asked_for_on_loading_and_the_choice_is_not_saved(make, tmp_path):
    make().save_pretrained(tmp_path)
    for keywords, expected in (({"attn_implementation": TRITON}, ["prefill"]), ({}, [])):
        model = StrataForCausalLM.from_pretrained(tmp_path, **keywords).to(DEVICE)
        with launches() as names:
            model(random_ids(1, 3).to(DEVICE), use_cache=False)
        assert names == expected
        model.save_pretrained(tmp_path)


@torch.no_grad()
def test_drafts_can_be_taken_back():
    model, ids = one_layer([3, None], repeats=1), random_ids(1, 14).to(DEVICE)

    def run():
        cache = model.new_cache()
        cache.record_past = True
        chunked_logits(model, ids, [9, 1, 4], cache=cache)
        cache.crop(-5)
        cache.record_past = False
        return model(ids[:, :1], cache=cache).logits

    assert both_ways(model, run) == ["prefill"] * 3 + ["decode"]


@torch.no_grad()
def test_packed_sequences_are_read_one_by_one():
    model, ids = one_layer([2], repeats=1), random_ids(1, 9).to(DEVICE)
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2]], device=DEVICE)
    assert both_ways(model, lambda: model(ids, position_ids=positions, use_cache=False).logits) == ["prefill"] * 2


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"sparse_v_threshold": 0.1}, "sparse V"),
        ({"cache_dtype": "float8_e5m2"}, "FP8"),
        ({"dtype": torch.float64}, "float64"),
        ({"head_dim": 264}, "more than 256 channels"),
        ({"repeats": 17}, "more than 16 query heads"),
    ],
)
def test_they_step_aside_for_what_they_do_not_implement(fields, reason):
    model, ids = one_layer([None, 3], **fields), random_ids(1, 8).to(DEVICE)
    assert both_ways(model, lambda: chunked_logits(model, ids, [7, 1])) == []
    assert reason in model.explain_backend().declined[TRITON]


def test_they_step_aside_for_gradients():
    model, ids = one_layer([None, 3]), random_ids(1, 8).to(DEVICE)
    weight = model.model.layers[0].self_attn.k_proj.weight
    assert both_ways(model, lambda: torch.autograd.grad(model(ids, labels=ids).loss, weight)[0]) == []


@torch.no_grad()
def test_a_static_step_compiles_once_and_whole():
    model, ids = one_layer([None, 3], "calibrated", repeats=1), random_ids(1, 8).to(DEVICE)
    expected, counter = chunked_logits(model, ids, [8])[:, 5:], CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    model.set_attn_implementation(TRITON)
    step = torch.compile(model.forward, backend=counter, fullgraph=True)
    model(ids[:, :5], cache=(cache := model.new_cache(16, static=True)))
    logits = [step(token.clone(), cache=cache).logits for token in ids[:, 5:].split(1, dim=1)]
    assert_same(torch.cat(logits, dim=1), expected, 1e-4)
    (graph,) = counter.graphs
    assert graph.code.count("ops.strata.gpu_decode") == 1
    assert model.explain_backend().backend == TRITON


def test_asking_without_triton_is_an_error(monkeypatch):
    model = one_layer([None])
    for name in [name for name in sys.modules if name.startswith("strata.kernels.gpu")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("strata.kernels.gpu")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(StrataError, match=r"needs Triton 3\.6 or later.*triton"):
        model.set_attn_implementation(TRITON)
    assert model.config._attn_implementation == "sdpa"
