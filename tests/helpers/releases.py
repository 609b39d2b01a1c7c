"""Tiny folders in the layout of the published release."""

import argparse
import hashlib
import io
import json
from functools import cache

import numpy as np
import sentencepiece
import torch

from helpers.plain_decoder import EPS, export_split, fused_logits, random_weights, sample, split_logits
from helpers.sources import texts

EXPORT, DENSE = "checkpoints/q25_export.pt", "checkpoints/dense_model.pt"
PLAN, SETTINGS = "selection/Q25/plan.json", "config/headquotient.json"
BUNDLE, TOKENIZER = "evaluation/q25_470_documents.npz", "tokenizer/strata_sp48k.model"
G, L, P = "GLOBAL", "LOCAL", "LOCAL_GRAPH"
MODES = [[G, G, G, G], [L, G, L, G], [P, G, L, P]]
REPLICATED = [[[G, L, G, G], [G, G, G, L], [G, P, P, G]], [[L, L, L, L], [G, G, G, G], [G, G, P, G]]]
WINDOW, CONTEXT, VOCAB = 8, 64, 96
WEIGHTS = random_weights(MODES, 32, 48, VOCAB, CONTEXT)
IDS = torch.randint(VOCAB, (2, CONTEXT), generator=torch.Generator().manual_seed(2))


def train_sentencepiece(lines, **options):
    model = io.BytesIO()
    options = {"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options)
    return model.getvalue()


@cache
def _shared():
    return train_sentencepiece(texts(20), vocab_size=VOCAB - 6), sample(WEIGHTS, MODES, 12, CONTEXT).numpy()


def write(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif name.endswith(".json"):
        path.write_text(json.dumps(content))
    elif name.endswith(".npz"):
        np.savez_compressed(path, **content)
    else:
        torch.save(content, path)
    return path


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def list_hashes(folder):
    files = {name: data for name, data in contents(folder).items() if name != "SHA256SUMS"}
    lines = [f"{hashlib.sha256(data).hexdigest()}  ./{name}\n" for name, data in files.items()]
    write(folder, "SHA256SUMS", "".join(lines).encode())


def heads(modes, *wanted):
    return [(layer, head) for layer, row in enumerate(modes) for head, mode in enumerate(row) if mode in wanted]


def _checkpoint(style, weights, modes):
    if style == "fused":
        state = {f"module._orig_mod.{name}": tensor for name, tensor in weights.items()}
        return {"model": state, "step": 7, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}}
    state = {f"backbone.{name}": tensor for name, tensor in export_split(weights, modes).items()}
    settings = argparse.Namespace(n_heads=len(modes[0]), rms_norm_eps=EPS)
    return {"state_dict": state, "head_modes": modes, "args": settings, "torch": torch.__version__}


def _plan(style, modes):
    if style == "fused":
        return {"name": "Q25", "head_modes": modes}
    selected = [{"layer": layer, "head": head} for layer, head in heads(modes, L, P)]
    return {"num_heads": len(selected), "candidate_pool": [0, 1, 2], "selected_heads": selected}


def build_release(folder, style, modes=MODES, weights=WEIGHTS, window=WINDOW, bundle=None):
    tokenizer, windows = _shared()
    ids = windows if bundle is None else bundle
    sizes = {"d_model": len(weights["norm_f.weight"]), "n_layers": len(modes), "n_heads": len(modes[0])}
    files = {
        EXPORT: _checkpoint(style, weights, modes),
        DENSE: _checkpoint(style, weights, [[G] * len(row) for row in modes]),
        PLAN: _plan(style, modes),
        SETTINGS: {"model": sizes | {"norm_eps": EPS, "local_window": window}, "graph_adapter": {"n_heads": 2}},
        BUNDLE: {"tokens": ids.astype(np.uint16), "languages": np.resize(["kk", "en"], len(ids))},
        TOKENIZER: tokenizer,
        "scoped_adapter/adapter.pt": {"write.weight": torch.ones(2, 2)},
        "verify_export.py": b"raise SystemExit('the release\\'s code was run')\n",
        "LICENSE": b"Attribution 4.0 International\n",
    }
    for number, other in enumerate(REPLICATED if modes is MODES else [], 1):
        files[f"replications/seed_{number}7/checkpoints/q25_export.pt"] = _checkpoint(style, weights, other)
        files[f"replications/seed_{number}7/selection/Q25/plan.json"] = _plan(style, other)
        files[f"replications/seed_{number}7/adapter.pt"] = files["scoped_adapter/adapter.pt"]
    for name, content in files.items():
        write(folder, name, content)
    list_hashes(folder)
    return folder


def reference_logits(style, modes=MODES):
    if style == "fused":
        return fused_logits(WEIGHTS, modes, WINDOW, IDS)
    return split_logits(export_split(WEIGHTS, modes), modes, WINDOW, IDS)


def build_published(folder):
    """The published counts, 24 layers of 16 heads and 470 windows of 8192 tokens, with heads two values wide."""
    lower = [[L if layer * 16 + head < 81 else G for head in range(16)] for layer in range(23)]
    modes = [*lower, [G] + [P] * 15]
    bundle = np.zeros((470, 8192), np.uint16)
    return build_release(folder, "fused", modes, random_weights(modes, 32, 8, VOCAB, 8192), 1024, bundle)
