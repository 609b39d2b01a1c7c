"""The recalling model with a tokenizer of whole words, and questions that it can answer: what followed a word."""

import json
import re
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from strata.eval import tasks

from helpers.recalling import VOCAB, recalling_model

TEMPLATE = "<s>{% for message in messages %} {{ message.role }} {{ message.content }}{% endfor %} "
FILLERS = 300
ALL_LOCAL = [["LOCAL"] * 4] * 2
KEEPS_COPYING = [["LOCAL"] * 4, ["LOCAL", "LOCAL", "GLOBAL", "LOCAL"]]


def word_tokenizer(chat_template=TEMPLATE):
    wordings = re.sub("#.*", "", Path(tasks.__file__).with_name("builtin.yaml").read_text())
    words = ["<s>", "<unk>", "Question", "Answer", *re.findall(r"\w+|[^\w\s]", wordings), *map(str, range(102, 1000))]
    words = list(dict.fromkeys(words + [f"w{number}" for number in range(VOCAB)]))[:VOCAB]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    assert f"w{FILLERS}" in words
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=chat_template)


def save_answering(folder):
    torch.manual_seed(0)
    recalling_model().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def fillers(count, length=260, seed=0):
    """Lists of words that never repeat."""
    generator = torch.Generator().manual_seed(seed)
    return [[f"w{n}" for n in torch.randperm(FILLERS, generator=generator)[:length].tolist()] for _ in range(count)]


def filler_texts(count, seed=0):
    return [" ".join(words) for words in fillers(count, seed=seed)]


def records(contexts=8, each=2, length=80, seed=1):
    """Each asks for the word after one that lies beyond a window of 32."""
    return [
        {"prompt": " ".join([*words, words[place]]), "answer": words[place + 1]}
        for words in fillers(contexts, length, seed)
        for place in range(10, 10 + 4 * each, 4)
    ]


def write_records(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_plan(path, head_modes, sinks=4):
    Path(path).write_text(json.dumps({"head_modes": head_modes, "local_window": 32, "sink_tokens": sinks}))
    return path
