"""The Triton kernels beside plain torch: on a GPU if there is one, and otherwise in the interpreter."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import Phase
from hypothesis import strategies as st

from strata.attention_strata import Scoring
from strata.backend_strata import TRITON
from strata.kernels.gpu import decode, launch, prefill

from helpers.quantization import random_bits, with_calibration, with_centers
from helpers.tiny import random_ids, tiny_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
UNSHRUNK = [Phase.generate]  # in the interpreter, shrinking a failed example takes minutes
needs_kernels = pytest.mark.skipif(not launch.runs_on(DEVICE), reason="needs a recent GPU, or Triton's interpreter")


@contextmanager
def small_blocks(queries=16):
    """So that a few dozen tokens make several blocks and parts."""
    tiles = prefill.Tiles(queries, 16, 4, 1)
    with (
        mock.patch.multiple(decode, LEAST_PART=16, _BLOCK_BYTES=0),
        mock.patch.object(prefill, "choose_tiles", return_value=tiles),
    ):
        yield


@contextmanager
def launches():
    """The names of the kernels that are called in the block."""
    names = []
    with ExitStack() as stack:
        for name in ("decode", "decode_operator", "prefill", "write"):

            def counted(*args, name=name, kernel=getattr(launch, name)):  # noqa: B008
                names.append(name.removesuffix("_operator"))
                return kernel(*args)

            stack.enter_context(mock.patch.object(launch, name, counted))
        yield names


def one_layer(windows, code=None, repeats=2, dtype=torch.float32, seed=0, **fields):
    """With a KV head for each of `windows`. In one layer, both paths quantize the very same keys."""
    model = tiny_model(
        dtype,
        seed,
        num_hidden_layers=1,
        num_key_value_heads=len(windows),
        num_attention_heads=repeats * len(windows),
        head_modes=[["LOCAL" if window else "GLOBAL" for window in windows]],
        head_windows=[list(windows)],
        **{"initializer_range": 0.3} | fields,
    )
    if code and "key_bits" not in fields:
        model.set_compression(head_bits=random_bits(model.config, seed), exact_window=1 + seed % 5)
    return ({"plain": with_centers, "calibrated": with_calibration}[code](model, seed) if code else model).to(DEVICE)


@torch.no_grad()
def attention_outputs(model, mask, steps, scoring=None, static=False):
    """Of the real tokens. `steps` has each one's width, and whether it asks for the kernels."""
    router, outputs, first = model.model.layers[0].self_attn.router, [], 0
    ids, mask = random_ids(*mask.shape).to(DEVICE), mask.to(DEVICE)
    cache = model.new_cache(mask.shape[1] + 20, static=True) if static else model.new_cache()
    with (
        router.register_forward_pre_hook(lambda _, given: (*given[:4], scoring)),
        router.register_forward_hook(lambda *call: outputs.append(call[2])),
    ):
        for width, asks in steps:
            model.set_attn_implementation(TRITON if asks else "sdpa")
            model(ids[:, first : first + width], attention_mask=mask[:, : first + width].long(), cache=cache)
            first += width
    joined = torch.cat(outputs, dim=2).transpose(1, 2)
    assert joined.isfinite().all()  # at padding too, which later layers multiply by 0
    return joined[mask].float()


def assert_equals_plain_torch(model, steps, lengths=(None,), holes=0, scoring=None, static=False, tolerance=2e-5):
    """Rows have `lengths` of real tokens, after left padding and before `holes`. Returns the launches."""
    tokens = sum(width for width, _ in steps)
    mask = torch.stack([torch.arange(tokens) >= tokens - (length or tokens) for length in lengths])
    mask &= torch.rand(mask.shape, generator=torch.Generator().manual_seed(tokens)) >= holes
    expected = attention_outputs(model, mask, [(width, False) for width, _ in steps], scoring)
    with launches() as names:
        actual = attention_outputs(model, mask, steps, scoring, static)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    return names


@st.composite
def cases(draw):
    """A model of one layer, and keywords for `assert_equals_plain_torch`."""
    windows = draw(st.lists(st.sampled_from([None, None, 1, 3, 16, 21, 40, 2**62]), min_size=1, max_size=3))
    model = one_layer(
        windows,
        draw(st.sampled_from([None, "plain", "calibrated"])),
        repeats=draw(st.sampled_from([1, 2, 3])),
        seed=draw(st.integers(0, 99)),
        head_dim=draw(st.sampled_from([5, 8, 13, 16, 24])),
        sink_tokens=draw(st.sampled_from([0, 1, 3, 18])),
    )
    sink_logits = torch.linspace(-2, 4, model.config.num_attention_heads, device=DEVICE)
    return model, {
        "lengths": draw(st.sampled_from([(None,), (None, 2), (25, None)])),
        "holes": draw(st.sampled_from([0, 0.3])),
        "scoring": draw(st.sampled_from([None, Scoring(2.0), Scoring(None, sink_logits), Scoring(3, sink_logits)])),
        "static": draw(st.booleans()),
    }
