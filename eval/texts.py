"""One model on a list of texts, for the `evaluate` modules."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from strata.convert.source import Pretrained, choose_context
from strata.corpus import Data, encode
from strata.errors_strata import StrataError
from strata.eval.statistics import perplexity
from strata.runtime.device import parse_device, parse_dtype, place
from strata.runtime.runner import naming
from strata.runtime.scoring import evaluating, scorer_for


@dataclass(frozen=True)
class TextPerplexity:
    perplexity: float
    losses: list[float]  # each scored text's summed negative log-likelihood
    tokens: list[int]  # and how many tokens that sum covers
    truncated: int  # texts that were cut to the context
    passed_over: list[int]  # the indices of texts with no token to score


def choose_model(
    model: Any = None,
    model_id: str | None = None,
    tokenizer: Any = None,
    device: Any = None,
    dtype: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> tuple[Any, Any]:
    """The model and tokenizer that a metric's keywords name. A named model is placed as the commands place it."""
    if (model is None) == (model_id is None):
        raise StrataError("Pass exactly one of model and model_id.")
    found = None
    if model is None or isinstance(model, str | os.PathLike):
        found = Pretrained.find(str(model_id or model), revision, trust_remote_code)
        device, dtype = parse_device(device), parse_dtype(dtype)
        model = found.read_model(dtype, device, allow_unused=True)
        place(model, device, dtype)
    elif device is not None or dtype is not None:
        raise StrataError("A loaded model is scored as it is. Move it yourself, and leave out device and dtype.")
    elif tokenizer is None and model.name_or_path:
        found = Pretrained.find(model.name_or_path, revision, trust_remote_code)
    if tokenizer is None and (found is None or (tokenizer := found.read_tokenizer()) is None):
        raise StrataError("No tokenizer is stored with this model. Pass one as tokenizer.")
    return model, tokenizer


def text_context(model: Any, context: int | None) -> int:
    if context is not None and (type(context) is not int or context < 2):
        raise StrataError(f"context must be a whole number of at least 2; got {context!r}.")
    return choose_context(model.config, context, "the model")


def text_perplexity(model: Any, tokenizer: Any, texts: Iterable[Any], context: int | None = None) -> TextPerplexity:
    """Score each text's first `context` tokens: all but the first, or in a conversation the assistant's.

    The model is left in the mode that it had.
    """
    context, scorer = text_context(model, context), scorer_for(model)
    losses, tokens, passed_over, truncated = [], [], [], 0
    with evaluating(model):
        scorer.check_causal()
        for index, document in enumerate(Data(texts).documents()):
            window = encode(document, tokenizer, context + 1, scorer.vocab_size)
            ids = window.tokens
            if not (counted := window.predicting[: max(min(len(ids), context) - 1, 0)].numpy()).any():
                passed_over.append(index)
                continue
            with naming(document.origin):
                scored = scorer.losses(ids[:context])[counted]
            losses.append(float(scored.sum(dtype=np.float64)))
            tokens.append(len(scored))
            truncated += len(ids) > context
    return TextPerplexity(perplexity(losses, tokens), losses, tokens, truncated, passed_over)
