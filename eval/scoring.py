"""Scoring a window under a plan and under its reference, without ever holding a window of logits."""

from collections.abc import Collection, Iterator, Sequence

import torch

from strata.corpus import Window
from strata.errors_strata import StrataError
from strata.layers_strata import at_least_float32
from strata.modeling_strata import StrataForCausalLM

LOGIT_BLOCK = 256


def check_can_fail(model: StrataForCausalLM, windows: Sequence[Window], selection_hashes: Collection[str]) -> None:
    """Refuse a confirmation that would pass whatever the plan is worth."""
    layout = model.config.layout
    if not layout.has_local_heads:
        raise StrataError("Every head is global, so the model is its own reference and there is nothing to confirm.")
    for number, window in enumerate(windows, 1):
        # The last token is only a label, and the first `local_slots` queries see everything.
        if len(window.tokens) - 1 <= layout.local_slots:
            raise StrataError(
                f"No scored position of a {len(window.tokens)}-token document lies beyond the window of "
                f"{layout.window} and {layout.sinks} sinks. Lower --window, or raise --context."
            )
        if any(digest in selection_hashes for digest in window.hashes):
            raise StrataError(f"Confirmation document {number} was used to select this plan. Confirm on other text.")


@torch.no_grad()
def paired_states(model: StrataForCausalLM, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Final hidden states, `[tokens, hidden]`, with every head global and under the model's plan."""
    ids = tokens[None].to(model.device)
    with model.using_head_modes(None):
        reference = model.model(ids, use_cache=False).last_hidden_state[0]
    return reference, model.model(ids, use_cache=False).last_hidden_state[0]


def log_probabilities(model: StrataForCausalLM, states: torch.Tensor) -> Iterator[torch.Tensor]:
    """Next-token log-probabilities of `states`, a block at a time: `[LOGIT_BLOCK, vocab]`."""
    for block in states.split(LOGIT_BLOCK):
        result = at_least_float32(model.lm_head(block)).log_softmax(-1)
        if not result.detach().sum().isfinite():
            raise StrataError(
                f"The model's logits are not finite in {model.dtype}. Try --dtype float32, or check the weights."
            )
        yield result
