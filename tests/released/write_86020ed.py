"""Writes `files-86020ed.tar.xz` with the code of commit 86020ed: a file of each format that the first release lacked.

    git worktree add /tmp/release/strata 86020ed
    PYTHONPATH=/tmp/release python tests/released/write_86020ed.py

What it wrote stands for the files that users hold, so never write it again to make a test pass. No weight is trained:
one model is built to copy, from random codes, and the others are random.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import strata

COMMIT = "86020ed"
RELEASE, TESTS = Path(strata.__file__).parent, Path(__file__).absolute().parents[1]
sys.path += [str(RELEASE / "tests"), str(TESTS / "helpers")]  # the release's models, and today's calls
released = import_module("released")

VOCAB, CONTEXT = 400, 128
G, L = "GLOBAL", "LOCAL"
WINDOW = {"local_window": 16, "sink_tokens": 2}
# For three layers of two KV heads. Every width occurs, head 1.0 has no bits, and head 2.1 keeps only exact tokens.
WINDOWS = WINDOW | {"head_modes": [[G, L], [L, L], [G, L]], "head_windows": [[None, 32], [None, 9], [None, 4]]}
BITS = WINDOWS | {"exact_window": 4, "head_bits": [[[5, 4], [3, 2]], [None, [6, 3]], [[2, 8], [4, 4]]]}
# For two layers of two.
HOSTED_BITS = WINDOW | {
    "head_modes": [[G, L], [L, G]],
    "head_windows": [[None, 24], [None, None]],
    "exact_window": 4,
    "key_bits": 6,
    "value_bits": 5,
    "head_bits": [[None, [4, 3]], [[8, 2], None]],
}
# Without any one of its entries, the import gives another model or none.
KEY_MAP = {
    "format": "strata-key-map",
    "version": 1,
    "tensors": {
        "layers.{layer}.mlp.gate_up_proj": "up_proj+gate_proj",
        "layers.{layer}.mlp.down_proj": {"to": "down_proj", "transposed": True},
        "layers.{layer}.attention.out_proj": {"to": "o_proj", "heads": "all"},
    },
    "config": {"norm_eps": 1e-3},
}
TEXT = {"data": "texts.jsonl", "documents": 8, "store": False}
CHOICE = TEXT | {"calibration_data": "calibrate.jsonl", "calibration_documents": 2, "recall_probes": 2}
QUESTIONS = {"tasks": "questions.jsonl", "reply_tokens": 0}


def check_commit():
    stored = subprocess.check_output(["git", "-C", TESTS.parent, "archive", COMMIT, "*.py"])
    with tarfile.open(fileobj=io.BytesIO(stored)) as archive:
        for entry in filter(tarfile.TarInfo.isfile, archive):
            assert (RELEASE / entry.name).read_bytes() == archive.extractfile(entry).read(), entry.name


def write_json(path, content):
    Path(path).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return path


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def words(length, seed):
    """No word stands twice."""
    order = torch.randperm(VOCAB - 2, generator=torch.Generator().manual_seed(seed))
    return [f"w{number + 2}" for number in order[:length].tolist()]


def write_texts():
    write_records("texts.jsonl", [{"text": " ".join(words(CONTEXT, seed)), "lang": "kk"} for seed in range(16)])
    write_records("calibrate.jsonl", [{"text": " ".join(words(CONTEXT, seed))} for seed in range(100, 124)])
    contexts = [words(120, seed) for seed in range(200, 206)]
    questions = [
        {"prompt": " ".join([*context, context[place]]), "answer": context[place + 1], "task": task}
        for context in contexts
        for task, places in (("early", range(8, 24, 4)), ("late", range(32, 48, 4)))
        for place in places
    ]
    write_records("questions.jsonl", questions)


def save_source(folder, model):
    """Weights that are rounded to bfloat16 compress to half."""
    names = ["<s>", "<unk>", *(f"w{number}" for number in range(2, VOCAB))]
    backend = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)


def write_sources():
    sources, hosted, recalling = (import_module(f"helpers.{name}") for name in ("sources", "hosted", "recalling"))
    sizes = {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "hidden_size": 16, "intermediate_size": 16}
    sizes["tie_word_embeddings"] = True
    save_source("sources/llama", sources.stock_model(**sizes, head_dim=16))
    for family in ("gemma2", "lfm2"):
        save_source(f"sources/{family}", hosted.stock_of(family, **sizes))
    save_source("sources/gemma4", hosted.stock_of("gemma4_text", **sizes, vocab_size_per_layer_input=VOCAB))
    # Its heads have 12 channels, which is no power of two, and only half of them rotate.
    narrow = sizes | {"hidden_size": 24, "num_attention_heads": 2, "rotary_pct": 0.5}
    save_source("sources/neox", hosted.stock_of("gpt_neox", **narrow))

    code = 32
    parts = {
        name: slice(code * i, code * (i + 1)) for i, name in enumerate(["TOKEN", "POSITION", "PREVIOUS", "OUTPUT"])
    }
    smaller = {"VOCAB": VOCAB, "CONTEXT": CONTEXT, "CODE": code, "ONE": 4 * code, "FIRST": 4 * code + 1}
    with mock.patch.multiple(recalling, **smaller, **parts):
        save_source("sources/copying", recalling.recalling_model())


def write_checkpoints():
    def convert(source, name, plan, **flags):
        strata.convert_model(f"sources/{source}", name, plan=write_json("sources/plan.json", plan), **flags)

    def calibrate(source, name, plan, **flags):
        plan_file = write_json("sources/plan.json", plan)
        strata.localize(f"sources/{source}", name, plan=plan_file, **CHOICE, **flags, margin=2)

    convert("llama", "windows", WINDOWS)
    convert("llama", "plain", BITS)
    calibrate("llama", "centered", BITS)
    calibrate("llama", "calibrated", BITS, calibrated_code=True)
    convert("llama", "fp8", WINDOWS, cache_dtype="fp8")

    strata.localize("sources/gemma2", "hosted", **CHOICE, fraction=0.5, selection_rounds=0, margin=2)
    calibrate("neox", "hosted-centered", HOSTED_BITS)
    calibrate("neox", "hosted-calibrated", HOSTED_BITS, calibrated_code=True)
    convert("gemma2", "hosted-fp8", WINDOW | {"head_modes": [[G, G], [L, G]]}, cache_dtype="fp8_e5m2")
    convert("gemma4", "hosted-sharing", WINDOW | {"head_modes": [[G, G], [L, G], [], []]})
    convert("lfm2", "hosted-recurrent", WINDOW | {"head_modes": [[], [L, G]]})

    shrunk = strata.shrink("sources/copying", "shrunk", **CHOICE, **QUESTIONS, margin=1.1)
    assert (shrunk.verdict.passed, shrunk.retrieval.passed, shrunk.tasks.passed) == (True, True, True)
    failed = strata.localize("sources/copying", "failed", **CHOICE, **QUESTIONS, fraction=0.5, force_local="1.2")
    assert (failed.verdict.passed, failed.retrieval.passed, failed.tasks.passed) == (False, False, False)

    strata.convert_model("../published", "mapped", key_map=write_json("key-map.json", KEY_MAP), compare=False)


def write_results():
    """The plots of a confirmation are left out. They are large, and nothing reads them."""
    for name, questions in (("shrunk", QUESTIONS), ("failed", QUESTIONS), ("hosted", {}), ("calibrated", {})):
        out = Path("results", f"confirm-{name}")
        strata.confirm(name, out=out, **TEXT, **questions, kl_documents=1, skip_selection_documents=True)
        for plot in out.glob("*.png"):
            plot.unlink()
    assert released.read_json("results/confirm-failed/report.json")["tasks"]["changes"]
    strata.select("shrunk", "selected/plan.json", times=2)


def write_logits():
    text, tensors = " ".join(words(70, seed=300)), {}
    write_json("results/prompt.json", text)
    for name in (Path(path).name for path in released.CHECKPOINTS if path.startswith(COMMIT)):
        ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :60].contiguous()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
        tensors |= {f"{name}.ids": ids, f"{name}.logits": released.logits_of(model, ids).float()}
    save_file(tensors, "results/logits.safetensors")


@torch.no_grad()
def write_caches():
    """Each holds two rows, of which the second is padded. The logits come from the cache in memory, not its file."""
    folder, tensors, columns = Path(COMMIT, "caches"), {}, released.SAVED_COLUMNS
    folder.mkdir()
    for name, (checkpoint, dtype) in released.CACHES.items():
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        row, _ = released.stored_logits(checkpoint)
        mask = (torch.arange(60) >= torch.tensor([[0], [7]])).long()
        ids = torch.cat([row, row.flip(1)]) * mask
        graph = released.read_json("graph.json")  # its first scope spans the end of the saved columns
        graphs = {"graph": [graph, graph]} if name == "graph" else {}
        cache = model.new_cache()
        model(ids[:, :columns], attention_mask=mask[:, :columns], cache=cache, **graphs)
        cache.save(folder / f"{name}.safetensors")
        logits = released.continued_logits(model, cache, ids, mask)
        tensors |= {f"{name}.ids": ids, f"{name}.mask": mask, f"{name}.logits": logits.contiguous()}
    save_file(tensors, Path(COMMIT, "results", "continued.safetensors"))


def write_archive(folder):
    paths = [path for path in Path(COMMIT).rglob("*") if path.is_file() and path.parts[1] != "sources"]
    with tarfile.open(released.ARCHIVES[COMMIT], "w:xz") as archive:
        for path in sorted(paths):
            content = path.read_bytes()
            assert not any(place.encode() in content for place in (folder, str(RELEASE), sys.prefix)), path
            entry = tarfile.TarInfo(path.as_posix())  # with no owner and no time
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def main():
    check_commit()
    os.environ["STRATA_KERNELS"] = "0"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        with tarfile.open(released.ARCHIVES["2b430cb"]) as archive:  # some caches are of its checkpoints
            archive.extractall(filter="data")
        Path(COMMIT).mkdir()
        with chdir(COMMIT):
            write_texts()
            write_sources()
            write_checkpoints()
            write_results()
            write_logits()
        write_caches()
        write_archive(folder)


if __name__ == "__main__":
    main()
