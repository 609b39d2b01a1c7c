"""Plain gates between global and local attention, as the oracle for what is measured on any backbone."""

from contextlib import ExitStack, contextmanager

import torch

from strata import StrataForCausalLM

from helpers.hosted import stock_of

WINDOW, SINKS = 5, 2
# Two layers that can be local, around one that is of the family's other kind.
_LAYERS = {
    "gemma2": ["full_attention", "sliding_attention"] * 2,
    "gpt_oss": ["full_attention", "sliding_attention", "full_attention"],
    "qwen3_5_text": ["full_attention", "linear_attention", "full_attention"],
    "lfm2": ["full_attention", "conv", "full_attention", "conv"],
}


def layered_stock(family, dtype=torch.float32, **overrides):
    kinds = {"layer_types": _LAYERS[family], "num_hidden_layers": len(_LAYERS[family])} if family in _LAYERS else {}
    return stock_of(family, dtype, **kinds | overrides)


def dense_hosted(family, dtype=torch.float64, **overrides):
    return StrataForCausalLM.host(layered_stock(family, dtype, **overrides), local_window=WINDOW, sink_tokens=SINKS)


def plain_attention(query, keys, values, scoring, window=None, sinks=0):
    i, group = torch.arange(query.shape[2])[:, None], query.shape[1] // keys.shape[1]
    seen = (i >= i.T) & ((i - i.T < (window or len(i))) | (sinks > i.T))
    scores = query @ keys.repeat_interleave(group, 1).mT * query.shape[-1] ** -0.5
    softcap, sink_logits = scoring or (None, None)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~seen, -torch.inf)
    if sink_logits is not None:
        scores = torch.cat([scores, sink_logits[:, None, None].expand_as(scores[..., :1])], dim=-1)
    return scores.softmax(-1)[..., : len(i)] @ values.repeat_interleave(group, 1)


@contextmanager
def plain_gates(model, gates):
    """`gates` is `[heads that can be local, tokens]`, from global at 0 to local at 1."""
    by_layer, layers = gates.split([sum(row) for row in model.config.localizable]), model.config.attention_layers

    def gated(router, args, _):
        query, (keys, values), scoring = args[0], args[1], args[4]
        whole = plain_attention(query, keys, values, scoring, layers[router.reader_idx].window)
        if not len(layer_gates := by_layer[router.layer_idx]):
            return whole
        local = plain_attention(query, keys, values, scoring, WINDOW, SINKS)
        return whole + layer_gates.repeat_interleave(query.shape[1] // len(layer_gates), 0)[..., None] * (local - whole)

    with ExitStack() as hooks:
        for router in filter(None, model.strata_model.routers):
            hooks.enter_context(router.register_forward_hook(gated))
        yield


def assert_close(actual, expected, share=1e-4):
    """Stock layers keep some steps in float32, whatever their dtype."""
    expected = torch.as_tensor(expected).detach()
    assert expected.abs().max() > 0
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=share * float(expected.abs().max()), rtol=0)
