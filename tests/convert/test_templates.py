"""A source's chat template is used and written, wherever the source stores it."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import strata
from strata import StrataError
from strata.convert.source import open_source

from helpers.hub import Repo
from helpers.releases import contents, write
from helpers.sources import CHAT_TEMPLATE, save_source, stock_model, write_tekken

TOOLS, OTHER = "Tools. " + CHAT_TEMPLATE, "Other. " + CHAT_TEMPLATE
NAMED = {"default": CHAT_TEMPLATE, "tool_use": TOOLS}
LISTED = [{"name": name, "template": template} for name, template in NAMED.items()]
TOOLS_FILE = {"additional_chat_templates/tool_use.jinja": TOOLS.encode()}
STORED = {
    "jinja": ({"chat_template.jinja": CHAT_TEMPLATE.encode()}, CHAT_TEMPLATE),
    "config": ({"tokenizer_config.json": {"chat_template": CHAT_TEMPLATE}}, CHAT_TEMPLATE),
    "config-list": ({"tokenizer_config.json": {"chat_template": LISTED}}, NAMED),
    "named-files": ({"chat_template.jinja": CHAT_TEMPLATE.encode()} | TOOLS_FILE, NAMED),
    "config-and-named-files": ({"tokenizer_config.json": {"chat_template": CHAT_TEMPLATE}} | TOOLS_FILE, NAMED),
    "processor-json": ({"chat_template.json": {"chat_template": CHAT_TEMPLATE}}, CHAT_TEMPLATE),
    "processor-config": ({"processor_config.json": {"chat_template": NAMED}}, NAMED),
    "processor-json-beside-its-config": (
        {"processor_config.json": {"patch_size": 14}, "chat_template.json": {"chat_template": CHAT_TEMPLATE}},
        CHAT_TEMPLATE,
    ),
    "tokenizer-before-processor": (
        {"tokenizer_config.json": {"chat_template": CHAT_TEMPLATE}, "chat_template.json": {"chat_template": OTHER}},
        CHAT_TEMPLATE,
    ),
    "none": ({}, None),
}
CHAT = [{"role": "user", "content": "kazu"}, {"role": "assistant", "content": "mitor"}]


def add(folder, files):
    for name, content in files.items():
        if isinstance(content, dict) and (folder / name).exists():
            content = json.loads((folder / name).read_text()) | content
        write(folder, name, content)
    return folder


def source_with(folder, files):
    (save_source(folder) / "chat_template.jinja").unlink()
    return add(folder, files)


@pytest.mark.parametrize("place", STORED)
def test_the_template_is_used_and_reaches_the_folder_and_the_export(tmp_path, place):
    files, expected = STORED[place]
    source = source_with(tmp_path / "source", files)
    assert open_source(source).tokenizer.chat_template == expected
    strata.convert_model(source, tmp_path / "out")
    strata.export(tmp_path / "out", tmp_path / "stock")
    for name in ("out", "stock"):
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template == expected


@pytest.mark.parametrize("place", ["config-and-named-files", "processor-json", "processor-config"])
def test_so_it_does_from_the_hub_and_then_from_its_cache(hub, tmp_path, place):
    files, expected = STORED[place]
    hub.repos[repo := f"maker/{place}"] = Repo(contents(source_with(tmp_path / "source", files)))
    assert hub.run("convert", repo, "--out", tmp_path / "online")[0] == 0
    with hub.offline():
        status, _, err = hub.run("convert", repo, "--out", tmp_path / "offline")
    assert (status, "HF_HUB_OFFLINE" in err) == (0, False), err
    for name in ("online", "offline"):
        assert AutoTokenizer.from_pretrained(tmp_path / name).chat_template == expected


@pytest.mark.parametrize(
    ("place", "file"), [("named-files", "additional_chat_templates"), ("processor-json", "chat_template.json")]
)
def test_a_template_that_the_hub_fails_to_deliver_is_not_taken_for_absent(hub, tmp_path, monkeypatch, place, file):
    hub.repos[repo := f"failing/{place}"] = Repo(contents(source_with(tmp_path / "source", STORED[place][0])))
    monkeypatch.setattr(hub, "outage", (file, 503))
    status, _, err = hub.run("convert", repo, "--out", tmp_path / "out")
    assert (status, "HTTP 503" in err, (tmp_path / "out").exists()) == (2, True, False), err


def test_a_tokenizer_in_memory_gets_the_template_of_its_own_processor(tmp_path):
    source, other = (source_with(tmp_path / name, STORED["processor-json"][0]) for name in ("source", "other"))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    assert open_source(model).tokenizer.chat_template == CHAT_TEMPLATE
    assert open_source(model, tokenizer=tokenizer).tokenizer.chat_template == CHAT_TEMPLATE
    assert tokenizer.chat_template is open_source(other, tokenizer=tokenizer).tokenizer.chat_template is None
    tokenizer.chat_template = OTHER
    assert open_source(model, tokenizer=tokenizer).tokenizer.chat_template == OTHER


@pytest.mark.parametrize("place", ["config", "named-files", "processor-config"])
def test_a_stored_template_outranks_the_one_that_is_generated_for_tekken(tmp_path, place):
    files, expected = STORED[place]
    stock_model("mistral").save_pretrained(tmp_path)
    write_tekken(add(tmp_path, files))
    assert open_source(tmp_path).tokenizer.chat_template == expected


def test_a_processors_template_that_takes_only_parts_renders_plain_text_too(tmp_path):
    template = (
        "{% for message in messages %}[{{ message.role }}] "
        "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %};"
        "{% endfor %}"
    )
    source = source_with(tmp_path / "source", {"chat_template.json": {"chat_template": template}})
    strata.convert_model(source, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in CHAT]
    for chat in (CHAT, parts):
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "[user] kazu;[assistant] mitor;"


@pytest.mark.parametrize("file", ["tokenizer_config.json", "processor_config.json"])
def test_a_response_schema_comes_along_in_both_forms(tmp_path, file):
    schemas = {"response_template": {"fields": {"content": {"close": "<eos>"}}}, "response_schema": {"type": "object"}}
    source = source_with(tmp_path / "source", {file: schemas | {"chat_template": CHAT_TEMPLATE}})
    strata.convert_model(source, tmp_path / "out")
    strata.export(tmp_path / "out", tmp_path / "stock")
    assert json.loads((tmp_path / "stock" / "tokenizer_config.json").read_text()).items() >= schemas.items()


@pytest.mark.parametrize("content", [b"{", b"[]", {"chat_template": 7}, {"chat_template": [{"name": "default"}]}])
def test_a_damaged_template_file_is_refused(tmp_path, content):
    with pytest.raises(StrataError, match="chat_template"):
        open_source(source_with(tmp_path, {"chat_template.json": content}))
