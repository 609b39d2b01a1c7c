"""The makers' wheel as it runs on a GPU, with that model runner and attention backend, in Triton's interpreter.

`make test-vllm` runs this file with that wheel on the path. The tensors are on the CPU, and so is the worker.
"""

import os
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from strata.serving import settings

from helpers.engine import (
    TOLERANCE,
    counting_preemptions,
    engine,
    free_blocks,
    generate,
    hosted_with_sliding_layers,
    largest_error,
    own_model,
    prompts_of,
    saved,
)

pytestmark = pytest.mark.skipif("cpu" in version("vllm"), reason="a CPU build of vLLM switches Triton off")


@pytest.fixture(autouse=True)
def _as_on_a_gpu():
    with (
        mock.patch.dict(os.environ, VLLM_USE_V2_MODEL_RUNNER="1"),
        mock.patch.object(settings, "_backend", return_value=AttentionBackendEnum.TRITON_ATTN),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True),  # the wheel has no CPU kernels
    ):
        yield


def test_sinks_are_exact_on_the_triton_kernel_and_off_it(tmp_path):
    # The window of 40 is on the kernel, that of 9 is on the slow path, and one head is global.
    model = own_model(32, (40, 9), share=0.75, num_hidden_layers=1)
    with engine(saved(model, tmp_path), max_model_len=192, max_num_seqs=6, num_gpu_blocks_override=26) as llm:
        everything, (long, short) = free_blocks(llm), prompts_of(165, 3)
        outputs = generate(llm, [long, short], tokens=2, prompt_logprobs=-1)
        outputs += generate(llm, [long + short], tokens=2)
        assert outputs[-1].num_cached_tokens == 160
        with counting_preemptions(llm) as preempted:
            outputs += generate(llm, prompts_of(*[31] * 6, seed=1), tokens=4)
        assert preempted.called
        assert free_blocks(llm) == everything
    assert largest_error(model, outputs) < TOLERANCE


def test_a_hosted_model_with_four_sinks_is_exact(tmp_path):
    model = hosted_with_sliding_layers(4, (40,))
    with engine(saved(model, tmp_path), max_num_seqs=1, compilation_config={"custom_ops": ["none"]}) as llm:
        assert largest_error(model, generate(llm, prompts_of(115), tokens=2)) < TOLERANCE
