"""The audit's peak memory on a few layers of a 7B model, and the line through them at all its 32.

    python benchmarks/audit_memory.py

The shape is Llama 2's, whose 32 KV heads make it the hardest case. The weights are random, in bfloat16. Each figure
is the peak resident memory of one fresh process on Linux, or the peak allocation with `--device cuda`.
"""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import typer

from strata import StrataConfig, StrataForCausalLM
from strata.eval.planting import ProbeGrid
from strata.eval.scoring import StrataScorer
from strata.quotient.gradients import frozen, gate_gradients
from strata.quotient.recall import Replay

LAYERS, VOCABULARY = 32, 32000
GRADIENT, RECALL, PLAIN = "Gradient audit", "Recall audit", "Plain backward pass"


def peak(job: str, layers: int, tokens: int, device: str) -> int:
    config = StrataConfig(
        vocab_size=VOCABULARY,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=32,
        max_position_embeddings=tokens,
        position_embedding="rotary",
        norm_type="rms",
        gated_mlp=True,
        hidden_act="silu",
        tie_word_embeddings=False,
        head_modes=None,
        local_window=tokens // 8,
        sink_tokens=4,
    )
    torch.set_default_dtype(torch.bfloat16)
    model, ids = StrataForCausalLM(config).to(device), torch.randint(VOCABULARY, (tokens,))
    torch.set_default_dtype(torch.float32)
    if job == GRADIENT:
        gate_gradients(model, ids, torch.Generator())
    elif job == RECALL:
        probe = ProbeGrid(tokens, config.local_window, 4).plant(ids, np.arange(VOCABULARY), np.random.default_rng(0))
        with frozen(model):
            Replay(StrataScorer(model, dense=True), probe).lost(0.5)
    else:
        model(ids[None].to(device), labels=ids[None].to(device), use_cache=False).loss.backward()
    if device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return torch.accelerator.max_memory_allocated()


def main(tokens: int = 8192, device: str = "cpu") -> None:
    depths = (2, 3, 4)
    print(f"| GB at {tokens} tokens | {' | '.join(f'{n} layers' for n in depths)} | Each layer | {LAYERS} layers |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for job in (GRADIENT, RECALL, PLAIN):
            sizes = [pool.submit(peak, job, layers, tokens, device).result() / 1e9 for layers in depths]
            slope, start = np.polyfit(depths, sizes, 1)
            cells = " | ".join(f"{size:.2f}" for size in (*sizes, slope))
            print(f"| {job} | {cells} | {start + LAYERS * slope:.0f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
