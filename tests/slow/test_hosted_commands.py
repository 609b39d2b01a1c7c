"""Each command that measures, from end to end on stock layers that slide, share keys or are recurrent."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata
from strata import StrataError
from strata.corpus import Data, WindowMaker
from strata.eval import sparse_v
from strata.eval.checks.semantic import CaseSet
from strata.eval.tasks.planted import ordinary_tokens
from strata.graph import training
from strata.graph.generated import GeneratedCases
from strata.graph.scoring import LOSS, score_pack
from strata.runtime.scoring import scorer_for
from strata.selection.headquotient.audit import read_audit

from helpers.commands import plant_few_contexts
from helpers.gates import layered_stock
from helpers.graphs import SMALL, save_training_inputs
from helpers.sources import save_source

SMALL_JOB = {"context": 64, "documents": 8, "store": False}


@pytest.fixture(scope="module", autouse=True)
def _hasty():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "GATE_STEPS", 5)
        patch.setattr(training, "JOINT_STEPS", 5)
        plant_few_contexts(patch)
        patch.setattr(sparse_v, "ROUNDS", 2)
        yield


def saved(family, folder, **overrides):
    if family == "gemma4_text":
        overrides["vocab_size_per_layer_input"] = 320
    return save_source(folder / family, layered_stock(family, vocab_size=320, **overrides))


@pytest.mark.parametrize(("family", "said"), [("gemma4_text", "already slide"), ("lfm2", "keep no keys of their own")])
def test_a_refined_low_bit_plan_is_confirmed_and_saves_what_selection_said(family, said, data, fresh, tmp_path):
    source, calibration = saved(family, tmp_path), {"calibration_documents": 1, "recall_probes": 1}
    options = {"fraction": 0.5, "refine_documents": 8, "key_bits": 8, "margin": 2, **calibration, **SMALL_JOB}
    report = strata.localize(source, tmp_path / "out", data=data, calibration_data=fresh, **options)
    assert report.verdict.passed
    assert (report.kv.keys_centered, report.perplexity.kl > 0, any(said in note for note in report.notes)) == (
        True,
    ) * 3
    assert strata.verify(tmp_path / "out").passed
    audit = read_audit(tmp_path / "out")
    plan = strata.select(audit, tmp_path / "plan.json", fraction=0.5)
    kv = strata.evaluate_perplexity(source, plan=tmp_path / "plan.json", data=data, **SMALL_JOB).kv
    assert kv.local_heads == report.kv.local_heads == audit.shape.heads // 2
    assert 1 - kv.ratio == pytest.approx(audit.shape.kv_saved(audit.shape.local(plan.head_modes)))


def test_that_little_can_be_saved_is_said_before_the_audit(command, data, tmp_path):
    kinds = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 40}
    flags = ["--data", data, "--context", 64, "--documents", 1, "--recall-probes", 1, "--exact", "--exact-documents", 1]
    status, out, err = command("audit", saved("gemma2", tmp_path, **kinds), "--out", "audit.json", *flags)
    assert (status, "2 single heads, 1 pairs" in out) == (0, True)
    assert err.index("Little can be saved: 3 of 4 layers already slide") < err.index("Auditing heads")


def test_a_model_that_only_slides_is_refused_an_audit_and_can_still_be_quantized(data, tmp_path):
    source, options = saved("mistral", tmp_path, sliding_window=40), {"data": data, **SMALL_JOB}
    for job in (strata.audit, strata.localize):
        with pytest.raises(StrataError, match=r"No head of this model can be local.*`strata shrink`"):
            job(source, tmp_path / "out", **options)
    report = strata.localize(source, tmp_path / "out", fraction=0, key_bits=8, **options)
    assert (report.kv.ratio < 0.7, report.perplexity.kl > 0) == (True, True)
    shrunk = strata.shrink(
        source,
        tmp_path / "shrunk",
        times=0.7,
        questions=0,
        calibration_documents=2,
        recall_probes=2,
        fp8=False,
        **options,
    )
    assert (shrunk.kv.ratio < 1, shrunk.kv.has_head_bits) == (True, True)


def test_a_search_states_each_plans_savings_against_the_sources_own_cache(data, fresh, tmp_path):
    options = {
        "calibration_data": fresh,
        "calibration_documents": 1,
        "recall_probes": 1,
        "search_documents": 8,
        "fp8": False,
    }
    report = strata.localize(
        saved("gpt_oss", tmp_path), tmp_path / "out", max_ratio=9, data=data, **options, **SMALL_JOB
    )
    assert report.kv.local_heads == 4
    assert report.frontier.points[-1].kv_saved == pytest.approx(1 - report.kv.ratio)


@pytest.mark.parametrize("family", ["gpt_oss", "lfm2"])
def test_sparse_v_skips_and_loses_more_as_its_threshold_rises(family, data, tmp_path):
    rows = strata.evaluate_sparse_v(saved(family, tmp_path), tau=[0.3, 0.6], data=data, **SMALL_JOB).sparse_v
    assert 0 == rows[0].skipped < rows[1].skipped < rows[2].skipped
    assert rows[0].kl < rows[1].kl < rows[2].kl
    assert all(row.decode for row in rows)


def test_modules_are_found_among_unequal_layers_and_drawn(data, tmp_path):
    options = {"invariance": True, "causal_documents": 0, "recall_probes": 1, "bootstraps": 2, **SMALL_JOB}
    result = strata.find_modules(saved("lfm2", tmp_path), tmp_path / "out", data=data, **options)
    assert (result.atom_count, list(map(len, result.head_modes))) == (4, [2, 0, 2, 0])
    assert (result.invariance[1].applied_to, (tmp_path / "out" / "module_map.png").is_file()) == ("weights", True)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return save_training_inputs(tmp_path_factory.mktemp("graph"))


@pytest.mark.parametrize(("family", "readers"), [("gemma2", [0, 0, 2, 0]), ("lfm2", [0, 0, 2, 0]), ("mistral", [0, 0])])
def test_graph_heads_go_to_the_last_layer_that_has_room_and_are_scored_as_they_run(family, readers, cases, tmp_path):
    settings, tokenizer = (
        json.loads((cases / "stock/config.json").read_text()),
        AutoTokenizer.from_pretrained(cases / "stock"),
    )
    sizes = {name: settings[name] for name in ("vocab_size", "max_position_embeddings")}
    layered_stock(family, tie_word_embeddings=False, **sizes).save_pretrained(tmp_path / "stock")
    tokenizer.save_pretrained(tmp_path / "stock")
    texts = {"data": cases / "train.jsonl", "confirmation_data": cases / "confirm.jsonl", "store": False}
    report = strata.train_graph(tmp_path / "stock", tmp_path / "out", **texts, **SMALL | {"training_examples": 20})
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    config = model.config
    assert [row.count("LOCAL_GRAPH") for row in config.head_modes] == readers
    assert (len(config.programs), report.semantic.cases) == (4, 30)

    windows = WindowMaker(tokenizer, config.max_context, config.vocab_size).take(Data(texts["data"]), 1, 1, "")
    source = GeneratedCases(tokenizer, config.programs, windows, ordinary_tokens(tokenizer, config), held_out=True)
    pack = CaseSet.make(source, config.plan, config.max_context, 4, 0).main[0]
    typed, *_, off = torch.tensor(score_pack(scorer_for(model), pack, np.random.default_rng(0))[..., LOSS])
    log_probs = model(pack.tokens[None], graph=pack.graph).logits[0].log_softmax(-1)
    torch.testing.assert_close(typed, -torch.stack([log_probs[case.reader, case.answer] for case in pack.cases]))
    assert not torch.allclose(typed, off)
