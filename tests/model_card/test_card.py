"""The card of a finished folder."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from matplotlib.image import imread
from transformers import AutoModelForCausalLM

import strata
from strata import StrataError
from strata.eval.report import read_report

from helpers.released import assert_holds

RELEASE = "nur-dev/strata-headquotient-q25"


def card(folder):
    return ModelCard.load(Path(folder, "README.md"))


def test_the_index_holds_the_reports_figures_and_nothing_without_a_report(localized, imported):
    ppl = json.loads((localized / "report.json").read_text())["perplexity"]
    results = {result.metric_type: result.metric_value for result in card(localized).data.eval_results}
    expected = {
        "perplexity": ppl["candidate"],
        "perplexity_ratio": ppl["ratio"],
        "perplexity_ratio_upper": ppl["interval"][1],
    }
    assert results == pytest.approx(expected, abs=1e-6)
    assert card(imported).data.eval_results is None
    assert "No confirmation was run" in card(imported).text
    assert "1.001463" not in card(imported).content


def test_the_saving_by_length_is_what_a_cache_needs(imported):
    rows = re.findall(r"^\| (\d+) \| .* \| (.*) KiB \| (.*)% \|$", card(imported).text, re.MULTILINE)
    assert [int(tokens) for tokens, *_ in rows] == [8, 16, 32, 64]
    assert (rows[0][2], rows[-1][2]) == ("0.0", f"{100 * 5 / 12 * (1 - 8 / 64):.1f}")
    model = AutoModelForCausalLM.from_pretrained(imported)
    with torch.no_grad():
        model(torch.zeros(1, 64).long(), cache=(cache := model.new_cache()))
    assert float(rows[-1][1]) == cache.nbytes / 1024


def test_the_head_map_shows_each_mode_in_its_share(imported):
    (name,) = re.findall(r"!\[.*\]\((.*)\)", card(imported).text)
    pixels = (imread(imported / name)[..., :3] * 255).round()
    areas = [(pixels == colour).all(-1).sum() for colour in ([217] * 3, [0, 114, 178], [230, 159, 0])]
    assert [12 * area / sum(areas) for area in areas] == pytest.approx([7, 3, 2], abs=0.1)


def test_the_cards_example_runs(imported, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", card(imported).text, re.DOTALL)
    exec(example.replace('"..."', repr(str(imported))), {})
    assert capsys.readouterr().out.strip()


def test_the_release_keeps_its_credit_through_every_later_step(imported, tmp_path, data):
    AutoModelForCausalLM.from_pretrained(imported).save_pretrained(tmp_path / "plain")
    strata.convert_model(tmp_path / "plain", tmp_path / "converted")
    strata.localize(imported, tmp_path / "localized", data=data, documents=8, calibration_documents=2)
    for folder in (imported, tmp_path / "converted", tmp_path / "localized"):
        assert (card(folder).data.license, card(folder).data.base_model) == ("cc-by-4.0", RELEASE)
        assert "by Nurgali Kadyrbek and Madina Mansurova" in card(folder).text
        assert "@article{kadyrbek2026strata" in card(folder).text
    assert (tmp_path / "localized" / "LICENSE").read_bytes() == (imported / "LICENSE").read_bytes()
    assert (tmp_path / "localized" / "fast_tokenizer").is_dir()


@pytest.mark.parametrize(
    ("source_card", "expected"),
    [
        (
            b"\xef\xbb\xbf--- \r\nlicense: MIT \r\nlanguage: [kk, en]\r\n---\r\n",
            {"license": "mit", "language": ["kk", "en"]},
        ),
        (
            b"---\nlicense: other\nlicense_name: own-1.0\nlicense_link: LICENSE\n---\n",
            {"license": "other", "license_name": "own-1.0", "license_link": "LICENSE"},
        ),
        (b'---\nlicense: "<script>"\nlicense_link: "javascript:x"\n---\n', {}),
        (b"---\nlicense: [unclosed\n---\n", {}),
        (b"# No metadata\n", {}),
    ],
)
def test_the_licence_is_the_sources_or_said_to_be_unknown(source, tmp_path, source_card, expected):
    (shutil.copytree(source, tmp_path / "source") / "README.md").write_bytes(source_card)
    strata.convert_model(tmp_path / "source", tmp_path / "out")
    data = card(tmp_path / "out").data.to_dict()
    assert {key: data[key] for key in data.keys() - {"library_name", "pipeline_tag", "tags"}} == expected
    assert ("Its card names none" in card(tmp_path / "out").text) == (not expected)


def test_a_users_names_stay_text_in_yaml_and_markdown(source, data, tmp_path):
    name = "a: [b](c) #d\n---\nlicense: mit <img src=x> *e* `f` | {{ 6 * 7 }} $x$"
    shutil.copytree(source, tmp_path / name)
    shutil.copy(data, tmp_path / f"{name}.jsonl")
    strata.localize(tmp_path / name, tmp_path / "out", data=tmp_path / f"{name}.jsonl", calibration_documents=2)
    result, line = card(tmp_path / "out"), html.escape(" ".join(name.split()))
    assert (result.data.license, result.data.model_name) == (None, "a local llama model (Strata)")
    assert result.data.eval_results[0].dataset_name == "local text"
    markdown = MarkdownIt("commonmark").enable("table")
    strata.confirm(tmp_path / name, tmp_path / "results", key_bits=8, exact_window=8, data=tmp_path / f"{name}.jsonl")
    page = markdown.render((tmp_path / "results/summary.md").read_text())
    assert f"<h1>Confirmation of {line}</h1>" in page
    assert f"Text: {line}.jsonl." in page


def test_a_later_confirmation_gets_on_the_card_only_if_it_is_of_this_model(releases, imported, tmp_path):
    confirmed = strata.confirm(imported, release=releases["split"], out=(results := tmp_path / "results"))
    assert read_report(results) == confirmed
    for number, source in enumerate((imported, releases["split"])):
        strata.convert_model(source, out := tmp_path / str(number), report=results)
        assert card(out).data.eval_results[1].metric_value == round(confirmed.perplexity.ratio, 6)
        assert "This plan passed its confirmation" in card(out).text
        assert read_report(out).imported == read_report(imported).imported
    for options, message in [({"window": 9}, "other plan"), ({"dtype": "bfloat16"}, "other weights")]:
        with pytest.raises(StrataError, match=message):
            strata.convert_model(imported, tmp_path / "out", report=results, **options)
    with pytest.raises(StrataError, match="holds no confirmation"):
        strata.convert_model(imported, tmp_path / "out", report=imported)
    (results / "report.json").write_text(
        (results / "report.json").read_text().replace('"margin": 1.03', '"margin": "<b>"')
    )
    with pytest.raises(StrataError, match=r"report.perplexity.margin cannot be '<b>'"):
        strata.convert_model(imported, tmp_path / "out", report=results)
    assert not (tmp_path / "out").exists()


def test_the_published_reports_open_whole():
    paths = list(Path(__file__).parents[2].glob("benchmarks/results/*/report.json"))
    assert paths
    for path in paths:  # a report may lack a key that has a default
        assert_holds(
            json.loads(json.dumps(read_report(path).to_dict())), json.loads(path.read_text()), free={"version"}
        )
