"""The low-bit code of one token's key or value, after TurboQuant (Zandieh and others, arXiv 2504.19874).

A fixed rotation spreads a vector's energy, so that its channels look Gaussian. Each is then rounded to the best levels
for a Gaussian. A row of bytes holds the codes, lowest bits first, and then one bfloat16 scale. A code's top bit is its
sign. float16 would not do for the scale, since a large outlier overflows it.
"""

import math
from functools import cache, lru_cache

import torch
from torch.nn import functional as F

from .configuration_strata import Quantization, read_centers
from .step_strata import making_constants

SCALE_BYTES = 2
_SEED = 0
_NEWTON_STEPS = 12
_FAR = 40.0  # stands for infinity: the Gaussian's density is 0 there


def row_bytes(head_dim: int, bits: int) -> int:
    return -(-head_dim * bits // 8) + SCALE_BYTES


@cache
def lloyd_max_levels(bits: int) -> torch.Tensor:
    """The positive half of the `2**bits` levels that round a unit Gaussian with the least squared error.

    Each is the mean of the values nearest to it. Iterating that takes thousands of steps at 8 bits, so Newton's method
    solves it, from the spacing that is best in the limit of many levels.
    """
    with making_constants(), torch.device("cpu"):
        count = 2 ** (bits - 1)
        levels = math.sqrt(3) * torch.special.ndtri(0.5 + (torch.arange(count).double() + 0.5) / (2 * count))
        for _ in range(_NEWTON_STEPS):
            edges = F.pad(F.pad((levels[1:] + levels[:-1]) / 2, (1, 0)), (0, 1), value=_FAR)
            density, mass = (-edges.square() / 2).exp() / math.sqrt(2 * math.pi), -torch.special.ndtr(-edges).diff()
            means = -density.diff() / mass
            below = (density[:-1] * (means - edges[:-1]) / mass)[1:] / 2  # how a mean follows the level below it
            above = (density[1:] * (edges[1:] - means) / mass)[:-1] / 2
            slopes = below.diag(-1) + above.diag(1) + (F.pad(below, (1, 0)) + F.pad(above, (0, 1)) - 1).diag()
            levels = levels - torch.linalg.solve(slopes, means - levels)
        return levels


@cache
def rotation_matrix(head_dim: int) -> torch.Tensor:
    """To multiply rows by: random signs and a Hadamard transform, or for other widths a random orthogonal matrix."""
    with making_constants(), torch.device("cpu"):
        draws = torch.randn(head_dim, head_dim, dtype=torch.float64, generator=torch.Generator().manual_seed(_SEED))
        if head_dim & (head_dim - 1):
            basis, triangle = torch.linalg.qr(draws)
            return (basis * triangle.diag().sign()).contiguous()
        hadamard = draws.new_ones(1, 1)
        while len(hadamard) < head_dim:
            hadamard = torch.kron(draws.new_tensor([[1, 1], [1, -1]]), hadamard)
        return draws[:, :1].sign() * hadamard / math.sqrt(head_dim)


def _word(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    return 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)


def _regroup(parts: torch.Tensor, count: int, width: int, new_count: int, new_width: int) -> torch.Tensor:
    """Join each `count` parts of `width` bits to a word, and cut that up anew."""
    if width == new_width:
        return parts.int()
    parts = F.pad(parts.int(), (0, -parts.shape[-1] % count)).unflatten(-1, (-1, count))
    places = torch.arange(max(count, new_count), dtype=torch.int32, device=parts.device)
    words = (parts << width * places[:count]).sum(-1, keepdim=True, dtype=torch.int32)
    return (words >> new_width * places[:new_count] & 2**new_width - 1).flatten(-2)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """`[..., channels]` codes as bytes."""
    count, size = _word(bits)
    return _regroup(codes, count, bits, size, 8)[..., : -(-codes.shape[-1] * bits // 8)].to(torch.uint8)


def unpack(packed: torch.Tensor, bits: int, channels: int) -> torch.Tensor:
    count, size = _word(bits)
    return _regroup(packed, size, 8, count, bits)[..., :channels]


class Codec:
    """For vectors that are rotated already. It computes in `dtype`, which is at least float32."""

    def __init__(self, bits: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        self.bits, self.head_dim = bits, head_dim
        positive = (lloyd_max_levels(bits) / math.sqrt(head_dim)).to(device, dtype)
        self.edges = (positive[1:] + positive[:-1]) / 2
        self.levels = torch.cat([positive, -positive])  # by code

    def encode(self, vectors: torch.Tensor) -> torch.Tensor:
        """`[..., head_dim]` as rows of bytes. A row keeps its vector's length. No gradient passes."""
        vectors = vectors.detach().to(self.levels.dtype)
        peak = vectors.abs().amax(-1, keepdim=True)  # divided out first, or the squares could overflow
        shrunk = vectors / peak.masked_fill(peak == 0, 1)
        length = torch.linalg.vector_norm(shrunk, dim=-1, keepdim=True)
        sizes = torch.bucketize((shrunk.abs() / length.clamp(min=1)).contiguous(), self.edges, out_int32=True)
        scale = peak * (length / torch.linalg.vector_norm(self.levels[sizes], dim=-1, keepdim=True))
        word = scale.clamp(max=torch.finfo(torch.bfloat16).max).to(torch.bfloat16).view(torch.int16).int()
        codes = pack(sizes + (vectors < 0) * 2 ** (self.bits - 1), self.bits)
        return torch.cat([codes, (word & 255).to(torch.uint8), (word >> 8 & 255).to(torch.uint8)], dim=-1)

    def decode(self, rows: torch.Tensor) -> torch.Tensor:
        scale = (rows[..., -2:-1].int() << 16 | rows[..., -1:].int() << 24).view(torch.float32)
        return self.levels[unpack(rows[..., :-SCALE_BYTES], self.bits, self.head_dim)] * scale


class Coder:
    """The basis that a model's attention works in, and its two codecs.

    Rotating queries and keys alike leaves the scores as they are, and a center that is taken from all of a head's keys
    leaves their softmax. So exact tokens are stored in this basis too, and no key or value is ever rotated back.
    """

    def __init__(self, quantization: Quantization, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        self.rotation = rotation_matrix(head_dim).to(device, dtype)
        self.centers = read_centers(quantization.centers, quantization.shape)[..., :head_dim].to(device, dtype)
        self.codecs = [
            Codec(bits, head_dim, device, dtype) for bits in (quantization.key_bits, quantization.value_bits)
        ]

    def rotate(self, states: torch.Tensor) -> torch.Tensor:
        return states.to(self.rotation.dtype) @ self.rotation

    def rotate_states(self, layer_idx: int, states: list[torch.Tensor]) -> list[torch.Tensor]:
        """Keys and values as the cache stores them exact."""
        keys, values = states
        centers = self.centers[layer_idx, : keys.shape[1], None]
        return [self.rotate(state).to(values.dtype) for state in (keys - centers, values)]

    def encode(self, states: list[torch.Tensor]) -> list[torch.Tensor]:
        return [codec.encode(state) for codec, state in zip(self.codecs, states, strict=True)]


@lru_cache(maxsize=32)
def find_coder(quantization: Quantization, head_dim: int, device: torch.device, dtype: torch.dtype) -> Coder:
    with making_constants():
        return Coder(quantization, head_dim, device, torch.promote_types(dtype, torch.float32))
