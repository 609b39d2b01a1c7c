"""DuoAttention's scores and MoA's spans as plans."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import strata
from strata import StrataError
from strata.convert.patterns import open_plan

from helpers.commands import load, report_of, small_samples  # noqa: F401
from helpers.hosted import hosted_model
from helpers.sources import save_source, stock_model, texts
from helpers.tiny import tiny_config

G, L = "GLOBAL", "LOCAL"
SIZES = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
SCORES = "-5.7e-05\t9.8e-01\n1.0e+00\t2.5e-01\n7.5e-01\t1.25e+00\n"
HALF = [[L, G], [G, L], [L, G]]
# At 512 tokens, the longer span of each pair is 256 and all, 128 (the least) and 320, and all and 200.
SPANS = {
    "alphas": [[0, 0, 0, 0], [-1024.0, 0, 64, 0], [4096, 0, 200, 100]],
    "betas": [[0.25, 0.5, 1.0, 0.125], [0.875, 0.125, 0.5, 0.125], [0, 0, 0, 0]],
}
WINDOWS = [[192, None], [64, 256], [None, 136]]


@pytest.fixture
def read(tmp_path):
    def call(content, fraction=None, context=512, name=None, encoding="utf-8", **sizes):
        path = tmp_path / (name or ("full_attention_heads.tsv" if isinstance(content, str) else "moa_alpha_beta.json"))
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding=encoding)
        return open_plan(path, tiny_config(head_modes=None, **SIZES | sizes).plan, context, fraction)

    return call


def test_the_lowest_scores_of_all_layers_become_local(read):
    plan = read(SCORES, 0.5)
    assert (plan.head_modes, plan.local_window, plan.sinks, plan.to_dict()["version"]) == (HALF, 257, 64, 3)
    assert read(SCORES, 1 / 6).head_modes == [[L, G], [G, G], [G, G]]
    assert not read(SCORES, 0).has_local_heads


def test_clipped_scores_tie_and_ties_spread_over_the_layers(read):
    def local(score, fraction):
        table = "".join(f"{score(layer)}\t{score(layer)}\n" for layer in range(20))
        return np.array(read(table, fraction, num_hidden_layers=20).head_modes) == L

    quarter, half = local(lambda _: 1, 0.25), local(lambda layer: 1 + layer, 0.5)
    assert (quarter.sum(), half.sum(), (quarter & ~half).any()) == (10, 20, False)
    assert set(half.reshape(4, -1).sum(1)) <= {4, 5, 6}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SCORES.replace("\n", "\r\n\r\n"), "utf-16"),
        (SCORES.replace("\t", ";").replace(".", ","), "utf-8-sig"),
        ("Scores, May 2025\nhead 0,head 1\n" + SCORES.replace("\t", ",").replace("\n", ",,\n"), "utf-8"),
        ("# 3 2\n" + SCORES.replace("\t", "   "), "utf-8"),
        ('"0"\t"0.98"\n"1"\t"0.25"\n"0.75"\t"1"', "utf-8"),
    ],
)
def test_scores_are_read_as_people_save_them(read, text, encoding):
    assert read(text, 0.5, encoding=encoding).head_modes == HALF


def windows_of(plan):
    return [[head.window for head in row] for row in plan.heads]


def test_a_kv_head_gets_the_longest_span_of_its_queries_less_the_sinks(read):
    plan = read(SPANS)
    assert (windows_of(plan), plan.sinks, plan.local_window) == (WINDOWS, 64, 64)
    assert plan.head_modes == [[L, G], [L, L], [G, L]]
    assert windows_of(read(SPANS, context=8192)) == [[4032, None], [6080, 4096], [4032, 136]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (SCORES, {}, "Give the share to make local"),
        (SCORES + "1\t1\n", {"fraction": 0.5}, "4 rows, but this model has 3 layers"),
        (SCORES.replace("2.5e-01", "1\t1"), {"fraction": 0.5}, "3 values for layer 1, which has 2 KV heads"),
        (SCORES.replace("2.5e-01", "nan"), {"fraction": 0.5}, "line 2, column 2 has 'nan'"),
        (SCORES.replace("1.0e+00", ""), {"fraction": 0.5}, "line 2, column 1 has ''"),
        ("Dear reader\n", {"fraction": 0.5}, "neither a JSON plan, nor"),
        (SCORES, {"name": "plan.json"}, "not valid JSON"),
        (SPANS, {"fraction": 0.5}, "leave out --fraction"),
        (SPANS, {"context": 128}, "no head would be local"),
        (SPANS, {"num_attention_heads": 6}, "4 values for layer 0, which has 6 query heads"),
        ({"alphas": SPANS["alphas"]}, {}, "betas cannot be None"),
        (SPANS | {"betas": [[0.5, 0.5]] * 3}, {}, "the same shape"),
        (SPANS | {"betas": [[float("nan")] * 4] * 3}, {}, "betas cannot be nan"),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused_with_its_file(read, content, options, message):
    with pytest.raises(StrataError, match=message) as caught:
        read(content, **options)
    assert any(name in str(caught.value) for name in (".tsv", ".json"))


def test_a_pattern_leaves_alone_the_layers_that_slide_or_have_no_keys(tmp_path):
    config = hosted_model("gemma4_text").config  # a sliding layer, a full one, and two that read their keys
    heads, queries = config.kv_heads, config.num_attention_heads
    np.savetxt(scores := tmp_path / "scores.tsv", [[0] * heads, [1] * heads], delimiter="\t")
    (spans := tmp_path / "spans.json").write_text(json.dumps(dict.fromkeys(SPANS, [[0.5] * queries] * 2)))
    for plan in (open_plan(scores, config.plan, 512, 1), open_plan(spans, config.plan, 512)):
        assert plan.head_modes == [[G] * heads, [L] * heads, [], []]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterns")
    save_source(folder / "model", stock_model(max_position_embeddings=512))
    (folder / "text.txt").write_text("\n".join(texts(8, words=400)))
    (folder / "duo.tsv").write_text(SCORES)
    (folder / "moa.json").write_text(json.dumps(SPANS))
    return folder


def test_scores_serve_in_every_command(command, files):
    given, text = [files / "model", "--plan", files / "duo.tsv", "--fraction", 0.5], ["--data", files / "text.txt"]
    localized = report_of(command, "localize", *given, *text, "--documents", 8, "--out", "localized")
    confirmed = report_of(command, "eval", "ppl", *given, *text, "--documents", 8, "--out", "results")
    assert localized["perplexity"]["ratio"] == pytest.approx(confirmed["perplexity"]["ratio"])
    report_of(command, "convert", *given, "--report", "results", "--out", "converted")
    assert load("converted/plan.json")["head_modes"] == HALF
    grid = ["--prefix", 20, "--batch", 1, "--new-tokens", 2, "--repeats", 1]
    timed = report_of(command, "profile", *given, "--fraction", 1, *grid)["variants"]
    assert {name: kv["local_heads"] for name, kv in timed.items() if kv["local_heads"]} == {"duo Q50": 3, "duo Q100": 6}
    few = ["--documents", 8, "--causal-documents", 0, "--recall-probes", 0, "--bootstraps", 2, "--metric", "l2"]
    assert report_of(command, "modules", *given, *text, *few)["head_modes"] == HALF
    # On random text an untrained model may gain from any change. On what it wrote itself, it loses the KL.
    writer = stock_model(max_position_embeddings=512)
    np.save(
        "sampled.npy",
        writer.generate(torch.arange(1, 9)[:, None], do_sample=True, top_k=0, min_length=400, max_length=400),
    )
    lossy = ["--key-bits", 3, "--exact-window", 1, "--margin", 1]
    failed = report_of(command, "eval", "ppl", *given, "--data", "sampled.npy", *lossy)
    assert "--plan FILE --fraction 0.5" in failed["verdict"]["advice"][0]
    assert "--fraction applies only" in command("confirm", "converted", "--fraction", 0.5)[2]


def test_spans_give_a_folder_whose_heads_have_their_own_windows(command, files):
    given, text = [files / "model", "--plan", files / "moa.json"], ["--data", files / "text.txt", "--documents", 8]
    report = report_of(command, "localize", *given, *text, "--out", "out")
    assert load("out/plan.json")["head_windows"] == load("out/config.json")["head_windows"] == WINDOWS
    assert [layer["windows"] for layer in report["kv"]["layers"]] == WINDOWS
    assert report["kv"]["ratio"] == pytest.approx((256 + 512 + 128 + 320 + 512 + 200) / (6 * 512))
    assert 64 < report["retrieval"]["by_distance"][0]["distance"] < 136
    assert "windows 64, 136, 192 and 256" in Path("out/README.md").read_text()
    assert strata.verify("out").passed
    again = report_of(command, "eval", "ppl", "out", *text, "--no-store")
    assert again["perplexity"]["ratio"] == pytest.approx(report["perplexity"]["ratio"])
    report_of(command, "convert", *given, "--context", 256, "--out", "short")
    assert load("short/plan.json")["head_windows"] == [[64, None], [64, 128], [None, 136]]
    assert "leave out --window" in command("convert", *given, "--window", 9, "--out", "other")[2]

    # A new selection is made for one window, whatever the heads had.
    strata.localize("out", "anew", fraction=0.5, data=texts(9, 400), calibration_documents=1, recall_probes=1)
    assert (load("anew/plan.json").get("head_windows"), load("anew/config.json")["head_windows"]) == (None, None)
