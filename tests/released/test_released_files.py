"""What users stored with a released commit opens whole: every stored value is still there after reading.

Further keys and a newer version are allowed. Only `reread` uses names that the docs do not show, so a change of the
code may need a change of that function, and never of a test or a stored file.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata
from strata.eval.report import read_report
from strata.selection.headquotient.audit import read_audit
from strata.selection.sensitivities import prices_to_dict, read_prices

from helpers.released import (
    CACHES,
    CHECKPOINTS,
    SAVED_COLUMNS,
    among_the_files,  # noqa: F401
    as_json,
    assert_holds,
    continued_logits,
    logits_of,
    read_json,
    run_remote_code,
    stored_logits,
    unpacked,  # noqa: F401
)

# Each stored result of `confirm`, with its checkpoint and what it was measured on.
FIRST_TEXT = {"data": "confirm.jsonl", "kl_documents": 1}
TEXT = {"data": "86020ed/texts.jsonl", "kl_documents": 1, "skip_selection_documents": True}
CONFIRMATIONS = {
    "results/confirm.json": ("rotary", FIRST_TEXT),
    "results/confirm-quantized.json": ("quantized", FIRST_TEXT),
    "results/confirm-graph.json": ("graph", FIRST_TEXT | {"semantic_examples": 24}),
    "results/confirm-import.json": ("imported", {"release": "published"}),
    "86020ed/results/confirm-calibrated/report.json": ("86020ed/calibrated", TEXT),
    "86020ed/results/confirm-hosted/report.json": ("86020ed/hosted", TEXT),
    "86020ed/results/confirm-shrunk/report.json": ("86020ed/shrunk", TEXT),
    "86020ed/results/confirm-failed/report.json": ("86020ed/failed", TEXT),
}
PERPLEXITY = ("tokens", "reference", "candidate", "ratio", "interval", "second_half_ratio", "kl", "by_document")
AUDITS = [
    "results/audit.json",
    "rotary/replications/seed-1/audit.json",
    *(f"{name}/audit.json" for name in ("rotary", "quantized", "86020ed/hosted", "86020ed/failed")),
]
# A model's folder gets published, so it may leave out whatever can quote a user's files, tasks or text.
PRIVATE = {"notes", "provenance.*.name", "adapter.data", "verdict.reasons", "verdict.advice"}
PRIVATE |= {"tasks.changes", "tasks.by_task.task"}


def reread(path):
    """All that today's code holds of a stored report, audit or prices, in that file's own terms."""
    readers = {
        "strata-report": lambda: read_report(Path(path)).to_dict(),
        "strata-audit": lambda: read_audit(path).to_dict(),
        "strata-prices": lambda: prices_to_dict(*read_prices(Path(path))),
    }
    return json.loads(json.dumps(readers[read_json(path)["format"]]()))


def assert_logits(folder, checkpoint):
    """The model in `folder` has all of its tensors and no others, and gives the logits that `checkpoint` gave."""
    model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, output_loading_info=True)
    graph = strata.PredicateGraph.load("graph.json") if checkpoint == "graph" else None
    ids, expected = stored_logits(checkpoint)
    assert not any(loading.values())
    torch.testing.assert_close(logits_of(model, ids, graph).float(), expected)


def assert_same_tensors(folder, checkpoint):
    for path in Path(checkpoint).glob("*.safetensors"):
        written, stored = load_file(folder / path.name), load_file(path)
        torch.testing.assert_close({name: written[name] for name in stored}, stored, rtol=0, atol=0)


def test_every_stored_checkpoint_cache_and_result_is_listed():
    def found(*patterns):
        return {path.as_posix() for pattern in patterns for path in Path().rglob(pattern)}

    assert found("config.json") == {f"{name}/config.json" for name in CHECKPOINTS}
    assert found("caches/*") == {f"86020ed/caches/{name}.safetensors" for name in CACHES}
    assert found("confirm*.json", "confirm-*/report.json") == CONFIRMATIONS.keys()
    assert found("audit.json") == set(AUDITS)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_its_tokens_and_logits(name):
    prompt = read_json(Path(name).parent / "results" / "prompt.json")
    ids = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt").input_ids[:, :60]
    assert torch.equal(ids, stored_logits(name)[0])
    assert_logits(name, name)


def test_a_checkpoints_own_code_gives_its_logits(tmp_path):
    checked, _ = run_remote_code(Path(), tmp_path, CHECKPOINTS, "float64", after="print(*models)")
    assert checked.split() == CHECKPOINTS


def test_a_model_on_its_own_code_can_be_given_to_todays_functions(tmp_path):
    names = ["graph", "86020ed/calibrated", "86020ed/hosted-calibrated"]
    converting = (
        "import strata\nfor number, model in enumerate(models.values()): strata.convert_model(model, OUT % number)"
    )
    run_remote_code(Path(), tmp_path, names, "float64", after=converting.replace("OUT", repr(str(tmp_path / "out%d"))))
    for number, name in enumerate(names):
        assert_logits(tmp_path / f"out{number}", name)


def test_a_checkpoints_own_code_gives_its_logits_beside_todays_kernels(tmp_path):
    """In float32 that code looks for the installed package's kernels. It may run plain torch, but says nothing."""
    names = ["rotary", "quantized", "86020ed/windows", "86020ed/calibrated", "86020ed/hosted"]
    before = "models['86020ed/windows'].set_attn_implementation('strata_triton')"
    checked, messages = run_remote_code(Path(), tmp_path, names, "float32", before, after="print(*models)")
    assert checked.split() == names
    assert "kernels" not in messages


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_manifest_is_read_and_finds_a_changed_file(name, tmp_path):
    assert strata.verify(name).passed
    copy = shutil.copytree(name, tmp_path / "copy")
    with (copy / "modeling_strata.py").open("a") as file:
        file.write("\n")
    failures = as_json(strata.verify(copy))["failures"]
    assert [(failure["file"], failure["check"]) for failure in failures] == [("modeling_strata.py", "hashes")]


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_passes_whole_into_a_new_folder(name, tmp_path):
    out = tmp_path / "again"
    strata.convert_model(name, out)
    assert_holds(read_json(out / "plan.json"), read_json(f"{name}/plan.json"))
    free = {"transformers_version", "backbone_config.transformers_version", "backbone_config._name_or_path"}
    assert_holds(read_json(out / "config.json"), read_json(f"{name}/config.json"), free)
    assert_same_tensors(out, name)
    assert_logits(out, name)


@pytest.mark.parametrize(
    "name",
    ["quantized", *(f"86020ed/{name}" for name in ("windows", "centered", "calibrated", "fp8", "hosted-calibrated"))],
)
def test_a_plan_alone_makes_its_checkpoint_again_from_stock_weights(name, tmp_path):
    strata.export(name, tmp_path / "stock")
    strata.convert_model(tmp_path / "stock", tmp_path / "again", plan=f"{name}/plan.json")
    assert_holds(read_json(tmp_path / "again" / "plan.json"), read_json(f"{name}/plan.json"))
    assert_logits(tmp_path / "again", name)


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("rotary", "results/select.json"),
        ("rotary", "rotary/replications/seed-1/plan.json"),
        ("86020ed/failed", "86020ed/selected/plan.json"),
    ],
)
def test_a_selected_plan_passes_whole_into_a_folder(name, plan, tmp_path):
    strata.convert_model(name, tmp_path / "out", plan=plan)
    assert_holds(read_json(tmp_path / "out" / "plan.json"), read_json(plan))


def test_a_key_map_gives_the_import_that_it_gave(tmp_path):
    out = tmp_path / "again"
    report = strata.convert_model("published", out, key_map="86020ed/key-map.json", compare=False)
    assert_holds(as_json(report)["imported"]["key_map"], read_json("86020ed/key-map.json"))
    assert_logits(out, "86020ed/mapped")


def test_a_graph_is_read_whole():
    assert_holds(as_json(strata.PredicateGraph.load("graph.json")), read_json("graph.json"))


def saved_cache(name):
    """Its model, its file, the ids and mask that begin with its prompt, and the logits of continuing from it."""
    checkpoint, dtype = CACHES[name]
    stored = load_file("86020ed/results/continued.safetensors")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    ids, mask, logits = (stored[f"{name}.{part}"] for part in ("ids", "mask", "logits"))
    return model, f"86020ed/caches/{name}.safetensors", ids, mask, logits


@pytest.mark.parametrize("layout", [{}, {"max_cache_len": 64, "static": True}], ids=["growing", "static"])
@pytest.mark.parametrize("name", CACHES)
def test_a_saved_cache_continues_with_the_logits_that_it_gave(name, layout):
    model, path, ids, mask, expected = saved_cache(name)
    logits = continued_logits(model, model.load_cache(path, **layout), ids, mask)
    if model.dtype == torch.bfloat16:  # another order of rounding moves them by 0.02, and another row's keys by 0.5
        assert (logits - expected).abs().mean() < 0.05 * expected.std()
    else:
        torch.testing.assert_close(logits, expected)


def test_a_saved_cache_still_knows_its_prompt():
    model, path, ids, mask, expected = saved_cache("calibrated")
    ids, mask = ids[:, : SAVED_COLUMNS + 1], mask[:, : SAVED_COLUMNS + 1]
    step = {"attention_mask": mask, "max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    (logits,) = model.generate(ids, cache=model.load_cache(path), **step).logits
    torch.testing.assert_close(logits[:, :32], expected[:, 0])
    ids[0, 5] += 1
    (edited,), (anew,) = (model.generate(ids, cache=cache, **step).logits for cache in (model.load_cache(path), None))
    torch.testing.assert_close(edited, anew)
    assert not torch.allclose(edited[0], logits[0], atol=1e-3)


@pytest.mark.parametrize(
    "path",
    [
        *(f"{name}/report.json" for name in CHECKPOINTS),
        *CONFIRMATIONS,
        "results/sparse-v.json",
        *AUDITS,
    ],
)
def test_a_report_or_an_audit_is_read_whole(path):
    assert_holds(reread(path), read_json(path))


def test_prices_are_read_whole_with_the_later_checks_after_their_own():
    found, stored = reread(path := "86020ed/shrunk/prices.json"), read_json(path)
    assert_holds(found | {key: found[key][: len(stored[key])] for key in ("allowed", "dropped", "rounded")}, stored)


@pytest.mark.parametrize(
    ("name", "results"),
    [
        *((name, name) for name in ("rotary", "quantized", "graph", "86020ed/shrunk", "86020ed/failed")),
        ("imported", "results/confirm-import.json"),
        *((f"86020ed/{name}", f"86020ed/results/confirm-{name}") for name in ("calibrated", "hosted", "failed")),
    ],
)
def test_a_stored_verdict_and_its_figures_pass_into_a_new_folder(name, results, tmp_path):
    """The new folder has its own source, and its own check of the conversion."""
    strata.convert_model(name, tmp_path / "again", report=results)
    stored = read_json(Path(results, "report.json") if Path(results).is_dir() else results)
    assert_holds(read_json(tmp_path / "again" / "report.json"), stored, PRIVATE | {"provenance.source", "conversion"})


@pytest.mark.parametrize(
    ("name", "text"), [("rotary", "calibrate.jsonl"), ("86020ed/shrunk", "86020ed/calibrate.jsonl")]
)
def test_the_documents_that_chose_a_stored_plan_still_cannot_confirm_it(name, text):
    with pytest.raises(strata.StrataError, match="--skip-selection-documents"):
        strata.evaluate_perplexity(name, data=text, documents=8, store=False)


@pytest.mark.parametrize("path", AUDITS)
def test_an_audit_gives_a_plan_of_the_size_asked_for(path):
    audit, plan = read_json(path), as_json(strata.select(path, fraction=0.5))
    modes = [mode for row in plan["head_modes"] for mode in row]
    assert modes.count("LOCAL") == len(audit["fisher"]) // 2
    assert_holds(plan, {key: audit["shape"][key] for key in ("local_window", "sink_tokens")})
    assert_holds(plan["selection"], {key: audit[key] for key in ("weights_sha256", "document_hashes")})


def test_a_folders_audit_still_spares_the_head_that_recalls():
    """Head 1.2 of that model copies. It is the second cheapest in KL, so only its stored part in recall keeps it."""
    assert as_json(strata.select("86020ed/failed", fraction=0.25))["head_modes"][1][2] == "GLOBAL"


def test_prices_give_a_plan_of_another_size_that_spares_the_head_that_recalls(tmp_path):
    prices, path = read_json("86020ed/shrunk/prices.json"), tmp_path / "plan.json"
    strata.select("86020ed/shrunk", path, times=2.5)
    plan = read_json(path)
    assert (plan["head_modes"][1][2], plan["calibration"]) == ("GLOBAL", prices["calibration"])
    assert_holds(plan["selection"], {key: prices["selection"][key] for key in ("weights_sha256", "document_hashes")})
    report = strata.convert_model("86020ed/failed", tmp_path / "out", plan=path)
    assert 2.5 <= as_json(report)["kv"]["times_smaller"] < 3


@pytest.mark.parametrize("path", CONFIRMATIONS)
def test_confirm_measures_the_perplexity_that_it_measured(path):
    name, text = CONFIRMATIONS[path]
    others = {"questions": 0, "contexts": 8, "replies": False, "generation": False, "fp8": False}
    report = strata.confirm(name, **text, **others, documents=8, store=False, device="cpu")
    stored = read_json(path)["perplexity"]
    assert_holds(as_json(report)["perplexity"], {key: stored[key] for key in PERPLEXITY}, rounding=True)


def test_verify_gives_the_findings_that_it_gave():
    found, stored = as_json(strata.verify("quantized")), read_json("results/verify.json")
    assert_holds(found, {key: stored[key] for key in ("passed", "layout", "heads", "failures")})
    passed = {check["name"] for check in found["checks"] if check["passed"]}
    assert passed >= {check["name"] for check in stored["checks"]}
