"""A LoRA adapter and n-gram drafts, on a cache with bits."""

import copy
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from helpers.engine import (
    assert_gives_the_logprobs,
    engine,
    free_blocks,
    generate,
    hosted_with_sliding_layers,
    model_logits,
    own_model,
    prompts_of,
    saved,
    scheduler_of,
    token_errors,
    with_bits,
)

RANK, TARGETS = 8, ["q_proj", "k_proj", "o_proj", "up_proj"]
DRAFTS = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@torch.no_grad()
def write_adapter(model, folder):
    """As peft writes one. Returns the model with the adapter merged."""
    merged, tensors = copy.deepcopy(model), {}
    for name, module in merged.named_modules():
        if name.rpartition(".")[2] in TARGETS:
            down, up = 0.15 * torch.randn(RANK, module.in_features), 0.15 * torch.randn(module.out_features, RANK)
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            module.weight += up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged


@pytest.fixture(scope="class", params=[own_model, hosted_with_sliding_layers])
def served(request, tmp_path_factory):
    model = with_bits(request.param(4))
    with engine(
        saved(model, tmp_path_factory.mktemp("served")), enable_lora=True, speculative_config=dict(DRAFTS)
    ) as llm:
        yield model, llm


class TestServed:
    def test_an_adapter_changes_only_its_own_requests_and_shares_no_prefix_with_others(self, served, tmp_path):
        model, llm = served
        merged, (prompt,) = write_adapter(model, tmp_path / "adapter"), prompts_of(150)
        adapter = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        generate(llm, [prompt], tokens=1)
        plain, adapted = generate(llm, [prompt, prompt], tokens=12, adapters=[None, adapter])
        assert (plain.num_cached_tokens, adapted.num_cached_tokens) == (128, 0)
        assert_gives_the_logprobs(model, [plain])
        assert_gives_the_logprobs(merged, [adapted])
        assert token_errors(model, [adapted], model_logits).mean() > 0.2

    def test_accepted_and_rejected_drafts_leave_the_models_logprobs(self, served):
        model, llm = served
        scheduler, everything = scheduler_of(llm), free_blocks(llm)
        with mock.patch.object(scheduler, "make_spec_decoding_stats", return_value=None) as counted:
            outputs = generate(llm, prompts_of(130, 40, 7, seed=1), tokens=100)
        drafted, accepted = (
            sum(call.kwargs[name] for call in counted.call_args_list)
            for name in ("num_draft_tokens", "num_accepted_tokens")
        )
        assert drafted > accepted > 0
        assert_gives_the_logprobs(model, outputs)
        assert free_blocks(llm) == everything
