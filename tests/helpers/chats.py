"""Conversations, and a template that ends each turn with a special token."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from helpers.sources import texts, tiny_tokenizer

CLOSING = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def chat_tokenizer(template=CLOSING):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def turns(*contents, system=None):
    said = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return [{"role": "system", "content": system}, *said] if system else said


def chats(count, words=lambda number: 2 + number % 5, seed=0, system=None):
    """Two questions and two answers each. Under the default, they have about 60 to 100 tokens."""
    return [{"messages": turns(*texts(4, words(i), seed=1000 * seed + i), system=system)} for i in range(count)]


# Found without importing TRL, which takes seconds.
TRL = Path(find_spec("trl").origin).with_name("chat_templates") if find_spec("trl") else None
TRL_NAMES = sorted(path.stem for path in TRL.glob("*.jinja")) if TRL else []


def trl_template(name):
    return (TRL / f"{name}.jinja").read_text(encoding="utf-8")


def tagged_tokenizer(template):
    """One token for each byte, and for each control token that the template spells."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(sorted(set(re.findall(r"<[/|\uff5c\w\u2581]+>|\[/?[A-Z_]+\]", template))))
    tokenizer.chat_template = template
    return tokenizer
