"""The check that a model in 16 bits computes, in that very dtype, what its weights as stored compute in float32."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedTokenizerBase

from strata.convert.parity import PROBE_TOKENS, Probe, last_logits
from strata.convert.weights import is_quantized
from strata.errors_strata import StrataError, VerificationError

HALF_PRECISION = (torch.float16, torch.bfloat16)
# Rounding changes GPT-2's logits by 0.08 of their size in bfloat16, at a KL of 0.02. Pythia 160M, which bfloat16 ruins,
# has 0.01 and 0.6. A model with nearly even odds has a small KL however wrong it is. So both are limited.
MAX_RELATIVE_ERROR, MAX_KL = 0.3, 0.3
_TEXT = "The ferry leaves at 6:45, and costs $12.50.\n\nIf it rains, we will wait for the next one; is that all right?"
_SPECIAL_TOKENS = 32
_PRODUCTS = (F.linear, torch.addmm)
_WAYS_OUT = {
    torch.float16: "Pass --dtype float32, or try --dtype bfloat16, which has a wider range.",
    torch.bfloat16: "Pass --dtype float32, or try --dtype float16, which has more digits.",
}


def sample_ids(config: Any, tokenizer: PreTrainedTokenizerBase | None) -> torch.Tensor:
    """`[1, tokens]`: the first token, text, special tokens, and then random ones.

    A model's largest activations are at its first token and at delimiters, which random tokens would miss.
    """
    ids = [config.bos_token_id]
    if tokenizer is not None:
        ids = [tokenizer.bos_token_id, *ids, *tokenizer.encode(_TEXT, add_special_tokens=False)[: PROBE_TOKENS // 2]]
        ids += [*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder][:_SPECIAL_TOKENS]
    ids = [token for token in ids if isinstance(token, int) and 0 <= token < config.vocab_size]
    ids += torch.randint(config.vocab_size, (PROBE_TOKENS,), generator=torch.Generator().manual_seed(0)).tolist()
    return torch.tensor([ids[: min(PROBE_TOKENS, config.max_position_embeddings)]])


class _Float32Products(TorchFunctionMode):
    """A product of 16-bit matrices sums in float32, and rounds once. Most CPUs do that far sooner on widened copies."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or kwargs or not all(map(_is_plain_half, args)):
            return func(*args, **(kwargs or {}))
        return func(*(None if tensor is None else tensor.float() for tensor in args)).to(args[0].dtype)


def _is_plain_half(tensor: Any) -> bool:
    return tensor is None or (type(tensor) in (torch.Tensor, nn.Parameter) and tensor.dtype in HALF_PRECISION)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _refusal(dtype: torch.dtype, finding: str) -> VerificationError:
    return VerificationError(f"This model does not work in {_name(dtype)}: {finding}. {_WAYS_OUT[dtype]}")


def check_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Refuse weights that are not finite in `dtype`. A probe reads only some embeddings, and some experts."""
    if is_quantized(model):
        return
    for name, weight in model.named_parameters():
        extremes = torch.stack(weight.detach().aminmax()) if weight.numel() else weight
        if not extremes.isfinite().all():
            raise StrataError(f"{name} has values that are not finite in {_name(weight.dtype)}, so it is damaged.")
        if not extremes.to(dtype).isfinite().all():
            raise _refusal(dtype, f"{name} overflows, so its values are not finite")


@torch.no_grad()
def finite_logits(model: Any, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """`[tokens, vocab]`, as a model in 16 bits computes them."""
    with _Float32Products() if model.device.type == "cpu" else nullcontext():
        logits = last_logits(model, ids, use_cache=False, **inputs)[0]
    if not logits.isfinite().all():
        raise _refusal(model.dtype, "its activations overflow, so its logits are not finite")
    return logits


def check_precision(model: Any, reference: Probe) -> None:
    """Refuse a model in 16 bits whose logits are not finite, or are clearly not those of `reference`."""
    logits = finite_logits(model, reference.ids)
    ours, theirs = (rows - rows.mean(-1, keepdim=True) for rows in (logits, reference.logits))
    sizes = theirs.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    error = float(((ours - theirs).norm(dim=-1) / sizes).clamp(max=1).mean())
    divergences = F.kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), reduction="none", log_target=True).sum(-1)
    kl = float(divergences.median())  # rounding sends a few tokens to other experts
    if error > MAX_RELATIVE_ERROR or kl > MAX_KL:
        raise _refusal(
            model.dtype,
            f"its logits differ from those in float32 by {error:.2f} of their size, with a KL of {kl:.2f} nats a "
            f"token, where rounding may cost {MAX_RELATIVE_ERROR} and {MAX_KL}",
        )
