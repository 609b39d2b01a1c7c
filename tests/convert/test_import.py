"""The importer, on tiny releases whose logits come from a decoder that shares no code with ours."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError
from strata.convert import formats
from strata.convert.hub import Files
from strata.convert.plan import weights_sha256
from strata.convert.release.checkpoint import open_checkpoint
from strata.convert.release.importer import import_weights
from strata.convert.release.names import parse_key_map

from helpers.plain_decoder import export_split
from helpers.releases import (
    DENSE,
    EXPORT,
    IDS,
    MODES,
    PLAN,
    REPLICATED,
    SETTINGS,
    TOKENIZER,
    WEIGHTS,
    G,
    reference_logits,
    write,
)

SPLIT = export_split(WEIGHTS, MODES)
ALL_GLOBAL = [[G] * 4] * 3


@pytest.fixture
def release(releases, tmp_path):
    """A copy of the fused release to change, without its hashes."""
    return shutil.copytree(releases["fused"], tmp_path / "release", ignore=shutil.ignore_patterns("SHA256SUMS"))


def read(release, export=None, key_map=None, compare=None):
    """The model and the record of an import, without the folder."""
    if export is not None:
        write(release, EXPORT, export)
    files, rows = Files.find(release), parse_key_map(key_map or {}, "map.json")
    weights, result = import_weights(files, open_checkpoint(files, EXPORT, rows), rows, compare)
    return weights.build_model(), result


def assert_right(model, style="fused", modes=MODES):
    assert model.config.head_modes == modes
    torch.testing.assert_close(model(IDS).logits, reference_logits(style, modes), atol=1e-4, rtol=0)


def renamed(weights, *pairs):
    for old, new in pairs:
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    return weights


def without(weights, part):
    return {name: tensor for name, tensor in weights.items() if part not in name}


@pytest.mark.parametrize("style", ["fused", "split"])
@pytest.mark.parametrize(
    ("checkpoint", "modes"),
    [(None, MODES), ("dense", ALL_GLOBAL), ("replication-1", REPLICATED[0]), ("seed_27", REPLICATED[1])],
)
def test_every_checkpoint_converts_to_the_reference_logits(releases, tmp_path, style, checkpoint, modes):
    report = strata.convert_model(releases[style], tmp_path / "out", checkpoint=checkpoint)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_right(model, style, modes)
    assert report.provenance["weights_sha256"] == weights_sha256(model)
    assert checkpoint == "dense" or report.imported.comparison.differences == []
    assert "`strata graph train` makes one" in report.notes[0]


def test_the_plan_shows_in_the_reference_logits():
    assert (reference_logits("fused") - reference_logits("fused", ALL_GLOBAL)).abs().max() > 0.01


def test_a_large_checkpoint_is_written_in_shards(releases, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "SHARD_BYTES", 40_000)
    strata.convert_model(releases["split"], tmp_path / "out")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    assert_right(AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


def separate_qkv(*names):
    fused = {name: tensor for name, tensor in WEIGHTS.items() if "qkv" in name}
    parts = {n.replace("qkv", new): part for n, t in fused.items() for new, part in zip(names, t.chunk(3), strict=True)}
    return without(WEIGHTS, "qkv") | parts


def interleaved(weights):
    return {
        name: tensor.view(3, 4, 8, 32).transpose(0, 1).reshape(96, 32) if "qkv" in name else tensor
        for name, tensor in weights.items()
    }


def by_index():
    """Local heads in falling order, which only an index buffer tells, and an output matrix that is split too."""
    weights = without(WEIGHTS, "attn.")
    for layer, row in enumerate(MODES):
        qkv, out = (WEIGHTS[f"blocks.{layer}.attn.{name}.weight"] for name in ("qkv", "proj"))
        for group in ("global", "local", "local_graph"):
            heads = torch.tensor(
                [head for head, mode in enumerate(row) if mode.lower() == group][::-1], dtype=torch.long
            )
            weights[f"blocks.{layer}.attn.{group}_head_indices"] = heads
            weights[f"blocks.{layer}.attn.qkv_{group}.weight"] = qkv.view(3, 4, 8, 32)[:, heads].reshape(-1, 32)
            weights[f"blocks.{layer}.attn.{group}.o_proj.weight"] = out.view(32, 4, 8)[:, heads].flatten(1)
    return weights


NAMINGS = {
    "llama": renamed(
        separate_qkv("q_proj", "k_proj", "v_proj"),
        *[("blocks", "model.layers"), (".attn.", ".self_attn."), (".proj", ".o_proj"), ("ffn.w1", "mlp.gate_proj")],
        *[("ffn.w3", "mlp.up_proj"), ("ffn.w2", "mlp.down_proj"), ("norm1", "input_layernorm"), ("head.", "lm_head.")],
        *[("norm2", "post_attention_layernorm"), ("tok_emb", "model.embed_tokens"), ("norm_f", "model.norm")],
    ),
    "meta": renamed(
        separate_qkv("wq", "wk", "wv"),
        *[("attn.", "attention."), (".proj", ".wo"), ("ffn.", "feed_forward."), ("norm1", "attention_norm")],
        *[("norm2", "ffn_norm"), ("tok_emb", "tok_embeddings"), ("head.", "output."), ("blocks", "layers")],
    ),
    "nano": renamed(
        WEIGHTS | {"blocks.0.attn.bias": torch.ones(1, 1, 64, 64).tril(), "position_ids": torch.arange(64)[None]},
        *[("blocks", "_orig_mod.transformer.h"), ("qkv", "c_attn"), (".proj", ".c_proj"), ("norm1", "ln_1")],
        *[("norm2", "ln_2"), ("tok_emb", "transformer.wte"), ("pos_emb", "transformer.wpe"), ("norm_f", "ln_f")],
    ),
    "w3 is down": renamed(WEIGHTS, ("w2", "wx"), ("w3", "w2"), ("wx", "w3")),
    "torch attention": renamed(WEIGHTS, ("qkv.weight", "in_proj_weight"), (".proj", ".out_proj")),
    "neox": renamed(interleaved(WEIGHTS), ("qkv", "query_key_value"), ("attn.proj", "attention.dense")),
    "index buffers": by_index(),
    "nested containers": {"checkpoint": {"model_state_dict": WEIGHTS, "epoch": 3}, "rng_state": torch.ones(4).byte()},
    "parameters": {name: torch.nn.Parameter(tensor) for name, tensor in WEIGHTS.items()},
}


@pytest.mark.parametrize("naming", NAMINGS)
def test_the_table_knows_the_usual_names(release, naming):
    assert_right(read(release, NAMINGS[naming], compare=False)[0])


@pytest.mark.parametrize(
    ("export", "key_map"),
    [
        (renamed(WEIGHTS, ("attn.proj", "mix")), {"blocks.{layer}.mix": "o_proj"}),
        (
            renamed(WEIGHTS, ("blocks.1.attn.proj.weight", "odd")),
            {"tensors": {"odd": "model.layers.1.self_attn.o_proj.weight"}, "version": 1},
        ),
        (
            renamed(WEIGHTS, ("w1", "wx"), ("w3", "w1"), ("wx", "w3")),
            {"*.{layer}.ffn.w1": "up_proj", "*.{layer}.ffn.w3": "gate_proj"},
        ),
        (interleaved(WEIGHTS), {"blocks.{layer}.attn.qkv": {"to": "q_proj+k_proj+v_proj", "interleaved": True}}),
        (
            {name: tensor.T if "attn.proj" in name else tensor for name, tensor in WEIGHTS.items()},
            {"blocks.{layer}.attn.proj": {"to": "o_proj", "transposed": True}},
        ),
        (SPLIT, {"layers.{layer}.attention.out_proj": {"to": "o_proj", "heads": "global+local"}}),
        ({"model": WEIGHTS, "ema": WEIGHTS}, {"ema.*": None}),
    ],
)
def test_a_key_map_extends_the_table(release, export, key_map):
    model, result = read(release, export, key_map, compare=False)
    assert_right(model)
    assert parse_key_map(result.key_map, "again").content == result.key_map


@pytest.mark.parametrize(
    ("key_map", "message"),
    [
        ([], "a key map is an object"),
        ({"version": 2}, "Upgrade"),
        ({"tensors": {}, "settings": {}}, r"unknown keys \['settings'\]"),
        ({"x": "query"}, "row 'x': 'query' is no place in the model"),
        ({"x": "q_proj"}, "the pattern needs {layer}"),
        ({"x.{layer}": "q_proj+up_proj"}, "can share a tensor"),
        ({"x.{layer}": {"to": "up_proj", "heads": "local"}}, '"heads" is for attention'),
        ({"x.{layer}": {"to": "q_proj", "transpose": True}}, r"unknown keys \['transpose'\]"),
        ({"config": {"norm_epsilon": 1}}, r"cannot set \['norm_epsilon'\]"),
        ({"config": {"norm_eps": "small"}}, "norm_eps"),
        ({"config": {"norm_eps": float("nan")}}, "norm_eps must be a small number"),
    ],
)
def test_a_wrong_key_map_is_refused(release, key_map, message):
    with pytest.raises(StrataError, match=message):
        read(release, key_map=key_map) if key_map else parse_key_map(key_map, "map.json")


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (WEIGHTS | {"blocks.1.gain": torch.ones(5)}, "unplaced: blocks.1.gain [5]"),
        (WEIGHTS | {"head.bias": torch.ones(96)}, "unplaced: head.bias [96]"),
        (WEIGHTS | {"blocks.0.attn.mask": torch.eye(64)}, "unplaced: blocks.0.attn.mask [64, 64]"),
        (WEIGHTS | {"blocks.0.attn.qkv.bias": torch.ones(96)}, "missing: model.layers.1.self_attn.q_proj.bias [32]"),
        (without(WEIGHTS, "1.ffn.w3"), "missing: model.layers.1.mlp.up_proj.weight [48, 32]"),
        (without(WEIGHTS, "ffn.w1"), "missing: model.layers.0.mlp.gate_proj.weight [48, 32]"),
        (without(WEIGHTS, "blocks.2"), "num_hidden_layers 2, but config/headquotient.json: model.n_layers is 3"),
        (without(WEIGHTS, "pos_emb"), "no tensor is known to be embed_positions"),
        (without(SPLIT, "1.attention.local_k"), "missing: heads [0, 2] of model.layers.1.self_attn.k_proj.weight"),
        (WEIGHTS | {"wte.weight": torch.ones(96, 32)}, "tok_emb.weight [96, 32] and wte.weight [96, 32] each claim"),
        (
            SPLIT | {"layers.1.attention.q_proj.weight": torch.ones(32, 32)},
            "each claim model.layers.1.self_attn.q_proj",
        ),
        (
            {name: tensor[:32, :32] if "ffn" in name else tensor for name, tensor in WEIGHTS.items()},
            "ambiguous: blocks.0.ffn.w3.weight [32, 32] fits",
        ),
        (WEIGHTS | {"blocks.1.attn.qkv.weight": torch.ones(32, 96)}, "[32, 96] should be [96, 32]"),
        (WEIGHTS | {"norm_f.weight": torch.ones(32).char()}, "norm_f.weight [32] is torch.int8"),
        (WEIGHTS | {"norm_f.weight": torch.ones(32) / 0}, "not finite"),
        (export_split(WEIGHTS, REPLICATED[0]), "misfit: layers.0.attention.global_q_proj.weight [24, 32]"),
        (by_index() | {"blocks.1.attn.local_head_indices": torch.tensor([0, 1])}, "stores local heads [0, 1]"),
        ({"model": WEIGHTS, "head_modes": REPLICATED[0]}, "The files disagree on layer 0, head 1"),
        ({"step": 3}, "holds no tensors"),
    ],
)
def test_a_tensor_without_one_right_place_stops_the_import(release, command, export, message):
    write(release, EXPORT, export)
    status, out, err = command("convert", release, "--out", "out")
    assert (status, out, [path.name for path in Path().iterdir()]) == (2, "", ["release"])
    assert message in err


def test_an_unknown_head_order_is_settled_by_value_or_not_at_all(release):
    with pytest.raises(StrataError, match=r"order of the heads is ambiguous in 2 .*out_proj.weight \[32, 32\]"):
        read(release, SPLIT, compare=False)
    model, result = read(release, {name: tensor.bfloat16().float() for name, tensor in SPLIT.items()})
    assert torch.equal(model.model.layers[1].self_attn.o_proj.weight, WEIGHTS["blocks.1.attn.proj.weight"].bfloat16())
    assert len(result.comparison.reordered) == 2
    with pytest.raises(StrataError, match=r"ambiguous in 1 .* do not match the dense checkpoint's in any order"):
        read(release, SPLIT | {"layers.1.attention.out_proj.weight": torch.randn(32, 32)})


def test_whole_projections_that_were_sorted_by_mode_are_put_back(release):
    weights = dict(WEIGHTS)
    order = torch.arange(32).view(4, 8)[[1, 3, 0, 2]].flatten()
    weights["blocks.1.attn.qkv.weight"] = WEIGHTS["blocks.1.attn.qkv.weight"].view(3, 32, 32)[:, order].flatten(0, 1)
    weights["blocks.1.attn.proj.weight"] = WEIGHTS["blocks.1.attn.proj.weight"][:, order]
    model, result = read(release, weights)
    assert_right(model)
    assert len(result.comparison.reordered) == 4


def test_a_split_export_under_another_plan_with_the_same_counts_is_caught(release):
    other = [MODES[0], MODES[1][::-1], MODES[2]]
    with pytest.raises(StrataError, match=r"not exported under this plan: .* holds heads \[0, 2\] .* has \[1, 3\]"):
        read(release, export_split(WEIGHTS, other))


def test_differences_from_the_dense_checkpoint_are_reported(release, command):
    write(release, EXPORT, WEIGHTS | {"blocks.2.ffn.w2.weight": WEIGHTS["blocks.2.ffn.w2.weight"] * 1.5})
    status, out, _ = command("convert", release, "--out", "out")
    comparison = json.loads(Path("out/report.json").read_text())["imported"]["comparison"]
    (difference,) = comparison["differences"]
    assert (status, comparison["equal"], difference["tensor"]) == (0, 30, "model.layers.2.mlp.down_proj.weight")
    assert difference["relative"] == pytest.approx(0.5)
    assert difference["largest"] == pytest.approx(float(WEIGHTS["blocks.2.ffn.w2.weight"].abs().max()) / 2)
    assert "Differing   model.layers.2.mlp.down_proj.weight" in out


@pytest.mark.parametrize("stored", [True, False])
def test_a_tied_head_is_stored_once(release, stored):
    model, result = read(
        release,
        without(WEIGHTS, "head.") | {"head.weight": WEIGHTS["tok_emb.weight"]} if stored else without(WEIGHTS, "head."),
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert any("tie_word_embeddings" in line for line in result.assumptions) != stored
    assert [row.tensor for row in result.comparison.differences] == ["lm_head.weight"]


def test_a_missing_head_is_not_tied_against_the_config(release):
    write(release, SETTINGS, {"n_heads": 4, "tie_embeddings": False})
    with pytest.raises(StrataError, match=r"missing: lm_head.weight \[96, 32\]"):
        read(release, without(WEIGHTS, "head."))


def test_what_is_left_out_is_listed(release):
    export = {"model": WEIGHTS | {"graph_adapter.gate.weight": torch.ones(2)}, "optimizer": [torch.ones(1)]}
    left_out = read(release, export)[1].left_out
    assert [(row.name, row.shape) for row in left_out] == [
        ("model.graph_adapter.gate.weight", [2]),
        ("optimizer.0", [1]),
    ]


def test_settings_that_disagree_are_not_guessed_between(release):
    export = {"model": WEIGHTS, "config": {"numHeads": 2}}
    with pytest.raises(StrataError, match=r"num_attention_heads is ambiguous: .*n_heads is 4; .*config.numHeads is 2"):
        read(release, export)
    assert_right(read(release, export, {"config": {"num_attention_heads": 4}})[0])


def test_settings_are_read_however_their_numbers_are_written(release):
    write(release, SETTINGS, {"model": {"n_heads": 4.0, "window": "8", "norm_eps": "1e-5", "head_dim": None}})
    assert_right(read(release)[0])
    write(release, SETTINGS, {"model": {"n_heads": 4, "window": "n/a"}})
    with pytest.raises(StrataError, match=r"model.window is 'n/a', which is no local_window"):
        read(release)


def test_the_dense_checkpoint_takes_any_plan_with_its_window(release, tmp_path):
    plan = write(tmp_path, "plan.json", {"head_modes": REPLICATED[0], "local_window": 5, "sink_tokens": 2})
    kv = strata.convert_model(release, tmp_path / "out", checkpoint="dense", plan=plan).kv
    assert (kv.local_heads, kv.graph_heads, kv.local_window, kv.sink_tokens) == (2, 2, 5, 2)


@pytest.mark.parametrize("per_layer", [False, True])
def test_modes_that_are_stored_as_tensors_join_the_plan(release, per_layer):
    codes = torch.tensor([[0, 0, 0, 0], [1, 0, 1, 0], [2, 0, 1, 2]])
    buffers = (
        {f"blocks.{i}.attn.head_modes": row for i, row in enumerate(codes)} if per_layer else {"head_modes": codes}
    )
    write(release, PLAN, {"selected": [4, 6, 8, 10, 11]})
    model, result = read(release, {"model": WEIGHTS | buffers})
    assert_right(model)
    assert any("2 is LOCAL_GRAPH" in line for line in result.assumptions)


def test_half_precision_is_kept_and_an_overflow_refused(release, tmp_path):
    write(release, EXPORT, {name: tensor.bfloat16() for name, tensor in WEIGHTS.items()})
    assert strata.convert_model(release, tmp_path / "out").kv.dtype == "bfloat16"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    write(release, EXPORT, WEIGHTS | {"norm_f.weight": torch.full((32,), 1e6)})
    with pytest.raises(StrataError, match=r"norm_f.weight \[32\] .* too large for torch.float16"):
        strata.convert_model(release, tmp_path / "half", dtype="float16")


def test_a_dry_run_lists_every_tensor_and_writes_nothing(release, command):
    status, out, _ = command("convert", release, "--dry-run", "--out", "out")
    assert status == 0
    assert all(f"module._orig_mod.{name} {list(tensor.shape)} -> " in out for name, tensor in WEIGHTS.items())
    assert "w2.weight [32, 48] -> model.layers.2.mlp.down_proj.weight" in out

    write(release, EXPORT, renamed(WEIGHTS, ("tok_emb", "lookup\x1b[2J")))
    write(release, "map.json", {"typo": None})
    status, out, err = command("convert", release, "--dry-run", "--json", "--key-map", release / "map.json")
    preview = json.loads(out)
    assert (status, len(preview["tensors"]), preview["unused_rows"]) == (2, len(WEIGHTS), ["typo"])
    assert "cannot be imported" in err
    assert "unplaced    lookup\\x1b[2J.weight [96, 32]" in command("convert", release, "--dry-run")[1]
    assert "\x1b" not in command("convert", release, "--out", "out")[2]
    assert [path.name for path in Path().iterdir()] == ["release"]


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return exec, (f"open({str(self.marker)!r}, 'w').close()",)


@pytest.mark.parametrize("name", [EXPORT, DENSE])
@pytest.mark.parametrize("form", ["archive", "legacy", "plain pickle"])
def test_a_pickle_that_would_run_code_is_refused_unrun(release, command, monkeypatch, tmp_path, name, form):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content = {"model": WEIGHTS, "hook": Trap(marker := tmp_path / "ran")}
    if form == "plain pickle":
        write(release, name, pickle.dumps(content["hook"]))
    else:
        torch.save(content, release / name, _use_new_zipfile_serialization=form == "archive")
    status, _, err = command("convert", release, "--out", "out")
    assert status == 2
    assert ("would run exec" if form == "archive" else "was not opened") in err
    assert name in [failure.file for failure in strata.verify(release).failures if failure.check == "tensors"]
    assert not marker.exists()
    pickle.loads(pickle.dumps(content["hook"]))
    assert marker.exists()  # the trap works


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (EXPORT, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (EXPORT, "cut", "is not a whole `torch.save` archive"),
        (EXPORT, None, "there is no checkpoint 'q25'"),
        (PLAN, None, "says which heads are local"),
        (PLAN, {"chosen": [4, 6]}, "Its keys are ['chosen']"),
        (SETTINGS, b"{", "headquotient.json, line 1"),
        (TOKENIZER, None, f"has no file {TOKENIZER}"),
        (TOKENIZER, "cut", "is not a whole SentencePiece model"),
        (TOKENIZER, b"", "is not a whole SentencePiece model"),
    ],
)
def test_a_damaged_download_is_named(release, command, name, content, message):
    whole = (release / name).read_bytes()
    (release / name).unlink()
    if content is not None:
        write(release, name, whole[: len(whole) // 2] if content == "cut" else content)
    status, _, err = command("convert", release, "--out", "out")
    assert (status, Path("out").exists()) == (2, False)
    assert message in err


def test_a_checkpoint_with_another_hash_than_the_listed_one_is_refused(release, releases, command):
    shutil.copy(releases["fused"] / "SHA256SUMS", release)
    write(release, EXPORT, WEIGHTS)
    status, _, err = command("convert", release, "--out", "out")
    assert (status, Path("out").exists()) == (1, False)
    assert "does not have the SHA-256 that SHA256SUMS lists" in err


def test_a_replication_never_takes_another_campaigns_plan(release, tmp_path):
    (release / "replications/seed_17/selection/Q25/plan.json").rename(plan := tmp_path / "mine.json")
    with pytest.raises(StrataError, match="Pass its plan as --plan"):
        strata.preview_import(release, checkpoint="replication-1")
    assert strata.preview_import(release, checkpoint="replication-1", plan=plan).heads["local_heads"] == 2
    with pytest.raises(StrataError, match=r"fits several checkpoints.*seed_17.*seed_27"):
        strata.preview_import(release, checkpoint="replications")


def test_the_releases_flags_are_refused_for_other_models(source, command):
    assert "apply to the published release" in command("convert", source, "--out", "out", "--checkpoint", "dense")[2]
    assert "is not the release" in command("convert", source, "--dry-run")[2]
    assert "--out is missing" in command("convert", source)[2]
