"""`strata graph train`, and the folder that it writes, on a tiny model that really learns its cases."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata
from strata import StrataError
from strata.eval.report import read_report
from strata.graph import training

from helpers.graphs import SMALL, prose, save_training_inputs, treebank

QUIET = {"questions": 0, "replies": False, "generation": False, "fp8": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_training_inputs(tmp_path_factory.mktemp("graph"))


@pytest.fixture(scope="module")
def trained(folder):
    texts = {"data": folder / "train.jsonl", "confirmation_data": folder / "confirm.jsonl", "store": False}
    options = SMALL | {"training_examples": 1500, "semantic_examples": 400} | QUIET
    return strata.train_graph(folder / "stock", folder / "trained", **texts, **options), folder / "trained"


def test_the_trained_adapter_passes_and_each_control_breaks_it(trained):
    report, out = trained
    result = report.semantic
    assert (result.cases, result.passed, report.verdict.passed) == (400, True, True)
    assert (result.wrong_role, result.wrong_event) == (0, 0)
    assert result.intervals["untyped"][0] < result.chance < result.intervals["untyped"][1]
    assert result.graph_off < 40
    assert result.two_step.typed > 0.9 * result.two_step.cases
    assert result.graph_bytes == result.nodes * report.kv.graph_node_bytes == result.nodes * 256 * 4
    assert (read_report(out), strata.verify(out).failures) == (report, [])


def test_only_the_adapter_is_trained_and_it_lies_in_the_safetensors(trained, folder):
    report, out = trained
    stored, stock = load_file(out / "model.safetensors"), load_file(folder / "stock" / "model.safetensors")
    adapter = [stored.pop(name) for name in list(stored) if name.startswith("model.graph_adapter.")]
    torch.testing.assert_close(stored, stock, atol=0, rtol=0)
    assert sum(tensor.numel() for tensor in adapter) == report.adapter.parameters > 0


def test_it_says_that_it_localized_more_heads_and_confirms_again(trained):
    report, out = trained
    assert (report.kv.graph_heads, report.perplexity.documents, report.retrieval.documents) == (4, 8, 8)
    assert report.notes[0].startswith("4 more heads of the final layer had to become local")
    used = {
        *json.loads((out / "plan.json").read_text())["selection"]["document_hashes"],
        *report.adapter.document_hashes,
    }
    assert used.isdisjoint(report.provenance["data"]["semantic"]["text_sha256"])


def test_changing_one_edge_or_one_word_changes_the_answer(trained):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained[1]), AutoTokenizer.from_pretrained(trained[1])
    words = [word for word in dict.fromkeys(prose(1, 5)[0].split()) if len(tokenizer.tokenize(f" {word}")) == 1][:3]
    story = "Sale 7 had agent {}, theme {} and place {}. ".format(*words) + prose(1, 6)[0][:600]
    spans = [re.search(f" {word}[,. ]", story).span() for word in words]
    nodes = [{"id": word, "span": [start, end - 1]} for word, (start, end) in zip(words, spans, strict=True)]

    def answer(role, agent):
        text, roles = f"{story}\nName the {role} of sale 7:", {"ARG0": agent, "ARG1": words[1]}
        scopes = [{"event": "e", "span": [len(story), None]}]
        graph = model.anchor_graph(
            {"nodes": nodes, "events": [{"id": "e", "roles": roles}], "scopes": scopes}, text, tokenizer
        )
        assert graph.scopes[0].start - max(graph.anchors.values()) > model.config.local_window
        ids = model.generate(**tokenizer(text, return_tensors="pt"), graph=graph, max_new_tokens=1)
        return tokenizer.decode(ids[0, -1]).strip()

    assert [answer("agent", words[0]), answer("theme", words[0]), answer("agent", words[2])] == words


REMOTE = """
import sys
sys.modules["strata"] = None
{card}
import torch
assert type(model).__module__.startswith("transformers_modules.")
graph, ids = graph.to_dict(), tokenizer(text, return_tensors="pt").input_ids
beams = model.generate(ids, graph=graph, num_beams=2, max_new_tokens=6)
torch.save((graph, ids, model(ids, graph=graph).logits, beams), "out.pt")
"""


def test_the_cards_example_runs_from_plain_json_without_the_package(trained, tmp_path):
    out = trained[1]
    code = "".join(re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL))
    script = REMOTE.format(card=code.replace('"..."', repr(str(out))))
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    graph, ids, logits, beams = torch.load(tmp_path / "out.pt")
    model = AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(model(ids, graph=graph).logits, logits)
    assert torch.equal(model.generate(ids, graph=graph, num_beams=2, max_new_tokens=6), beams)
    assert not torch.allclose(model(ids).logits, logits)


def test_the_worked_example_of_the_docs_runs(trained, capsys):
    page = (Path(__file__).parents[2] / "docs" / "graph.md").read_text(encoding="utf-8")
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    exec(code.replace('"gpt2-graph"', repr(str(trained[1]))), {})
    printed, words = capsys.readouterr().out.split(), re.findall(r"\)  # (\w+)", code)
    assert [word[-len(end) :] for word, end in zip(words, printed, strict=True)] == printed  # their last tokens


def test_the_card_shows_the_counts_and_the_graph_state(trained):
    report, out = trained
    card = ModelCard.load(out / "README.md")
    values = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert (values["semantic_typed"], values["semantic_wrong_role"]) == (round(report.semantic.typed / 400, 6), 0)
    assert f"| Typed | {report.semantic.typed}/400 (" in card.text
    assert ("| Graph state | 1,024 bytes a node" in card.text, "no graph adapter" in card.text) == (True, False)


def test_eval_semantic_confirm_and_the_metric_give_the_same_counts(trained, folder, command):
    report, out = trained
    flags = ["--data", folder / "confirm.jsonl", "--documents", 8, "--semantic-examples", 400]
    status, printed, _ = command("eval", "semantic", out, *flags, "--json", "--out", "results")
    expected = json.loads(json.dumps(report.to_dict()["semantic"]))
    assert (status, json.loads(printed)["semantic"], "perplexity" in json.loads(printed)) == (0, expected, False)
    assert "![Semantic cases under each control](semantic_by_control.png)" in Path("results/summary.md").read_text()
    others = ["--margin", 2, "--questions", 0, "--no-replies", "--no-generation", "--no-fp8"]
    status, printed, err = command("confirm", out, *flags, *others, "--json")
    assert (status, json.loads(printed)["semantic"], "Reused" in err) == (0, expected, True)
    metric = strata.eval.load("semantic_execution").compute(predictions=prose(8, 1), model=out, cases=400)
    assert json.loads(json.dumps(metric)) == expected


def test_a_damaged_adapter_fails_the_verdict_and_a_missing_one_the_verification(trained, folder, command):
    strata.convert_model(trained[1], "copy")
    assert read_report(trained[1]).adapter == read_report(Path("copy")).adapter
    tensors, name = load_file("copy/model.safetensors"), "model.graph_adapter.out_proj.weight"
    save_file(tensors | {name: torch.randn_like(tensors[name])}, "copy/model.safetensors", {"format": "pt"})
    status, printed, _ = command(
        "eval", "semantic", "copy", "--data", folder / "confirm.jsonl", "--semantic-examples", 50
    )
    assert (status, bool(re.search(r"FAILED: \d of 50 typed cases are right", printed))) == (1, True)
    save_file(
        {key: tensor for key, tensor in tensors.items() if key != name}, "copy/model.safetensors", {"format": "pt"}
    )
    assert any(name in failure.problem for failure in strata.verify("copy").failures)


def test_documents_that_trained_the_adapter_cannot_confirm_it(trained, folder):
    with pytest.raises(StrataError, match=r"All 12 documents of train\.jsonl trained this adapter"):
        strata.evaluate_semantic(trained[1], data=folder / "train.jsonl")
    report = strata.evaluate_semantic(trained[1], data=prose(3, 0) + prose(2, 9), semantic_examples=20)
    assert "The semantic cases pass over 3 documents that trained the adapter." in report.notes


def test_the_dense_comparator_keeps_its_adapter(trained, folder, tmp_path):
    (tmp_path / "dense.json").write_text(json.dumps([["GLOBAL"] * 4] * 2))
    options = {"data": folder / "confirm.jsonl", "plan": tmp_path / "dense.json", "semantic_examples": 40}
    report = strata.evaluate_semantic(trained[1], **options)
    assert (report.kv.global_heads, report.semantic.typed > 30) == (8, True)


def test_real_graphs_train_on_one_treebank_and_confirm_on_another(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "GATE_STEPS", 300)
    (tmp_path / "dev.conllu").write_text(treebank(150, propbank=False))
    (tmp_path / "test.conllu").write_text(treebank(60, seed=1, propbank=False) + treebank(2, propbank=False))
    files = {"data": tmp_path / "dev.conllu", "confirmation_data": tmp_path / "test.conllu"}
    report = strata.train_graph(trained[1], tmp_path / "out", graph_heads=1, training_examples=500, **files, **QUIET)
    result = report.semantic
    assert (report.adapter.programs, result.coverage) == ([["nsubj"], ["obj"]], pytest.approx(2 / 3))
    assert result.typed > 0.95 * result.cases > 90
    assert result.wrong_event < 0.05 * result.cases  # real fillers recur, so a wrong read can be right
    assert "The semantic cases pass over 2 sentences that trained the adapter." in report.notes
    assert f"The graphs gave {result.cases} of the 2000 semantic cases asked for." in report.notes
    assert strata.evaluate_semantic(tmp_path / "out", data=files["confirmation_data"]).semantic == result
