"""The parity check: a Strata model, with every head global, computes the logits of its source."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from strata.convert.spreading import layers_of
from strata.convert.weights import is_quantized
from strata.errors_strata import StrataError, VerificationError
from strata.step_strata import at_least_float32

PROBE_TOKENS = 96
# Of the spread of the source's logits. Float32 rounding stays far below it, and a misplaced tensor far above.
TOLERANCE = 1e-3
# Quantized layers round their inputs, some by a scale that the whole batch sets, so their own passes differ more.
QUANTIZED_TOLERANCE = 0.05
_SINGLE_TOKENS = 6
_MISROUTED_TOKENS = 2  # rounding may break a near tie between two experts the other way
_PAST_WINDOW = 64
# The source's eager attention forms every score, and the check runs on the CPU.
_MAX_SCORES, _MAX_PARAMETERS_TIMES_TOKENS = 2**28, 6e12


@dataclass(frozen=True)
class Agreement:
    tokens: int
    max_logit_difference: float
    tolerance: float


@dataclass(frozen=True)
class Probe:
    """A fixed run of tokens, and a source's logits on the last of them."""

    ids: torch.Tensor  # [1, tokens]
    logits: torch.Tensor  # [kept tokens, vocab]


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Widen one layer at a time: half precision would drown an error, and a wide copy doubles the memory."""
    narrow: dict[nn.Module, list[tuple[nn.Parameter, torch.Tensor]]] = {}

    def widen(owner: nn.Module, *_: Any) -> None:
        parameters = [weight for weight in owner.parameters() if owner is not model or weight not in in_layers]
        narrow[owner] = [(parameter, parameter.data) for parameter in parameters if parameter.is_floating_point()]
        for parameter, data in narrow[owner]:
            parameter.data = at_least_float32(data)

    def restore(owner: nn.Module, *_: Any) -> None:
        for parameter, data in narrow.pop(owner):
            parameter.data = data

    def restore_all() -> None:
        while narrow:
            restore(next(iter(narrow)))

    layers = layers_of(model)
    in_layers = set(layers.parameters())
    with ExitStack() as stack:
        stack.callback(restore_all)
        if not is_quantized(model):
            widen(model)
            for layer in layers.children():
                stack.enter_context(layer.register_forward_pre_hook(widen))
                stack.enter_context(layer.register_forward_hook(restore))
        yield


def last_logits(model: Any, ids: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """Of the last PROBE_TOKENS columns at most, since a vocabulary may be large.

    A Strata model runs in plain torch, and as its source unless `inputs` has a plan.
    """
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = PROBE_TOKENS
    with ExitStack() as settings:
        if hasattr(model, "strata_model"):
            inputs.setdefault("plan", model.config.plan.dense())
            settings.enter_context(model.using_plain_torch())
        logits = model(input_ids=ids.to(model.device), **inputs).logits
    return at_least_float32(logits[:, -PROBE_TOKENS:].cpu())


def source_window(config: Any) -> int | None:
    """The longest reach of a layer that slides or attends in chunks, if the model has more positions than that."""
    config = config.get_text_config()
    reaches = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    window = max((reach for reach in reaches if isinstance(reach, int)), default=0)
    return window if 0 < window < (getattr(config, "max_position_embeddings", None) or window + 1) else None


def _lengths(model: Any) -> list[int]:
    """A short probe, and one that reaches past the source's own window where that is affordable."""
    config = model.config.get_text_config()
    lengths, tokens = [PROBE_TOKENS], (source_window(config) or 0) + _PAST_WINDOW
    scores, work = getattr(config, "num_attention_heads", 1) * tokens**2, model.num_parameters() * tokens
    if tokens > PROBE_TOKENS and scores <= _MAX_SCORES and work <= _MAX_PARAMETERS_TIMES_TOKENS:
        lengths.append(tokens)
    positions = getattr(config, "max_position_embeddings", None) or 0
    return sorted({min(length, positions) if positions > 0 else length for length in lengths})


@torch.no_grad()
def take_probe(model: Any, ids: torch.Tensor) -> Probe:
    """What the weights of `model` compute on `ids` in float32. Quantized ones run in their own dtype."""
    with _in_float32(model):
        logits = last_logits(model, ids, use_cache=False)[0]
    if not logits.isfinite().all():
        cause = f", or overflow in {model.dtype}: try another --dtype" if is_quantized(model) else ""
        raise StrataError(f"The source model's own logits are not finite. Its weights are damaged{cause}.")
    return Probe(ids, logits)


def take_probes(model: Any) -> list[Probe]:
    """What `model` computes now. They are taken before anything is changed."""
    text, generator = model.config.get_text_config(), torch.Generator().manual_seed(0)
    # A multimodal model takes some ids for the places of pictures and sounds.
    outer = {} if text is model.config else vars(model.config)
    reserved = [value for name, value in outer.items() if "_token_" in name and type(value) is int]
    ids = torch.arange(text.vocab_size)
    ids = ids[~torch.isin(ids, torch.tensor(reserved, dtype=torch.long))]
    rows = [ids[torch.randint(len(ids), (1, length), generator=generator)] for length in _lengths(model)]
    return [take_probe(model, row) for row in rows]


def _cached(model: Any, ids: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    """In two chunks, and then token by token."""
    width, cache, parts = ids.shape[1], model.new_cache(plan=model.config.plan.dense()), []
    singles = max(width - _SINGLE_TOKENS, 0)
    for start, end in pairwise(sorted({0, max(singles - PROBE_TOKENS // 3, 0), *range(singles, width + 1)})):
        seen = None if mask is None else mask[:, :end].to(model.device)
        with model.using_rope_context(width):  # as the source's one pass has it
            parts.append(last_logits(model, ids[:, start:end], attention_mask=seen, cache=cache, use_cache=True))
    return torch.cat(parts, dim=1)[:, -PROBE_TOKENS:]


def _passes(model: Any, probe: Probe, thorough: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """Each way of running the model, with its logits on as many of the probe's first kept tokens as it covers."""
    ids = probe.ids
    yield "in one pass", last_logits(model, ids, use_cache=False)[0]
    if not thorough:
        return
    yield "with a cache", _cached(model, ids)[0]
    if (width := ids.shape[1]) == len(probe.logits):
        pads = width // 7
        mask = torch.arange(width) >= torch.tensor([[0], [pads]])
        logits = _cached(model, torch.cat([ids, ids.roll(pads)]), mask.long())
        yield "beside a padded row", logits[0]
        yield "with left padding", logits[1, pads:]


@torch.no_grad()
def _assert_close(model: Any, probes: list[Probe], subject: str, thorough: bool = False) -> Agreement:
    spread = max(float(probe.logits.max() - probe.logits.min()) for probe in probes)
    tolerance, worst = spread * (QUANTIZED_TOLERANCE if is_quantized(model) else TOLERANCE), 0.0
    excused = _MISROUTED_TOKENS if any("expert" in name for name, _ in model.named_parameters()) else 0
    with _in_float32(model):
        for probe in probes:
            for way, logits in _passes(model, probe, thorough):
                by_token = (logits - probe.logits[: len(logits)]).abs().amax(-1).sort(descending=True).values
                if not (by_token.isfinite().all() and by_token[min(excused, len(by_token) - 1)] <= tolerance):
                    raise VerificationError(
                        f"{subject} logits differ from the source's by {float(by_token[0]):.3g} {way}, on "
                        f"{probe.ids.shape[1]} tokens, where rounding explains {tolerance:.3g}. The source uses a "
                        "feature that Strata does not reproduce; nothing was written."
                    )
                worst = max(worst, float(by_token[0]))
    return Agreement(max(probe.ids.shape[1] for probe in probes), worst, tolerance)


def check_logits(model: Any, probes: list[Probe], thorough: bool = False) -> Agreement:
    """Hold a Strata model against its source's probes. `thorough` also runs it with a cache, and with padding."""
    if model.stock is None:
        return _assert_close(model, probes, "The converted model's", thorough)
    refusal = f"{model.stock.config.model_type} cannot be hosted."
    try:
        return _assert_close(model, probes, f"{refusal} Its", thorough)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        if isinstance(error, VerificationError):
            raise
        raise StrataError(f"{refusal} Its layers fail under Strata's attention and cache: {error}") from error


def check_stock_logits(stock: Any, probes: list[Probe]) -> Agreement:
    """Hold a stock model against the probes of the Strata model that it was made from."""
    return _assert_close(stock, probes, "The stock model's")
