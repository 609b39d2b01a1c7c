"""The calibrated code finds each family's turning mean, and loses less than the plain one."""

from dataclasses import replace

import pytest
import torch

from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache
from strata.selection.calibration import balanced_basis, calibrate

from helpers.hosted import hosted_model
from helpers.plans import dense_scorer
from helpers.quantization import write_centers
from helpers.tiny import random_ids, tiny_model, windows


def biased(model):
    """Keys with a large mean before the rotary turn, as many trained models have."""
    generator = torch.Generator().manual_seed(0)
    for name, bias in model.named_parameters():
        if name.endswith(("k_proj.bias", "query_key_value.bias")):
            bias.data.normal_(0, 6, generator=generator)
    return model.set_head_modes(None)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny_model(torch.float32, qkv_bias=True, position_embedding="rotary", head_dim=16),
        lambda: hosted_model("qwen2"),
        lambda: hosted_model("gpt_neox"),  # which turns only some channels
    ],
)
def test_it_takes_out_a_mean_that_turns_where_a_center_cannot(make):
    model, ids = biased(make()), random_ids(1, 64, seed=9)
    dense = dense_scorer(model)
    calibration, texts = (
        calibrate(dense, windows(2), 64, Runner()),
        torch.stack([window.tokens for window in windows(2)]),
    )
    calibration.check(model.config.attention_layers)
    with torch.no_grad():
        model(texts, cache=(cache := model.new_cache(plan=dense.plan)), plan=dense.plan)
        keys = [layer.parts[0].stores[0].states[0][:, :, dense.plan.sinks : texts.shape[1]] for layer in cache.layers]
        exact, model.config.key_centers = model(ids).logits, write_centers(torch.stack(keys).mean((1, 3)))
        plain = model.set_compression(4, 8, 2)(ids).logits
        model.config.calibration = calibration
        assert (model(ids).logits - exact).norm() < 0.7 * (plain - exact).norm()


def test_layers_that_slide_or_share_keys_are_calibrated_and_the_store_gives_the_same_file(tmp_path):
    dense, runner = dense_scorer(hosted_model("gemma4_text")), Runner(ResultCache(tmp_path))
    (first := calibrate(dense, windows(1), 64, runner)).check(dense.plan.layers)
    assert calibrate(dense, windows(1), 64, runner) == first
    assert runner.store.reused == 1


def test_the_balanced_basis_beats_a_rotation_and_whitening():
    generator = torch.Generator().manual_seed(0)
    factors = torch.randn(2, 1, 16, 16, generator=generator).double() * torch.logspace(0, -1, 16)
    spread, readers = factors @ factors.mT

    def error(basis):
        return (basis.T @ spread[0] @ basis).trace() * (basis.inverse() @ readers[0] @ basis.inverse().T).trace()

    others = torch.eye(16).double(), torch.linalg.cholesky(spread[0].inverse())
    assert error(balanced_basis(spread, readers)[0]) < 0.8 * min(map(error, others))


def test_every_quarter_of_a_long_document_enters_the_calibration_at_the_cost_of_a_short_one():
    model = tiny_model(torch.float32, position_embedding="rotary", num_hidden_layers=1, head_modes=None)
    dense, widths, (window,) = dense_scorer(model), [], windows(1, length=4000)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    found = {calibrate(dense, [window], 4000, Runner())}
    for start in range(0, 4000, 1000):
        changed = window.tokens.index_fill(0, torch.arange(start, start + 1000), 5)
        found.add(calibrate(dense, [replace(window, tokens=changed)], 4000, Runner()))
    assert (len(found), set(widths)) == (5, {1024 + 2})
