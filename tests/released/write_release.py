"""Writes `files.tar.xz` and `names.json` with the code of release 0.1.0, commit 2b430cb.

    git worktree add /tmp/release/strata 2b430cb
    PYTHONPATH=/tmp/release python tests/released/write_release.py

What it wrote stands for the files that users hold, so never write it again to make a test pass. The weights are random.
The archive keeps each checkpoint's own code once, and out of reach of linters and of search and replace.
"""

import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import typing
from contextlib import chdir
from dataclasses import fields
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch
import typer
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata

RELEASE = Path(strata.__file__).parent
sys.path += [str(Path(__file__).parents[1]), str(RELEASE / "tests")]
released = import_module("helpers.released")

# The classes of the keywords that a function takes through **options.
OPTIONS = {
    "audit": "selection_options.AuditOptions",
    "select": "selection_options.SelectOptions",
    "localize": "selection_options.LocalizeOptions",
    "confirm": "confirmation_options.Options",
    "evaluate_perplexity": "confirmation_options.Options",
    "evaluate_retrieval": "confirmation_options.Options",
    "evaluate_semantic": "confirmation_options.Options",
    "evaluate_sparse_v": "sparse_v.SweepOptions",
    "train_graph": "graph_options.GraphOptions",
    "find_modules": "modules_options.ModulesOptions",
}
# No page names these, and only the model's own files call them.
INNER = {
    "StrataCache": {"begin", "commit", "history", "starts", "takes_fixed_step"},
    "StrataConfig": {"centers_shape", "compress", "compression", "layout"},
}
# transformers calls these, with arguments that change with its versions.
HOOKS = {"get_compiled_call", "offload", "prepare_inputs_for_generation"}
# These the docs name, outside `strata.__all__`.
DOCUMENTED = ["eval.load", "corpus.read_conllu", "modeling_strata.StrataForCausalLM", "modeling_strata.StrataModel"]
DOCUMENTED += ["modeling_strata.StrataPreTrainedModel", "configuration_strata.StrataConfig"]
KERNELS = ["Layer", "LowBit", "Pass", "Shape", "Sparse", "linear", "suits"]


def inner(path):
    """Looked up by text, since the release's modules need not exist beside this script."""
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"strata.{module}" if module else "strata"), name)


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
    for name in released.CHECKPOINTS:
        ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :60].contiguous()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
        logits = released.logits_of(model, ids, graph if name == "graph" else None)
        tensors |= {f"{name}.ids": ids, f"{name}.logits": logits.float()}
    save_file(tensors, "results/logits.safetensors")


def write_results():
    """Returns the keys that each job's type of result declares."""
    Path("results").mkdir()
    write_json("results/prompt.json", import_module("sources").texts(1, 80)[0])
    keys = {}
    for name, job in released.JOBS.items():
        result = job("store" if name in released.STORED else False)
        write_json(f"results/{name}.json", result.to_dict())
        if (declared := sorted(released.declared_keys(type(result)))) not in keys.values():
            keys[name] = declared
    return keys


def arguments(function):
    """Their names. Those after `*` are keywords alone."""
    found = [own for own in inspect.signature(function).parameters.values() if own.name not in ("self", "cls")]
    positional = [own.name for own in found if own.kind == own.POSITIONAL_OR_KEYWORD]
    return " ".join([*positional, "*", *(own.name for own in found if own.kind == own.KEYWORD_ONLY)])


def members(kind):
    """The public methods and properties that Strata gives a class. A property has no arguments."""
    owners = [owner for owner in kind.__mro__ if owner.__module__.startswith("strata.")]
    names = {name for owner in owners for name in vars(owner) if name[0] != "_"} - INNER.get(kind.__name__, set())
    found = {name: getattr(kind, name) for name in sorted(names)}
    methods = {name: arguments(own) for name, own in found.items() if inspect.isfunction(own) or inspect.ismethod(own)}
    properties = [name for name, own in found.items() if inspect.isdatadescriptor(own)]
    return methods | dict.fromkeys([*properties, *(name for name in methods if name in HOOKS)])


def describe(thing):
    if not inspect.isclass(thing):
        return {"arguments": arguments(thing)}
    has_own = not issubclass(thing, Exception | strata.StrataConfig)  # the config's fields are listed apart
    return {"arguments": arguments(thing) if has_own else None, "members": members(thing)}


def keywords(name):
    """With their defaults."""
    found = inspect.signature(getattr(strata, name)).parameters.values()
    named = {own.name: own.default for own in found if own.default is not own.empty}
    if name not in OPTIONS:
        return named
    return named | {field.name: field.default for field in fields(inner(f"workflows.{OPTIONS[name]}"))}


def commands():
    """Each command's flags. One that takes a value ends in `=`."""
    apps = []
    with mock.patch.object(typer.main, "get_command", side_effect=lambda app: apps.append(app) or mock.Mock()):
        inner("cli.main.run")([])

    def walk(words, command):
        for word, part in getattr(command, "commands", {}).items():
            yield from walk([*words, word], part)
        if not hasattr(command, "commands"):
            options = [own for own in command.params if own.param_type_name == "option"]
            flags = [flag + "=" * (not own.is_flag) for own in options for flag in own.opts + own.secondary_opts]
            yield " ".join(words), " ".join(flags)

    return dict(walk([], typer.main.get_command(apps[0])))


def names(keys):
    pages = [RELEASE / "README.md", *(page for page in RELEASE.glob("docs/*.md") if page.stem != "architecture")]
    named = {name for page in pages for name in re.findall(r"\bstrata\.([\w.]*\w)", page.read_text())}
    assert named <= {*strata.__all__, *DOCUMENTED}, named
    functions = [name for name in strata.__all__ if not inspect.isclass(inner(name))]
    assert {name for name in functions if "options" in typing.get_type_hints(inner(name))} == set(OPTIONS)
    config = strata.StrataConfig()
    paths = [*strata.__all__, *DOCUMENTED, *(f"kernels.interface.{name}" for name in KERNELS)]
    return {
        "all": strata.__all__,
        "names": {path: describe(inner(path)) for path in paths},
        "keywords": {name: keywords(name) for name in functions},
        "config": {name: getattr(config, name) for name in strata.StrataConfig.__annotations__} | {"head_modes": None},
        "metrics": sorted(path.stem for path in RELEASE.glob("eval/metrics/*/*.py")),
        "commands": commands(),
        "keys": {name: " ".join(own) for name, own in keys.items()},
    }


def main():
    assert subprocess.check_output(["git", "-C", RELEASE, "rev-parse", "HEAD"], text=True).startswith("2b430cb")
    os.environ["STRATA_KERNELS"] = "0"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_checkpoints()
        keys = write_results()
        write_logits()
        with tarfile.open(released.ARCHIVE, "w:xz") as archive:
            for path in sorted(path for path in Path().rglob("*") if path.is_file()):
                assert not any(own.encode() in path.read_bytes() for own in (folder, str(RELEASE), sys.prefix)), path
                entry = tarfile.TarInfo(path.as_posix())  # with no owner and no time
                entry.size = path.stat().st_size
                archive.addfile(entry, io.BytesIO(path.read_bytes()))
    write_json(released.NAMES, names(keys))


if __name__ == "__main__":
    main()
