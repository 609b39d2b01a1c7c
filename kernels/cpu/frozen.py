"""A linear layer under autograd, for weights that get no gradient."""

from functools import partial, reduce
from typing import Any

import torch

from strata.kernels.cpu.decoder import apply_stages, linear
from strata.kernels.cpu.integer_linear import integer_stages, suits_integers
from strata.kernels.cpu.machine import FEW_TOKENS, HAS_BFLOAT16, IS_AMD

_WORTH_A_COPY = 1024  # tokens, for the weights' transpose
_WORTH_A_CALL = 2**16  # weights
_WIDENED = 1024  # rows of a weight at once


def is_faster_than_torch(dtype: torch.dtype, weights: int, tokens: int) -> bool:
    """For one layer with so many `weights`, whose inputs and outputs the kernels must first convert.

    On Intel's processors, torch's float32 products are as quick as any.
    """
    if dtype == torch.bfloat16:
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        return tokens <= FEW_TOKENS or not (HAS_BFLOAT16 and has_onednn)
    return dtype == torch.float32 and IS_AMD and weights >= _WORTH_A_CALL


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.weight = weight
        return linear(inputs, len(weight), weight.data_ptr(), 0 if bias is None else bias.data_ptr())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        depth, rows = (weight := ctx.weight).shape
        if gradient.numel() // depth >= _WORTH_A_COPY and weight.dtype == torch.float32:
            transposed = weight.T.contiguous()
            return linear(gradient, rows, transposed.data_ptr(), 0), None, None
        # Without bfloat16 instructions, torch takes a hundred times as long for this product as for float32's.
        if not suits_integers(weight.dtype, depth, [rows]):
            blocks = zip(gradient.float().split(_WIDENED, -1), weight.split(_WIDENED), strict=True)
            return reduce(torch.add, (part @ block.float() for part, block in blocks)).to(weight.dtype), None, None
        stages = partial(integer_stages, is_transposed=True)
        return apply_stages("transposed", stages, gradient, rows, (weight.data_ptr(), 0)), None, None


def frozen_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """All three are on the CPU and of one dtype. The weight and the bias are contiguous."""
    return _Frozen.apply(inputs, weight, bias)
