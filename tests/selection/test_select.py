"""`strata audit` and `strata select`, and the files between them."""

import base64
import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import strata
from strata import StrataError
from strata.convert.plan import local_head_count
from strata.selection.headquotient.audit import lower_triangle, read_audit

from helpers.recalling import COPYING, documents
from helpers.sources import save_source, stock_model


def load(path):
    return json.loads(Path(path).read_text())


def local_heads(plan):
    return np.flatnonzero(np.ravel(plan.head_modes) != "GLOBAL").tolist()


@pytest.fixture(scope="module")
def audited(source, data, tmp_path_factory):
    """An exact audit of the tiny Llama."""
    path = tmp_path_factory.mktemp("audited") / "audit.json"
    strata.audit(source, path, data=data, documents=3, recall_probes=1, exact=True, pool=5, triples=4, store=False)
    return path


def test_an_audit_a_plan_and_a_confirmation_follow_each_other(command, source, data, fresh):
    status, out, _ = command("audit", source, "--out", "a/audit.json", "--data", data, "--exact", "--window", 20)
    assert (status, "15 pairs and 20 triples" in out, "none to lose" in out) == (0, True, True)
    status, out, _ = command("select", "a/audit.json", "--out", "plan.json", "--fraction", 0.5)
    assert (status, "6 undecided heads, optimality gap 0.00%" in out, "3 of 6 local, window 20" in out) == (
        0,
        True,
        True,
    )
    status, out, _ = command("eval", "ppl", source, "--plan", "plan.json", "--data", fresh, "--margin", 2, "--json")
    assert (status, json.loads(out)["kv"]["local_window"]) == (0, 20)
    assert "was used to select this plan" in command("confirm", source, "--plan", "plan.json", "--data", data)[2]


def test_an_audit_says_where_it_came_from_and_opens_whole(audited, source):
    stored = load(audited)
    assert (stored["format"], stored["version"], len(stored["document_hashes"])) == ("strata-audit", 3, 2 * 3)
    facts = stored["provenance"]
    assert (facts["source"]["name"], facts["data"]["name"], facts["dtype"]) == ("tiny-llama", "texts.jsonl", "float32")
    assert str(source.parents[1]) not in json.dumps(stored)
    assert json.loads(json.dumps(read_audit(audited).to_stored())) == stored


def test_the_files_matrix_is_the_one_that_json_prints_as_rows(audited, tmp_path):
    audit = read_audit(audited)
    rows = audit.to_dict()["fisher"]
    assert rows == [row[: head + 1] for head, row in enumerate(audit.costs(exact=False).tolist())]
    triangle = safetensors.numpy.load(base64.b64decode(load(audited)["fisher"]))["lower_triangle"]
    assert (triangle.dtype, triangle.tolist()) == (np.float32, np.concatenate(rows).tolist())
    (tmp_path / "rows.json").write_text(json.dumps(audit.to_dict()))
    assert read_audit(tmp_path / "rows.json").to_dict() == audit.to_dict()


def test_selection_uses_the_ablations_unless_told_not_to(audited):
    exact, estimated = (strata.select(audited, fraction=1 / 3, exact=choice) for choice in (True, False))
    ablated = read_audit(audited).exact
    assert exact.selection.estimated_kl == pytest.approx(min(ablated.pairs))
    assert estimated.selection.estimated_kl != exact.selection.estimated_kl
    assert (exact.selection.method[:5], estimated.selection.method[:8]) == ("exact", "gradient")


def test_a_folders_audit_gives_its_plan_again(command, localized):
    status, out, _ = command("select", localized, "--out", "plan.json", "--fraction", 0.5, "--json")
    assert (status, json.loads(out)) == (0, load("plan.json"))
    assert Path("plan.json").read_bytes() == (localized / "plan.json").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_audit_gives_the_same_plan_however_it_was_saved(audited, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(json.dumps(load(audited), indent=1, sort_keys=True), encoding, newline="\r\n")
    assert strata.select(tmp_path / "saved.json") == strata.select(audited)


def test_a_large_audit_is_read_without_a_python_float_for_each_pair(audited, tmp_path):
    content, rng = load(audited) | {"exact": None}, np.random.default_rng(0)
    fisher = rng.random((1000, 1000), np.float32)
    content["shape"]["layers"], content["fisher"] = 500, base64.b64encode(lower_triangle(fisher)).decode()
    (tmp_path / "large.json").write_text(json.dumps(content))
    read_audit(audited)  # for its imports
    tracemalloc.start()
    audit = read_audit(tmp_path / "large.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24 * 500_000  # the size of those floats alone
    assert audit.costs()[:, -1].tolist() == audit.costs()[-1].tolist() == fisher[-1].tolist()


def test_the_head_that_recalls_stays_global_unless_recall_is_ignored(recalling):
    guarded, careless = (strata.select(recalling, fraction=0.5, min_recall=least) for least in (None, 0))
    assert (COPYING in local_heads(guarded), COPYING in local_heads(careless)) == (False, True)
    assert guarded.selection.estimated_recall >= 0.97 > 0.3 > careless.selection.estimated_recall
    assert guarded.selection.estimated_kl > careless.selection.estimated_kl


def test_a_default_recall_that_no_plan_keeps_is_eased_aloud(command, recalling):
    status, out, _ = command("select", recalling, "--out", "plan.json", "--fraction", 1)
    assert (status, "(limit 0), too little for a verdict" in " ".join(out.split())) == (0, True)
    nearly_all = strata.select(recalling, fraction=7 / 8)
    assert (COPYING in local_heads(nearly_all), 0.8 < nearly_all.selection.min_recall < 0.97) == (False, True)


@pytest.mark.parametrize("forced", [{"force_local": "1.3, 0.2", "force_global": [(0, 0)]}, {"force_global": ["0.*"]}])
def test_forced_and_graph_heads_are_obeyed(recalling, forced):
    modes = np.ravel(strata.select(recalling, fraction=3 / 8, graph_heads=2, min_recall=0, **forced).head_modes)
    assert (list(modes).count("LOCAL_GRAPH"), list(modes).count("LOCAL"), modes[0]) == (2, 1, "GLOBAL")
    assert "GLOBAL" not in modes[[2, 7]] if "force_local" in forced else set(modes[:4]) == {"GLOBAL"}


@pytest.mark.parametrize("share", [0.01, 0.3, 3 / 8 * 220 / 256, 220 / 256])
def test_a_budget_in_bytes_takes_the_fewest_heads_that_free_them(recalling, tmp_path, share):
    count = len(local_heads(strata.select(recalling, tmp_path / "plan.json", kv_saved=share)))
    saved = 1 - strata.convert_model(recalling / "model", tmp_path / "out", plan=tmp_path / "plan.json").kv.ratio
    assert saved * (count - 1) / count < share - 1e-9 < saved


def test_the_count_is_the_nearest_with_halves_rounded_up():
    assert [local_head_count(*case) for case in [(0.25, 144), (0.25, 90), (0.1, 24), (1, 7)]] == [36, 23, 2, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fraction 0.5 --kv-saved 0.5", "each set the budget"),
        ("--kv-saved 0.9", "impossible: with every head local, a window of 32 and 4 sinks free 85.9%"),
        ("--kv-saved 50", "above 0 and below 1"),
        ("--force-global 1.2 --force-local 1.*", "both name head 1.2"),
        ("--force-local 0.*", "--force-local needs 4 local heads, but --fraction 0.25 gives 2"),
        ("--force-local 0.1 --graph-heads 2", "--force-local and --graph-heads need 3 local heads"),
        ("--force-global 0.* --fraction 0.75", "needs 6 local heads, but --force-global leaves 4"),
        ("--force-global 0.*,1.*", "names every head"),
        ("--force-global 1.0,1.1,1.2 --graph-heads 2", "1 KV heads of the final layer that --force-global leaves"),
        ("--force-global 2.0", "the model has the layers 0 to 1"),
        ("--force-global 0.4", "the KV heads 0 to 3"),
        ("--force-local 5", "as LAYER.HEAD"),
        ("--force-local 1.2 --min-recall 0.9", "impossible with 2 local heads under the other constraints"),
        ("--fraction 1 --min-recall 0.5", "the best plan keeps an estimated 0.000"),
        ("--min-recall 95", "at least 0 and at most 1"),
        ("--pool 1", "--pool must be"),
        ("--time-limit nan", "--time-limit must be"),
    ],
)
def test_an_impossible_or_conflicting_wish_gets_one_message_and_no_plan(command, recalling, options, message):
    status, out, err = command("select", recalling, "--out", "a/plan.json", *options.split())
    assert (status, out, err.count("\n"), os.listdir()) == (2, "", 1, [])
    assert message in err


def test_recall_cannot_be_asked_of_a_model_that_has_none(audited):
    with pytest.raises(StrataError, match="recalls too little"):
        strata.select(audited, min_recall=0.9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--pool 4", "only with --exact"),
        ("--exact --pool 7", "the model's 6 KV heads"),
        ("--exact --pool 4 --triples 5", "more than the 4 that a pool of 4 heads has"),
        ("--exact --pool-around 75", "at least 0 and at most 1"),
        ("--exact --exact-documents 9", "more than --documents 8"),
        ("--documents 0", "--documents must be"),
        ("--recall-probes 0", "--recall-probes must be"),
        ("--window 128", "no room"),
    ],
)
def test_a_bad_audit_option_gets_one_message_and_no_file(command, source, options, message):
    status, out, err = command("audit", source, "--out", "a/audit.json", *options.split())
    assert (status, out, err.count("\n"), os.listdir()) == (2, "", 1, [])
    assert message in err


def packed(triangle, name="lower_triangle"):
    return base64.b64encode(safetensors.numpy.save({name: triangle})).decode()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda audit: audit.pop("format"), "this is no audit"),
        (lambda audit: audit.update(format="strata-plan"), "its format is 'strata-plan'"),
        (lambda audit: audit.update(version=4), "Upgrade"),
        (lambda audit: audit.pop("recall"), "lacks a key ('recall')"),
        (lambda audit: audit["fisher"].pop(), "audit.fisher cannot be that of 3 layers of 2 KV heads"),
        (lambda audit: audit["fisher"][1].append(float("nan")), "audit.fisher cannot be nan"),
        (lambda audit: audit["fisher"][1].pop(), "audit.fisher is no lower triangle"),
        (lambda audit: audit.pop("fisher"), "audit.fisher cannot be None"),
        (lambda audit: audit.update(fisher="é"), "audit.fisher cannot be read"),
        (lambda audit: audit.update(fisher=packed(np.ones(21))[:-8]), "audit.fisher cannot be read"),
        (lambda audit: audit.update(fisher=packed(np.ones(21), "weight")), "audit.fisher cannot be read"),
        (lambda audit: audit.update(fisher=packed(np.ones(20))), "audit.fisher cannot be that of"),
        (lambda audit: audit.update(fisher=packed(np.ones(21, bool))), "audit.fisher cannot be that of"),
        (lambda audit: audit.update(fisher=packed(np.full(21, -1.0))), "audit.fisher cannot be that of"),
        (lambda audit: audit.update(fisher=packed(np.full(21, np.inf))), "audit.fisher cannot be that of"),
        (lambda audit: audit["recall"].update(parts=[1]), "audit.recall.parts"),
        (lambda audit: audit["exact"]["pool"].append(6), "audit.exact"),
        (lambda audit: audit["shape"].update(context=0), "audit.shape"),
    ],
)
def test_a_damaged_audit_gets_one_message(command, audited, damage, message):
    content = json.loads(json.dumps(read_audit(audited).to_dict()))
    damage(content)
    Path("audit.json").write_text(json.dumps(content))
    status, out, err = command("select", "audit.json", "--out", "plan.json")
    assert (status, out, err.count("\n"), os.listdir()) == (2, "", 1, ["audit.json"])
    assert err.startswith("Error: audit.json: ")
    assert message in err


def test_no_file_is_replaced_unasked_and_an_input_never(command, audited):
    shutil.copy(audited, "audit.json")
    Path("plan.json").write_text("mine")
    assert "pass --overwrite" in command("select", "audit.json", "--out", "plan.json")[2]
    assert "belongs to an input" in command("select", "audit.json", "--out", "audit.json", "--overwrite")[2]
    assert "not a plain file" in command("select", "audit.json", "--out", ".", "--overwrite")[2]
    assert (Path("plan.json").read_text(), Path("audit.json").read_bytes()) == ("mine", audited.read_bytes())
    assert command("select", "audit.json", "--out", "plan.json", "--overwrite")[0] == 0
    assert (load("plan.json")["format"], sorted(os.listdir())) == ("strata-plan", ["audit.json", "plan.json"])


@pytest.mark.parametrize("job", ["convert --plan plan.json", "confirm --plan plan.json", "localize --audit audit.json"])
def test_a_plan_or_audit_for_other_weights_is_refused(command, localized, fresh, job):
    tuned = stock_model()
    tuned.model.layers[1].mlp.up_proj.weight.data[0, 0] += 0.1
    save_source(Path("tuned"), tuned)
    name, flag, file = job.split()
    text = [] if name == "convert" else ["--data", fresh]
    status, _, err = command(name, "./tuned", "--out", "out", flag, localized / file, *text)
    assert (status, "was made for other weights" in err, os.listdir()) == (2, True, ["tuned"])


def test_a_plan_without_its_record_fits_any_weights(recalling, releases, imported, tmp_path):
    plan = strata.select(recalling).to_dict() | {"head_modes": load(imported / "plan.json")["head_modes"]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    with pytest.raises(StrataError, match="made for other weights"):
        strata.convert_model(releases["split"], tmp_path / "out", plan=tmp_path / "plan.json")
    del plan["selection"]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert strata.convert_model(releases["split"], tmp_path / "out", plan=tmp_path / "plan.json").kv.local_window == 32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_same_weights_in_another_dtype_are_not_other_weights(source, localized, tmp_path, dtype):
    report = strata.convert_model(source, tmp_path / "out", plan=localized / "plan.json", dtype=dtype)
    assert report.provenance["weights_sha256"] != load(localized / "plan.json")["selection"]["weights_sha256"]


def test_localize_takes_an_audit_and_passes_over_its_documents(recalling, tmp_path, monkeypatch):
    monkeypatch.delattr("strata.workflows.localize.take_audit")
    options = {"audit": recalling / "audit.json", "data": documents(11), "fraction": 0.5}
    report = strata.localize(recalling / "model", tmp_path / "out", **options)
    assert (report.perplexity.documents, report.provenance["data"]["passed_over"]["selection"]) == (8, 3)
    assert report.provenance["plan_sha256"] == strata.select(recalling, fraction=0.5).sha256
    assert report.retrieval.passed
    with pytest.raises(StrataError, match="made with --window 32, not 16"):
        strata.localize(recalling / "model", tmp_path / "other", window=16, **options)


def test_an_audit_of_another_shape_is_refused(recalling, audited, tmp_path):
    for model, audit in [(recalling / "model", audited), (save_source(tmp_path / "short"), recalling)]:
        with pytest.raises(StrataError, match="made for another model"):
            strata.localize(model, tmp_path / "out", audit=audit)
