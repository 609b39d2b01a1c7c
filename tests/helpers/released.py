"""What release 0.1.0 stored, and the calls that gave its logits and figures.

The script that wrote those files and the tests that read them make the same calls, by public names alone.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tarfile
import typing
from pathlib import Path

import pytest
import torch

import strata

FOLDER = Path(__file__).parents[1] / "released"
ARCHIVE, NAMES = FOLDER / "files.tar.xz", FOLDER / "names.json"
CHECKPOINTS = ["rotary", "quantized", "graph", "imported"]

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
TIMED = ["sparse-v", "profile"]  # and those that measure speed, which takes seconds

# Wording, the machine and its speed. Such a key must be there, and may hold anything.
FREE = {"notes", "advice", "detail", "assumptions", "reasons", "versions", "hardware"}
FREE |= {"median", "low", "high", "peak_bytes", "tokens_per_second", "gain", "gain_quartiles"}


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def as_json(result):
    return json.loads(json.dumps(result.to_dict()))


@torch.no_grad()
def logits_of(model, ids, graph=None):
    """Of a prompt, a further chunk and four single tokens, on one cache. For the first 96 tokens of the vocabulary."""
    cache, more = model.new_cache(), {} if graph is None else {"graph": graph}
    prompt, *rest = ids.split([ids.shape[1] - 9, 5, 1, 1, 1, 1], dim=1)
    steps = [model(prompt, cache=cache, **more).logits[:, -3:], *(model(part, cache=cache).logits for part in rest)]
    return torch.cat(steps, dim=1)[..., :96]


def declared_keys(kind, prefix=""):
    """Every key that a result of this type can have, as in `perplexity.by_position.ratio`."""
    if not dataclasses.is_dataclass(kind) and not hasattr(kind, "model_fields"):
        return {key for part in typing.get_args(kind) for key in declared_keys(part, prefix)}
    hints = typing.get_type_hints(kind)
    return {key for name in hints for key in (prefix + name, *declared_keys(hints[name], f"{prefix}{name}."))}


def assert_holds(actual, expected, free=FREE, place="result"):
    """Every key and value of `expected`. There may be further keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), place
        for key in expected.keys() - free:
            assert_holds(actual[key], expected[key], free, f"{place}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), place
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_holds(*pair, free, f"{place}[{index}]")
    else:
        assert actual == (pytest.approx(expected, rel=1e-3, abs=2e-5) if type(expected) is float else expected), place


def assert_repeats(name, store):
    """The job gives the figures that it gave, and its result can have every key that it could."""
    result = JOBS[name](store)
    assert_holds(as_json(result), read_json(f"results/{name}.json"))
    assert not set(read_json(NAMES)["keys"].get(name, "").split()) - declared_keys(type(result))


# All are loaded first: the kernels import the package, whose classes then take precedence.
_OWN_CODE = """
import sys, torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
models = {name: AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True) for name in sys.argv[2:]}
assert "strata" not in sys.modules

from helpers.released import logits_of, read_json
from strata.kernels import interface
stored, run, runs = load_file("results/logits.safetensors"), interface.Pass.run, []
interface.Pass.run = lambda *args: runs.append(run(*args))
exec(sys.argv[1])
for name, model in models.items():
    assert type(model).__module__.startswith("transformers_modules."), type(model)
    runs.clear()
    logits = logits_of(model, stored[f"{name}.ids"], read_json("graph.json") if name == "graph" else None)
    tolerance = 5e-3 if name == "quantized" else 1e-4  # rounding can flip a code
    torch.testing.assert_close(logits, stored[f"{name}.logits"], rtol=0, atol=tolerance)
    print(len(runs))
"""


def run_own_code(unpacked, modules, names, prelude="", **environment):
    """Checks the logits of these checkpoints under `trust_remote_code`, in a new process that first runs `prelude`.

    Returns how many steps each took on the kernels, and what the process wrote to stderr.
    """
    paths = os.pathsep.join([str(FOLDER.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment |= {"HF_MODULES_CACHE": str(modules), "HF_HUB_OFFLINE": "1", "STRATA_KERNELS": "1", "PYTHONPATH": paths}
    command = [sys.executable, "-c", _OWN_CODE, prelude, *names]
    result = subprocess.run(command, cwd=unpacked, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return list(map(int, result.stdout.split())), result.stderr
