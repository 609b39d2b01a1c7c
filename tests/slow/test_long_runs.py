"""Runs that are killed, repeated, or shared between processes."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import strata
from strata import StrataError
from strata.eval.checks.perplexity import confirm_perplexity
from strata.eval.pair import Pair
from strata.runtime.runner import Runner
from strata.runtime.store import ResultCache
from strata.selection.headquotient.ablate import Ablator
from strata.selection.headquotient.audit import read_audit

from helpers.answering import records, save_answering, write_plan, write_records
from helpers.processes import store_per_process, stored, torchrun
from helpers.tiny import ALL_LOCAL, tiny_model, windows

KILL_AT_THE_TENTH_PASS = """
import itertools, os, signal
from strata.cli.main import main
from strata.runtime.scoring import StrataScorer

states, count = StrataScorer.states, itertools.count(1)
def killing(*args):
    is_probe = hasattr(args[1], "tolist") and args[1].tolist() == list(range(len(args[1])))  # of the forecast
    return os.kill(os.getpid(), signal.SIGKILL) if not is_probe and next(count) == 10 else states(*args)
StrataScorer.states = killing
main()
"""


def confirm(model, store=None, documents=None, **options):
    return confirm_perplexity(Pair.of(model), documents or windows(10), Runner(ResultCache(store)), **options)


def test_after_a_kill_the_same_command_resumes_and_gives_the_same_report(command, localized, fresh, passes):
    arguments = ["confirm", localized, "--data", fresh, "--out", "out", "--margin", "2", "--device", "cpu", "--json"]
    killed = subprocess.run([sys.executable, "-c", KILL_AT_THE_TENTH_PASS, *arguments])
    assert (killed.returncode, os.listdir()) == (-signal.SIGKILL, [])
    _, resumed, err = command(*arguments)
    after_the_kill = len(passes)
    _, whole, _ = command(*arguments, "--no-store", "--overwrite")
    assert json.loads(resumed) == json.loads(whole)
    assert len(passes) == 2 * after_the_kill + 9  # none of the nine finished passes ran again
    assert "Reused" in err


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_one_dense_pass_serves_every_plan_and_window(store, passes, dtype):
    confirm(tiny_model(dtype), store)
    assert sorted(passes) == ["dense"] * 10 + ["plan"] * 10
    for change in ({"head_modes": ALL_LOCAL}, {"local_window": 7}, {"sink_tokens": 1}):
        expected = confirm(tiny_model(dtype, **change))
        passes.clear()
        assert confirm(tiny_model(dtype, **change), store) == expected
        assert passes == ["plan"] * 10


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"dtype": torch.float32}, {"norm_eps": 0.1}, {"hidden_act": "relu"}], ids=str
)
def test_other_weights_dtypes_and_backbones_never_get_stale_scores(store, change):
    before = confirm(tiny_model(), store)
    assert before != confirm(tiny_model(**change), store) == confirm(tiny_model(**change))


def test_the_dtype_counts_even_when_the_stored_weights_are_the_same():
    keys = {Pair.of(tiny_model(dtype), weights="as stored").reference.key for dtype in (torch.float32, torch.bfloat16)}
    assert len(keys) == 2


def test_only_new_tokens_are_scored(store, passes):
    confirm(tiny_model(), store, windows(12)[:10])
    passes.clear()
    confirm(tiny_model(), store, windows(12))
    assert len(passes) == 2 * 2


def test_a_score_that_is_cut_or_changed_at_any_byte_is_computed_again(store):
    values, scores = np.arange(5.0), ResultCache(store)
    scores.put(["key"], values)
    (path,) = store.rglob("*.npz")
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        for damaged in (whole[:at], *(whole[:at] + bytes([byte ^ bit]) + whole[at + 1 :] for bit in (1, 8, 128))):
            path.write_bytes(damaged)
            assert scores.remember(["key"], lambda: values).tolist() == values.tolist()


@pytest.mark.parametrize("kl_documents", [0, 8])
def test_a_loss_that_is_not_finite_is_an_error_every_time(store, kl_documents):
    model, documents = tiny_model(vocab_size=98), windows(10)
    model.model.embed_tokens.weight.data[97] = torch.inf
    documents[3].tokens[20] = 97
    for _ in range(2):
        with pytest.raises(StrataError, match=r"document 4: .* not finite"):
            confirm(model, store, documents, kl_documents=kl_documents)


def test_a_folder_and_its_source_under_the_same_plan_share_their_scores(source, localized, fresh, passes):
    first = strata.evaluate_perplexity(localized, data=fresh)
    passes.clear()
    second = strata.evaluate_perplexity(source, plan=localized / "plan.json", data=fresh)
    assert (second.perplexity, passes) == (first.perplexity, [])


def test_two_processes_share_the_contexts_of_questions(tmp_path):
    model, tasks = save_answering(tmp_path / "model"), write_records(tmp_path / "q.jsonl", records(contexts=9))
    plan = write_plan(tmp_path / "plan.json", [["LOCAL"] * 4] * 2)
    options = ["--tasks", tasks, "--plan", plan, "--reply-tokens", "0", "--device", "cpu", "--json"]
    two = json.loads(torchrun(store_per_process(tmp_path), "eval", "tasks", model, *options).stdout)
    one = strata.evaluate_tasks(model, tasks=tasks, plan=plan, reply_tokens=0, device="cpu")
    assert two["tasks"] == json.loads(json.dumps(one.to_dict()["tasks"]))
    assert [len(stored(tmp_path / name)) for name in ("store0", "store1")] == [20, 16]


def test_two_processes_share_eleven_documents_and_report_what_one_does(localized, fresh, tmp_path, store):
    options = ["--data", fresh, "--dtype", "float64", "--device", "cpu", "--margin", "1", "--kl-documents", "0"]
    result = torchrun(store_per_process(tmp_path), "confirm", localized, *options, "--out", tmp_path / "out", "--json")
    two = json.loads(result.stdout)
    assert two == json.loads((tmp_path / "out" / "report.json").read_text())
    assert (two["verdict"]["passed"], result.returncode, two["provenance"]["hardware"]["processes"]) == (False, 1, 2)

    report = strata.confirm(localized, data=fresh, dtype="float64", device="cpu", margin=1, kl_documents=0)
    one = json.loads(json.dumps(report.to_dict()))
    assert two["retrieval"] == one["retrieval"]
    for key in ("documents", "ratio", "interval", "by_document"):
        assert two["perplexity"][key] == pytest.approx(one["perplexity"][key], rel=1e-12)
    first, second, whole = map(stored, (tmp_path / "store0", tmp_path / "store1", store))
    assert (first | second, first & second) == (whole, set())
    assert min(len(first), len(second)) > 0.4 * len(whole)


AUDIT = ["--exact", "--pool", "6", "--documents", "3", "--recall-probes", "3", "--dtype", "float64", "--device", "cpu"]


def test_a_killed_exact_audit_resumes_and_gives_the_same_file(command, source, data, monkeypatch):
    script = KILL_AT_THE_TENTH_PASS.replace("runtime.scoring", "selection.headquotient.ablate").replace(
        "StrataScorer", "Ablator"
    )
    arguments = ["audit", source, "--data", data, "--out", "audit.json", *AUDIT]
    killed = subprocess.run(
        [sys.executable, "-c", script.replace("states", "kl").replace("10", "25"), *arguments], capture_output=True
    )
    assert (killed.returncode, os.listdir()) == (-signal.SIGKILL, [])
    assert b"6 single heads, 15 pairs and 20 triples on 2 documents of 128 tokens" in killed.stderr
    ablated, kl = [], Ablator.kl
    monkeypatch.setattr(Ablator, "kl", lambda *args: ablated.append(args[1]) or kl(*args))
    resumed = command(*arguments, "--json")[1]
    assert len(ablated) == 82 - (2 * 6 + 8)  # all single heads and one job of pairs were done
    assert resumed == command(*arguments, "--json", "--no-store", "--overwrite")[1]


def test_two_processes_share_an_exact_audit_and_write_what_one_does(command, source, data, tmp_path, store):
    result = torchrun(
        store_per_process(tmp_path), "audit", source, "--data", data, "--out", "two.json", *AUDIT, "--json"
    )
    two = json.loads(result.stdout)
    assert two == json.loads(json.dumps(read_audit(tmp_path / "two.json").to_dict()))
    assert two["provenance"]["hardware"]["processes"] == 2
    one = json.loads(command("audit", source, "--data", data, "--out", "one.json", *AUDIT, "--json")[1])
    assert np.concatenate(two["fisher"]) == pytest.approx(np.concatenate(one["fisher"]), rel=1e-6)
    assert (two["recall"], two["exact"]["triples"]) == (one["recall"], one["exact"]["triples"])
    for key in ("singles", "pairs", "triple_kl"):
        assert two["exact"][key] == pytest.approx(one["exact"][key], rel=1e-9)
    first, second, whole = map(stored, (tmp_path / "store0", tmp_path / "store1", store))
    assert (first | second, first & second) == (whole, set())
    assert min(len(first), len(second)) > 0.4 * len(whole)


def test_processes_with_different_documents_are_refused(localized, fresh, tmp_path):
    script = tmp_path / "other_data.py"
    script.write_text(
        "import os, sys\nsys.argv += ['--documents', str(8 + int(os.environ['RANK']))]\n"
        "import strata.__main__\nstrata.__main__.main()\n"
    )
    result = torchrun(script, "eval", "ppl", localized, "--data", fresh, "--device", "cpu", "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Process 1 has other documents than process 0" in result.stderr
