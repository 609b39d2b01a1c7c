"""Decoder layers for the CPU, compiled by Numba. They know tensors and addresses, and none of the model's classes."""

from strata.kernels.cpu.attention import AttentionPass, Heads, Sparse
from strata.kernels.cpu.attribution import attribute, tile_bands
from strata.kernels.cpu.codec import Calibrated, Codec
from strata.kernels.cpu.decoder import Layer, Pass, Shape, linear, norm, tabulate
from strata.kernels.cpu.frozen import frozen_linear, is_faster_than_torch
from strata.kernels.cpu.frozen_attention import frozen_attention, suits_gradients, tile_mask
from strata.kernels.cpu.integer_linear import takes_integers
from strata.kernels.cpu.readiness import why_not

__all__ = [
    "AttentionPass",
    "Calibrated",
    "Codec",
    "Heads",
    "Layer",
    "Pass",
    "Shape",
    "Sparse",
    "attribute",
    "frozen_attention",
    "frozen_linear",
    "is_faster_than_torch",
    "linear",
    "norm",
    "suits_gradients",
    "tabulate",
    "takes_integers",
    "tile_bands",
    "tile_mask",
    "why_not",
]  # fmt: skip
