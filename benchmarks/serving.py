"""More long requests than the dense cache can hold: the source, its FP8 cache and its plans, in equal cache bytes.

    .venv-vllm/bin/python benchmarks/serving.py HuggingFaceTB/SmolLM2-135M \\
        benchmarks/results/smollm2-ten/plan.json

The source runs as the engine's own stock model, whose FP8 cache needs AVX-512 on a CPU. All requests arrive at once,
with random tokens, so none is a prefix hit. `--requests 1` times a lone request.
"""

import gc
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import typer

import strata
from strata.workflows.serve import on_loopback


class Run(NamedTuple):
    room: int  # in tokens, by the engine's count, for requests of the whole context
    throughput: float  # new tokens a second
    first_tokens: list[float]  # seconds
    preemptions: int
    most_running: int
    peak_blocks: int
    blocks: int


def _submit(engine: Any, name: str, prompt: list[int], new_tokens: int) -> None:
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, sampling)


def serve(model: str, lengths: list[int], new_tokens: int, **settings: Any) -> Run:
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    engine, rng = LLM(model, **settings).llm_engine, random.Random(0)
    scheduler, vocabulary = engine.engine_core.engine_core.scheduler, range(engine.model_config.get_vocab_size())
    _submit(engine, "warm-up", rng.choices(vocabulary, k=32), 4)
    while engine.has_unfinished_requests():
        engine.step()
    pool = scheduler.kv_cache_manager.block_pool
    blocks, peak, most_running, tokens = pool.get_num_free_blocks(), 0, 0, 0
    for index, length in enumerate(lengths):
        _submit(engine, str(index), rng.choices(vocabulary, k=length), new_tokens)
    requests, start = list(scheduler.requests.values()), time.perf_counter()
    first_tokens: dict[str, float] = {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            first_tokens.setdefault(output.request_id, time.perf_counter() - start)
            tokens += len(output.outputs[0].token_ids) if output.finished else 0
        peak, most_running = max(peak, blocks - pool.get_num_free_blocks()), max(most_running, len(scheduler.running))
    throughput = tokens / (time.perf_counter() - start)
    concurrency = get_max_concurrency_for_kv_cache_config(engine.vllm_config, scheduler.kv_cache_config)
    room, preemptions = (
        int(concurrency * settings["max_model_len"]),
        sum(request.num_preemptions for request in requests),
    )
    engine.engine_core.shutdown()
    gc.unfreeze()
    cleanup_dist_env_and_memory()
    return Run(room, throughput, list(first_tokens.values()), preemptions, most_running, peak, blocks)


def main(
    source: str,
    plans: list[Path],
    context: int = 8192,
    requests: int = 8,
    new_tokens: int = 2048,
    cache_mib: int = 200,
    dtype: str = "bfloat16",
    compiled: bool = False,
) -> None:
    """Print a row for each model. Prompts take from 85% to all of what the context leaves them."""
    # The engine runs in this process, so that its scheduler can be read at every step.
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ.update(env | on_loopback(os.environ))
    rng, longest = random.Random(0), context - new_tokens
    lengths = [rng.randint(int(0.85 * longest), longest) for _ in range(requests)]
    settings = {"max_model_len": context, "max_num_seqs": requests, "dtype": dtype}
    settings |= {"kv_cache_memory_bytes": cache_mib * 2**20, "gpu_memory_utilization": 0.1}
    settings |= {"enforce_eager": not compiled}
    runs = {"dense": serve(source, lengths, new_tokens, **settings)}
    if torch.cuda.is_available() or torch.cpu._is_avx512_supported():
        runs["FP8"] = serve(source, lengths, new_tokens, kv_cache_dtype="fp8", **settings)
    for plan in plans:  # last, since a stock model's CPU worker fails to start in a process that has imported Numba
        print(f"Serving {plan}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            folder = f"{scratch}/model"
            strata.convert_model(source, folder, plan=plan)
            runs[str(plan)] = serve(folder, lengths, new_tokens, **settings)
    print(
        f"{source}, {dtype}, {torch.get_num_threads()} threads, {cache_mib} MiB of cache. "
        f"{requests} prompts of {min(lengths)} to {max(lengths)} tokens, {new_tokens} new each"
    )
    columns = ["Model", "Room, tokens", "New tokens/s", "Ratio", "First token: median, last", "Preemptions"]
    print(f"| {' | '.join(columns)} | Most at once | Peak blocks |\n{'|---' * 8}|")
    for name, run in runs.items():
        print(
            f"| {name} | {run.room:,} | {run.throughput:.1f} | {run.throughput / runs['dense'].throughput:.2f} | "
            f"{statistics.median(run.first_tokens):.1f} s, {max(run.first_tokens):.1f} s | {run.preemptions} | "
            f"{run.most_running} | {run.peak_blocks} of {run.blocks} |"
        )


if __name__ == "__main__":
    typer.run(main)
