"""Writes `files.tar.xz` with the code of release 0.1.0, commit 2b430cb.

    git worktree add /tmp/release/strata 2b430cb
    PYTHONPATH=/tmp/release python tests/released/write_release.py

What it wrote stands for the files that users hold, so never write it again to make a test pass. The weights are random.
The archive keeps each checkpoint's own code once, and out of reach of linters and of search and replace.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata

RELEASE = Path(strata.__file__).parent
sys.path += [str(Path(__file__).parents[1]), str(RELEASE / "tests")]
released = import_module("helpers.released")

_TEXT = {"data": "confirm.jsonl", "documents": 8, "device": "cpu"}
_CHECKS = {"margin": 2, "kl_documents": 1}
# Run in the unpacked folder. Each takes a store, and its result is kept as `results/NAME.json`.
JOBS = {
    "confirm": lambda store: strata.confirm("rotary", **_TEXT, **_CHECKS, store=store),
    "confirm-quantized": lambda store: strata.confirm("quantized", **_TEXT, **_CHECKS, store=store),
    "confirm-graph": lambda store: strata.confirm("graph", **_TEXT, **_CHECKS, semantic_examples=24, store=store),
    "confirm-import": lambda store: strata.confirm("imported", release="published", documents=8, store=store),
    "sparse-v": lambda store: strata.evaluate_sparse_v("rotary", **_TEXT, tau=0.05, store=store),
    "audit": lambda store: strata.audit(
        "rotary", data="calibrate.jsonl", documents=2, recall_probes=2, exact=True, triples=2, device="cpu", store=store
    ),
    "modules": lambda store: strata.find_modules(
        "rotary", **_TEXT, bootstraps=3, significance=1, recall_probes=0, causal_documents=8, store=store
    ),
    "select": lambda store: strata.select("results/audit.json", fraction=0.5),
    "verify": lambda store: strata.verify("quantized"),
    "preview": lambda store: strata.preview_import("published"),
    "profile": lambda store: strata.profile("quantized", prefix=24, batch=1, new_tokens=2, repeats=1, device="cpu"),
}
STORED = ["confirm", "confirm-quantized", "confirm-graph", "audit", "modules"]  # the jobs whose scores are in `store`


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def rounded(model):
    """Such weights compress to half."""
    return model.bfloat16().float()


def write_checkpoints():
    sources, graphs = import_module("sources"), import_module("graphs")
    for name, count, seed in (("confirm", 16, 1), ("calibrate", 24, 2), ("train", 4, 3)):
        records = [
            {"text": text, "lang": "kk"} for text in sources.texts(count, 130 if name == "calibrate" else 400, seed)
        ]
        Path(f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    sizes = {"hidden_size": 16, "intermediate_size": 24, "head_dim": 8, "tie_word_embeddings": True}
    sources.save_source("llama", rounded(sources.stock_model(**sizes)))
    text = {"data": "confirm.jsonl", "documents": 8, "store": False}
    choice = text | {"calibration_data": "calibrate.jsonl", "calibration_documents": 2, "recall_probes": 2}
    strata.localize("llama", "rotary", **choice, max_ratio=1.1, search_documents=8, replications=1)
    compression = {"key_bits": 8, "value_bits": 4, "exact_window": 6, "sparse_v_threshold": 0.01}
    strata.localize("llama", "quantized", **choice, **compression, fraction=0.5, margin=2)

    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 8, "n_inner": 24, "n_positions": 384, "vocab_size": 1200}
    rounded(sources.stock_model("gpt2", **sizes)).save_pretrained("gpt2")
    graphs.case_tokenizer().save_pretrained("gpt2")
    strata.convert_model("gpt2", "dense")
    write_json(
        "dense/config.json", released.read_json("dense/config.json") | {"graph_state_size": 8, "graph_gate_size": 8}
    )
    cases = {"training_examples": 100, "semantic_examples": 200, "attribution": True, "margin": 2}
    text |= {"data": "train.jsonl", "confirmation_data": "confirm.jsonl"}
    with mock.patch.multiple(import_module("strata.quotient.training"), GATE_STEPS=20, JOINT_STEPS=20):
        strata.train_graph("dense", "graph", **text, **cases, programs="ARG0,ARG1,ARG2,ARGM-LOC,ARG1/ARG0")

    published = import_module("releases")
    modes = [list(row) for row in published.MODES]  # a copy has no replications
    weights = published.random_weights(modes, 16, 16, published.VOCAB, published.CONTEXT)
    train = partial(published.train_sentencepiece, normalization_rule_name="identity")  # any other has a large table
    with mock.patch.object(published, "train_sentencepiece", train):
        weights = {name: rounded(tensor) for name, tensor in weights.items()}
        published.build_release(Path("published"), "split", modes, weights)
    strata.convert_model("published", "imported")
    for folder in ("llama", "gpt2", "dense"):
        shutil.rmtree(folder)


def write_logits():
    graph = strata.PredicateGraph(
        nodes=[strata.Node("n1", token=3), strata.Node("n2", token=5), strata.Node("n3", token=8)],
        events=[
            strata.Event("e1", {"ARG0": "n1", "ARG1": "e2"}, untyped=["n2"]),
            strata.Event("e2", {"ARG0": "n3"}, node="n2"),
        ],
        scopes=[strata.Scope("e2", start=40, end=52), strata.Scope("e1", start=52)],
    )
    graph.save("graph.json")
    text, tensors = released.read_json("results/prompt.json"), {}
    for name in ("rotary", "quantized", "graph", "imported"):
        ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :60].contiguous()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
        logits = released.logits_of(model, ids, graph if name == "graph" else None)
        tensors |= {f"{name}.ids": ids, f"{name}.logits": logits.float()}
    save_file(tensors, "results/logits.safetensors")


def write_results():
    Path("results").mkdir()
    write_json("results/prompt.json", import_module("sources").texts(1, 80)[0])
    for name, job in JOBS.items():
        result = job("store" if name in STORED else False)
        write_json(f"results/{name}.json", result.to_dict())


def main():
    assert subprocess.check_output(["git", "-C", RELEASE, "rev-parse", "HEAD"], text=True).startswith("2b430cb")
    os.environ["STRATA_KERNELS"] = "0"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_checkpoints()
        write_results()
        write_logits()
        with tarfile.open(released.ARCHIVES["2b430cb"], "w:xz") as archive:
            for path in sorted(path for path in Path().rglob("*") if path.is_file()):
                assert not any(own.encode() in path.read_bytes() for own in (folder, str(RELEASE), sys.prefix)), path
                entry = tarfile.TarInfo(path.as_posix())  # with no owner and no time
                entry.size = path.stat().st_size
                archive.addfile(entry, io.BytesIO(path.read_bytes()))


if __name__ == "__main__":
    main()
