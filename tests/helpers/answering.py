"""The recalling model with a tokenizer of whole words, and questions that it can answer: what followed a word."""

import json
import re
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from strata.eval import tasks

from helpers.recalling import CODE, FIRST, ONE, OUTPUT, VOCAB, recalling_model

TEMPLATE = "<s>{% for message in messages %} {{ message.role }} {{ message.content }}{% endfor %} "
FILLERS = 300
ALL_LOCAL = [["LOCAL"] * 4] * 2
KEEPS_COPYING = [["LOCAL"] * 4, ["LOCAL", "LOCAL", "GLOBAL", "LOCAL"]]


def word_tokenizer(chat_template=TEMPLATE, added=()):
    """Random tokens are never drawn from the `added` words."""
    wordings = re.sub("#.*", "", Path(tasks.__file__).with_name("builtin.yaml").read_text())
    words = [
        "<s>",
        "<unk>",
        "Question",
        "Answer",
        *added,
        *re.findall(r"\w+|[^\w\s]", wordings),
        *map(str, range(102, 1000)),
    ]
    words = list(dict.fromkeys(words + [f"w{number}" for number in range(VOCAB)]))[:VOCAB]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    assert f"w{FILLERS}" in words
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=chat_template)
    tokenizer.add_tokens([AddedToken(word, single_word=True) for word in added])
    return tokenizer


def save_answering(folder):
    torch.manual_seed(0)
    recalling_model().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def save_copying(folder, rare=(), added=(), chat_template=TEMPLATE):
    """Without noise, and with two heads that copy. One finds only the `rare` words, and KEEPS_COPYING makes it local.

    With nothing to copy it says "Answer". Its replies end at "</s>".
    """
    torch.manual_seed(0)
    model, tokenizer = recalling_model(), word_tokenizer(chat_template, ["</s>", *rare, *added])
    first, last = (layer.self_attn for layer in model.model.layers)
    heads = [slice(number * (CODE + 2), (number + 1) * (CODE + 2)) for number in range(4)]
    first.o_proj.weight[OUTPUT] = last.o_proj.weight[OUTPUT, : heads[2].start] = 0
    for weight in last.q_proj.weight, last.k_proj.weight, last.v_proj.weight, last.o_proj.weight.T:
        weight[heads[3]] = weight[heads[2]]
    mark = OUTPUT.start  # a channel that is empty below the last layer
    model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids(list(rare)), mark] = 0.1
    resting = [head.start + CODE for head in heads[2:]]  # the rows by which a head prefers the first token
    last.k_proj.weight[resting, mark] = torch.tensor([-10.0, 10])
    last.k_proj.weight[resting, FIRST] = torch.tensor([6, 12.8])
    model.lm_head.weight[tokenizer.convert_tokens_to_ids("Answer"), ONE] = 12
    tokenizer.eos_token = "</s>"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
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


def enough_records(seed=1):
    """With which a plan that loses nothing passes."""
    return records(contexts=12, each=8, seed=seed)


def prompts(contexts=8, each=2, seed=1):
    """With no answers. They leave room for short replies only."""
    return [{"prompt": row["prompt"]} for row in records(contexts, each, length=244, seed=seed)]


def write_records(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_plan(path, head_modes, sinks=4):
    Path(path).write_text(json.dumps({"head_modes": head_modes, "local_window": 32, "sink_tokens": sinks}))
    return path
