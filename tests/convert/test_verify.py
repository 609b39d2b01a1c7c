"""`strata verify`, on finished folders, plain ones and the release's layout."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

import strata
from strata import StrataConfig, StrataForCausalLM, StrataModel
from strata.convert import verify
from strata.convert.families import expected_shapes

from helpers.releases import BUNDLE, DENSE, EXPORT, PLAN, TOKENIZER, G, L, P, contents, list_hashes, write
from helpers.sources import stock_model

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(localized, tmp_path):
    return shutil.copytree(localized, tmp_path / "model")


def failures(folder, **options):
    return {(failure.check, failure.file): failure.problem for failure in strata.verify(folder, **options).failures}


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"norm_type": "layer", "gated_mlp": False, "qkv_bias": True, "output_bias": True, "mlp_bias": True},
        {"qk_norm": True, "num_key_value_heads": 4, "head_dim": 32, "tie_word_embeddings": False},
        {"position_embedding": "rotary", "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    ],
)
def test_the_expected_shapes_are_the_models(fields):
    config = StrataConfig(num_hidden_layers=2, **fields)
    with torch.device("meta"):
        model = StrataForCausalLM(config)
    assert expected_shapes(config) == {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}


def test_a_finished_folder_passes_without_a_model_being_built(folder, command, monkeypatch):
    monkeypatch.setattr(StrataModel, "__init__", None)
    for clutter in (".DS_Store", "__pycache__/x.pyc", ".cache/huggingface/a.lock", "Thumbs.db", "NOTES.md"):
        write(folder, clutter, b"x")
    status, out, _ = command("verify", folder, "--json")
    result = json.loads(out)
    assert (status, result["passed"], result["notes"]) == (0, True, ["No hash is listed for NOTES.md."])
    assert result["heads"] == {"global_heads": 3, "local_heads": 3, "graph_heads": 0}
    assert {check["name"] for check in result["checks"] if check["passed"]} >= {"hashes", "tensors", "plan", "modes"}


def test_every_failure_is_listed_by_its_file(folder, command):
    weights = bytearray((folder / WEIGHTS).read_bytes())
    weights[-1] ^= 1
    (folder / WEIGHTS).write_bytes(weights)
    (folder / "cache_strata.py").unlink()
    (folder / "extra.py").write_text("")
    edit(folder / "config.json", lambda config: config.update(head_modes=[[L, L]] * 3, local_window=5))
    assert set(failures(folder)) == {
        *(("hashes", name) for name in (WEIGHTS, "cache_strata.py", "extra.py", "config.json")),
        ("code", "cache_strata.py"),
        ("plan", "plan.json"),
        ("modes", "report.json"),
        ("tensors", "report.json"),
    }
    status, out, _ = command("verify", folder)
    assert status == 1
    assert "2 more heads differ" in " ".join(out.split())
    assert "plan.json: local_window is 16, but 5 in config.json" in out


def test_tensors_are_held_against_the_config(folder):
    (folder / "manifest.json").unlink()
    tensors = load_file(folder / WEIGHTS)
    del tensors["model.layers.2.mlp.up_proj.weight"]
    tensors |= {
        "model.norm.weight": torch.ones(7),
        "stray": torch.ones(2),
        "lm_head.weight": torch.ones(320, 32).long(),
    }
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / WEIGHTS)
    assert sorted(f"{failure.file} {failure.problem}" for failure in strata.verify(folder).failures) == [
        f"{WEIGHTS} holds lm_head.weight as I64, which is no floating-point type",
        f"{WEIGHTS} holds model.norm.weight as [7], but config.json needs [32]",
        f"{WEIGHTS} holds stray [2], for which config.json has no place",
        f"{WEIGHTS} lacks model.layers.2.mlp.up_proj.weight [48, 32]",
    ]


@pytest.mark.parametrize(
    ("name", "content", "check", "problem"),
    [
        (WEIGHTS, None, "tensors", "is not a whole safetensors file"),
        ("config.json", b"{", "config", "not valid JSON"),
        ("config.json", b"[]", "config", "is not a JSON object"),
        ("config.json", b'{"model_type": "strata", "strata_format": 99}', "config", "Upgrade"),
        ("config.json", b'{"model_type": "strata", "head_modes": [["NEAR"]]}', "config", "head_modes"),
        ("manifest.json", b'{"version": 2}', "hashes", "Upgrade"),
        ("manifest.json", b"[]", "hashes", 'needs "sha256"'),
        ("plan.json", b'[["LOCAL"]]', "plan", "lists 1 layers"),
        ("report.json", b"{}", "modes", "counts None"),
    ],
)
def test_a_broken_file_is_a_failure_and_no_crash(folder, name, content, check, problem):
    (folder / name).write_bytes(content or (folder / name).read_bytes()[:-9])
    assert problem in failures(folder)[check, name]


@pytest.mark.parametrize(
    "name", ["../secret", "a/../../secret", "ABSOLUTE", "..\\secret", "C:secret", "link", "up/secret"]
)
def test_a_manifest_path_that_leaves_the_folder_is_refused_unread(folder, tmp_path, monkeypatch, name):
    (secret := tmp_path / "secret").write_bytes(b"key")
    (folder / "link").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    name = name.replace("ABSOLUTE", str(secret))
    edit(
        folder / "manifest.json", lambda manifest: manifest["sha256"].update({name: hashlib.sha256(b"key").hexdigest()})
    )
    hashed, file_sha256 = [], verify.file_sha256
    monkeypatch.setattr(verify, "file_sha256", lambda path: hashed.append(path.resolve()) or file_sha256(path))
    assert "leads out of the folder" in failures(folder)["hashes", name]
    assert hashed
    assert secret not in hashed


@pytest.mark.parametrize("loader", [AutoModelForCausalLM, AutoModel])
def test_a_plain_folder_is_checked_without_a_manifest(localized, tmp_path, command, loader):
    loader.from_pretrained(localized).save_pretrained("plain", max_shard_size="40KB")
    status, out, _ = command("verify", "plain")
    assert status == 0
    assert "not checked: there is no manifest.json" in out

    first, second, *_ = sorted(path.name for path in Path("plain").glob("*.safetensors"))
    Path("plain", first).rename(first)
    assert failures("plain") == {("tensors", first): "is missing"}
    index = Path("plain/model.safetensors.index.json")
    index.write_text(index.read_text().replace(first, f"../{first}"))
    assert "leads out of the folder" in failures("plain")["tensors", f"../{first}"]
    index.write_text(index.read_text().replace(f"../{first}", second))
    assert "lacks" in failures("plain")["tensors", second]


@pytest.mark.parametrize("model_type", ["gpt2", "qwen3"])
def test_a_stock_checkpoint_is_checked_too(tmp_path, model_type):
    stock_model(model_type).save_pretrained(tmp_path)
    assert (strata.verify(tmp_path).layout, failures(tmp_path)) == ("stock", {})
    edit(tmp_path / "config.json", lambda config: config.update(vocab_size=321))
    assert "needs [321, 32]" in failures(tmp_path)["tensors", WEIGHTS]


def test_changed_code_is_pointed_out_and_never_run(folder):
    (folder / "manifest.json").unlink()
    (folder / "modeling_strata.py").write_text("raise SystemExit\n")
    assert strata.verify(folder).notes[0].endswith("read before trusting: modeling_strata.py.")


def test_what_is_no_checkpoint_is_bad_input(command):
    Path("empty").mkdir()
    assert [command("verify", name)[0] for name in ("empty", "./absent")] == [2, 2]


@pytest.fixture
def release(published, tmp_path):
    return shutil.copytree(published, tmp_path / "release")


def test_the_releases_layout_passes_its_own_list(published):
    result = strata.verify(published)
    assert (result.layout, result.failures) == ("release", [])
    assert [check.detail for check in result.checks if check.name in ("plan", "modes", "bundle")] == [
        "96 localized heads, split 81/15",
        "384 exported: 288 GLOBAL, 81 LOCAL, 15 LOCAL_GRAPH",
        "470 documents of 8192 tokens",
    ]


def test_each_promise_of_the_release_can_fail(release, releases):
    assert set(failures(releases["fused"])) == {("plan", PLAN), ("modes", EXPORT), ("bundle", BUNDLE)}
    edit(release / PLAN, lambda plan: plan["head_modes"].__setitem__(23, [G, L] + [P] * 14))
    write(release, BUNDLE, {"tokens": np.zeros((470, 8191), np.uint16)})
    write(release, DENSE, torch.load(release / DENSE) | {"stray": torch.ones(3)})
    (release / TOKENIZER).unlink()
    assert failures(release) == {
        **{("hashes", name): "has another SHA-256 than SHA256SUMS lists" for name in (PLAN, BUNDLE, DENSE)},
        **{(check, TOKENIZER): "is missing" for check in ("hashes", "tokenizer")},
        ("tensors", DENSE): "unplaced: stray [3]",
        ("plan", PLAN): "splits them 82/14 into LOCAL and LOCAL_GRAPH, not 81/15",
        ("bundle", BUNDLE): "has 470 documents of 8191 tokens, not 470 of 8192",
    }
    assert ("tensors", DENSE) not in failures(release, key_map=write(release, "map.json", {"stray": None}))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("MANIFEST.json", lambda hashes: {"files": hashes, "dense_sha256": "0" * 64}),
        (
            "artifacts/release_manifest.json",
            lambda hashes: [{"path": n, "sha256": h, "bytes": 1} for n, h in hashes.items()],
        ),
        ("checksums.json", lambda hashes: {name: {"SHA256": digest.upper()} for name, digest in hashes.items()}),
        ("files.sha256", lambda hashes: "".join(f"SHA256 ({n}) = {h}\r\n" for n, h in hashes.items()).encode("utf-16")),
    ],
)
def test_the_releases_hashes_are_found_in_any_usual_form(release, name, form):
    (release / "SHA256SUMS").unlink()
    assert set(failures(release)) == {("hashes", "SHA256SUMS")}
    hashes = {file: hashlib.sha256(data).hexdigest() for file, data in contents(release).items()}
    write(release, name, form(hashes | {"LICENSE": "0" * 64, "../outside.txt": "0" * 64}))
    assert set(failures(release)) == {("hashes", "LICENSE"), ("hashes", "../outside.txt")}


def test_a_list_of_hashes_must_cover_both_checkpoints(release):
    (release / DENSE).rename(kept := release.parent / "dense.pt")
    list_hashes(release)
    kept.rename(release / DENSE)
    assert failures(release) == {("hashes", DENSE): "has no hash in SHA256SUMS"}
