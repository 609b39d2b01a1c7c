"""SDPA never takes cuDNN, and the user's settings stay as they were."""

import pytest
import torch
from torch.backends import cuda
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from strata.runtime.scoring import Scorer
from strata.sdpa_strata import without_cudnn

from helpers.hosted import stock_of
from helpers.tiny import MIXED, chunked_logits, random_ids, tiny_model


def switches():
    return {"cudnn": cuda.cudnn_sdp_enabled(), "flash": cuda.flash_sdp_enabled()}


class Watching(TorchFunctionMode):
    """Notes the switches at each call of SDPA."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.scaled_dot_product_attention:
            self.calls.append(switches())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("flash", [False, True])
@torch.no_grad()
def test_cudnn_is_off_in_each_call_and_the_other_backends_are_the_users(is_compiled, flash):
    model, watching = tiny_model(num_hidden_layers=1, head_modes=MIXED[:1]), Watching()

    def watched_backend(graph, inputs):
        def run(*args):
            with watching:
                return graph(*args)

        return run

    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH, *([SDPBackend.FLASH_ATTENTION] if flash else [])]):
        if is_compiled:
            torch.compiler.reset()
            torch.compile(model, backend=watched_backend, fullgraph=True)(random_ids(1, 12), use_cache=False)
        else:
            with watching:
                chunked_logits(model, random_ids(1, 16), [12, 3, 1])
        assert switches() == {"cudnn": True, "flash": flash}
    assert len(watching.calls) >= 3
    assert all(call == {"cudnn": False, "flash": flash} for call in watching.calls)


def test_calls_that_overlap_as_in_two_threads_keep_it_off_until_the_last_ends():
    first, second = without_cudnn(), without_cudnn()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    between = cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert (between, cuda.cudnn_sdp_enabled()) == (False, True)


def test_cudnn_stays_off_for_a_user_who_turned_it_off():
    with sdpa_kernel(SDPBackend.MATH):
        tiny_model()(random_ids(1, 12))
        assert not cuda.cudnn_sdp_enabled()


def test_a_stock_reference_is_scored_without_it():
    stock = stock_of("qwen2")
    stock.set_attn_implementation("sdpa")
    with Watching() as watching:
        Scorer(stock).states(random_ids(8))
    assert [call["cudnn"] for call in watching.calls] == [False, False]
