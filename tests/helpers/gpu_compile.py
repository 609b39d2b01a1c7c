"""Compiles every kernel that a model launches for a GPU that need not be there, and prints what each needs.

TRITON_INTERPRET=0 python -m helpers.gpu_compile '[[90, "bfloat16", 128, 4, "plain", [600, 1]]]' [--paged]
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from strata.attention_strata import Scoring
from strata.backend_strata import TRITON
from strata.kernels.gpu import launch
from strata.kernels.gpu.paged_attention import PagedAttention

from helpers import paged
from helpers.gpu import one_layer


class Driver:
    """All that Triton asks of a device before it launches."""

    capability = 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its compiled code by device

    def get_current_stream(self, device):
        return 0


@torch.no_grad()
def _launch_in_model(dtype, head_dim, repeats, code, widths):
    """The plain code comes with a softcap and learned sinks."""
    model = one_layer(
        [None, 300], code, repeats, getattr(torch, dtype), head_dim=head_dim, attn_implementation=TRITON
    ).cpu()
    scoring = Scoring(30.0, torch.zeros(2 * repeats, dtype=model.dtype)) if code == "plain" else None
    cache = model.new_cache()
    with (
        mock.patch.object(launch, "runs_on", return_value=True),
        model.model.layers[0].self_attn.router.register_forward_pre_hook(lambda _, given: (*given[:4], scoring)),
    ):
        for width in widths:
            model(torch.ones(1, width, dtype=torch.long), cache=cache)


def _launch_over_pages(dtype, head_dim, repeats, code, widths):
    """The code "fp8" stands for pages in FP8, and comes with a softcap and learned sinks."""
    is_fp8 = code == "fp8"
    model = paged.one_layer([None, 30], None if is_fp8 else [(4, 3), None], code, repeats, head_dim=head_dim)
    case = paged.Case(model, [(width,) for width in widths], 30.0 if is_fp8 else None, is_fp8)
    pager = paged.Pager(case, getattr(torch, dtype), torch.float8_e4m3fn if is_fp8 else None)
    attend = PagedAttention(pager.layer, torch.device("cpu"))
    for step, states in pager.steps():
        attend(step, *states, torch.empty_like(states[0]))


def compiled_kernels(driver, launch_all, capability, *case):
    """With the very arguments of the launches."""
    found, run, driver.capability = [], triton.JITFunction.run, capability

    def only_compile(function, *args, grid, warmup, **keywords):
        kernel = run(function, *args, grid=grid, warmup=True, **keywords)
        found.append({"name": kernel.name, "shared": kernel.metadata.shared, "bytes": len(kernel.asm["cubin"])})

    with mock.patch.object(triton.JITFunction, "run", only_compile):
        launch_all(*case)
    return found


if __name__ == "__main__":
    triton.runtime.driver.set_active(driver := Driver())
    launch_all = _launch_over_pages if "--paged" in sys.argv else _launch_in_model
    print(json.dumps([compiled_kernels(driver, launch_all, *case) for case in json.loads(sys.argv[1])]))
