"""Scoring tokens with a causal model, without ever holding a window of logits."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from strata.backend_strata import cpu_backends_for
from strata.configuration_strata import StrataConfig
from strata.convert.plan import weights_sha256
from strata.convert.save import CREDIT_KEY
from strata.errors_strata import StrataError
from strata.generation_strata import CACHE_KEY
from strata.kernels.lookup import find_kernels
from strata.plan_strata import Plan, PlanFields
from strata.runtime.store import ResultCache, digest
from strata.sdpa_strata import without_cudnn
from strata.step_strata import at_least_float32

LOGIT_BLOCK = 256
_CACHED_LOGITS = 2**18
_PROBE = 16
_LEAST_BATCH_BYTES = 2**30  # for the copies of a cache. A large model may take half as much as its weights.
# Where a config came from, and how the model is called. None of them changes a score.
_INCIDENTAL = {"_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache", CREDIT_KEY}
_INCIDENTAL.add("verdict_reach")
_INCIDENTAL |= {"graph_state_size", "graph_gate_size"}  # the weights' hash covers them, if there is an adapter


def check_finite(logits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not logits.detach().amax(-1).sum().isfinite():
        raise StrataError(f"The model's logits are not finite in {dtype}. Try --dtype float32, or check the weights.")
    return logits


def _in_parts(block: torch.Tensor) -> Sequence[torch.Tensor]:
    """On a CPU, fresh memory for a whole block takes longer than the arithmetic in it."""
    return block.split(max(_CACHED_LOGITS // block.shape[-1], 1)) if block.is_cpu else [block]


def log_probabilities(head: Callable[[torch.Tensor], torch.Tensor], states: torch.Tensor) -> Iterator[torch.Tensor]:
    """Next-token log-probabilities of `states`, a block at a time: `[LOGIT_BLOCK, vocab]`."""
    for block in states.split(LOGIT_BLOCK):
        logits = head(block)
        if logits.requires_grad or not logits.is_cpu:
            yield check_finite(at_least_float32(logits).log_softmax(-1), states.dtype)
            continue
        # numpy asks for huge pages, without which mapping a block takes longer than filling it.
        found = logits if logits.itemsize >= 4 else torch.from_numpy(np.empty(logits.shape, np.float32))
        for target, rows in zip(_in_parts(found), _in_parts(logits), strict=True):
            target.copy_(at_least_float32(rows).log_softmax(-1))
        yield check_finite(found, states.dtype)


def divergence(reference: torch.Tensor, candidate: torch.Tensor) -> np.ndarray:
    """KL(reference || candidate) for each row of log-probabilities."""
    if reference.shape != candidate.shape:  # one tokenizer, but embeddings padded to different sizes
        shared = min(reference.shape[1], candidate.shape[1])
        reference, candidate = reference[:, :shared].log_softmax(-1), candidate[:, :shared].log_softmax(-1)
    parts = zip(_in_parts(reference), _in_parts(candidate.to(reference.device)), strict=True)
    return torch.cat([(one - other).mul_(one.exp()).sum(-1) for one, other in parts]).cpu().numpy()


def block_logits(model: Any, states: torch.Tensor) -> torch.Tensor:
    """A Strata model's, for blocks of many tokens, which do not gain from the CPU kernels on every processor."""
    kernels = find_kernels(states.device, states.dtype, 1, frozenset())
    gains = kernels is not None and kernels.is_faster_than_torch(
        states.dtype, states.shape[-1] * model.config.vocab_size, states.shape[:-1].numel()
    )
    with nullcontext() if gains else model.using_plain_torch():
        return model.logits_of(states)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """No dropout. Each module is left in the mode that it had."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def repeat_rows(cache: Any, rows: int, room: int) -> Any:
    """A cache of one row becomes one of so many, which will take up to `room` more tokens."""
    if cache is not None and rows > 1:
        if hasattr(cache, "make_room"):
            cache.make_room(room)
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
    return cache


def label_losses(log_probs: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
    return -log_probs.gather(1, labels[:, None].to(log_probs.device))[:, 0].cpu().numpy()


class Scorer:
    """Any causal model, cut in two at its output embedding: one pass gives `states`, and `head` their logits.

    Args:
        weights: The hash of the weights, if it is known already.
    """

    def __init__(self, model: PreTrainedModel, weights: str | None = None) -> None:
        self.model: Any = model
        if weights is not None:
            self.weights = weights

    @cached_property
    def weights(self) -> str:
        return weights_sha256(self.model)

    @property
    def vocab_size(self) -> int:
        return int(self.model.config.get_text_config().vocab_size)

    @cached_property
    def key(self) -> str:
        """A hash of all that the scores depend on, apart from the tokens."""
        return digest(self.weights, self._settings(), str(self.model.dtype), self.model.device.type)

    def _settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.model.config.to_dict().items() if name not in _INCIDENTAL}

    def forward(self, ids: torch.Tensor, **inputs: Any) -> Any:
        """The model's whole output for `[batch, tokens]`, as this scorer runs it."""
        with without_cudnn():
            return self.model(input_ids=ids.to(self.model.device), **inputs)

    def _forward(self, ids: torch.Tensor, swap: Callable[[torch.Tensor], torch.Tensor], **inputs: Any) -> Any:
        """The model's output, with `swap` applied to what enters its output embedding."""
        calls = []

        def hook(_: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
            calls.append(args[0].shape[:-1])
            return swap(args[0])

        embedding = self.model.get_output_embeddings()
        with nullcontext() if embedding is None else embedding.register_forward_pre_hook(hook):
            output = self.forward(ids, **{"use_cache": False} | inputs)
        if calls != [ids.shape]:
            raise StrataError(
                f"{type(self.model).__name__} does not get its logits from one call of its output embedding, so it "
                "cannot be scored in blocks."
            )
        return output

    def _final_states(self, ids: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, Any]:
        """`[batch, tokens, hidden]`, and the model's output."""
        kept = []

        def keep(states: torch.Tensor) -> torch.Tensor:
            kept.append(states)
            return states[:, :1]

        output = self._forward(ids, keep, **inputs)
        return kept[0], output

    @torch.no_grad()
    def states(self, tokens: torch.Tensor) -> torch.Tensor:
        """`[tokens, hidden]`."""
        return self._final_states(tokens[None], use_cache=False)[0][0]

    def _cache_of(self, output: Any) -> Any:
        if output.get(CACHE_KEY) is None:
            raise StrataError(f"{type(self.model).__name__} returns no `{CACHE_KEY}`, so it cannot be asked questions.")
        return output[CACHE_KEY]

    @torch.no_grad()
    def continued(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """The states of `[batch, tokens]` after `cache`, which may be None, and the cache with them in it."""
        states, output = self._final_states(ids, use_cache=True, **{CACHE_KEY: cache})
        return states, self._cache_of(output)

    def forked(self, ids: torch.Tensor, cache: Any, seen: int) -> torch.Tensor:
        """The states of rows that each continue `cache`. That has one row of `seen` tokens, and stays as it is."""
        parts, room = ids.split(self.most_rows(seen + ids.shape[1])), ids.shape[1]
        return torch.cat(
            [self.continued(part, repeat_rows(copy.deepcopy(cache), len(part), room))[0] for part in parts]
        )

    @torch.no_grad()
    def next_logits(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        """As `continued`, with the logits after the last token."""
        output = self.forward(ids, use_cache=True, logits_to_keep=1, **{CACHE_KEY: cache})
        return check_finite(output.logits[:, -1], self.model.dtype), self._cache_of(output)

    def cache_bytes(self, tokens: int) -> int:
        """Of one row, at the most."""
        config = self.model.config.get_text_config()
        groups = config.num_attention_heads // (getattr(config, "num_key_value_heads", 0) or config.num_attention_heads)
        return 2 * tokens * config.num_hidden_layers * config.hidden_size // groups * self.model.dtype.itemsize

    @cached_property
    def _batch_bytes(self) -> int:
        return max(_LEAST_BATCH_BYTES, int(self.model.get_memory_footprint()) // 2)

    def most_rows(self, tokens: int) -> int:
        """Of so many tokens each, whose cache is worth its memory."""
        return max(self._batch_bytes // self.cache_bytes(tokens), 1)

    def remembered(
        self, store: ResultCache, key: Sequence[str], states: Callable[[], torch.Tensor], is_small: bool = False
    ) -> torch.Tensor:
        """Hidden states are far smaller than their logits. They are stored as bytes, since numpy has no bfloat16."""
        weight = self.model.get_output_embeddings().weight
        dtype = weight.dtype if weight.dtype.itemsize > 1 else self.model.dtype
        stored = store.remember(key, lambda: states().to("cpu", dtype).contiguous().view(torch.uint8).numpy(), is_small)
        return torch.tensor(stored).view(dtype).to(weight.device)

    @torch.no_grad()
    def head(self, block: torch.Tensor) -> torch.Tensor:
        """The block takes one token's place in a forward, since some families scale or cap their logits there."""
        return self._forward(torch.zeros(1, 1, dtype=torch.long), lambda states: block[None].to(states.device)).logits[
            0
        ]

    def check_causal(self) -> None:
        """transformers also loads encoders as causal models. They see their labels, so their loss means nothing."""
        tokens = torch.randint(self.vocab_size, (_PROBE,), generator=torch.Generator().manual_seed(0))
        other = torch.cat([tokens[: _PROBE // 2], (tokens[_PROBE // 2 :] + 1) % self.vocab_size])
        before, after = self.states(tokens)[: _PROBE // 2], self.states(other)[: _PROBE // 2]
        if (before - after).abs().max() > max(8 * torch.finfo(before.dtype).eps, 1e-4) * before.abs().max():
            raise StrataError(f"{type(self.model).__name__} is not causal: later tokens change earlier predictions.")

    def losses(self, tokens: torch.Tensor) -> np.ndarray:
        """The negative log-likelihood of every token but the first."""
        blocks = zip(log_probabilities(self.head, self.states(tokens)[:-1]), tokens[1:].split(LOGIT_BLOCK), strict=True)
        return np.concatenate([label_losses(block, labels) for block, labels in blocks])


class StrataScorer(Scorer):
    """A Strata model under `plan`, whatever its config says."""

    def __init__(self, model: PreTrainedModel, plan: Plan, weights: str | None = None) -> None:
        super().__init__(model, weights)
        self.plan: Plan = self.model.config.plan_for(plan)

    def under(self, plan: Plan) -> "StrataScorer":
        """The same weights under another plan."""
        return StrataScorer(self.model, plan, self.weights)

    @property
    def intact_tokens(self) -> int:
        """A row must be longer to meet both the shortest window and the packed tokens."""
        return max(self.plan.local_slots if self.plan.has_local_heads else 0, self.plan.lag)

    def _settings(self) -> dict[str, Any]:
        """The window and the sinks of a dense plan do not matter, so every plan has the same dense reference."""
        config = self.model.config
        settings = {name: value for name, value in super()._settings().items() if name not in PlanFields._fields}
        settings["plan"] = None if self.plan.is_dense else [self.plan.storage, self.plan.sparse_v]
        if backbone := config.backbone_config:
            settings["backbone_config"] = {name: value for name, value in backbone.items() if name not in _INCIDENTAL}
        # The CPU kernels keep float32 between operators, so their scores must not be paired with torch's bfloat16.
        if self.model.dtype == torch.bfloat16 and self.model.strata_model.uses_kernels:
            step = self.model.device, torch.bfloat16, self.model.config.max_position_embeddings
            if not config.is_hosted:
                settings["kernels"] = find_kernels(*step) is not None
            is_whole = settings.get("kernels") and not getattr(self.model, "is_quantized", False)
            if not is_whole and find_kernels(*step, frozenset({"attention"})) is not None:
                settings["kernels"] = "attention and products"
            if settings.get("kernels") and find_kernels(*step, frozenset()).takes_integers(*step[1:]):
                settings["integers"] = True
        return settings

    def forward(self, ids: torch.Tensor, **inputs: Any) -> Any:
        return self.model(input_ids=ids.to(self.model.device), plan=self.plan, **inputs)

    def _final_states(self, ids: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, Any]:
        output = self.model.strata_model(ids.to(self.model.device), plan=self.plan, **inputs)
        return output.last_hidden_state, output

    @torch.no_grad()
    def forked(self, ids: torch.Tensor, cache: Any, seen: int) -> torch.Tensor:
        decoder = self.model.strata_model
        if seen and not isinstance(cpu_backends_for(decoder, self.model.device, self.model.dtype), str):
            from strata.kernels.cpu_forks import forked_states

            if (states := forked_states(decoder, self.plan, ids, cache)) is not None:
                return states
        return super().forked(ids, cache, seen)

    def cache_bytes(self, tokens: int) -> int:
        return max(self.plan.nbytes(tokens, self.model.dtype), 1)

    @torch.no_grad()
    def head(self, block: torch.Tensor) -> torch.Tensor:
        return block_logits(self.model, block)


def scorer_for(model: PreTrainedModel, weights: str | None = None) -> Scorer:
    """A Strata model is scored under its config's plan."""
    # A remote-code load has its own copies of our classes, which may be too old to take a plan.
    if model.config.model_type == StrataConfig.model_type and hasattr(model.config, "plan"):
        return StrataScorer(model, model.config.plan, weights)
    return Scorer(model, weights)
