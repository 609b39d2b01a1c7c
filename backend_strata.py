"""What runs a step: the backends' protocol, plain torch, FlexAttention, and the choice among all backends.

The CPU kernels and Triton are backends of the `strata` package, which a checkpoint can do without.
"""

import importlib
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .attention_strata import AttentionCall, add_states, head_order, torch_attention
from .cache_strata import StrataCache
from .decoding_strata import attend_to_cache, is_joined_token
from .errors_strata import StrataError
from .joining_strata import attend_joined
from .plan_strata import is_visible
from .prompt_strata import attend_to_prompt, is_joined_prompt
from .step_strata import Rotation, StaticStep, Step, is_captured
from .stores_strata import Scratch

# The package's backends read this checkpoint's modules, plan, step and cache, so they run only if the package's copy
# of this file has the same number. Raise it whenever anything that they read changes.
INTERFACE = 3

TRITON, FLEX = "strata_triton", "flex_attention"  # each is also the `attn_implementation` that asks for it
CPU_LAYERS, CPU_ATTENTION, TORCH = "cpu_layers", "cpu_attention", "torch"

_FLEX_BLOCK = 128
_FLEX_LEAST_HEAD_DIM = 16  # of its GPU kernel


class Request(NamedTuple):
    """A step that is about to enter the layers."""

    decoder: Any
    step: Step | StaticStep
    cache: StrataCache | None
    states: torch.Tensor  # [batch, width, ...]: the first layer's input, or the ids that a hosted backbone embeds
    dtype: torch.dtype
    rotation: Rotation | None = None


class Backend:
    """Runs the layers of one step. This class is plain torch, and faster backends override it."""

    name = TORCH

    def __init__(self) -> None:
        self.torch_layers: dict[int, str] = {}

    @classmethod
    def for_step(cls, request: Request) -> "Backend | str":
        """A backend that is ready for this step, or the reason why this kind does not support it."""
        return cls()

    def begin(self, request: Request) -> None:
        """Shows the step to a backend that the caller has given, and that so came from no `for_step`."""

    def run_layers(self, on_input: Callable[[torch.Tensor], None] | None) -> torch.Tensor | None:
        """The last layer's output, if this backend runs whole layers. `on_input` is shown each layer's input."""
        return None

    def attend(self, call: AttentionCall) -> torch.Tensor:
        """A layer's attention, shaped like its query. It also adds the keys and values to the cache."""
        if is_joined_token(call):
            return attend_joined(call, attend_to_cache)
        return attend_joined(call, attend_to_prompt) if is_joined_prompt(call) else torch_attention(call)

    def leave_to_torch(self, call: AttentionCall, reason: str) -> torch.Tensor:
        """`attend` for a layer that this backend does not support."""
        self.torch_layers[call.layer_idx] = reason
        return Backend.attend(self, call)


class BackendReport(NamedTuple):
    """What ran the last step, and why nothing faster did."""

    backend: str
    declined: dict[str, str]  # each backend that comes before it, with its reason for stepping aside
    torch_layers: dict[int, str]  # the layers whose attention it left to torch, likewise
    linear_kernels: bool  # whether the CPU kernels took large linear layers

    def __str__(self) -> str:
        lines = [f"Backend: {self.backend}"]
        if self.linear_kernels and self.backend != CPU_LAYERS:
            lines[0] += ", with the CPU kernels for large linear layers"
        lines += [f"Not {name}: {reason}" for name, reason in self.declined.items()]
        for reason in dict.fromkeys(self.torch_layers.values()):
            layers = [str(layer) for layer, given in self.torch_layers.items() if given == reason]
            lines.append(f"Attention on torch in layer {', '.join(layers)}: {reason}")
        return "\n".join(lines)


@cache
def _compiled_flex() -> Callable[..., torch.Tensor]:
    """Uncompiled, FlexAttention forms all the scores."""
    return torch.compile(flex_attention)


def _listed(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each head and block of queries, how many blocks of keys are marked, and those first."""
    order = blocks.to(torch.int8).argsort(dim=-1, descending=True, stable=True)
    return blocks.sum(-1, dtype=torch.int32)[None], order.to(torch.int32)[None]


def block_mask(windows: torch.Tensor, sinks: int, tokens: int) -> BlockMask:
    """For query heads with these `windows`. It follows from the blocks' corners, so no token-sized mask is formed."""
    first = torch.arange(0, tokens, _FLEX_BLOCK, device=windows.device)
    last, window = first + _FLEX_BLOCK - 1, windows[:, None, None]
    some = (first <= last[:, None]) & ((last > first[:, None] - window) | (first < sinks))
    every = (last <= first[:, None]) & ((last < sinks) | (first.clamp(min=sinks) > last[:, None] - window))
    every &= (last < tokens)[:, None]
    held_sinks = torch.full_like(windows, sinks)  # a number would be compiled in, or become a symbol

    def rule(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return is_visible(query, key, windows[head], held_sinks[head])

    return BlockMask.from_kv_blocks(
        *_listed(some & ~every), *_listed(every), BLOCK_SIZE=_FLEX_BLOCK, mask_mod=rule, seq_lengths=(tokens, tokens)
    )


class FlexBackend(Backend):
    """A prompt, with all heads of a layer at once, so that layers with different modes share one compiled kernel."""

    name = FLEX

    @classmethod
    def for_step(cls, request: Request) -> Backend | str:
        step = request.step
        if step.is_static or not step.is_first:
            return "it reads only a cache's first step"
        if step.breaks:
            return "a row holds packed sequences"
        if step.plan.sparse_v or step.plan.quantizer or step.plan.cache_dtype:
            return "the plan has bits, FP8 or sparse V"
        if torch.is_grad_enabled():
            return "gradients are enabled"
        if is_captured():
            return "the step is being exported or traced"
        return cls()

    def attend(self, call: AttentionCall) -> torch.Tensor:
        query, groups, width = call.query, call.groups, call.query.shape[2]
        if call.dropout or call.scoring is not None:
            return self.leave_to_torch(call, "attention has dropout, a softcap or learned sinks")
        if query.dtype == torch.float64 or query.shape[-1] < _FLEX_LEAST_HEAD_DIM:
            return self.leave_to_torch(call, f"heads are in float64, or narrower than {_FLEX_LEAST_HEAD_DIM} channels")
        if not any(group.window is not None and width > group.window + group.sinks for group in groups):
            return self.leave_to_torch(call, "every head sees the whole prompt, so there is nothing to skip")

        for part, heads in zip(call.cache.parts if call.cache else (), head_order(groups, query.device), strict=False):
            states = [state.index_select(1, heads) for state in call.states]
            part.once(partial(add_states, states, call.step, part.group, part, ()))
        windows = {head: min(group.window or width, width) for group in groups for head in group.heads}
        repeats = query.shape[1] // len(windows)
        spans = torch.tensor([windows[head // repeats] for head in range(query.shape[1])], device=query.device)
        mask = block_mask(spans, groups[0].sinks, width)
        return _compiled_flex()(query, *call.states, block_mask=mask, enable_gqa=repeats > 1)


def _imported(name: str) -> Any:
    return sys.modules.get(name) or importlib.import_module(name)  # `torch.compile` cannot follow an import


def _import_backends(name: str) -> Any:
    """A module of `strata.kernels`, or the reason why the installed package has none for this code."""
    try:
        installed = _imported("strata.backend_strata").INTERFACE
    except ImportError:
        return "the strata-headquotient package is not installed, or is older than this checkpoint's code"
    if installed != INTERFACE:
        return (
            f"this checkpoint's code is for version {INTERFACE} of the kernels, and the package has {installed}. "
            "Run `import strata` before loading the model"
        )
    return _imported(f"strata.kernels.{name}")


def triton_backends() -> Any:
    """The package's `gpu_backend`. It is asked for by name, so its absence is an error."""
    try:
        found = _import_backends("gpu_backend")
    except ImportError as error:
        found = f"it needs Triton 3.6 or later, which comes with torch for CUDA on Linux ({error})"
    if isinstance(found, str):
        raise StrataError(f"attn_implementation={TRITON!r} cannot run: {found}. Or leave attn_implementation out.")
    return found


@cache
def _import_cpu_backends() -> Any:
    try:
        return _import_backends("cpu_backend")
    except Exception as error:  # whatever is wrong with them, the model can run without
        warnings.warn(f"Strata's CPU kernels cannot be loaded, so plain torch runs: {error}", stacklevel=2)
        return f"the kernels cannot be loaded ({error})"


def cpu_backends(device: torch.device, dtype: torch.dtype) -> Any:
    """The package's `cpu_backend`, or the reason why it cannot serve tensors of this kind."""
    if device.type != "cpu":
        return f"the model is on {device.type}"
    if dtype not in (torch.float32, torch.bfloat16):
        return f"the kernels take float32 and bfloat16, and not {dtype}"
    if os.environ.get("STRATA_KERNELS") == "0":
        return "STRATA_KERNELS=0 is set"
    return _import_cpu_backends()


def cpu_backends_for(decoder: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Likewise for a call of this decoder. One that cannot use them does not wait for Numba's import."""
    if torch.compiler.is_compiling() or is_captured():
        return "the step is being compiled, exported or traced"
    if not decoder.uses_kernels:
        return "the model is under using_plain_torch()"
    # Gradients count from here: checkpointing runs a layer first without them, and must get the same again.
    if torch.is_grad_enabled():
        return "gradients are enabled. Call the model under torch.no_grad()"
    return cpu_backends(device, dtype)


def patch_linear(decoder: Any, like: torch.Tensor, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """A block in which torch runs modules on the tokens of `like`, and the CPU kernels their large linear layers."""
    found = cpu_backends_for(decoder, like.device, dtype)
    return nullcontext() if isinstance(found, str) else found.patch_linear(like, dtype, decoder.config.hidden_size)


def _offer(name: str, request: Request) -> Backend | str:
    if name in (CPU_LAYERS, CPU_ATTENTION):
        found = cpu_backends_for(request.decoder, request.states.device, request.dtype)
        return found if isinstance(found, str) else found.BACKENDS[name].for_step(request)
    if request.decoder.config._attn_implementation != name:
        return f"it runs only under attn_implementation={name!r}"
    return (FlexBackend if name == FLEX else triton_backends().TritonBackend).for_step(request)


def _fastest(request: Request) -> tuple[Backend, dict[str, str]]:
    """The first backend that supports the step, and the reasons of those before it."""
    names, asked = [TRITON, FLEX], request.decoder.config._attn_implementation
    if request.states.device.type == "cpu":
        names = [asked, CPU_LAYERS, CPU_ATTENTION] if asked in names else [CPU_LAYERS, CPU_ATTENTION]
    declined: dict[str, str] = {}
    for name in names:
        offered = _offer(name, request)
        if not isinstance(offered, str):
            return offered, declined
        declined[name] = offered
    return Backend(), declined


class Dispatcher(Scratch):
    """Chooses the backend of each of a decoder's steps, and remembers the last choice."""

    def __init__(self) -> None:
        super().__init__()
        self._last: BackendReport | None = None

    def choose(self, request: Request, backend: Backend | None) -> tuple[Any, AbstractContextManager[Any]]:
        """The step with its backend, and the block in which torch then runs the layers. A given `backend` is taken."""
        declined: dict[str, str] = {}
        if backend is None:
            backend, declined = _fastest(request)
        else:
            backend.begin(request)
        products: AbstractContextManager[Any] = nullcontext()
        if backend.name != CPU_LAYERS:
            products = patch_linear(request.decoder, request.states, request.dtype)
        linear_kernels = backend.name == CPU_LAYERS or not isinstance(products, nullcontext)
        if not (torch.compiler.is_dynamo_compiling() and is_captured()):  # a strict export allows no side effect
            self._last = BackendReport(backend.name, declined, backend.torch_layers, linear_kernels)
        return request.step.on(backend), products

    def explain(self, layers: int) -> BackendReport:
        """For a decoder with so many layers that have keys. A backend that left them all to torch has not run."""
        if self._last is None:
            raise StrataError("The model has not run yet, and a backend is chosen for each step. Call it first.")
        name, declined, torch_layers, linear_kernels = self._last
        if len(torch_layers) < layers:
            return self._last
        reasons = "; ".join(dict.fromkeys(torch_layers.values()))
        return BackendReport(TORCH, declined | {name: reasons}, {}, linear_kernels)
