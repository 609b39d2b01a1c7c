"""A tiny model that recalls through one known head, which its text never needs."""

import torch
from torch.nn import functional as F

from helpers.tiny import tiny_model

VOCAB, CONTEXT, CODE = 2000, 256, 64
COPYING = 6  # head 2 of layer 1
TOKEN, POSITION, PREVIOUS, OUTPUT = (slice(CODE * i, CODE * (i + 1)) for i in range(4))
ONE, FIRST = 4 * CODE, 4 * CODE + 1  # a constant, and a mark on position 0


@torch.no_grad()
def recalling_model(dtype=torch.float32):
    """Head 0.0 notes each token's predecessor. Head 1.2 finds the token after the current one, and copies it.

    With nothing to find, it rests on the first token. The other heads add noise to the output, more by their number.
    """
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": CODE + 2}
    model = tiny_model(
        dtype,
        **shape,
        vocab_size=VOCAB,
        hidden_size=4 * CODE + 2,
        intermediate_size=2,
        max_position_embeddings=CONTEXT,
        position_embedding="learned",
        norm_type="rms",
        head_modes=None,
        local_window=32,
        sink_tokens=4,
    )
    for name, parameter in model.named_parameters():
        parameter.fill_((4 * CODE) ** -0.5 * 2 if "norm" in name else 0)  # a state of length 2 passes unchanged
    tokens, shift = F.normalize(torch.randn(VOCAB, CODE, dtype=dtype)), torch.linalg.qr(torch.randn(CODE, CODE)).Q
    embed, place, eye = model.model.embed_tokens.weight, model.model.embed_positions.weight, torch.eye(CODE)
    embed[:, TOKEN], embed[:, ONE], place[0, FIRST] = tokens, 1, 0.1
    place[:, POSITION] = torch.stack([shift.matrix_power(position)[:, 0] for position in range(CONTEXT)])
    model.lm_head.weight[:, OUTPUT] = 20 * tokens

    for number in range(8):
        attention, first = model.model.layers[number // 4].self_attn, number % 4 * (CODE + 2)
        rows = slice(first, first + CODE)
        attention.v_proj.weight[rows, TOKEN] = eye
        if number == 0:
            attention.q_proj.weight[rows, POSITION], attention.k_proj.weight[rows, POSITION] = 500 * eye, shift
            attention.o_proj.weight[PREVIOUS, rows] = eye
        elif number == COPYING:
            attention.q_proj.weight[rows, TOKEN], attention.k_proj.weight[rows, PREVIOUS] = 500 * eye, eye
            attention.q_proj.weight[first + CODE, ONE], attention.k_proj.weight[first + CODE, FIRST] = 500, 7.5
            attention.o_proj.weight[OUTPUT, rows] = eye
        else:
            attention.o_proj.weight[OUTPUT, rows] = 0.02 * number * torch.randn(CODE, CODE)
    embed[0, TOKEN] = 0
    return model


def documents(count, seed=0):
    """Token ids that begin with 0, and never repeat."""
    generator = torch.Generator().manual_seed(seed)
    return [[0, *(torch.randperm(VOCAB - 1, generator=generator)[: CONTEXT - 1] + 1).tolist()] for _ in range(count)]
