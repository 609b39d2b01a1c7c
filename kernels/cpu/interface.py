"""Decoder layers for the CPU, compiled by Numba. They know tensors and addresses, and nothing of the model's classes.

A checkpoint carries its own copy of the code that calls these names, which may be older or newer than this package.
It calls them only if `INTERFACE` is the number that it was written for, so raise that whenever their meaning changes.

`kernels/` must have no `__init__.py`. With one, a Python that starts in the checkout would take it for Hugging Face's
`kernels` package, which transformers imports.
"""

from strata.kernels.cpu.attention import AttentionPass, Codes, Heads, Sparse
from strata.kernels.cpu.codec import Calibrated, Codec
from strata.kernels.cpu.decoder import Layer, Pass, Shape, linear, norm, tabulate
from strata.kernels.cpu.frozen import frozen_linear, outruns_torch
from strata.kernels.cpu.frozen_attention import frozen_attention, suits_gradients, tile_mask
from strata.kernels.cpu.integer_linear import takes_integers
from strata.kernels.cpu.readiness import takes

INTERFACE = 2

__all__ = [
    "INTERFACE", "AttentionPass", "Calibrated", "Codec", "Codes", "Heads", "Layer",
    "Pass", "Shape", "Sparse", "frozen_attention", "frozen_linear", "linear", "norm", "outruns_torch",
    "suits_gradients", "tabulate", "takes", "takes_integers", "tile_mask",
]  # fmt: skip
