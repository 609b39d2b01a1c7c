"""The job around `strata graph train`, with a few steps of training. tests/slow/ has an adapter that really learns."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import strata
from strata.graph import training
from strata.graph.programs import choose_programs

from helpers.commands import plant_few_contexts
from helpers.graphs import SMALL, save_case_source, save_training_inputs, treebank
from helpers.tiny import tiny_config

FLAGS = [part for name, value in SMALL.items() for part in (f"--{name.replace('_', '-')}", value)]
QUIET = SMALL | {"questions": 0, "replies": False, "generation": False, "fp8": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_training_inputs(tmp_path_factory.mktemp("graph"))


@pytest.fixture(scope="module", autouse=True)
def _hasty():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "GATE_STEPS", 5)
        patch.setattr(training, "JOINT_STEPS", 5)
        plant_few_contexts(patch)
        yield


@pytest.fixture(scope="module")
def adapted(folder):
    """A folder with an adapter."""
    strata.train_graph(folder / "stock", folder / "adapted", data=folder / "train.jsonl", store=False, **QUIET)
    return folder / "adapted"


def test_reserved_heads_stay_within_the_budget_and_keep_their_confirmation(folder, command, passes):
    text = ["--data", folder / "confirm.jsonl", "--documents", 8, "--margin", 2, "--json"]
    text += ["--questions", 0, "--no-replies", "--no-generation", "--no-fp8"]
    before = json.loads(
        command("localize", folder / "stock", "--out", "q", "--fraction", 0.5, "--graph-heads", 3, *text)[1]
    )
    assert (before["kv"]["graph_heads"], before["kv"]["local_heads"]) == (3, 1)
    passes.clear()
    training_flags = ["--data", folder / "train.jsonl", *FLAGS, "--semantic-examples", 130, "--attribution", "--json"]
    after = json.loads(command("graph", "train", "q", "--out", "g", *training_flags)[1])
    assert (passes, after["perplexity"], after["kv"]["ratio"]) == ([], before["perplexity"], before["kv"]["ratio"])
    assert after["notes"][0].startswith("No head had to become local, so the other checks are the source folder's")
    modes, programs = (json.loads(Path("g/config.json").read_text())[key] for key in ("head_modes", "graph_programs"))
    assert [program is not None for program in programs] == [mode == "LOCAL_GRAPH" for mode in modes[-1] for _ in "qq"]
    result = after["attribution"]
    assert (result["dense"]["cases"], result["windows"] >= 8) == (130, True)
    assert result["accuracy"]["candidate"] == pytest.approx(
        (after["semantic"]["typed"] - after["semantic"]["graph_off"]) / 130
    )
    assert result["loss"]["interval"][0] < result["loss"]["difference"] < result["loss"]["interval"][1]


def test_training_again_replaces_the_adapter_and_a_seed_repeats_it(adapted, folder, tmp_path):
    options = QUIET | {"data": folder / "train.jsonl", "graph_heads": 1, "programs": "<b>buyer, price/ARG0"}
    reports = [strata.train_graph(adapted, tmp_path / str(i), seed=seed, **options) for i, seed in enumerate((0, 0, 1))]
    first, again, other = (report.provenance["weights_sha256"] for report in reports)
    assert first == again != other
    assert (reports[0].adapter.programs, reports[0].kv.local_heads) == ([["<b>buyer"], ["price", "ARG0"]], 3)
    assert "<b>" not in re.sub(r"```.*?```", "", (tmp_path / "0" / "README.md").read_text(), flags=re.DOTALL)


def test_a_half_precision_model_is_confirmed_as_it_is_stored(adapted, folder, tmp_path):
    strata.convert_model(adapted, tmp_path / "half", dtype="bfloat16")
    text = {"data": folder / "train.jsonl", "confirmation_data": folder / "confirm.jsonl"}
    report = strata.train_graph(tmp_path / "half", tmp_path / "out", **text, **QUIET)
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {torch.bfloat16}
    assert (report.perplexity, "need `strata confirm`" in report.notes[0]) == (None, True)
    later = strata.evaluate_semantic(tmp_path / "out", data=folder / "confirm.jsonl", documents=8, semantic_examples=30)
    assert (later.semantic, later.provenance["weights_sha256"]) == (
        report.semantic,
        report.provenance["weights_sha256"],
    )


def test_a_failure_with_untied_embeddings_names_them_and_is_still_written(folder, tmp_path):
    stock = save_case_source(tmp_path / "stock", tied=False)
    report = strata.train_graph(stock, tmp_path / "out", data=folder / "train.jsonl", **QUIET)
    assert (report.verdict.passed, "embeddings are not tied" in report.notes[-1]) == (False, True)
    assert "FAILED" in (tmp_path / "out" / "README.md").read_text()


def test_one_treebank_is_shared_out_and_the_built_in_text_confirms_the_new_plan(folder, tmp_path):
    (tmp_path / "all.conllu").write_text(treebank(80))
    report = strata.train_graph(folder / "stock", tmp_path / "out", data=tmp_path / "all.conllu", **QUIET)
    read = report.provenance["data"]
    assert len(report.adapter.document_hashes) + read["semantic"]["sentences"] == 80
    assert (read["confirmation"]["name"][:6], report.kv.graph_heads, len(report.adapter.programs)) == ("Python", 2, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--graph-heads", 5], "--graph-heads 5 is more than the 4 KV heads of the final layer"),
        (["--graph-heads", 0], "--graph-heads must be a whole number from 1 to"),
        (
            ["--graph-heads", 1, "--programs", "A,B,C"],
            "--programs lists 3, but 1 of the final layer's 4 KV heads have room",
        ),
        (["--programs", "A/B/C"], "paths of one or two roles"),
        (["--programs", "A,,B"], "paths of one or two roles"),
        (["--programs", "A, A"], "--programs has A twice"),
        (["--context", 40], "A context of 40 has no room"),
        (["--attribution"], "--attribution resamples windows and needs 8"),
        (["--confirmation-data", "absent.conllu"], "absent.conllu cannot be read"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(folder, command, tmp_path, flags, message):
    status, _, err = command(
        "graph", "train", folder / "stock", "--out", "out", "--data", folder / "train.jsonl", *FLAGS, *flags
    )
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, []), err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["eval", "semantic"], "has no graph adapter, so it cannot answer cases. `strata graph train` makes one"),
        (["localize", "--out", "out", "--graph-heads", 3], "--graph-heads 3 is more than the 2 local heads of"),
        (["localize", "--out", "out", "--graph-heads", 5, "--fraction", 1], "more than the 4 KV heads of the final"),
    ],
)
def test_other_commands_refuse_what_a_graph_cannot_do(folder, command, args, message):
    status, _, err = command(*args, folder / "stock")
    assert (status, message in err) == (2, True), err


def test_default_programs_fill_the_heads_of_the_releases_shape():
    modes = [["GLOBAL"] * 16] * 3 + [["LOCAL_GRAPH"] * 15 + ["GLOBAL"]]
    config = tiny_config(num_attention_heads=16, num_key_value_heads=16, head_modes=modes)
    heads, programs = choose_programs(config, None, None, None)
    assert (heads, len(set(programs)), Counter(map(len, programs))) == (15, 15, {1: 6, 2: 9})
    config.graph_programs = [["buyer"], *[None] * 15]
    assert choose_programs(config, None, None, None) == (15, [("buyer",)])
