"""Decode speed beside llama.cpp, on the same float32 weights and the same threads.

    python benchmarks/llama_cpp.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q25.json

It needs `pip install gguf`, and llama.cpp's `llama-batched-bench` on the PATH. Its attention and cache
settings are tried first. The two fastest then take turns with Strata, and each ratio is taken within a round.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
import typer

from strata.convert.source import load_converted
from strata.eval.speed.profiler import time_decode, time_prefill
from strata.eval.speed.report import Spread
from strata.eval.speed.variants import PLAIN, make_variants
from strata.workflows.loading import open_planned
from strata.workflows.options import TextOptions

# Flash attention, and the types of the cached keys and values. Quantized values need flash attention.
Setting = tuple[str, str, str]
SETTINGS: list[Setting] = [
    *((flash, kind, kind) for flash in ("off", "on") for kind in ("f32", "f16", "bf16")),
    ("off", "q8_0", "f16"),
    ("on", "q8_0", "q8_0"),
]


def write_gguf(model: Any, path: Path) -> None:
    """For timing only: it has no vocabulary, and the rotated channels keep transformers' order."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), parameter.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama(path: Path, setting: Setting, prefix: int, batch: int, tokens: int) -> float:
    """As with ours, one prompt is read, and its cache is copied for each row."""
    flash, keys, values = setting
    command = ["llama-batched-bench", "-m", path, "-t", torch.get_num_threads(), "-fa", flash, "-ctk", keys]
    command += ["-ctv", values, "-c", batch * (prefix + 256), "-npp", prefix, "-ntg", tokens, "-npl", batch]
    command += ["-pps", "-no-kvu", "--output-format", "jsonl"]
    printed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    return json.loads(printed.strip().splitlines()[-1])["speed_tg"]


def shown(spread: Spread, digits: int) -> str:
    return f"{spread.median:.{digits}f} ({spread.low:.{digits}f} to {spread.high:.{digits}f})"


def main(source: str, plan: Path, prefix: int = 2048, batch: int = 1, new_tokens: int = 32, repeats: int = 7) -> None:
    """Print each engine's speed, and its ratio to llama.cpp at the fastest setting."""
    opened, chosen = open_planned(TextOptions(source), plan)
    model = load_converted(opened, torch.float32).model
    variants = [v for v in make_variants(model, None, {plan.stem: chosen}, prefix + new_tokens) if v.name != PLAIN]
    ids = torch.randint(model.config.vocab_size, (1, prefix), generator=torch.Generator().manual_seed(0))
    rows = [time_prefill(variant, ids, new_tokens)[1] for variant in variants]
    speeds: dict[Any, list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, path := Path(folder, "model.gguf"))
        tried = {setting: time_llama(path, setting, prefix, batch, new_tokens) for setting in SETTINGS}
        print(
            "Tried (flash attention, keys, values):", *(f"{key} {speed:.1f}" for key, speed in tried.items()), sep="\n"
        )
        finalists = sorted(tried, key=tried.__getitem__)[-2:]
        for _ in range(repeats):
            for setting, variant, row in zip(finalists, variants, rows, strict=True):
                speeds.setdefault(setting, []).append(time_llama(path, setting, prefix, batch, new_tokens))
                speeds.setdefault(variant.name, []).append(time_decode(variant, row.repeated(batch), new_tokens))
    best = max((speeds[setting] for setting in finalists), key=lambda values: Spread.of(values).median)
    print("| Engine | Tokens/s | Over llama.cpp's best |\n|---|---|---|")
    for name, values in speeds.items():
        print(f"| {name} | {shown(Spread.of(values), 1)} | {shown(Spread.of_ratios(values, best), 2)} |")


if __name__ == "__main__":
    typer.run(main)
