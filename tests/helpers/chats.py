"""Conversations, and a template that ends each turn with a special token."""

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
