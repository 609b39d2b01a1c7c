"""A decoder as the release describes it, in plain torch. It shares no code with Strata.

Each function computes from a state dict as it is stored, so the split one never puts its heads back in order.
"""

import torch

EPS = 1e-5


def _norm(x, weight):
    return x * (x.pow(2).mean(-1, keepdim=True) + EPS).rsqrt() * weight


def _swiglu(gate, up):
    return gate * gate.sigmoid() * up


def _attend(q, k, v, size, windows):
    """Head after head. `windows` has each head's window, or None."""
    back = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    outputs = [q[..., :0]]
    for head, window in enumerate(windows):
        part = slice(head * size, (head + 1) * size)
        scores = q[..., part] @ k[..., part].transpose(1, 2) / size**0.5
        hidden = (back < 0) | (back >= (window or q.shape[1]))
        outputs.append(scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v[..., part])
    return torch.cat(outputs, -1)


def fused_logits(w, modes, window, ids):
    x = w["tok_emb.weight"][ids] + w["pos_emb.weight"][: ids.shape[1]]
    for layer, row in enumerate(modes):
        p = f"blocks.{layer}."
        q, k, v = (_norm(x, w[p + "norm1.weight"]) @ w[p + "attn.qkv.weight"].T).chunk(3, -1)
        windows = [None if mode == "GLOBAL" else window for mode in row]
        x = x + _attend(q, k, v, x.shape[-1] // len(row), windows) @ w[p + "attn.proj.weight"].T
        h = _norm(x, w[p + "norm2.weight"])
        x = x + _swiglu(h @ w[p + "ffn.w1.weight"].T, h @ w[p + "ffn.w3.weight"].T) @ w[p + "ffn.w2.weight"].T
    return _norm(x, w["norm_f.weight"]) @ w["head.weight"].T


def split_logits(w, modes, window, ids):
    x = w["embed_tokens.weight"][ids] + w["position_embedding"][:, : ids.shape[1]]
    for layer, row in enumerate(modes):
        p, size = f"layers.{layer}.", x.shape[-1] // len(row)
        h, groups = _norm(x, w[p + "attn_norm.scale"]), []
        for group, reach in (("global", None), ("local", window)):
            if p + f"attention.{group}_q_proj.weight" in w:
                q, k, v = (h @ w[p + f"attention.{group}_{name}_proj.weight"].T for name in "qkv")
                groups.append(_attend(q, k, v, size, [reach] * (q.shape[-1] // size)))
        x = x + torch.cat(groups, -1) @ w[p + "attention.out_proj.weight"].T
        gate, up = (_norm(x, w[p + "mlp_norm.scale"]) @ w[p + "mlp.gate_up_proj.weight"].T).chunk(2, -1)
        x = x + _swiglu(gate, up) @ w[p + "mlp.down_proj.weight"].T
    return _norm(x, w["final_norm.scale"]) @ w["lm_head.weight"].T


def random_weights(modes, width, inner, vocab, positions):
    """In the fused naming. Its predictions are sharp, and its local heads matter little, as in a real export."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, scale=None):
        return torch.randn(*shape, generator=generator) * (scale or shape[-1] ** -0.5)

    w = {"tok_emb.weight": normal(vocab, width, scale=1), "pos_emb.weight": normal(positions, width, scale=1)}
    for layer, row in enumerate(modes):
        p = f"blocks.{layer}."
        loudness = torch.tensor([1 if mode == "GLOBAL" else 0.02 for mode in row]).repeat_interleave(width // len(row))
        w[p + "norm1.weight"], w[p + "norm2.weight"] = 1 + normal(width, scale=0.2), 1 + normal(width, scale=0.2)
        w[p + "attn.qkv.weight"], w[p + "attn.proj.weight"] = normal(3 * width, width), normal(width, width) * loudness
        w[p + "ffn.w1.weight"], w[p + "ffn.w3.weight"] = normal(inner, width), normal(inner, width)
        w[p + "ffn.w2.weight"] = 2 * normal(width, inner)
    return w | {"norm_f.weight": 1 + normal(width, scale=0.2), "head.weight": 6 * normal(vocab, width)}


def export_split(w, modes):
    """The same weights in the other naming, with each layer's global heads first and its local ones apart."""
    out = {"embed_tokens.weight": w["tok_emb.weight"], "position_embedding": w["pos_emb.weight"][None]}
    for layer, row in enumerate(modes):
        old, p = f"blocks.{layer}.", f"layers.{layer}."
        proj = w[old + "attn.proj.weight"]
        is_global = torch.tensor([mode == "GLOBAL" for mode in row]).repeat_interleave(len(proj) // len(row))
        for group, rows in (("global", is_global), ("local", ~is_global)):
            for name, matrix in zip("qkv", w[old + "attn.qkv.weight"].chunk(3), strict=True):
                if rows.any():
                    out[p + f"attention.{group}_{name}_proj.weight"] = matrix[rows]
        out[p + "attention.out_proj.weight"] = torch.cat([proj[:, is_global], proj[:, ~is_global]], 1)
        out[p + "attn_norm.scale"], out[p + "mlp_norm.scale"] = w[old + "norm1.weight"], w[old + "norm2.weight"]
        out[p + "mlp.gate_up_proj.weight"] = torch.cat([w[old + "ffn.w1.weight"], w[old + "ffn.w3.weight"]])
        out[p + "mlp.down_proj.weight"] = w[old + "ffn.w2.weight"]
    return out | {"final_norm.scale": w["norm_f.weight"], "lm_head.weight": w["head.weight"]}


def sample(w, modes, count, length):
    """Text that the dense model finds likely, as its training text would be."""
    generator, dense = torch.Generator().manual_seed(1), [["GLOBAL"] * len(row) for row in modes]
    ids = torch.arange(count)[:, None] + 3
    while ids.shape[1] < length:
        probabilities = fused_logits(w, dense, None, ids)[:, -1].softmax(-1)
        ids = torch.cat([ids, torch.multinomial(probabilities, 1, generator=generator)], 1)
    return ids
