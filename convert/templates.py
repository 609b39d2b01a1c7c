"""A source's chat templates and response schema, from whichever files hold them.

`AutoTokenizer` misses a processor's, a default in tokenizer_config.json beside named files, and a `response_schema`.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

from strata.convert.formats import read_json
from strata.errors_strata import StrataError

Templates = dict[str, str]  # by name
Find = Callable[[str], Path | None]  # one of the source's files, if it has it

_DEFAULT = "default"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")  # in the order in which a processor prefers them
_TRIAL_TEXT = "Is anybody there?"
_TEXT_AS_PARTS = """\
{#- This template was a processor's. It takes a message's content only as a list of parts. -#}
{%- set as_parts = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- if message.content is string -%}
        {%- set message = dict(message, content=[{"type": "text", "text": message.content}]) -%}
    {%- endif -%}
    {%- set as_parts.messages = as_parts.messages + [message] -%}
{%- endfor -%}
{%- set messages = as_parts.messages -%}
"""


def named_template_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.rpartition("/")[0] == CHAT_TEMPLATE_DIR and name.endswith(".jinja")]


def _settings(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    content = read_json(path)
    if not isinstance(content, dict):
        raise StrataError(f"{path.name} is not a JSON object.")
    return content


def _by_name(stored: Any) -> Templates:
    """From any of the forms of a `chat_template` entry."""
    templates = {_DEFAULT: stored} if isinstance(stored, str) else stored or {}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        templates = {entry.get("name"): entry.get("template") for entry in stored}
    if not isinstance(templates, dict) or not all(isinstance(text, str) for text in (*templates, *templates.values())):
        raise StrataError('a chat_template is a string, or a list of objects with a "name" and a "template".')
    return {name: template for name, template in templates.items() if template}


def _renders(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    chat = [{"role": "user", "content": _TRIAL_TEXT}]
    try:
        return _TRIAL_TEXT in tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    except (TemplateError, TypeError):
        return False


def _for_text(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    """Some templates of processors, as LLaVA's, render a plain string as nothing. Those are made to take one."""
    adapted = _TEXT_AS_PARTS + template
    return adapted if not _renders(tokenizer, template) and _renders(tokenizer, adapted) else template


def _set_templates(tokenizer: PreTrainedTokenizerBase, templates: Templates) -> None:
    if templates:
        tokenizer.chat_template = templates[_DEFAULT] if templates.keys() == {_DEFAULT} else templates


def _add_response_schema(tokenizer: PreTrainedTokenizerBase, settings: dict[str, Any]) -> None:
    """Both forms are saved with the tokenizer. transformers reads the first, and its earlier versions the second."""
    tokenizer.response_template = tokenizer.response_template or settings.get("response_template")
    if settings.get("response_schema"):
        tokenizer.init_kwargs.setdefault("response_schema", settings["response_schema"])


def add_processor_templates(tokenizer: PreTrainedTokenizerBase, find: Find) -> None:
    """Give a tokenizer that has no default template that of the source's processor."""
    for name in _PROCESSOR_FILES:
        if _DEFAULT in (templates := _by_name(tokenizer.chat_template)):
            return
        settings = _settings(find(name))
        stored = _by_name(settings.get("chat_template"))
        _set_templates(tokenizer, {key: _for_text(tokenizer, text) for key, text in stored.items()} | templates)
        _add_response_schema(tokenizer, settings)


def add_templates(tokenizer: PreTrainedTokenizerBase, files: Mapping[str, Path], find: Find) -> None:
    """Give `tokenizer` the source's templates: its Jinja files, or else its own config's, or else the processor's.

    A template that was generated for it, as for tekken.json, stays only if the source stores none.

    Args:
        files: The tokenizer's own, by their names in the source.
        find: For the processor's, which are asked for only if need be.
    """
    generated, settings = tokenizer.chat_template, _settings(files.get(_TOKENIZER_CONFIG))
    names = {CHAT_TEMPLATE_FILE: _DEFAULT} | {file: Path(file).stem for file in named_template_files(files)}
    templates = {name: files[file].read_text(encoding="utf-8") for file, name in names.items() if file in files}
    if not templates.get(_DEFAULT):
        templates = _by_name(settings.get("chat_template")) | _by_name(templates)
    tokenizer.chat_template = None
    _set_templates(tokenizer, templates)
    _add_response_schema(tokenizer, settings)
    add_processor_templates(tokenizer, find)
    tokenizer.chat_template = tokenizer.chat_template or generated
