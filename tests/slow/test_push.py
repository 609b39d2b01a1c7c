"""Pushing and pulling, with the real client against the stand-in Hub."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata

from helpers.hub import READER, Repo
from helpers.releases import BUNDLE, DENSE, EXPORT, IDS, PLAN, SETTINGS, TOKENIZER, contents, reference_logits, write
from helpers.sources import texts

PULL = """
import sys
sys.modules["strata"] = None  # makes `import strata` fail
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

results = {}
for repo in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(repo, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=True)
    assert all(type(part).__module__.startswith("transformers_modules.") for part in (model, tokenizer))
    results[repo] = model(torch.load("ids.pt")).logits, tokenizer("kazu </s>  mitor")["input_ids"]
torch.save(results, "results.pt")
"""
PUSH_TO_HUB = """
from transformers import AutoModelForCausalLM, AutoTokenizer
AutoModelForCausalLM.from_pretrained(FOLDER).push_to_hub("team/sharded", max_shard_size="40KB")
AutoTokenizer.from_pretrained(FOLDER).push_to_hub("team/sharded")
"""


@pytest.fixture
def folder(imported, tmp_path):
    return shutil.copytree(imported, tmp_path / "q25")


def pushed(hub, repo, revision="main"):
    return {name: data for name, data in hub.repos[repo].files(revision).items() if name != ".gitattributes"}


def test_the_release_goes_from_the_hub_through_every_step_and_back(hub, releases, tmp_path):
    """Import, verify, push, a pull by somebody without Strata (also sharded, and offline), and the confirmation."""
    expected = {}
    for style, release in releases.items():
        hub.repos[f"authors/{style}"] = Repo(contents(release))
        status, _, err = hub.run("convert", f"authors/{style}", "--out", out := tmp_path / style)
        assert status == 0, err
        assert hub.run("verify", out)[0] == 0
        status, result, err = hub.run("push", out, repo := f"team/{style}", "--public")
        assert status == 0, err
        assert pushed(hub, repo) == contents(out)
        assert list(hub.repos[repo].commits)[1:] == [result["commit"]]
        status, result, _ = hub.run("verify", repo)
        assert (status, result["commit"], result["checks"][0]["passed"]) == (0, hub.repos[repo].branches["main"], True)
        smoke = ["--documents", 8, "--semantic-examples", 64]
        status, report, err = hub.run("confirm", repo, "--release", f"authors/{style}", *smoke)
        assert (status, report["release"]["passed"]) == (0, True), err
        expected[repo] = reference_logits(style)
    hub.python(PUSH_TO_HUB.replace("FOLDER", repr(str(out))))
    assert sum(name.endswith(".safetensors") for name in pushed(hub, "team/sharded")) > 2
    assert hub.run("verify", "team/sharded")[0] == 0
    expected["team/sharded"] = expected[repo]

    torch.save(IDS, tmp_path / "ids.pt")
    ids = strata.StrataTokenizer.from_pretrained(out).sp_model.encode("kazu </s>  mitor")
    for offline in ("0", "1"):
        environment = hub.environment | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": offline}
        hub.drop = "." if offline == "1" else None
        subprocess.run([sys.executable, "-c", PULL, *expected], cwd=tmp_path, env=environment, check=True)
        results = torch.load(tmp_path / "results.pt")
        torch.testing.assert_close(results, {r: (logits, ids) for r, logits in expected.items()}, atol=1e-4, rtol=0)
        (tmp_path / "results.pt").unlink()


@pytest.mark.parametrize(
    ("style", "flags", "more"), [("fused", [], set()), ("fused", ["--compare"], {DENSE}), ("split", [], {DENSE})]
)
def test_an_import_downloads_only_what_it_needs(hub, releases, tmp_path, style, flags, more):
    """The split export needs the dense checkpoint, for the order of its output heads."""
    hub.repos[repo := f"authors/{style}{len(flags)}"] = Repo(contents(releases[style]))
    _, report, err = hub.run("convert", repo, "--out", tmp_path / "out", *flags)
    assert set(hub.downloads) == {EXPORT, PLAN, SETTINGS, TOKENIZER, "SHA256SUMS", "LICENSE"} | more, err
    assert (report["imported"]["comparison"] is not None) == bool(more)
    assert report["provenance"]["source"]["commit"] == hub.repos[repo].branches["main"]


def test_offline_the_commands_work_from_the_cache(hub, releases, folder, tmp_path):
    hub.repos["authors/cached"], hub.repos["team/cached"] = Repo(contents(releases["split"])), Repo(contents(folder))
    commands = [("verify", "team/cached"), ("convert", "authors/cached", "--out", tmp_path / "out", "--overwrite")]
    assert [hub.run(*command)[0] for command in commands] == [0, 0]
    with hub.offline():
        assert [hub.run(*command)[0] for command in commands] == [0, 0]
        assert (
            f"cached copy of authors/cached has no file {BUNDLE}"
            in hub.run("confirm", folder, "--release", "authors/cached")[2]
        )
        assert "nor whole in the cache" in hub.run("verify", "team/never-seen")[2]
        assert "HF_HUB_OFFLINE is set, so nothing can be pushed" in hub.run("push", folder, "team/cached")[2]


def test_private_and_a_branch(hub, folder):
    status, result, err = hub.run("push", folder, "secret", "--private", "--revision", "try/q25")
    assert (status, result["repo"], result["private"]) == (0, "team/secret", True), err
    assert (pushed(hub, "team/secret", "try/q25"), pushed(hub, "team/secret")) == (contents(folder), {})
    assert hub.run("verify", "team/secret", "--revision", "try/q25", token=READER)[0] == 0
    assert "If it is private, it needs a token" in hub.run("verify", "team/secret", token="")[2]


@pytest.mark.parametrize(("flags", "private"), [([], True), (["--private"], True), (["--public"], False)])
def test_a_new_repository_is_private_unless_it_is_to_be_public(hub, folder, tmp_path, flags, private):
    repo = f"team/{tmp_path.name}"
    status, result, err = hub.run("push", folder, repo, *flags)
    assert (status, result["private"], hub.repos[repo].private) == (0, private, private), err
    assert "anyone can read" not in err


@pytest.mark.parametrize("private", [False, True])
def test_a_repository_that_exists_keeps_its_visibility(hub, folder, private):
    hub.repos[repo := f"team/stays-{private}"] = Repo(private=private)
    status, _, err = hub.run("push", folder, repo, "--public" if private else "--private", "--revision", "new")
    assert (status, "so nothing was pushed" in err, list(hub.repos[repo].branches)) == (2, True, ["main"])
    status, result, err = hub.run("push", folder, repo)
    assert (status, result["private"], "anyone can read this push" in err) == (0, private, not private)


@pytest.fixture(scope="module")
def finished(source, imported, tmp_path_factory):
    """Folders that have, between them, every file that Strata writes."""
    root = tmp_path_factory.mktemp("finished")
    shutil.copytree(source, other := root / "source")
    write(other, "additional_chat_templates/tool_use.jinja", b"{{ messages }}")
    write(other, "USE_POLICY.md", b"The source's terms")
    options = {"data": texts(40), "documents": 8, "calibration_documents": 1, "recall_probes": 1, "store": False}
    strata.localize(other, root / "localized", fraction=0.5, replications=1, **options)
    strata.shrink(source, root / "shrunk", times=2, **options)
    strata.export(root / "shrunk", root / "exported")
    return [root / "localized", root / "shrunk", imported, root / "exported"]


def test_a_push_over_any_strata_model_leaves_none_of_it_and_all_of_the_users(hub, finished):
    users = {"notes.md": b"mine", "results/scores.json": b"{}", "train.py": b"", "replications/mine.csv": b"1"}
    users["LICENSE.md"] = b"Mine"
    hub.repos["team/reused"] = Repo(dict(users), private=True)
    seen = set()
    for folder in [*finished, finished[0]]:
        status, result, err = hub.run("push", folder, "team/reused")
        assert (status, result["kept"]) == (0, sorted(users)), err
        remote, expected = pushed(hub, "team/reused"), contents(folder) | users
        assert remote.keys() == expected.keys()
        assert all(remote[name] == expected[name] for name in remote if name != "manifest.json")
        status, verified, _ = hub.run("verify", "team/reused")
        assert (status, verified["failures"]) == (0, [])
        seen.update(result["removed"])
    assert seen >= {"audit.json", "prices.json", "USE_POLICY.md", "additional_chat_templates/tool_use.jinja"}
    assert any(name.startswith("replications/seed-") for name in seen)
    hub.repos["team/reused"].files()["extra.py"] = b""
    assert [failure["file"] for failure in hub.run("verify", "team/reused")[1]["failures"]] == ["extra.py"]


def test_in_a_repository_without_a_model_every_file_is_the_users(hub, folder):
    hub.repos["team/shop"] = Repo({"prices.json": b"[1]"})
    assert hub.run("push", folder, "team/shop")[1]["kept"] == ["prices.json"]


def test_what_merely_lies_in_a_finished_folder_is_not_uploaded(hub, folder):
    expected, private = contents(folder), ["customers.txt", "notes/plan.md", "scan.pdf"]
    for name in private:
        write(folder, name, b"private")
    _, result, err = hub.run("push", folder, "team/tidy")
    assert (pushed(hub, "team/tidy"), result["left_out"]) == (expected, private), err
    write(folder, "train.jsonl", b"private")
    status, _, err = hub.run("push", folder, "team/tidy")
    assert (status, "first move out any that is private" in err, pushed(hub, "team/tidy")) == (1, True, expected)


def test_of_a_trainers_folder_only_the_model_is_uploaded_and_the_repositorys_licence_stays(hub, localized, tmp_path):
    AutoModelForCausalLM.from_pretrained(localized).save_pretrained(tmp_path, max_shard_size="40KB")
    AutoTokenizer.from_pretrained(localized).save_pretrained(tmp_path)
    expected = contents(tmp_path)
    for name in ("training_args.bin", "train.jsonl", "train.py", "runs/events", "checkpoint-9/model.safetensors"):
        write(tmp_path, name, b"private")
    shutil.copytree(localized, earlier := tmp_path / ".earlier")
    write(earlier, "LICENSE", b"MIT")
    assert hub.run("push", earlier, "team/trained", "--rehash")[0] == hub.run("push", tmp_path, "team/trained")[0] == 0
    assert pushed(hub, "team/trained").keys() == expected.keys() | {"README.md", "LICENSE"}


def test_a_push_replaces_the_old_checkpoint_and_keeps_other_files(hub, folder):
    old = {"model-00001-of-00002.safetensors": b"", "model.safetensors.index.json": b"{}", "tokenizer.json": b"{}"}
    hub.repos["team/used"] = Repo(old | {"notes.md": b"mine"})
    expected = contents(folder) | {"notes.md": b"mine"}
    (folder / ".env").write_text("HF_TOKEN=secret")
    _, result, err = hub.run("push", folder, "team/used")
    assert pushed(hub, "team/used") == expected, err
    assert (result["removed"], result["kept"]) == (sorted(old), ["notes.md"])
    assert hub.run("verify", "team/used")[0] == 0


def test_an_edited_folder_is_pushed_only_when_that_is_meant(hub, folder):
    (folder / "README.md").write_text("# Mine\n")
    status, _, err = hub.run("push", folder, "team/edited")
    assert (status, "team/edited" in hub.repos) == (1, False)
    assert "README.md: has another SHA-256" in err
    assert hub.run("push", folder, "team/edited", "--rehash")[0] == 0
    assert hub.run("verify", "team/edited")[0] == 0

    manifest = (folder / "manifest.json").read_bytes()
    (folder / "model.safetensors").write_bytes(b"")
    assert hub.run("push", folder, "team/edited", "--rehash")[0] == 1
    assert (folder / "manifest.json").read_bytes() == manifest


def test_a_link_out_of_the_folder_is_never_uploaded(hub, folder, tmp_path):
    (tmp_path / "diary.txt").write_text("private")
    (folder / "notes.txt").symlink_to(tmp_path / "diary.txt")
    for flags in ([], ["--rehash"]):
        status, _, err = hub.run("push", folder, "team/linked", *flags)
        assert (status, "team/linked" in hub.repos) == (1, False)
        assert "notes.txt: is no file inside the folder" in err


@pytest.mark.parametrize(
    ("line", "token", "message"),
    [
        ("push DIR team/new", "", "needs a Hugging Face token with write access, and none was found"),
        ("push DIR team/new", "hf_expired", "does not accept your token"),
        ("push DIR team/new", READER, "no permission for this on team/new"),
        ("push DIR team/open", READER, "no permission for this on team/open"),
        ("push DIR others/new", None, "no permission for this on others/new"),
        ("push DIR team/open --private", None, "team/open exists and is public, so nothing was pushed"),
        ("push DIR team/new --private --public", None, "contradict each other"),
        ("push DIR team/open --revision refs/pr/9", None, "has no branch, tag or commit 'refs/pr/9'"),
        (f"push DIR team/open --revision {'a' * 40}", None, "must name a branch"),
        ("push DIR a/b/c", None, "is no Hub id"),
        ("push team/open DIR", None, "team/open is not a folder"),
        ("verify team/absent", None, "team/absent is not a folder, and the Hub gave no such model"),
        ("convert team/absent --out x", "", "team/absent is not a folder, and the Hub gave no such model"),
        ("verify team/open --revision v9", None, "team/open has no branch, tag or commit 'v9'"),
        ("convert team/open --out x --revision v9", None, "team/open has no branch, tag or commit 'v9'"),
        ("verify team/gated", READER, "team/gated is gated"),
        ("convert team/gated --out x", READER, "team/gated is gated"),
    ],
)
def test_a_refusal_gets_one_clear_message(hub, imported, line, token, message):
    hub.repos |= {"team/open": Repo(contents(imported)), "team/gated": Repo(contents(imported), gated=True)}
    status, result, err = hub.run(
        *line.replace("DIR", str(imported)).split(), **{} if token is None else {"token": token}
    )
    assert (status, result) == (2, None), err
    assert message in err.splitlines()[-1]
    assert (len(hub.repos["team/open"].commits), "team/new" in hub.repos) == (1, False)


def test_a_card_that_the_hub_refuses_is_named(hub, folder):
    (folder / "README.md").write_text("---\n- a list\n---\n")
    status, _, err = hub.run("push", folder, "team/bad-card", "--rehash")
    assert (status, pushed(hub, "team/bad-card")) == (2, {})
    assert "The Hub refuses the card" in err


@pytest.mark.parametrize("step", ["create", "preupload", "PUT", "commit"])
def test_a_dropped_upload_commits_nothing_and_can_be_repeated(hub, folder, step):
    hub.blobs.clear()
    hub.drop, repo = rf"\b{step}\b", f"team/dropped_{step}"
    status, _, err = hub.run("push", folder, repo)
    assert status == 2, err
    assert "The connection to the Hub failed" in err.splitlines()[-1]
    assert repo not in hub.repos or pushed(hub, repo) == {}
    hub.drop = None
    assert hub.run("push", folder, repo)[0] == 0
    assert pushed(hub, repo) == contents(folder)


@pytest.mark.parametrize(
    ("command", "drop"), [("convert", "."), ("convert", r"GET .*\.pt"), ("verify", "."), ("verify", r"\.pt")]
)
def test_a_dropped_download_is_no_finding_and_writes_nothing(hub, releases, tmp_path, command, drop):
    hub.repos["authors/far"], hub.drop = Repo(contents(releases["fused"])), drop
    status, result, err = hub.run(command, "authors/far", *(["--out", tmp_path / "out"] * (command == "convert")))
    assert (status, result, list(tmp_path.iterdir())) == (2, None, []), err
    assert "The connection to the Hub failed" in err.splitlines()[-1]


def test_a_stock_models_licence_comes_from_its_card_on_the_hub(hub, source, tmp_path):
    extra = {"README.md": b"---\nlicense: mit\nbase_model: its/parent\n---\n", "LICENSE": b"MIT"}
    hub.repos["maker/tiny"] = Repo(contents(source) | extra)
    assert hub.run("convert", "maker/tiny", "--out", tmp_path / "out")[0] == 0
    credit = json.loads((tmp_path / "out" / "config.json").read_text())["strata_credit"]
    assert credit == {"base_model": "maker/tiny", "license": ["mit"]}
    assert (tmp_path / "out" / "LICENSE").read_text() == "MIT"


@pytest.mark.parametrize(
    ("command", "request_", "status"),
    [
        *(("push", step, 503) for step in ("create", "GET /api/models", "validate-yaml", "preupload", "batch", "PUT")),
        ("push", "commit", 502),
        ("verify", "/api/", 200),  # as from a hotel's network
        ("verify", "GET .*safetensors", 503),
        ("convert", "safetensors", 503),
    ],
)
def test_a_gateways_error_page_is_never_printed(
    hub, imported, source, tmp_path, monkeypatch, command, request_, status
):
    hub.blobs.clear()
    hub.repos[repo := f"team/{tmp_path.name}"] = Repo(contents(source))
    monkeypatch.setattr(hub, "outage", (request_, status))
    args = {"push": [imported, repo], "verify": [repo], "convert": [repo, "--out", tmp_path / "out"]}[command]
    code, _, err = hub.run(command, *args)
    assert (code, len(hub.repos[repo].commits)) == (2, 1), err
    assert "Try again later" in err.splitlines()[-1]
    assert "apology" not in err


@pytest.mark.parametrize(
    "name", ["README.md", "LICENSE", "plan.json", "report.json", "chat_template.jinja", "generation_config.json"]
)
def test_a_file_that_the_hub_fails_to_deliver_is_not_taken_for_absent(hub, localized, tmp_path, monkeypatch, name):
    hub.repos[repo := f"team/{tmp_path.name}"] = Repo(contents(localized) | {"LICENSE": b"MIT"})
    monkeypatch.setattr(hub, "outage", (f"/{name}", 429))
    status, _, err = hub.run("convert", repo, "--out", tmp_path / "out")
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert "(HTTP 429). Try again later" in err.splitlines()[-1]


LICENSED = {"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"MIT"}
DOWNLOAD = "from huggingface_hub import snapshot_download; snapshot_download({!r})"
LOAD = "import transformers as t; t.AutoModelForCausalLM.from_pretrained({0!r}); t.AutoTokenizer.from_pretrained({0!r})"


@pytest.mark.parametrize("cached_by", ["download", "convert"])
def test_a_wholly_cached_model_converts_offline_with_its_licence(hub, source, tmp_path, cached_by):
    hub.repos[repo := f"maker/{cached_by}"] = Repo(contents(source) | LICENSED)
    hub.python(DOWNLOAD.format(repo)) if cached_by == "download" else hub.run("convert", repo, "--out", tmp_path / "x")
    with hub.offline():
        status, _, err = hub.run("convert", repo, "--out", out := tmp_path / "out")
    assert (status, "HF_HUB_OFFLINE" in err) == (0, False), err
    assert (ModelCard.load(out / "README.md").data.license, (out / "LICENSE").read_text()) == ("mit", "MIT")
    assert "converted offline" not in (out / "README.md").read_text()


def test_offline_an_unknown_licence_is_said_and_an_unknown_plan_refused(hub, source, localized, tmp_path):
    hub.repos |= {"maker/loaded": Repo(contents(source) | LICENSED), "team/loaded": Repo(contents(localized))}
    for repo in ("maker/loaded", "team/loaded"):
        hub.python(LOAD.format(repo))
    with hub.offline():
        status, _, err = hub.run("convert", "maker/loaded", "--out", tmp_path / "out")
        assert (status, "cannot tell whether maker/loaded has README.md, LICENSE" in err) == (0, True), err
        status, _, err = hub.run("convert", "team/loaded", "--out", tmp_path / "other")
        assert (status, "cannot tell whether team/loaded has plan.json" in err) == (2, True), err
    card = (tmp_path / "out" / "README.md").read_text()
    assert ("converted offline" in card, "names none" in card) == (True, False)


FINE_TUNE = """
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained({folder!r})
model.lm_head.weight.data *= {factor}
model.{call}
"""


@pytest.mark.parametrize(
    "call",
    [
        "push_to_hub({repo!r})",
        "save_pretrained({out!r}, push_to_hub=True, repo_id={repo!r})",
        "save_pretrained({out!r})",
    ],
)
def test_fine_tuned_weights_do_not_inherit_a_repositorys_verdict(hub, localized, tmp_path, call):
    hub.repos[repo := f"team/{tmp_path.name}"] = Repo(contents(localized))
    hub.python(FINE_TUNE.format(folder=str(localized), factor=2, call=call.format(repo=repo, out=str(tmp_path))))
    if by_strata := "push_to_hub" not in call:
        assert hub.run("push", tmp_path, repo)[0] == 0
    card = ModelCard(pushed(hub, repo)["README.md"].decode())
    assert (card.data.eval_results, "passed" in card.text, "No confirmation was run" in card.text) == (
        None,
        False,
        True,
    )
    failures = [failure["problem"] for failure in hub.run("verify", repo)[1]["failures"]]
    assert not failures if by_strata else any("they have changed" in problem for problem in failures)


def test_pushing_the_same_model_again_keeps_its_card(hub, localized):
    hub.repos["team/same"] = Repo(contents(localized))
    hub.python(FINE_TUNE.format(folder=str(localized), factor=1, call="push_to_hub('team/same')"))
    assert len(hub.repos["team/same"].commits) == 2
    assert "This plan passed" in pushed(hub, "team/same")["README.md"].decode()
