"""The check that a converted model gives its source's logits."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from strata.errors_strata import StrataError, VerificationError
from strata.modeling_strata import StrataForCausalLM
from strata.step_strata import at_least_float32

PROBE_TOKENS = 96
# Of the spread of the source's logits. Float32 rounding stays far below it, and a misplaced tensor far above.
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Agreement:
    tokens: int
    max_logit_difference: float
    tolerance: float


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Widen one module at a time: half precision would drown an error, and a wide copy doubles the memory."""
    narrow: dict[nn.Parameter, torch.Tensor] = {}

    def widen(module: nn.Module, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            narrow[parameter], parameter.data = parameter.data, at_least_float32(parameter.data)

    def restore(*_: Any) -> None:
        while narrow:
            parameter, data = narrow.popitem()
            parameter.data = data

    with ExitStack() as stack:
        stack.callback(restore)
        for module in model.modules():
            if list(module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_pre_hook(widen))
                stack.enter_context(module.register_forward_hook(restore))
        yield


@torch.no_grad()
def probe_logits(model: PreTrainedModel) -> torch.Tensor:
    """Logits on a fixed run of random tokens: `[tokens, vocab]`."""
    shape = (1, min(PROBE_TOKENS, model.config.max_position_embeddings))
    ids = torch.randint(model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    with _in_float32(model):
        logits = model(input_ids=ids.to(model.device), use_cache=False).logits[0]
    return logits.cpu()


def check_logits(model: StrataForCausalLM, expected: torch.Tensor) -> Agreement:
    """Hold the model, with every head global and no compression, against its source's `probe_logits`."""
    if not expected.isfinite().all():
        raise StrataError("The source model's own logits are not finite. Its weights are damaged.")
    with model.using_head_modes(None), model.using_compression():
        difference = float((probe_logits(model) - expected).abs().max())
    tolerance = TOLERANCE * float(expected.max() - expected.min())
    if not difference <= tolerance:
        raise VerificationError(
            f"The converted model's logits differ from the source's by {difference:.3g}, where rounding explains "
            f"{tolerance:.3g}. The source uses a feature that Strata does not reproduce; nothing was written."
        )
    return Agreement(len(expected), difference, tolerance)
