"""Tiny models in the real vLLM, and their logprobs held against an explicit mask."""

import gc
import random
from contextlib import contextmanager
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

from strata import StrataForCausalLM

from .hosted import eager_logits, stock_of
from .tiny import VOCAB, oracle_logits, tiny_model

WINDOWS = (32, 50, 96)
TOLERANCE = 5e-4
SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_logprobs": -1,
    "max_num_batched_tokens": 112,  # longer than every window, and no multiple of a block
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.05,  # on a CPU, the share of RAM that must be free
}


def with_plan(model, sinks, windows=WINDOWS, share=0.6, seed=0):
    """Random local heads, which take the windows in turn."""
    config, rng = model.config, random.Random(seed)
    heads = [(layer, head) for layer, row in enumerate(config.localizable) for head, can in enumerate(row) if can]
    local = rng.sample(heads, round(share * len(heads)))
    own = {head: windows[index % len(windows)] for index, head in enumerate(local)}
    rows = [[own.get((layer, head)) for head in range(len(row))] for layer, row in enumerate(config.localizable)]
    config.local_window, config.sink_tokens = windows[0], sinks
    return model.set_head_modes([["LOCAL" if w else "GLOBAL" for w in row] for row in rows]).set_head_windows(rows)


def disturbed(model):
    """Fresh biases are 0 and fresh norms 1, which would hide a misplaced one."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def own_model(sinks, windows=WINDOWS, share=0.6, **overrides):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3, "head_dim": 32, "head_modes": None}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 512}
    model = tiny_model(torch.float32, **sizes | {"initializer_range": 0.15} | overrides)
    return with_plan(disturbed(model), sinks, windows, share)


def hosted_with_sliding_layers(sinks, windows=WINDOWS):
    layers = ["full_attention", "sliding_attention", "full_attention"]
    sizes = {"hidden_size": 64, "head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 4}
    sizes |= {"num_hidden_layers": 3, "max_position_embeddings": 512, "layer_types": layers, "sliding_window": 50}
    return with_plan(StrataForCausalLM.host(disturbed(stock_of("gemma3_text", **sizes))), sinks, windows)


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


@contextmanager
def engine(folder, **settings):
    llm = LLM(str(folder), **SETTINGS | settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.unfreeze()
        cleanup_dist_env_and_memory()


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def free_blocks(llm):
    return scheduler_of(llm).kv_cache_manager.block_pool.get_num_free_blocks()


@contextmanager
def counting_preemptions(llm):
    scheduler = scheduler_of(llm)
    with mock.patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request) as preempt:
        yield preempt


def prompts_of(*lengths, seed=0, vocab=VOCAB):
    rng = random.Random(seed)
    return [[rng.randrange(1, vocab) for _ in range(length)] for length in lengths]


def sampling(tokens, **settings):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=-1, detokenize=False, **settings)


def generate(llm, prompts, tokens=40, **settings):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, sampling(tokens, **settings), use_tqdm=False)


def masked_logits(model, ids):
    return (eager_logits if model.config.is_hosted else oracle_logits)(model, ids)


def largest_error(model, outputs, logits_of=masked_logits):
    """Over every logprob of every new token, and of the prompt's tokens if they were asked for."""
    errors = []
    for output in outputs:
        (reply,) = output.outputs
        steps = [*(output.prompt_logprobs or [])[1:], *reply.logprobs]
        with torch.no_grad():
            logits = logits_of(model, torch.tensor([[*output.prompt_token_ids, *reply.token_ids[:-1]]]))
        expected = logits[0, -len(steps) :].float().log_softmax(-1)
        actual = torch.tensor([[step[token].logprob for token in range(expected.shape[1])] for step in steps])
        errors.append((actual - expected).abs().max())
    return torch.stack(errors).max().item()
