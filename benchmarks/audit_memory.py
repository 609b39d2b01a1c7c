"""The audit's peak memory on narrow or shallow copies of a 7B model, and what the fit through them gives at full size.

    python benchmarks/audit_memory.py

The shape is Llama 2's, whose 32 KV heads make it the hardest case. The weights are random, in float32. Each figure is
the peak resident memory of one fresh process on Linux, or the peak allocation with `--device cuda`, less the weights.
"""

import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import typer

from strata import StrataConfig, StrataForCausalLM
from strata.corpus import Window
from strata.runtime.runner import Runner
from strata.runtime.scoring import StrataScorer
from strata.selection.headquotient.fisher import audit_recall, gate_gradients

WIDTH, LAYERS, VOCABULARY = 4096, 32, 32000
SIZES = ((256, 2), (256, 8), (512, 2), (512, 8), (WIDTH, 2))
GRADIENT, RECALL, PLAIN = "Gradient audit", "Recall audit", "Plain backward pass"


def build(width: int, layers: int, tokens: int) -> StrataForCausalLM:
    config = StrataConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=11008 * width // WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=width // 128,
        num_key_value_heads=width // 128,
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
    return StrataForCausalLM(config)


def beyond_weights(job: str, width: int, layers: int, tokens: int, device: str) -> int:
    model, ids = build(width, layers, tokens).to(device), torch.randint(VOCABULARY, (tokens,))
    dense = StrataScorer(model, model.config.plan.dense())
    if job == GRADIENT:
        gate_gradients(dense, ids, torch.Generator())
    elif job == RECALL:
        audit_recall(dense, [Window(ids, None, "", "")], np.arange(VOCABULARY), Runner(), 1)
    else:
        model(ids[None].to(device), labels=ids[None].to(device), use_cache=False).loss.backward()
    if device == "cpu":
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - model.get_memory_footprint()
    return torch.accelerator.max_memory_allocated() - model.get_memory_footprint()


def terms(width: int, layers: int) -> list[int]:
    """What is fixed, what one layer needs while it runs, and what is kept of every layer."""
    return [1, width, width * layers]


def main(tokens: int = 8192, device: str = "cpu") -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**17)  # so that the workers hand freed tensors back at once
    with torch.device("meta"):
        weights = build(WIDTH, LAYERS, tokens).get_memory_footprint() / 1e9
    design, names = np.array([terms(*size) for size in SIZES]), (f"{width} by {layers}" for width, layers in SIZES)
    print(f"| GB | {' | '.join(names)} | Worst misfit | {WIDTH} by {LAYERS} | With {weights:.0f} GB of weights |")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for job in (GRADIENT, RECALL, PLAIN):
            peaks = [pool.submit(beyond_weights, job, *size, tokens, device).result() / 1e9 for size in SIZES]
            fit = np.linalg.lstsq(design, peaks)[0]
            cells = " | ".join(f"{size:.2f}" for size in (*peaks, np.abs(design @ fit - peaks).max()))
            full = fit @ terms(WIDTH, LAYERS)
            print(f"| {job} | {cells} | {full:.0f} | {full + weights:.0f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
