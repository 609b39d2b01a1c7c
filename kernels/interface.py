"""Decoder layers for the CPU, compiled by Numba. They know tensors and addresses, and nothing of the model's classes.

A checkpoint carries its own copy of the code that calls these names, which may be older or newer than this package.
It calls them only if `INTERFACE` is the number that it was written for, so raise that whenever their meaning changes.
What only adds to them gets a name in `EXTENSIONS`, which the first package of this interface did not have.

This folder must have no `__init__.py`. With one, a Python that starts in the checkout would take it for Hugging Face's
`kernels` package, which transformers imports.
"""

from strata.kernels.attention import AttentionPass, Codes, Heads, Sparse
from strata.kernels.codec import Calibrated, Codec
from strata.kernels.decoder import Group, Layer, LowBit, Pass, Shape, linear, norm, tabulate
from strata.kernels.frozen import frozen_linear, outruns_torch
from strata.kernels.frozen_attention import frozen_attention, suits_gradients, tile_mask
from strata.kernels.integer_linear import takes_integers
from strata.kernels.readiness import suits, takes

INTERFACE = 1
EXTENSIONS = frozenset({
    "groups",  # `Group`, and `Layer.groups`
    "codecs",  # `Heads` and `Layer.heads`, `Codes`, `Codec` and `Calibrated`, and `takes`
    "tables",  # `tabulate`, a table and a range of its layers in `Pass.run`, and `norm`
    "attention",  # `AttentionPass`
    "int8",  # scales in `Layer.weights` and in `linear`, and `Shape.has_int8`
    "pairs",  # `takes_integers` and `frozen_linear`
    "gradients",  # `frozen_attention` with `suits_gradients` and `tile_mask`
    "products",  # `outruns_torch`
    "growth",  # `move_stores` of a table from `tabulate`
})  # fmt: skip

__all__ = [
    "EXTENSIONS", "INTERFACE", "AttentionPass", "Calibrated", "Codec", "Codes", "Group", "Heads", "Layer", "LowBit",
    "Pass", "Shape", "Sparse", "frozen_attention", "frozen_linear", "linear", "norm", "outruns_torch", "suits",
    "suits_gradients", "tabulate", "takes", "takes_integers", "tile_mask",
]  # fmt: skip
