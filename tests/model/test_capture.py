"""A graph that torch captures follows the inputs that it is later given, or the capture is refused."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from strata import StrataError
from strata.attention_strata import head_order
from strata.quantization_strata import find_coder

from helpers.tiny import assert_same, left_pad, random_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*deprecated")

IDS, MASK = left_pad([random_ids(16), random_ids(9, seed=1)])
ROUTES = {
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "strict export": lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
    "compile": lambda module, inputs: torch.compile(module, fullgraph=True, backend="eager"),
    "trace": lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
}


class Logits(torch.nn.Module):
    def __init__(self, options, **overrides):
        super().__init__()
        self.model = tiny_model(num_hidden_layers=1, head_modes=[["LOCAL", "GLOBAL", "LOCAL"]], **overrides)
        self.options = options

    def forward(self, *inputs):
        return self.model(*inputs, **self.options).logits


@pytest.fixture(autouse=True)
def _nothing_remembered():
    torch.compiler.reset()
    head_order.cache_clear()
    find_coder.cache_clear()


@pytest.mark.parametrize(
    ("route", "overrides"),
    [(route, {}) for route in ROUTES]
    + [("export", {"position_embedding": "rotary", "key_bits": 4, "exact_window": 3})],
)
def test_a_graph_follows_a_mask_that_it_was_not_captured_with(route, overrides):
    module, ones = Logits({"use_cache": False}, **overrides), torch.ones_like(MASK)
    graph = ROUTES[route](module, (IDS, ones))
    for mask in (ones, MASK, MASK.flip(1), (IDS % 3 > 0).long()):
        assert_same(graph(IDS, mask)[mask.bool()], module(IDS, mask)[mask.bool()])


def test_an_exported_graph_follows_positions_and_stops_at_packed_ones():
    module, positions = Logits({}), torch.arange(16).repeat(2, 1)
    graph = ROUTES["export"](module, (IDS, MASK, positions))
    assert_same(graph(IDS, MASK, positions * 2)[MASK.bool()], module(IDS, MASK, positions * 2)[MASK.bool()])
    with pytest.raises(RuntimeError, match="no packed sequences"):
        graph(IDS, MASK, positions % 8)


@pytest.mark.parametrize("route", ["export", "trace", "make_fx"])
def test_a_growing_cache_is_not_captured(route):
    with pytest.raises(StrataError, match="cannot capture a growing cache"):
        ROUTES[route](Logits({"use_cache": True}), (IDS, MASK))


def test_a_trace_refuses_positions_that_it_could_not_check():
    with pytest.raises(StrataError, match="cannot check position_ids"):
        ROUTES["trace"](Logits({}), (IDS, MASK, torch.arange(16)[None]))


def test_compiling_whole_with_a_growing_cache_names_the_way_out():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="pass use_cache=False"):
        ROUTES["compile"](Logits({"use_cache": True}), ())(IDS, MASK)
