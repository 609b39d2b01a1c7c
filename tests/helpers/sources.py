"""Tiny stock models of every family, a real tokenizer, and text for it."""

import base64
import copy
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHAT_TEMPLATE = "{% for message in messages %}[{{ message.role }}] {{ message.content }}\n{% endfor %}"
_SHARED = {"vocab_size": 320, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
_GPT2 = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 128}
_ROTARY = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}


def stock_model(model_type="llama", **overrides):
    settings = _SHARED | (_GPT2 if model_type == "gpt2" else _ROTARY) | copy.deepcopy(overrides)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    with torch.no_grad():  # fresh biases are 0 and fresh norms 1, which would hide a misplaced one
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def texts(count, words=150, seed=0):
    rng = random.Random(seed)
    syllables = ["ka", "zu", "mi", "tor", "el", "an", "qi", "pos", "ü", "ж"]
    return [" ".join("".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(words)) for _ in range(count)]


def tiny_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<eos>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    backend.train_from_iterator(texts(5), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=CHAT_TEMPLATE)


def write_tekken(folder):
    tokens = [bytes([byte]) for byte in range(256)] + [b"ka", b"zu", b"kazu", b" kazu", b"uM"]
    pattern = r" ?\p{Lu}?\p{Ll}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+|\p{L}"
    sizes = {"num_vocab_tokens": 261, "default_vocab_size": 291, "default_num_special_tokens": 30}
    vocab = [{"rank": i, "token_bytes": base64.b64encode(t).decode(), "token_str": None} for i, t in enumerate(tokens)]
    (folder / "tekken.json").write_text(
        json.dumps({"config": {"pattern": pattern, "version": "v3", **sizes}, "vocab": vocab})
    )


def save_source(folder, model=None):
    (stock_model() if model is None else model).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
