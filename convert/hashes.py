"""Hashes of weights, and the check that a plan or an audit was made for them."""

import hashlib
from collections.abc import Callable, Iterable

import torch

from strata.convert.plan import Selection
from strata.errors_strata import StrataError

# Gives every tensor with its name, in the order of the names, each time that it is called.
NamedTensors = Callable[[], Iterable[tuple[str, torch.Tensor]]]


def hash_tensors(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tensors_of(model: torch.nn.Module) -> NamedTensors:
    return lambda: sorted(model.state_dict().items())


def weights_sha256(model: torch.nn.Module, dtype: torch.dtype | None = None) -> str:
    """A hash of every tensor's name, type, shape and bytes. It depends on neither the plan nor the sharding.

    With `dtype`, it is the hash that the model has once it is stored in that.
    """
    return hash_tensors((name, tensor.to(dtype=dtype)) for name, tensor in tensors_of(model)())


def backbone_sha256(tensors: NamedTensors) -> list[str]:
    """Of the weights without a graph adapter, rounded to each half precision. A copy in another dtype shares one."""
    return [
        hash_tensors((name, tensor.to(dtype)) for name, tensor in tensors() if ".graph_adapter." not in name)
        for dtype in (torch.bfloat16, torch.float16)
    ]


def check_plan_weights(plan_file: object, selection: Selection | None, weights: str, tensors: NamedTensors) -> None:
    """Refuse a plan file that was chosen for other weights. A folder's own plan is not checked: its config rules."""
    if plan_file is None or selection is None or selection.weights_sha256 == weights:
        return
    if set(selection.backbone_sha256).isdisjoint(backbone_sha256(tensors)):
        raise StrataError(
            f"{plan_file} was made for other weights ({selection.weights_sha256[:12]}; this model's are "
            f'{weights[:12]}). Select a plan for this model, or remove "selection" from the file to use it anyway.'
        )
