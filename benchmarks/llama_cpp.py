"""Decode and prefill speed beside llama.cpp, on the same kind of weights and the same threads.

    python benchmarks/llama_cpp.py HuggingFaceTB/SmolLM2-135M benchmarks/results/plans/smollm2-q75.json --data TEXT

It needs `pip install gguf torchao`, and llama.cpp's `llama-batched-bench` on the PATH. For each kind of weights, its
attention and cache settings are tried first, after at most `--trial-prefix` tokens. The fastest in decoding and the
fastest in prefill then take turns with Strata, and each ratio is taken within a round, over the better of the two.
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
from strata.corpus import Data, WindowMaker
from strata.eval.speed.profiler import time_decode, time_prefill
from strata.eval.speed.variants import make_variants
from strata.runtime.memory import Bandwidth
from strata.runtime.timing import Spread, take_turns
from strata.workflows.loading import open_planned
from strata.workflows.options import TextOptions

# Ours, and llama.cpp's beside it. torchao's int8 has a scale for each row, and Q8_0 one for each 32 weights.
KINDS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}
# Flash attention, and the types of the cached keys and values. Quantized values need flash attention.
Setting = tuple[str, str, str]
SETTINGS: list[Setting] = [
    *((flash, kind, kind) for flash in ("off", "on") for kind in ("f32", "f16", "bf16")),
    ("off", "q8_0", "f16"),
    ("on", "q8_0", "q8_0"),
]


def write_gguf(model: Any, path: Path, kind: str) -> None:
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
        stored = gguf.GGMLQuantizationType[kind if parameter.ndim > 1 else "F32"]
        values = gguf.quants.quantize(parameter.detach().float().numpy(), stored)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama(path: Path, setting: Setting, prefix: int, batch: int, tokens: int) -> tuple[float, float]:
    """Decoding and prefill. As with ours, one prompt is read, and its cache is copied for each row."""
    flash, keys, values = setting
    command = ["llama-batched-bench", "-m", path, "-t", torch.get_num_threads(), "-fa", flash, "-ctk", keys]
    command += ["-ctv", values, "-c", batch * (prefix + 256), "-npp", f"{prefix},1", "-ntg", tokens, "-npl", batch]
    command += ["-pps", "-no-kvu", "--output-format", "jsonl"]
    printed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    # Some builds exit before their logger has written the last line, so a case of one token follows ours.
    result = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    return result["speed_tg"], result["speed_pp"]


def to_int8(model: Any) -> None:
    """Every linear layer, the output head too."""
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig(set_inductor_config=False))


def linear_bytes(model: Any) -> int:
    weights = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return sum(getattr(weight, "qdata", weight).nbytes for weight in weights)


@torch.no_grad()
def perplexity(model: Any, windows: list[torch.Tensor]) -> float:
    return float(torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in windows]).mean().exp())


def compare(
    variant: Any, path: Path, settings: set[Setting], ids: torch.Tensor, batch: int, tokens: int, repeats: int
) -> str:
    """A row's cells, for a prompt of these `ids`."""
    meter, prefix = Bandwidth(torch.device("cpu")), ids.shape[1]

    def time_ours() -> tuple[float, ...]:
        prefill, prompted = time_prefill(variant, ids, tokens)
        decode = time_decode(variant, prompted.repeated(batch), tokens)
        step_bytes = linear_bytes(variant.model) + variant.kv_bytes(batch, prefix)
        return decode, prefill, decode / batch * step_bytes / meter.measure()

    def time_theirs() -> tuple[float, ...]:
        speeds = [time_llama(path, setting, prefix, batch, tokens) for setting in settings]
        return tuple(map(max, zip(*speeds, strict=True)))

    rounds = take_turns({"theirs": time_theirs, "ours": time_ours}, repeats)
    our_decode, our_prefill, shares = zip(*rounds["ours"], strict=True)
    their_decode, their_prefill = zip(*rounds["theirs"], strict=True)
    cells = [
        f"{Spread.of(ours).median:.0f} | {Spread.of(theirs).median:.0f} | {Spread.of_ratios(ours, theirs)}"
        for ours, theirs in ((our_decode, their_decode), (our_prefill, their_prefill))
    ]
    return f"{cells[0]} | {Spread.of(shares).median:.0%} | {cells[1]}"


def main(
    source: str,
    plan: Path,
    weights: list[str] = ["bfloat16", "int8"],  # noqa: B006
    prefix: list[int] = [128, 2048, 8128],  # noqa: B006
    batch: int = 1,
    new_tokens: int = 32,
    repeats: int = 3,
    trial_prefix: int = 2048,
    data: str | None = None,
    documents: int = 2,
) -> None:
    """Print tokens a second, their ratios, and our share of the bandwidth limit.

    With `data`, also the dense model's perplexity on the first `trial_prefix` tokens of so many `documents`.
    """
    opened, chosen = open_planned(TextOptions(source), plan)
    vocabulary, lines = opened.config.vocab_size, []
    ids = torch.randint(vocabulary, (1, max(prefix)), generator=torch.Generator().manual_seed(0))
    maker = data and WindowMaker(opened.tokenizer, trial_prefix, vocabulary, ())
    texts = maker.take(Data(data), documents, documents, f"the perplexity needs {documents}") if maker else []
    windows = [torch.as_tensor(window.tokens, dtype=torch.long)[None] for window in texts]
    for kind in weights:
        model = load_converted(opened, torch.float32 if kind == "float32" else torch.bfloat16).model
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            write_gguf(model, path, KINDS[kind])
            variant = make_variants(model, None, {plan.stem: chosen}, max(prefix) + new_tokens)[-1]
            if kind == "int8":
                to_int8(model)
            if windows:
                print(f"{kind}: perplexity {perplexity(model.set_head_modes(None), windows):.4f}")
            time_decode(variant, time_prefill(variant, ids[:, :8], 2)[1], 2)  # compiles the kernels
            short = min(trial_prefix, max(prefix))
            tried = {setting: time_llama(path, setting, short, batch, new_tokens) for setting in SETTINGS}
            for setting, (decode, prefill) in tried.items():
                print(f"{KINDS[kind]} with flash attention, keys and values {setting}: {decode:.1f} and {prefill:.0f}")
            best = {max(tried, key=lambda setting: tried[setting][phase]) for phase in range(2)}
            for length in prefix:
                cells = compare(variant, path, best, ids[:, :length], batch, new_tokens, repeats)
                lines.append(f"| {kind}, {KINDS[kind]} | {length} | {cells} |")
    print("| Weights | After | Decode | llama.cpp | Ratio | Of the limit | Prefill | llama.cpp | Ratio |")
    print("|---" * 9 + "|", *lines, sep="\n")


if __name__ == "__main__":
    typer.run(main)
