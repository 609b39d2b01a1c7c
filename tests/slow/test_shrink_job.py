"""Around `shrink`'s search: a second try, two processes, the dtype, and a dry run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

import strata
from strata.eval.tasks.prompts import question_hashes
from strata.runtime.device import measuring_dtype
from strata.selection.search import Search
from strata.workflows import compress, second_try

from helpers.answering import filler_texts, records, save_answering, write_records
from helpers.commands import report_of
from helpers.processes import store_per_process, stored, torchrun

FEW = {"documents": 8, "calibration_documents": 2, "recall_probes": 2, "questions": 0, "calibration_questions": 0}
QUICK = {"replies": False, "generation": False, "fp8": False}


def flags(**options):
    words = [(f"--no-{name}",) if value is False else (f"--{name}", str(value)) for name, value in options.items()]
    return [word for flag, *value in words for word in (flag.replace("_", "-"), *value)]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    data = write_records(folder / "texts.jsonl", [{"text": text} for text in filler_texts(26)])
    return {"model": save_answering(folder / "model"), "data": data, "store": folder / "store"}


@pytest.fixture
def overshooting(monkeypatch):
    """A search that ends at the smallest plan, which has lost the head that recalls."""
    monkeypatch.setattr(Search, "smallest", lambda search: search.of_size(search._solver.least_bytes))


def test_a_plan_that_fails_gives_way_to_a_larger_one_on_other_text(inputs, overshooting, tmp_path):
    report = strata.shrink(out=tmp_path / "out", **inputs, **FEW, **QUICK)
    assert (report.shrink.tries, report.verdict.reasons, report.verdict.passed) == (2, [], True)
    assert any("A first plan" in note and "did not pass" in note for note in report.notes)
    used = set(report.selection.document_hashes)
    assert used.isdisjoint(report.provenance["data"]["confirmation"]["text_sha256"])
    assert len(used) == 2 * (2 + 8)  # two hashes of each document that calibrated, or that confirmed the first


def test_with_prompts_alone_the_second_try_shares_no_text_with_the_first(inputs, overshooting, tmp_path, monkeypatch):
    monkeypatch.setattr(second_try, "FIRST_QUESTIONS", 16)
    prompts, judged, confirm = records(contexts=48, each=2, length=250), [], compress._confirm

    def noting(run, plan, work, *rest):
        asked = work.checks[1].supply.given.confirmation
        texts = {tuple(window.tokens[:100].tolist()) for window in work.comparison.windows}
        judged.append((texts | {tuple(context.tokens[:100].tolist()) for context in asked}, question_hashes(asked)))
        return confirm(run, plan, work, *rest)

    monkeypatch.setattr(compress, "_confirm", noting)
    options = {"documents": 8, "calibration_documents": 2, "recall_probes": 2, "calibration_questions": 0}
    report = strata.shrink(inputs["model"], tmp_path / "out", tasks=prompts, **options, **QUICK)
    (first_texts, first_questions), (second_texts, second_questions) = judged
    assert first_texts.isdisjoint(second_texts)
    used = set(report.selection.document_hashes)
    assert (used.issuperset(first_questions), used.isdisjoint(second_questions)) == (True, True)


def test_without_unused_text_there_is_one_try(inputs, overshooting, tmp_path):
    report = strata.shrink(out=tmp_path / "out", **inputs | {"data": filler_texts(16)}, **FEW, **QUICK)
    assert (report.shrink.tries, report.verdict.outcome) == (1, "failed")


def test_a_size_that_was_asked_for_is_kept_although_it_fails(inputs, tmp_path):
    report = strata.shrink(out=tmp_path / "out", times=6.3, **inputs, **FEW, **QUICK)
    assert (report.shrink.tries, report.verdict.outcome, report.shrink.times >= 6.3) == (1, "failed", True)


def test_two_processes_share_the_work_and_write_the_plan_of_one(inputs, tmp_path):
    options = {"data": inputs["data"], "times": 3, "device": "cpu", **FEW, **QUICK}
    result = torchrun(
        store_per_process(tmp_path), "shrink", inputs["model"], *flags(out=tmp_path / "two", **options), "--json"
    )
    two, one = json.loads(result.stdout), strata.shrink(out=tmp_path / "one", **inputs | options)
    assert two["provenance"]["plan_sha256"] == one.provenance["plan_sha256"]
    assert (two["provenance"]["hardware"]["processes"], strata.verify(tmp_path / "two").passed) == (2, True)
    first, second = stored(tmp_path / "store0"), stored(tmp_path / "store1")
    assert len(first & second) < min(len(first), len(second)) / 4


def test_a_dry_run_needs_no_weights_and_writes_nothing(command, inputs):
    shutil.copytree(inputs["model"], "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    arguments = "shrink", "bare", "--dry-run", *flags(data=inputs["data"], times=4, **FEW)
    preview = report_of(command, *arguments)
    assert (preview["source_bytes"], preview["goal_bytes"]) == (8 * 256 * 2 * 66 * 2, 8 * 256 * 2 * 66 * 2 // 4)
    assert (preview["documents_needed"], preview["documents_found"], preview["has_second_try"]) == (9, 10, False)
    assert 0 < preview["seconds"][0] < preview["seconds"][1]
    status, out, _ = command(*arguments)
    assert (status, "the goal of 4 times saves" in out, [path.name for path in Path().iterdir()]) == (0, True, ["bare"])


def test_the_context_is_what_the_users_text_reaches_even_beyond_8192(inputs, tmp_path):
    shutil.copytree(inputs["model"], tmp_path / "long")
    AutoConfig.from_pretrained(inputs["model"], max_position_embeddings=2**17).save_pretrained(tmp_path / "long")
    rows = torch.randint(5, 40, (12, 9000), generator=torch.Generator().manual_seed(0)).tolist()
    assert strata.preview_shrink(tmp_path / "long", "unused", data=rows, **FEW).context == 9000


def test_prompts_that_are_too_few_for_a_text_leave_the_default_context(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr("strata.convert.source.MAX_DEFAULT_CONTEXT", 128)
    prompts = records(contexts=2, each=9, length=100)
    assert strata.preview_shrink(inputs["model"], "unused", tasks=prompts, documents=8).context == 128


def test_perplexity_reads_only_as_many_long_documents_as_it_needs(inputs, tmp_path, monkeypatch):
    monkeypatch.setattr(compress, "_ENOUGH_TOKENS", 100)
    by_default = strata.shrink(out=tmp_path / "a", times=2, **inputs, **FEW | {"documents": None}, **QUICK)
    as_asked = strata.shrink(out=tmp_path / "b", times=2, **inputs, **FEW | {"documents": 16}, **QUICK)
    assert (by_default.perplexity.documents, as_asked.perplexity.documents) == (12, 16)


def test_bfloat16_stays_on_a_cpu_only_while_the_kernels_take_it(monkeypatch):
    cpu = torch.device("cpu")
    assert [measuring_dtype(stored, cpu, None) for stored in (torch.bfloat16, torch.float16)] == [
        torch.bfloat16,
        torch.float32,
    ]
    assert measuring_dtype(torch.bfloat16, cpu, torch.float32) == torch.float32
    monkeypatch.setenv("STRATA_KERNELS", "0")
    assert measuring_dtype(torch.bfloat16, cpu, None) == torch.float32
