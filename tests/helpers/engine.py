"""Tiny models in the real vLLM, and their logprobs held against an explicit mask."""

import gc
import random
from contextlib import contextmanager
from itertools import cycle
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from strata import StrataForCausalLM

from .hosted import eager_logits, stock_of
from .quantization import with_calibration
from .tiny import VOCAB, oracle_logits, tiny_model

WINDOWS = (32, 50, 96)
BITS = (None, [3, 2], [2, 2], [3, 3])  # few widths, since each is compiled
TOLERANCE = 5e-4
SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_logprobs": -1,
    "max_num_batched_tokens": 112,  # longer than every window, and no multiple of a block
    "max_num_seqs": 8,
    "block_size": 32,  # the largest, and so the unit of prefix hits
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.05,  # on a CPU, the share of RAM that must be free
}


def with_plan(model, sinks, windows=WINDOWS, share=0.6, seed=0):
    """Random local heads, which take the windows in turn."""
    config, rng = model.config, random.Random(seed)
    heads = [(layer, head) for layer, row in enumerate(config.localizable) for head, can in enumerate(row) if can]
    local = rng.sample(heads, round(share * len(heads)))
    window_of = {head: windows[index % len(windows)] for index, head in enumerate(local)}
    rows = [[window_of.get((layer, head)) for head in range(len(row))] for layer, row in enumerate(config.localizable)]
    config.local_window, config.sink_tokens = windows[0], sinks
    return model.set_head_modes([["LOCAL" if w else "GLOBAL" for w in row] for row in rows]).set_head_windows(rows)


def with_bits(model, exact_window=20):
    """The heads take `BITS` in turn, in the calibrated code."""
    bits = cycle(BITS)
    head_bits = [[next(bits) for _ in row] for row in model.config.head_modes]
    return with_calibration(model.set_compression(head_bits=head_bits, exact_window=exact_window))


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


def room_of(llm):
    """The requests of the whole context that fit, by the engine's own count."""
    scheduler = scheduler_of(llm)
    return get_max_concurrency_for_kv_cache_config(scheduler.vllm_config, scheduler.kv_cache_config)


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


def generate(llm, prompts, tokens=40, adapters=None, **settings):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(requests, sampling(tokens, **settings), use_tqdm=False, lora_request=adapters)


def masked_logits(model, ids):
    return (eager_logits if model.config.is_hosted else oracle_logits)(model, ids)


def model_logits(model, ids):
    with model.using_plain_torch():
        return model(ids).logits


def token_errors(model, outputs, logits_of):
    """The largest among the logprobs of each new token, and of the prompt's tokens if they were asked for."""
    errors = []
    for output in outputs:
        (reply,) = output.outputs
        steps = [*(output.prompt_logprobs or [])[1:], *reply.logprobs]
        with torch.no_grad():
            logits = logits_of(model, torch.tensor([[*output.prompt_token_ids, *reply.token_ids[:-1]]]))
        expected = logits[0, -len(steps) :].float().log_softmax(-1)
        actual = torch.tensor([[step[token].logprob for token in range(expected.shape[1])] for step in steps])
        errors.append((actual - expected).abs().amax(-1))
    return torch.cat(errors)


def assert_gives_the_logprobs(model, outputs):
    """Without bits, those under an explicit mask. With bits, Strata's own, but for a rare code that rounding flips.

    The bits move a token's logprobs by about 1, and one flipped code moves those of a few tokens by far less.
    """
    if model.config.plan.quantizer is None:
        assert largest_error(model, outputs) < TOLERANCE
    else:
        assert token_errors(model, outputs, model_logits).mean() < 0.02


def largest_error(model, outputs, logits_of=masked_logits):
    return token_errors(model, outputs, logits_of).max().item()
