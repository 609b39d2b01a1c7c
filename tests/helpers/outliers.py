"""Outliers of many kinds for one product or one attention, and the kernels' error on them beside plain torch's."""

import torch
from torch.nn import functional as F

from strata.kernels.cpu import interface
from strata.plan_strata import is_visible
from strata.quantization_strata import CalibratedCodec, Codec

TOKENS = 200  # a block of keys and a part of one, and no whole number of tiles
SCALES = [2.0**power for power in (7, 12, 30, 70)]  # near the change to floats, and up to where a square overflows
LIMIT = 2  # of an `error_ratio`
SOME = {"one": [7], "few": [0, 7, 22, 41], "half": slice(0, None, 2), "most": slice(6, None)}


def _scale(tensor, index, factor):
    tensor[index] *= factor


def trade(larger, smaller, channels, scale):
    """This leaves the products of the two as they are."""
    larger[..., channels] *= scale
    smaller[..., channels] /= scale


def _ignored_token(inputs, weight, bias, scale):
    inputs[[0, 77, -1], 7], weight[:, 7] = scale, 0


def _ignored_by_some(inputs, weight, bias, scale):
    inputs[:, 7], weight[::5, 7] = scale, 0


def _rarely_used_weight(inputs, weight, bias, scale):
    inputs[:, 7], weight[3, 7] = torch.arange(TOKENS) % 6 == 0, scale


def _cancelled_by_bias(inputs, weight, bias, scale):
    inputs[:, 7] = min(scale, 2**12)  # float32's own sums would lose to more
    bias.copy_(-inputs[0, 7] * weight[:, 7])


# Each changes inputs, `[TOKENS, depth]`, a weight and a bias in place.
IN_PRODUCTS = {
    **{f"{name} inputs": lambda x, w, b, s, some=some: trade(x, w, some, s) for name, some in SOME.items()},
    **{f"{name} columns": lambda x, w, b, s, some=some: trade(w, x, some, s) for name, some in SOME.items()},
    "last input": lambda x, w, b, s: trade(x, w, -1, s),
    "all inputs": lambda x, w, b, s: trade(x, w, slice(None), s),
    "all columns": lambda x, w, b, s: trade(w, x, slice(None), s),
    "each its own": lambda x, w, b, s: trade(x, w, slice(None), (s ** torch.rand(x.shape[1])).log2().round().exp2()),
    "ignored token": _ignored_token,
    "ignored by some": _ignored_by_some,
    "rarely used weight": _rarely_used_weight,
    "cancelled by bias": _cancelled_by_bias,
}


def _key_bias(query, keys, values, scale):
    keys[..., 7] += min(scale, 2**12)


def _sink(query, keys, values, scale):
    """The first token draws nearly all attention, and has nearly no value."""
    query[..., 7], keys[..., 7], keys[..., 0, 7] = 8, 0, 10
    values[..., 0, :] /= scale


def _unread_value(query, keys, values, scale):
    query[..., 7], keys[..., 7], keys[..., 77, 7] = 8, 0, -20
    values[..., 77, :] *= min(scale, 2**30)


# Each changes queries, keys and values, `[1, heads, TOKENS, head_dim]`, in place.
IN_ATTENTION = {
    **{f"{name} keys": lambda q, k, v, s, some=some: trade(k, q, some, s) for name, some in SOME.items()},
    **{f"{name} queries": lambda q, k, v, s, some=some: trade(q, k, some, s) for name, some in SOME.items()},
    **{f"{name} values": lambda q, k, v, s, some=some: _scale(v, (..., some), s) for name, some in SOME.items()},
    "key bias": _key_bias,
    "massive key": lambda q, k, v, s: (_scale(k, (..., 77, 7), s), _scale(q, (..., 7), 1 / s)),
    "massive query": lambda q, k, v, s: (_scale(q, (..., 77, 7), s), _scale(k, (..., 7), 1 / s)),
    "massive value": lambda q, k, v, s: _scale(v, (..., 77, slice(None)), s),
    "massive value channel": lambda q, k, v, s: _scale(v, (..., 77, 7), s),
    "massive later values": lambda q, k, v, s: _scale(v, (..., slice(30, None), 7), s),
    "massive but the first": lambda q, k, v, s: _scale(v, (..., slice(1, None), 7), s),
    "tiny value channel": lambda q, k, v, s: _scale(v, (..., 7), 1 / s),
    "unread value": _unread_value,
    "sink": _sink,
}


def error_ratio(actual, plain, exact):
    """The kernels' error over plain torch's, in the token or channel where that is largest.

    Each channel counts by its usual size, so that a large one hides no other. All are `[..., tokens, channels]`.
    """
    sizes = exact.abs().median(-2, keepdim=True).values
    errors, plain_errors = (((found.double() - exact) / sizes).square() for found in (actual, plain))
    # A few roundings can all be lucky, so torch gets no less than their usual error.
    plain_errors = plain_errors.maximum((1.66e-3 * exact / sizes).square())
    return max(float((errors.sum(axis) / plain_errors.sum(axis)).max().sqrt()) for axis in (-1, -2))


def product_ratios(kind, scale, depth=1120, rows=192):
    """For a linear layer, and for the same product as the gradient of a frozen layer's inputs, which has no bias."""
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(TOKENS, depth), torch.randn(rows, depth).bfloat16().float(), torch.randn(rows)
    IN_PRODUCTS[kind](inputs, weight, bias, scale)
    inputs, weight, bias = inputs.bfloat16(), weight.bfloat16(), bias.bfloat16()
    with torch.enable_grad():
        before = torch.zeros(TOKENS, rows, dtype=torch.bfloat16, requires_grad=True)
        (gradient,) = torch.autograd.grad(interface.frozen_linear(before, weight.T.contiguous(), None), before, inputs)
    output = interface.linear(inputs, rows, weight.data_ptr(), bias.data_ptr())
    return [
        error_ratio(actual, F.linear(*operands), F.linear(*(operand.double() for operand in operands)))
        for actual, operands in ((output, (inputs, weight, bias)), (gradient, (inputs, weight)))
    ]


def attention_ratio(kind, scale, window=None, sinks=2):
    torch.manual_seed(0)
    states = [torch.randn(1, heads, TOKENS, 64) for heads in (3, 1, 1)]
    IN_ATTENTION[kind](*states, scale)
    states = [tensor.bfloat16() for tensor in states]
    run = interface.AttentionPass(states[0], 1, sinks, None, False, [0], [TOKENS], False, False, None, None)
    actual = run.run(*states, None, interface.tabulate([interface.Layer((), [0], [interface.Heads(window, ())])]))
    seen = is_visible(torch.arange(TOKENS)[:, None], torch.arange(TOKENS), window, sinks)
    plain, exact = (
        F.scaled_dot_product_attention(*(tensor.to(dtype) for tensor in states), seen, enable_gqa=True)
        for dtype in (torch.bfloat16, torch.float64)
    )
    return error_ratio(actual, plain, exact)


def _calibrated_code(bits, dtype):
    """It knows nothing of the outliers."""
    codec = Codec(bits, 64, torch.device("cpu"), dtype, has_integer_levels=True)
    basis = torch.linalg.qr(torch.randn(1, 64, 64, generator=torch.Generator().manual_seed(0)))[0]
    return CalibratedCodec(codec, basis, torch.zeros(64), torch.zeros(1, 2, 64), 0)


def decoding_ratio(kind, scale, bits=8):
    """For some queries, as one group of heads, over the same quantized rows. Plain torch decodes those to float32."""
    torch.manual_seed(0)
    query, *states = (torch.randn(1, 1, TOKENS, 64) for _ in range(3))
    IN_ATTENTION[kind](query, *states, scale)
    query, numbers, code = (
        query[:, :, 70:90].bfloat16(),
        torch.arange(TOKENS)[None],
        _calibrated_code(bits, torch.float32),
    )
    rows = [code.encode(tensor, numbers) for tensor in states]
    leaving, new = ([tensor[:, :, place, None].bfloat16() for tensor in states] for place in (-1, 1))
    codec = interface.Codec(code.codec.levels, interface.Calibrated(code.basis, code.inverse, code.means, code.turns))
    layer = interface.Layer((), [0], [interface.Heads(None, leaving, rows, 1, [codec, codec])])
    heads, codes = query.transpose(1, 2), True
    run = interface.AttentionPass(heads, 1, 0, None, False, [TOKENS], [TOKENS + 1], True, True, codes, None)
    actual = run.run(heads, *new, None, interface.tabulate([layer])).transpose(1, 2)

    def attend(dtype):
        decoded = [_calibrated_code(bits, dtype).decode(old, numbers) for old in rows]
        return F.scaled_dot_product_attention(
            query.to(dtype), *(torch.cat(parts, 2) for parts in zip(decoded, new, strict=True))
        )

    return error_ratio(actual, attend(torch.float32).bfloat16(), attend(torch.float64))
