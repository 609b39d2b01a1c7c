"""What attends over the pages on a device: the CPU kernels, the Triton kernels, or else plain torch."""

from collections.abc import Callable
from functools import partial

import torch

from strata.backend_strata import cpu_backends
from strata.kernels.pages import PagedLayer
from strata.serving import reference

# It takes a `PagedStep`, and the query, the keys, the values and the output, each `[tokens, heads, head_dim]`.
Attend = Callable[..., None]


def is_on_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def _why_no_triton(device: torch.device, head_dim: int) -> str | None:
    from strata.kernels.gpu import launch

    if not launch.runs_on(device):
        return "the Triton kernels need an NVIDIA GPU from Ampere on"
    return f"a head has more than {launch.MOST_CHANNELS} channels" if head_dim > launch.MOST_CHANNELS else None


def is_replayable(device: torch.device, head_dim: int) -> bool:
    """Whether a CUDA graph can hold a step's attention."""
    return not is_on_cpu(device) and _why_no_triton(device, head_dim) is None


def _find_kernels(layer: PagedLayer, device: torch.device) -> Attend | str:
    """Or the reason why there are none. Each kind is imported only for its own device."""
    if is_on_cpu(device):
        if isinstance(found := cpu_backends(device, torch.float32), str):
            return found
        from strata.kernels.cpu_paged import prepare

        return prepare(layer)
    from strata.kernels.gpu.paged_attention import PagedAttention

    return _why_no_triton(device, layer.head_dim) or PagedAttention(layer, device)


def choose_attention(layer: PagedLayer, device: torch.device) -> tuple[Attend, str | None]:
    """With the reason, if it is plain torch."""
    found = _find_kernels(layer, device)
    return (partial(reference.attend, layer), found) if isinstance(found, str) else (found, None)
