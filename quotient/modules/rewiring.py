"""Changes of the weights that leave a model's function alone. Each is made on a copy, for one `with` block."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from strata.errors_strata import VerificationError
from strata.quotient.gradients import frozen, layer_calls
from strata.quotient.modules.atoms import HEADS, Atoms
from strata.step_strata import at_least_float32

WEIGHTS, ACTIVATIONS, GRAM = "weights", "activations", "gram"
_HOMOGENEOUS = {"relu", "leaky_relu", "linear"}  # f(s x) = s f(x) for s > 0
_CHECKED_TOKENS = 128


@contextmanager
def _copied(block: nn.Module, name: str) -> Iterator[Any]:
    original = getattr(block, name)
    try:
        setattr(block, name, copy.deepcopy(original).requires_grad_(False))
        yield getattr(block, name)
    finally:
        setattr(block, name, original)


def _per_column(scales: np.ndarray, count: int, like: torch.Tensor) -> torch.Tensor:
    return torch.tensor(scales).to(like).repeat_interleave(count // len(scales))


def _scale_outputs(linear: nn.Linear, scales: np.ndarray) -> None:
    factors = _per_column(scales, linear.out_features, linear.weight)
    linear.weight.mul_(factors[:, None])
    if linear.bias is not None:
        linear.bias.mul_(factors)


def rescaling_target(model: Any, atoms: Atoms) -> str:
    """No weight scales what comes out of a lone GELU or SiLU, so there the factor is put behind the activation."""
    is_linear = atoms.kind == HEADS or model.config.gated_mlp or model.config.hidden_act in _HOMOGENEOUS
    return WEIGHTS if is_linear else ACTIVATIONS


@contextmanager
def rescaled(model: Any, atoms: Atoms, scales: np.ndarray) -> Iterator[None]:
    """Each atom's coefficients times its scale, and its directions divided by it."""
    with ExitStack() as copies:
        for layer, own in zip(atoms.layers, scales.reshape(len(atoms.layers), -1), strict=True):
            part = copies.enter_context(
                _copied(model.model.layers[layer], "self_attn" if atoms.kind == HEADS else "mlp")
            )
            writer = atoms.writer(model, layer)
            factors = _per_column(own, writer.in_features, writer.weight)
            writer.weight.div_(factors)
            if rescaling_target(model, atoms) == WEIGHTS:
                _scale_outputs(part.v_proj if atoms.kind == HEADS else part.up_proj, own)
            else:
                part.act_fn.register_forward_hook(lambda _, __, output, factors=factors: output * factors)
        yield


@contextmanager
def split_neurons(model: Any, layer: int, parents: np.ndarray) -> Iterator[None]:
    """A wider layer of the neurons `parents`. One that is named twice gives each copy half of its direction."""
    with _copied(model.model.layers[layer], "mlp") as mlp:
        rows, down = torch.from_numpy(parents), mlp.down_proj
        for linear in filter(None, (mlp.gate_proj, mlp.up_proj)):
            for name, parameter in list(linear.named_parameters()):
                setattr(linear, name, nn.Parameter(parameter[rows], requires_grad=False))
            linear.out_features = len(rows)
        down.weight = nn.Parameter(down.weight[:, rows] / rows.bincount()[rows].to(down.weight), requires_grad=False)
        down.in_features = len(rows)
        yield


class LogitCheck:
    """The logits before any change, to hold the changed model against."""

    def __init__(self, model: Any, tokens: torch.Tensor) -> None:
        self.model, self.tokens = model, tokens[:_CHECKED_TOKENS]
        self.before = self._logits()
        self.tolerance = max(8 * torch.finfo(model.dtype).eps, 1e-4) * float(self.before.abs().max())

    @torch.no_grad()
    def _logits(self) -> torch.Tensor:
        with frozen(self.model):
            return at_least_float32(self.model.lm_head(self.model.model.norm(layer_calls(self.model, self.tokens)[1])))

    def difference(self, change: str) -> float:
        """The furthest that a logit has moved."""
        moved = float((self._logits() - self.before).abs().max())
        if not moved <= self.tolerance:
            raise VerificationError(
                f"{change} moved the logits by {moved:.3g}, and rounding explains only {self.tolerance:.3g}. It has "
                "changed the model, so it can test no module, and nothing was written. Try --dtype float32."
            )
        return moved
