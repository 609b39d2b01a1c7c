"""A chat model that says what it is told to: each token follows from the one before it alone."""

from itertools import pairwise

import torch
from tokenizers import AddedToken

from helpers.sources import stock_model, tiny_tokenizer

PLAIN = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}<eos>{% endfor %}{% if add_generation_prompt %}<go>"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
STEPS = [f" step{number}" for number in range(40)]


def save_scripted(folder, script, template=PLAIN, special=(), vocabulary=()):
    """After any token of `script` comes the next one. Models with one `vocabulary` have the same tokenizer."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    words = [word for word in dict.fromkeys([*vocabulary, *script]) if word != "<eos>"]
    tokenizer.add_tokens([AddedToken(word, special=word in special, normalized=False) for word in words])
    model = stock_model(vocab_size=400, hidden_size=64, max_position_embeddings=512)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.fill_(1)
            elif name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                parameter.zero_()
        for channel, (token, following) in enumerate(pairwise(tokenizer.convert_tokens_to_ids(script))):
            model.model.embed_tokens.weight[token] = torch.eye(64)[channel]
            model.lm_head.weight[following, channel] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
