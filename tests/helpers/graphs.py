"""Graphs for tiny models, the oracle that the adapter is held against, and a tiny model that can learn cases."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from strata.graph import wording

from helpers.sources import stock_model, texts
from helpers.tiny import tiny_model

PROGRAMS = [["ARG0"], ["ARG1"], None, ["ARG1", "ARG0"], ["ARG2"], ["ARG1", "ARG1"]]
ROLES = ["ARG0", "ARG1", "ARG2"]


def graph_model(**overrides):
    """Its adapter is random, and strong enough that any wrong read moves the logits."""
    return tiny_model(**{"graph_programs": PROGRAMS, "graph_state_size": 10, "graph_gate_size": 7} | overrides)


def simple_graph(start=20, end=None, **roles):
    return {
        "nodes": [{"id": "n1", "token": 3}, {"id": "n2", "token": 5}, {"id": "n3", "token": 8}],
        "events": [{"id": "e1", "roles": roles or {"ARG0": "n1", "ARG1": "n2"}}],
        "scopes": [{"event": "e1", "start": start, "end": end}],
    }


def random_graph(length, seed):
    """With cycles, shared anchors, untyped edges, reads of the future, and scopes that touch or stay open."""
    rng = random.Random(seed)
    nodes = [{"id": f"n{i}", "token": rng.randrange(length)} for i in range(6)]
    ids = [node["id"] for node in nodes] + ["e0", "e1", "e2"]
    events = [
        {
            "id": f"e{i}",
            "roles": {role: rng.choice(ids) for role in rng.sample(ROLES, rng.randint(1, 3))},
            "node": rng.choice([None, "n0"]),
            "untyped": rng.sample(ids, rng.choice([0, 0, 2])),
        }
        for i in range(3)
    ]
    starts = sorted(rng.sample(range(length), 3))
    scopes = [
        {"event": f"e{rng.randrange(3)}", "start": start, "end": rng.choice([None, rng.randint(start + 1, after)])}
        for start, after in zip(starts, [*starts[1:], length], strict=True)
    ]
    return {"nodes": nodes, "events": events, "scopes": rng.sample(scopes, 3)}


@torch.no_grad()
def oracle_graph_logits(model, ids, graph):
    """One unpadded row, a token at a time, with the rules spelled out apart from the product's."""
    adapter, kept = model.model.graph_adapter, []
    with model.model.norm.register_forward_pre_hook(lambda _, args: kept.append(args[0][0])):
        model(ids[None], use_cache=False)
    hidden, embeds = kept[0], model.model.embed_tokens(ids)
    anchors, events = {n["id"]: n["token"] for n in graph["nodes"]}, {e["id"]: e for e in graph["events"]}

    def read(name, program, token):
        if not program:
            node = events[name].get("node") if name in events else name
            is_seen = node is not None and anchors[node] <= token
            return adapter.write(embeds[anchors[node]], hidden[anchors[node]]) if is_seen else 0
        if name not in events:
            return 0
        event = events[name]
        targets = [event["roles"][program[0]]] if program[0] in event["roles"] else event.get("untyped", [])
        return sum(read(target, program[1:], token) / len(targets) for target in targets)

    output = hidden.clone()
    for token in range(len(ids)):
        scope = max((s for s in graph["scopes"] if s["start"] <= token), key=lambda s: s["start"], default=None)
        if scope is None or token >= (scope["end"] or len(ids)):
            continue
        words = adapter.gate.words(embeds[max(scope["start"], token - 31) : token + 1].flip(0))
        padded = torch.nn.functional.pad(words, (0, 0, 0, 32 - len(words)))
        weights = adapter.gate(hidden[token][None], padded[None], torch.tensor([len(words)]))[0].softmax(0)
        reads = [read(scope["event"], program, token) for program in PROGRAMS if program]
        total = sum(weight * state for weight, state in zip(weights, reads, strict=False))
        output[token] = adapter.add(hidden[token], total + torch.zeros(model.config.graph_state_size))
    return model.lm_head(model.model.norm(output))


def prose(count, seed=0):
    return texts(count, words=520, seed=seed)


def case_tokenizer():
    """It spells the cases' own words, and some hundred of the prose's, as single tokens."""
    names = [*wording.ROLE_WORDS.values(), *wording.EVENT_NOUNS, *(noun.title() for noun in wording.EVENT_NOUNS)]
    lines = [
        *dict.fromkeys(wording.QUESTIONS),
        *wording.NEW_QUESTIONS,
        *names,
        *(f" {name}" for name in names),
        " had and's",
    ]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1200, special_tokens=["<eos>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    backend.train_from_iterator(prose(20) + lines * 40, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def save_case_source(folder, tied=True):
    """A random stock Llama with 8 query heads in 4 groups. Its context of 384 gives a window of 48."""
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4}
    settings = {"vocab_size": 1200, "max_position_embeddings": 384, "tie_word_embeddings": tied}
    stock_model(**sizes, **settings, initializer_range=0.1).save_pretrained(folder)
    case_tokenizer().save_pretrained(folder)
    return folder


def treebank(count, seed=0, propbank=True):
    """CoNLL-U of sentences such as "kazu mitor elan .", where the second word is the verb."""
    rng, blocks = random.Random(seed), []
    for _ in range(count):
        words = texts(1, words=4, seed=rng.random())[0].split()
        rows = zip(words, ["nsubj", "root", "obj", "obl:tmod"], ["ARG0", "V", "ARG1", "ARGM-TMP"], strict=True)
        lines = [f"# text = {' '.join(words)}"]
        for number, (word, relation, role) in enumerate(list(rows), 1):
            is_verb = role == "V"
            cells = [
                number,
                word,
                word,
                "VERB" if is_verb else "NOUN",
                "_",
                "_",
                0 if is_verb else 2,
                relation,
                "_",
                "_",
            ]
            lines.append("\t".join(map(str, cells + ([f"{word}.01" if is_verb else "_", role] if propbank else []))))
        blocks.append("\n".join(lines) + "\n\n")
    return "".join(blocks)


# Keywords of `train_graph` for a short run.
SMALL = {"training_examples": 100, "semantic_examples": 30, "documents": 8, "margin": 2}


def save_training_inputs(folder):
    """`stock`, a model that can learn cases, and `train.jsonl` and `confirm.jsonl`."""
    save_case_source(folder / "stock")
    for seed, name in enumerate(("train", "confirm")):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in prose(12, seed)))
    return folder
