"""The makers' wheel as it runs on a GPU, with that model runner and the paged kernels, in Triton's interpreter.

`make test-vllm` runs this file with that wheel on the path. The tensors are on the CPU, and so is the worker.
"""

import os
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from strata import StrataForCausalLM
from strata.kernels.gpu import paged_attention
from strata.serving import dispatch, settings
from strata.serving.slabs import Sizing, find_layout

from helpers.engine import (
    assert_gives_the_logprobs,
    counting_preemptions,
    engine,
    free_blocks,
    generate,
    own_model,
    prompts_of,
    saved,
    with_bits,
    with_plan,
)
from helpers.hosted import stock_of

pytestmark = pytest.mark.skipif("cpu" in version("vllm"), reason="a CPU build of vLLM switches Triton off")


@pytest.fixture(autouse=True)
def _as_on_a_gpu():
    with (
        mock.patch.dict(os.environ, VLLM_USE_V2_MODEL_RUNNER="1"),
        mock.patch.object(paged_attention, "_MOST_SPLITS", 2),  # each part is slow in the interpreter
        mock.patch.object(dispatch, "is_on_cpu", return_value=False),
        mock.patch.object(settings, "_stock_backend", return_value=AttentionBackendEnum.TRITON_ATTN),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True),  # the wheel has no CPU kernels
    ):
        yield


def test_bits_and_windows_give_the_models_logprobs_under_hits_and_preemption(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = with_bits(own_model(4, (40,), share=0.5, **sizes))
    layout = find_layout(model.config.plan, 1, Sizing(96, 4, chunk=112, largest_block=32))
    blocks = sum(96 // slab.block_size for slab in layout.slabs)  # for three requests, until one passes 32 tokens
    with engine(saved(model, tmp_path), max_model_len=96, max_num_seqs=4, num_gpu_blocks_override=1 + blocks) as llm:
        everything, (long, short) = free_blocks(llm), prompts_of(70, 3)
        outputs = generate(llm, [long, short], tokens=2, prompt_logprobs=-1)
        outputs += generate(llm, [long + short], tokens=2)
        assert outputs[-1].num_cached_tokens == 64
        with counting_preemptions(llm) as preempted:
            outputs += generate(llm, prompts_of(*[31] * 3, seed=1), tokens=3)
        assert preempted.called
        assert free_blocks(llm) == everything
    assert_gives_the_logprobs(model, outputs)


def test_a_hosted_model_gives_the_masked_logprobs(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    stock = stock_of("gemma3_text", layer_types=["full_attention"], **sizes)
    model = with_plan(StrataForCausalLM.host(stock), 4, (20,), share=0.5)
    with engine(saved(model, tmp_path), max_num_seqs=1, compilation_config={"custom_ops": ["none"]}) as llm:
        assert_gives_the_logprobs(model, generate(llm, prompts_of(40), tokens=2))
