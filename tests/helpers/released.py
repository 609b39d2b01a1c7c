"""What the releases stored, and the calls that gave their logits.

The scripts that wrote those files and the tests that read them make the same calls, by documented names alone.
"""

import json
import os
import subprocess
import sys
import tarfile
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

FOLDER = Path(__file__).parents[1] / "released"
ARCHIVES = {"2b430cb": FOLDER / "files.tar.xz", "86020ed": FOLDER / "files-86020ed.tar.xz"}
NAMES = FOLDER / "names.json"

# Paths in the unpacked folder. The second archive's files all lie in `86020ed/`.
CHECKPOINTS = [
    "rotary",
    "quantized",
    "graph",
    "imported",
    "86020ed/windows",
    "86020ed/plain",
    "86020ed/centered",
    "86020ed/calibrated",
    "86020ed/fp8",
    "86020ed/hosted",
    "86020ed/hosted-centered",
    "86020ed/hosted-calibrated",
    "86020ed/hosted-fp8",
    "86020ed/hosted-sharing",
    "86020ed/hosted-recurrent",
    "86020ed/shrunk",
    "86020ed/failed",
    "86020ed/mapped",
]
# Each saved cache in `86020ed/caches/`, with the checkpoint and the dtype that filled it.
CACHES = {
    "exact": ("rotary", torch.float32),
    "windows": ("86020ed/windows", torch.float64),
    "graph": ("graph", torch.float64),
    "uniform-bits": ("quantized", torch.float64),
    "plain": ("86020ed/plain", torch.float64),
    "centered": ("86020ed/centered", torch.float64),
    "centered-bfloat16": ("86020ed/centered", torch.bfloat16),
    "calibrated": ("86020ed/calibrated", torch.float64),
    "calibrated-bfloat16": ("86020ed/calibrated", torch.bfloat16),
    "fp8": ("86020ed/fp8", torch.float64),
    "hosted": ("86020ed/hosted", torch.float64),
    "hosted-centered": ("86020ed/hosted-centered", torch.float64),
    "hosted-calibrated": ("86020ed/hosted-calibrated", torch.float64),
    "hosted-sharing": ("86020ed/hosted-sharing", torch.float64),
}
SAVED_COLUMNS = 48  # of the 60 that a saved cache's ids and mask have

_VERSIONS = {"version", "strata_format"}


def unpack(folder):
    for path in ARCHIVES.values():
        with tarfile.open(path) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def among_the_files(unpacked, monkeypatch):
    """Import this and `unpacked` to run a module's tests in the unpacked folder, on plain torch."""
    monkeypatch.chdir(unpacked)
    monkeypatch.setenv("STRATA_KERNELS", "0")


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def as_json(result):
    return json.loads(json.dumps(result.to_dict()))


def stored_logits(checkpoint):
    """Its ids, and what `logits_of` gave for them in float64."""
    path = Path(checkpoint)
    tensors = load_file(path.parent / "results" / "logits.safetensors")
    return tensors[f"{path.name}.ids"], tensors[f"{path.name}.logits"]


@torch.no_grad()
def logits_of(model, ids, graph=None):
    """Of a prompt, a further chunk and four single tokens, on one cache. For the first 96 tokens of the vocabulary."""
    cache, more = model.new_cache(), {} if graph is None else {"graph": graph}
    prompt, *rest = ids.split([ids.shape[1] - 9, 5, 1, 1, 1, 1], dim=1)
    steps = [model(prompt, cache=cache, **more).logits[:, -3:], *(model(part, cache=cache).logits for part in rest)]
    return torch.cat(steps, dim=1)[..., :96]


@torch.no_grad()
def continued_logits(model, cache, ids, mask):
    """Of a token, a chunk and three more tokens after a saved cache. For the first 32 tokens of the vocabulary."""
    start, steps = SAVED_COLUMNS, []
    for length in (1, 8, 1, 1, 1):
        end = start + length
        steps.append(model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache).logits)
        start = end
    return torch.cat(steps, dim=1)[..., :32].float()


def assert_holds(actual, expected, free=(), rounding=False, place=""):
    """Every value of `expected` is in `actual`, which may have further keys and a newer version.

    Args:
        free: Places that may hold anything or be absent, as in `provenance.*.name`. Lists have no index there.
        rounding: Floats were computed anew, and may differ by rounding.
    """
    if isinstance(expected, dict):
        assert isinstance(actual, dict), place
        for key, value in expected.items():
            inner = f"{place}.{key}" if place else key
            if not any(fnmatchcase(inner, pattern) for pattern in free):
                assert key in actual, inner
                assert_holds(actual[key], value, free, rounding, inner)
    elif isinstance(expected, list):
        assert isinstance(actual, list), place
        assert len(actual) == len(expected), place
        for item, value in zip(actual, expected, strict=True):
            assert_holds(item, value, free, rounding, place)
    elif place in _VERSIONS:
        assert actual >= expected, place
    elif rounding and isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-3, abs=2e-5), place
    else:
        assert actual == expected, place


def keys_of(content, prefix=""):
    """Every key in a result, as in `perplexity.by_position.ratio`."""
    if isinstance(content, list):
        return {key for item in content for key in keys_of(item, prefix)}
    if not isinstance(content, dict):
        return set()
    return {key for name, value in content.items() for key in (prefix + name, *keys_of(value, f"{prefix}{name}."))}


def assert_documented_keys(kind, content, sections=None):
    """`content` has the keys that names.json lists for this kind of result, or for these of its sections."""
    listed = read_json(NAMES)["keys"][kind]
    places = [place for place in listed if sections is None or place.partition(".")[0] in sections]
    documented = {f"{place}.{key}".lstrip(".") for place in places for key in listed[place].split()}
    missing = {*documented, *(sections or ())} - keys_of(content)
    assert not missing, sorted(missing)


# All are loaded first: once the package is imported, its classes take precedence.
_REMOTE_CODE = """
import json, sys, torch
from transformers import AutoModelForCausalLM
names, dtype, before, after = json.loads(sys.argv[1])
models = {name: AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True, dtype=dtype) for name in names}
assert "strata" not in sys.modules

from helpers.released import logits_of, read_json, stored_logits
exec(before)
for name, model in models.items():
    assert type(model).__module__.startswith("transformers_modules."), type(model)
    ids, expected = stored_logits(name)
    logits = logits_of(model, ids, read_json("graph.json") if name == "graph" else None)
    may_flip_a_code = dtype == "float32" and model.config.exact_window is not None
    tolerance = 5e-3 if may_flip_a_code else 1e-4
    torch.testing.assert_close(logits.float(), expected, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}")
exec(after)
"""


def run_remote_code(unpacked, modules, names, dtype, before="", after="", **environment):
    """Checks these checkpoints' logits under `trust_remote_code` in a new process, and returns its stdout and stderr.

    The process runs the code `before` and `after` that check, with the models loaded.
    """
    paths = os.pathsep.join([str(FOLDER.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment |= {"HF_MODULES_CACHE": str(modules), "HF_HUB_OFFLINE": "1", "STRATA_KERNELS": "1", "PYTHONPATH": paths}
    command = [sys.executable, "-c", _REMOTE_CODE, json.dumps([names, dtype, before, after])]
    result = subprocess.run(command, cwd=unpacked, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout, result.stderr
