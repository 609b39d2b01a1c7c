"""A first write and output projection, fitted to the embeddings alone, that make a read copy its node's token."""

from typing import Any

import torch

from strata.graph_adapter_strata import GraphAdapter, unit_scale

_MOST_TOKENS = 2**15
_RIDGE = 1e-4  # of the mean variance


def _output_directions(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """For each token, the direction of the residual stream that raises its logit."""
    directions = model.lm_head.weight[tokens].cpu().double() * model.model.norm.weight.cpu()
    return directions - directions.mean(1, keepdim=True) if model.config.norm_type == "layer" else directions


@torch.no_grad()
def fit_copying(adapter: GraphAdapter, model: Any, tokens: torch.Tensor) -> None:
    """Regress the output embeddings of `tokens` on their input embeddings, and whiten the leading directions.

    Whitened, a token's state has a far larger product with its own direction than with any other's. Unwhitened, a
    few frequent tokens would win every read.
    """
    tokens = tokens[:: -(-len(tokens) // _MOST_TOKENS)].to(model.device)
    inputs = unit_scale(model.model.embed_tokens.weight[tokens].cpu().double())
    outputs, mean = _output_directions(model, tokens), inputs.mean(0)
    inputs, outputs = inputs - mean, outputs - outputs.mean(0)
    covariance = inputs.T @ inputs / len(tokens)
    ridge = _RIDGE * covariance.diag().mean() * torch.eye(len(covariance))
    regression = torch.linalg.solve(covariance + ridge, inputs.T @ outputs / len(tokens))
    variances, axes = torch.linalg.eigh(regression.T @ covariance @ regression)
    rank = min(adapter.out_proj.in_features, len(axes))
    whitening = (axes / (variances.clamp(min=0) + _RIDGE * variances.mean()).sqrt())[:, -rank:]
    write = (regression @ whitening).T
    size = (inputs @ write.T @ whitening.T).square().mean().sqrt()
    for parameter in (*adapter.write_proj.parameters(), adapter.out_proj.weight):
        parameter.zero_()
    adapter.write_proj.weight[:rank, : len(mean)] = write
    adapter.write_proj.bias[:rank] = -write @ mean
    adapter.out_proj.weight[:, :rank] = whitening / size  # a whole read is then as large as the residual stream
