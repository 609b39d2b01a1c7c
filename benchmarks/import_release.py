"""Time and peak memory of importing a generated release of the published size, and of one 8192-token window.

    python benchmarks/import_release.py SCRATCH_FOLDER [--dtype bfloat16]

The weights are random. Each step is a process of its own, and its peak counts mapped files too. It needs Linux.
"""

import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import typer

LAYERS, HEADS, WIDTH, VOCAB, CONTEXT = 24, 16, 1024, 48000, 8192
INNER = 5376  # the release does not state it; with a tied head, this gives its 554M parameters
EXPORT = "checkpoints/q25_export.pt"


def _modes() -> list[list[str]]:
    """81 local heads spread over the lower layers, and 15 graph heads."""
    lower = {index * (LAYERS - 1) * HEADS // 81 for index in range(81)}
    rows = [
        ["LOCAL" if row * HEADS + head in lower else "GLOBAL" for head in range(HEADS)] for row in range(LAYERS - 1)
    ]
    return [*rows, ["GLOBAL"] + ["LOCAL_GRAPH"] * 15]


def generate(release: Path, dtype: str) -> None:
    """A dense checkpoint with fused projections, and an export that stores global and local heads apart."""
    import numpy as np
    import sentencepiece
    import torch

    from strata.convert.formats import file_sha256
    from strata.convert.hub import Files
    from strata.convert.release import layout
    from strata.corpus.documents import builtin_texts

    def normal(*shape: int) -> torch.Tensor:
        return (0.02 * torch.randn(*shape)).to(getattr(torch, dtype))

    torch.manual_seed(0)
    shared = {"tok_emb.weight": normal(VOCAB, WIDTH), "pos_emb.weight": normal(CONTEXT, WIDTH)}
    shared |= {"norm.weight": 1 + normal(WIDTH), "lm_head.weight": shared["tok_emb.weight"]}
    dense: dict[str, torch.Tensor] = {}
    export: dict[str, torch.Tensor] = {}
    for layer, row in enumerate(_modes()):
        name, qkv, out = f"blocks.{layer}", normal(3, WIDTH, WIDTH), normal(WIDTH, WIDTH)
        shared |= {f"{name}.norm{index}.weight": 1 + normal(WIDTH) for index in (1, 2)}
        shared |= {f"{name}.mlp.{part}.weight": normal(INNER, WIDTH) for part in ("gate", "up")}
        shared[f"{name}.mlp.down.weight"] = normal(WIDTH, INNER)
        dense |= {f"{name}.attn.qkv.weight": qkv.flatten(0, 1), f"{name}.attn.out.weight": out}
        is_global = torch.tensor([mode == "GLOBAL" for mode in row]).repeat_interleave(WIDTH // HEADS)
        export[f"{name}.attn.global_qkv.weight"] = qkv[:, is_global].flatten(0, 1)
        export[f"{name}.attn.local_qkv.weight"] = qkv[:, ~is_global].flatten(0, 1)
        export[f"{name}.attn.out.weight"] = torch.cat([out[:, is_global], out[:, ~is_global]], 1)
    for name in (EXPORT, layout.PLAN, layout.BUNDLE, layout.TOKENIZER):
        (release / name).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"model": shared | dense}, release / layout.DENSE)
    torch.save({"model": shared | export, "head_modes": _modes()}, release / EXPORT)
    (release / layout.PLAN).write_text(json.dumps({"head_modes": _modes()}))
    np.savez(release / layout.BUNDLE, tokens=np.random.default_rng(0).integers(VOCAB, size=(layout.DOCUMENTS, CONTEXT)))
    lines, model = (line for _, text in builtin_texts() for line in text.splitlines()), io.BytesIO()
    options: dict[str, Any] = {"model_type": "bpe", "vocab_size": VOCAB, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    (release / layout.TOKENIZER).write_bytes(model.getvalue())
    hashes = {name: file_sha256(release / name) for name in Files.find(release).names}
    (release / "manifest.json").write_text(json.dumps(hashes))


def window(folder: Path) -> None:
    import torch

    from strata import StrataForCausalLM

    model: Any = StrataForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids, dense, planned = torch.randint(VOCAB, (1, CONTEXT)), list[float](), list[float]()
    for modes, figures in ((None, dense), (model.config.head_modes, planned)):
        with torch.no_grad(), model.using_head_modes(modes):
            cache, start = model.new_cache(), time.perf_counter()
            if not model(ids, cache=cache, logits_to_keep=1).logits.isfinite().all():
                raise SystemExit("The logits are not finite.")
            figures += [time.perf_counter() - start, cache.nbytes]
    print(f"{model.num_parameters():,} parameters; {CONTEXT} tokens in {planned[0]:.1f} s", file=sys.stderr)
    print(f"over all-global: time {planned[0] / dense[0]:.2f}, cache {planned[1] / dense[1]:.5f}", file=sys.stderr)


def _measure(*args: object) -> tuple[float, int]:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{args} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def main(scratch: Path, dtype: str = "float32", step: str = typer.Option("", hidden=True)) -> None:
    release, out = scratch / "release", scratch / "q25"
    if step:
        return generate(release, dtype) if step == "generate" else window(out)
    scratch.mkdir()
    _measure(__file__, scratch, "--dtype", dtype, "--step", "generate")
    size = (release / EXPORT).stat().st_size
    print(f"The export has {size / 1e9:.2f} GB.")
    steps: dict[str, list[object]] = {
        "start-up alone": ["-c", "import strata.workflows.convert"],
        "verify the release": ["-m", "strata", "verify", release],
        "convert, with the comparison": ["-m", "strata", "convert", release, "--out", out],
        "verify the folder": ["-m", "strata", "verify", out],
        "load, and two windows": [__file__, scratch, "--step", "window"],
    }
    for label, args in steps.items():
        seconds, peak = _measure(*args)
        print(f"{label:<30}{seconds:6.1f} s {peak / 1e9:6.2f} GB, {peak / size:.2f} times the export", flush=True)
    return None


if __name__ == "__main__":
    typer.run(main)
