"""`localize --engine vllm` and `--ranks`."""

import numpy as np
import pytest
from transformers import AutoConfig

import strata
from strata import StrataError
from strata.selection.headquotient import program
from strata.serving.limits import check_servable
from strata.workflows import localize
from strata.workflows.loading import LoadedModel

from helpers.commands import small_samples  # noqa: F401
from helpers.hosted import stock_of
from helpers.recalling import documents
from helpers.sources import save_source

FEW = {"documents": 8, "calibration_documents": 1, "recall_probes": 1, "questions": 0, "store": False}


def test_a_plan_for_vllm_keeps_its_sinks_and_says_what_ranks_would_cost(source, data, tmp_path):
    report = strata.localize(source, tmp_path / "out", engine="vllm", fraction=1 / 6, data=data, margin=9, **FEW)
    config = AutoConfig.from_pretrained(tmp_path / "out")
    assert (config.sink_tokens, check_servable(config)) == (4, [])
    assert "times over 2 ranks" in " ".join(report.notes)


def test_what_could_not_be_served_is_refused_before_the_weights_are_read(source, data, tmp_path, monkeypatch):
    strata.convert_model(source, tmp_path / "sparse", sparse_v_threshold=1e-4)
    recurrent = save_source(tmp_path / "recurrent", stock_of("lfm2", vocab_size=320))
    monkeypatch.setattr(LoadedModel, "load", None)
    cases = [
        (source, {"engine": "vllm", "sparse_v_threshold": 1e-4}, "vLLM cannot reproduce --sparse-v-threshold"),
        (tmp_path / "sparse", {"engine": "vllm"}, "vLLM cannot reproduce sparse V"),
        (recurrent, {"engine": "vllm", "fraction": 0.5}, "cannot serve recurrent layers"),
        (source, {"ranks": 8}, "4 query heads cannot be split over 8 ranks"),
        (source, {"ranks": 2, "plan": "plan.json"}, "so leave out --ranks"),
    ]
    for model, keywords, message in cases:
        with pytest.raises(StrataError, match=message):
            strata.localize(model, tmp_path / "out", data=data, **FEW, **keywords)


@pytest.mark.parametrize(
    "way",
    [
        {"fraction": 0.75, "selection_rounds": 3, "calibration_questions": 0, "refine_documents": 8, "margin": 9},
        {"max_ratio": 9, "search_documents": 8},
    ],
    ids=["rounds and refinement", "search"],
)
def test_every_plan_on_the_way_is_balanced(recalling, tmp_path, monkeypatch, way):
    tried = []

    def record(module, name, local_of):
        original = getattr(module, name)

        def recorded(*args):
            tried.append(local_of(found := original(*args)))
            return found

        monkeypatch.setattr(module, name, recorded)

    record(program, "greedy_plan", lambda found: found[0])
    record(localize, "select_plan", lambda plan: np.ravel(plan.head_modes) != "GLOBAL")
    text = {"data": documents(8, seed=1), "calibration_data": documents(9, seed=2)}
    strata.localize(
        recalling / "model", tmp_path / "out", audit=recalling / "audit.json", ranks=2, **text, **FEW, **way
    )
    plans = [*tried, np.ravel(AutoConfig.from_pretrained(tmp_path / "out").head_modes) != "GLOBAL"]
    shares = np.reshape(plans, (-1, 2, 2, 2)).sum((1, 3))  # of plans, layers, ranks and heads
    assert (len(shares) > 2, shares[:, 0].tolist()) == (True, shares[:, 1].tolist())
