"""The quantizer of one token's key or value, and the calibration that it is built from.

It takes out the head's mean, which for a key turns with the token's position, and changes to a basis in which the
channels look Gaussian. Each is then rounded to the best levels for a Gaussian. A row of bytes holds the codes, lowest
bits first, and then one bfloat16 scale. A code's top bit is its sign. float16 would not do for the scale, since a large
outlier overflows it.

With no calibration file the basis is a fixed rotation, as in TurboQuant (Zandieh and others, arXiv 2504.19874).
"""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch.nn import functional as F
from transformers.utils import cached_file

from .configuration_strata import CALIBRATION_FILE, StrataConfig
from .errors_strata import StrataError
from .plan_strata import SCALE_BYTES, WIDTHS, AttentionLayer, Bits, HeadGroup, Quantizer, read_centers
from .saving_strata import Tensors, written_whole
from .step_strata import making_constants

_CODES_IN_FIELD = {2: 4, 3: 4, 4: 2, 5: 2, 6: 2, 8: 1}  # so that no field lies in more than two bytes
_TILE = 64  # channels that one product packs or unpacks
_NUMBERS = {4: torch.int32, 8: torch.int64, 16: torch.complex128}  # by their bytes
_SEED = 0
_NEWTON_STEPS = 12
_FAR = 40.0  # stands for infinity: the Gaussian's density is 0 there
_EVEN_STEP = 0.0308  # between 256 evenly spaced levels that round a unit Gaussian best
TURN = 2**32  # angles are whole parts of a turn, so that every device finds the same at any position

CALIBRATION_VERSION = 1
_VERSION_KEY = "strata_calibration"  # the only one: the order of several would change the file's hash at random
MAX_CALIBRATION_BYTES = 2**31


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
def integer_levels(bits: int) -> tuple[torch.Tensor, float]:
    """A calibration file's positive levels, as whole numbers that suit integer dot products, and their unit."""
    with making_constants(), torch.device("cpu"):
        if bits == 8:
            return torch.arange(1, 256, 2), _EVEN_STEP / 2
        unit = float(lloyd_max_levels(bits)[-1]) / 127
        return (lloyd_max_levels(bits) / unit).round().long(), unit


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


def _regrouping(bits: int, count: int, new_bits: int) -> torch.Tensor:
    """Times this, `count` numbers of `bits` give numbers whose lowest whole `new_bits` are the same string of bits."""
    shifts = bits * torch.arange(count)[:, None] - torch.arange(0, bits * count, new_bits)
    return torch.where((shifts > -bits) & (shifts < new_bits), 2.0 ** shifts.clamp(-bits, new_bits), 0).float()


def _regrouped(numbers: torch.Tensor, weights: torch.Tensor, new_bits: int) -> torch.Tensor:
    """`[tiles, new numbers]`. The product is exact in any precision that a device may use."""
    tiles = numbers.float().reshape(-1, weights.shape[0])
    found = tiles.new_empty(tiles.shape[0], weights.shape[1])
    found.addmm_(tiles, weights, beta=0)  # in place, which autocast leaves alone
    return found.int().bitwise_and_(2**new_bits - 1)


def _look_up(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`table[index]`, for a table of one axis, in a fraction of the time."""
    return table.expand(*index.shape[:-1], -1).gather(-1, index)


class Code(Protocol):
    """`[batch, heads, tokens, head_dim]` as rows of bytes, and back. `index` is `[batch or 1, tokens]`."""

    def encode(self, vectors: torch.Tensor, index: torch.Tensor) -> torch.Tensor: ...

    def decode(self, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor: ...


class Float8:
    """As a serving engine stores FP8 with a scale of 1: what is out of range becomes the largest value."""

    def __init__(self, name: str) -> None:
        self.dtype = getattr(torch, name)

    def encode(self, vectors: torch.Tensor, index: torch.Tensor | None = None) -> torch.Tensor:
        largest = torch.finfo(self.dtype).max
        return vectors.detach().clamp(-largest, largest).to(self.dtype).view(torch.uint8)

    def decode(self, rows: torch.Tensor, index: torch.Tensor | None = None) -> torch.Tensor:
        return rows.view(self.dtype).float()


class Rounded(NamedTuple):
    """Vectors as `levels * scales`."""

    levels: torch.Tensor
    codes: torch.Tensor  # of the levels, in float32
    scales: torch.Tensor  # [..., 1], in bfloat16


class Rounder:
    """Finds each channel's nearest level, in a vector that it has scaled to the length 1.

    A search among the edges between levels is slow. So they are found by a grid with at most one in a cell.

    Args:
        positive: The positive levels on the host, in float64: for all vectors, or for each of the heads.
    """

    def __init__(self, positive: Sequence[torch.Tensor], device: torch.device, dtype: torch.dtype) -> None:
        grids, next_edges, levels, codes = {}, list[torch.Tensor](), [], []
        for count, half in {len(half): half for half in positive}.items():
            rising, size = torch.cat([-half.flip(0), half]), torch.arange(count, device="cpu")
            edges = (rising[1:] + rising[:-1]) / 2
            reach = math.ceil(2 / float(edges.diff().min()))  # cells to a unit
            grids[count] = reach, sum(map(len, next_edges)) + reach + 1
            cells = torch.arange(-reach - 1, reach + 2, device="cpu", dtype=torch.float64)
            below = torch.bucketize((cells - 0.5) / reach, edges)
            # A channel on an edge takes the smaller level, and 0 the positive one.
            edges = edges.to(dtype)
            lowered = edges.nextafter(edges.new_tensor(-math.inf)).clamp(max=-torch.finfo(dtype).tiny)
            next_edges.append(F.pad(torch.where(edges > 0, edges, lowered), (0, 1), value=math.inf)[below])
            sides = torch.stack([below, below + 1], dim=1).flatten().clamp(max=2 * count - 1)
            levels.append(rising[sides])
            codes.append(torch.cat([count + size.flip(0), size])[sides])
        self._next_edge, self._levels = (torch.cat(table).to(device, dtype) for table in (next_edges, levels))
        self._codes = torch.cat(codes).to(device, torch.float32)
        grid = torch.tensor([grids[len(half)] for half in positive], dtype=dtype, device="cpu").to(device)
        self._cells_a_unit, self._origin = grid[0] if len(grids) == 1 else grid.T[:, :, None, None]

    def __call__(self, vectors: torch.Tensor) -> Rounded:
        """Of `[..., head_dim]`, or `[..., heads, tokens, head_dim]`. Each keeps its length. No gradient passes."""
        vectors = vectors.detach().to(self._levels.dtype)
        peak = vectors.abs().amax(-1, keepdim=True)  # divided out first, or the squares could overflow
        units = vectors / peak.masked_fill(peak == 0, 1)
        length = torch.linalg.vector_norm(units, dim=-1, keepdim=True)
        cells = (units.div_(length.clamp(min=1)) * self._cells_a_unit).add_(self._origin).long()
        cells.clamp_(0, len(self._next_edge) - 1)
        sides = units.gt_(_look_up(self._next_edge, cells)).long().add_(cells, alpha=2)
        levels = _look_up(self._levels, sides)
        scales = peak * (length / torch.linalg.vector_norm(levels, dim=-1, keepdim=True))
        scales = scales.clamp(max=torch.finfo(torch.bfloat16).max).to(torch.bfloat16)
        return Rounded(levels, _look_up(self._codes, sides), scales)


class Codec:
    """For vectors that are in their basis already. It computes in `dtype`, which is at least float32."""

    def __init__(
        self, bits: int, head_dim: int, device: torch.device, dtype: torch.dtype, has_integer_levels: bool = False
    ) -> None:
        self.bits, self.head_dim, self.has_integer_levels = bits, head_dim, has_integer_levels
        numbers, unit = integer_levels(bits) if has_integer_levels else (lloyd_max_levels(bits), 1.0)
        self.positive = numbers.double() * unit / math.sqrt(head_dim)
        self.levels = torch.cat([self.positive, -self.positive]).to(device, dtype)  # by code
        self._round = Rounder([self.positive], device, dtype)
        self._prepare_packing()

    def _prepare_packing(self) -> None:
        """A few neighbouring codes form a field, whose levels are one row of a table."""
        bits, count, device = self.bits, _CODES_IN_FIELD[self.bits], self.levels.device
        with torch.device("cpu"):
            codes = torch.arange(2 ** (bits * count))[:, None] >> bits * torch.arange(count) & 2**bits - 1
            tile = _TILE if self.head_dim % _TILE == 0 else self.head_dim
            weights = _regrouping(8, -(-tile * bits // 8), bits * count)
            self._byte_weights = None if bits == 8 else _regrouping(bits, tile, 8).to(device)
        self._table = self.levels[codes.to(device)]
        self._field_weights = None if bits * count == 8 else weights.to(device)
        # A CPU copies a row of the table several times as fast if it poses as one number.
        number = _NUMBERS.get(count * self.levels.itemsize) if device.type == "cpu" else None
        self._numbers = None if number is None else self._table.clone().view(number).flatten()

    def pack(self, codes: torch.Tensor) -> torch.Tensor:
        """`[..., head_dim]` codes as bytes."""
        packed = codes if self._byte_weights is None else _regrouped(codes, self._byte_weights, 8)
        return packed.to(torch.uint8).reshape(*codes.shape[:-1], -(-self.head_dim * self.bits // 8))

    def rows_of(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.pack(codes), scales.view(torch.uint8)], dim=-1)

    def encode(self, vectors: torch.Tensor) -> torch.Tensor:
        """`[..., head_dim]` as rows of bytes."""
        return self.rows_of(*self._round(vectors)[1:])

    def _fields(self, rows: torch.Tensor) -> torch.Tensor:
        """With spare ones behind them. Whole rows are converted, which is several times as fast as a part of each."""
        if self._field_weights is None:
            return rows.long()
        count, size = self._table.shape[1], rows.shape[-1] - SCALE_BYTES
        fields = _regrouped(rows.float().narrow(-1, 0, size), self._field_weights, self.bits * count)
        return fields.long().view(*rows.shape[:-1], -(-8 * size // (self.bits * count)))

    def levels_of(self, rows: torch.Tensor) -> torch.Tensor:
        """`[..., head_dim]`: the rows' vectors, but for their scales."""
        fields = self._fields(rows)
        if self._numbers is None or torch.compiler.is_compiling() or torch.jit.is_tracing():
            levels = F.embedding(fields, self._table).flatten(-2)
        else:
            levels = _look_up(self._numbers, fields).view(self.levels.dtype)
        return levels.narrow(-1, 0, self.head_dim)

    def decode(self, rows: torch.Tensor) -> torch.Tensor:
        scale = (rows[..., -2:-1].int() << 16 | rows[..., -1:].int() << 24).view(torch.float32)
        return self.levels_of(rows) * scale


@dataclass(frozen=True)
class Calibration:
    """A quantizer's tensors, and the file that holds them. A config or a plan writes only that file's SHA-256.

    A layer `L` with KV heads has `L.frequencies`, `[head_dim]`, `L.key_means`, `[kv_heads, 2, head_dim]`, which are
    the factors of each channel's cosine and sine, `L.value_means`, `[kv_heads, head_dim]`, and `L.key_bases` and
    `L.value_bases`, `[kv_heads, head_dim, head_dim]`.
    """

    sha256: str
    data: bytes = field(repr=False, compare=False)
    tensors: Tensors = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.sha256

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (self.data,)

    def __deepcopy__(self, memo: Any) -> "Calibration":
        return self

    @classmethod
    def from_bytes(cls, data: bytes) -> "Calibration":
        with making_constants(), torch.device("cpu"):
            return cls(hashlib.sha256(data).hexdigest(), data, load(data))

    @classmethod
    def of(cls, tensors: Tensors) -> "Calibration":
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        return cls.from_bytes(save(tensors, {_VERSION_KEY: str(CALIBRATION_VERSION)}))

    @classmethod
    def read(cls, path: str | os.PathLike[str], sha256: str | None = None) -> "Calibration":
        """`sha256` is the hash that a config or a plan expects of the file."""
        try:
            if Path(path).stat().st_size > MAX_CALIBRATION_BYTES:
                raise StrataError(f"{path} is larger than a calibration may be, {MAX_CALIBRATION_BYTES >> 30} GiB.")
            with safe_open(path, framework="pt") as file:
                version = (file.metadata() or {}).get(_VERSION_KEY)
            if version is None:
                raise StrataError(f"{path} is no calibration. `strata shrink` writes one beside its plan.")
            if version != str(CALIBRATION_VERSION):
                raise StrataError(
                    f"{path} has version {version!r:.20}, but this code reads {CALIBRATION_VERSION}. "
                    "Upgrade strata-headquotient."
                )
            calibration = cls.from_bytes(Path(path).read_bytes())
        except (OSError, SafetensorError) as error:
            raise StrataError(
                f"{path} cannot be read as a calibration: {error}. Copy the one that was written with the plan."
            ) from error
        if sha256 not in (None, calibration.sha256):
            raise StrataError(
                f"{path} is damaged, or belongs to another plan: its SHA-256 begins with {calibration.sha256[:12]}, "
                f"and not with {sha256!r:.14}. Copy the one that was written with the plan."
            )
        return calibration

    def write(self, path: str | os.PathLike[str]) -> None:
        with written_whole(path) as partial:
            partial.write_bytes(self.data)

    def check(self, layers: Sequence[AttentionLayer]) -> None:
        """Refuse one that was made for another shape of model, or that no code can be built from."""
        shapes: dict[str, tuple[int, ...]] = {}
        for index, (heads, _, size, *_) in enumerate(layers):
            needed = {"frequencies": (size,), "key_means": (heads, 2, size), "value_means": (heads, size)}
            needed |= dict.fromkeys(("key_bases", "value_bases"), (heads, size, size))
            shapes |= {f"{index}.{name}": shape for name, shape in needed.items() if heads}
        found = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        if wrong := sorted(name for name in shapes | found if shapes.get(name) != found.get(name)):
            raise StrataError(
                f"The calibration's {wrong[0]!r:.40} has the shape {found.get(wrong[0])}, where this model needs "
                f"{shapes.get(wrong[0])}. Was it made for another model?"
            )
        for name, tensor in self.tensors.items():
            if not tensor.isfinite().all() or ("bases" in name and torch.linalg.inv_ex(tensor.double())[1].any()):
                raise StrataError(f"The calibration's {name} is not finite, or has no inverse. Calibrate again.")
            if "frequencies" in name and len(tensor.unique()) > len(tensor) // 2 + 1:
                raise StrataError(f"The calibration's {name} do not come in pairs. Calibrate again.")


def load_calibration(config: StrataConfig, **hub_options: Any) -> None:
    """If `config` only names its calibration, read that from the folder or the repository that it came from."""
    if config.calibration is None:
        return
    calibration = config.calibration
    if isinstance(calibration, str):
        try:
            path = cached_file(str(config.name_or_path), CALIBRATION_FILE, **hub_options)
        except OSError as error:
            raise StrataError(
                f"The config names a calibration, but {config.name_or_path} has no {CALIBRATION_FILE} that can be "
                "read. Copy the one that was written with the model."
            ) from error
        calibration = Calibration.read(str(path), calibration)
    calibration.check(config.attention_layers)
    config.calibration = calibration


class CalibratedCodec:
    """For the keys or the values of one group. A row holds `vector @ basis - phases(index) @ means`.

    Args:
        basis: `[heads, head_dim, head_dim]`.
        frequencies: `[head_dim]`, in radians a token.
        means: `[heads, 2, head_dim]`: the factors of each channel's cosine and sine.
        first: The index in its row of the token that a quantized store numbers 0.
    """

    def __init__(
        self, codec: Codec, basis: torch.Tensor, frequencies: torch.Tensor, means: torch.Tensor, first: int
    ) -> None:
        turns, places = (frequencies.double() * (TURN / math.tau)).round().long().unique(return_inverse=True)
        by_frequency = (means.double()[:, :, None] * F.one_hot(places).T).flatten(1, 2)
        self.codec, self.first, self.turns = codec, first, (turns % TURN).to(codec.levels.device)
        self.positions = first, str(codec.levels.device), turns.numpy().tobytes()  # all that `phases` depends on
        self.is_still = not turns.any()  # as the mean of values is, and that of keys under the rotation
        self.basis, self.inverse, self.means = (
            matrix.to(codec.levels).contiguous()
            for matrix in (basis, basis.double().inverse(), by_frequency @ basis.double())
        )

    def phases(self, index: torch.Tensor) -> torch.Tensor:
        """`[..., 2 * frequencies]` for the tokens at `index` of their rows: all cosines, then all sines."""
        angles = (index[..., None] * self.turns & TURN - 1).to(self.means.dtype) * (math.tau / TURN)
        return torch.cat([angles.cos(), angles.sin()], dim=-1)

    def _mean(self, number: torch.Tensor) -> torch.Tensor:
        if self.is_still:
            return self.means[:, :1]
        return self.phases(number + self.first)[:, None] @ self.means

    def residual(self, vectors: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        """What is rounded."""
        return vectors.detach().to(self.basis.dtype) @ self.basis - self._mean(index)

    def encode(self, vectors: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return self.codec.encode(self.residual(vectors, index))

    def decode(self, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return self.decode_in_basis(rows, index) @ self.inverse

    def decode_in_basis(self, rows: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return self.codec.decode(rows) + self._mean(index)


def _rotation_tensors(quantizer: Quantizer, head_dim: int) -> Tensors:
    """The calibration that a plan without one stands for: a rotation for every basis, and any centers of its keys."""
    centers = read_centers(quantizer.centers, quantizer.shape)[..., :head_dim]
    tensors: Tensors = {}
    bases = rotation_matrix(head_dim).expand(centers.shape[1], -1, -1)
    for index, means in enumerate(centers):
        zeros = torch.zeros_like(means)
        layer = {"frequencies": zeros[0], "key_means": torch.stack([means, zeros], dim=1), "value_means": zeros}
        layer |= {"key_bases": bases, "value_bases": bases}
        tensors |= {f"{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def unrotated(states: Sequence[torch.Tensor], centers: torch.Tensor) -> list[torch.Tensor]:
    """Keys and values that were stored in the rotation's basis, the keys less their `centers`, `[heads, head_dim]`."""
    keys, values = (state.cpu().double() @ rotation_matrix(state.shape[3]).T for state in states)
    return [(keys + centers[:, None, : keys.shape[3]]).to(states[0]), values.to(states[1])]


class Coder:
    """A model's codecs, for heads of one size. Exact tokens are none of their business, and stay as they are.

    A calibration file has levels that are whole numbers, and the rotation has Lloyd and Max's own.
    """

    def __init__(
        self,
        quantizer: Quantizer,
        calibration: Calibration | None,
        head_dim: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        if quantizer.calibration and calibration is None:
            raise StrataError(
                f"The config names a calibration, but its tensors are not loaded. `from_pretrained` reads them from "
                f"{CALIBRATION_FILE}; otherwise set `config.calibration = Calibration.read(path)`."
            )
        self._tensors = _rotation_tensors(quantizer, head_dim) if calibration is None else calibration.tensors
        self.has_integer_levels = calibration is not None
        self.by_width = {bits: Codec(bits, head_dim, device, dtype, self.has_integer_levels) for bits in WIDTHS}
        self._codecs: dict[tuple[int, HeadGroup], list[CalibratedCodec]] = {}
        self.joined: dict[Any, Any] = {}  # each layer's codecs for all of its groups at once

    def codecs(self, layer_idx: int, group: HeadGroup) -> Sequence[CalibratedCodec]:
        """For a group's keys and its values. Empty if it quantizes no token."""
        if group.bits is None or group.quantized_window == 0:
            return ()
        if (layer_idx, group) not in self._codecs:
            with making_constants():
                self._codecs[layer_idx, group] = self._build(layer_idx, group, group.bits)
        return self._codecs[layer_idx, group]

    def _build(self, layer_idx: int, group: HeadGroup, bits: Bits) -> list[CalibratedCodec]:
        def of_group(name: str) -> torch.Tensor:
            return self._tensors[f"{layer_idx}.{name}"][list(group.heads)]

        for_keys, for_values = self.by_width[bits[0]], self.by_width[bits[1]]
        frequencies = self._tensors[f"{layer_idx}.frequencies"]
        still = F.pad(of_group("value_means")[:, None], (0, 0, 0, 1))
        return [
            CalibratedCodec(for_keys, of_group("key_bases"), frequencies, of_group("key_means"), group.sinks),
            CalibratedCodec(for_values, of_group("value_bases"), torch.zeros_like(frequencies), still, group.sinks),
        ]


@lru_cache(maxsize=32)
def find_coder(
    quantizer: Quantizer, calibration: Calibration | None, head_dim: int, device: torch.device, dtype: torch.dtype
) -> Coder:
    with making_constants():
        return Coder(quantizer, calibration, head_dim, device, torch.promote_types(dtype, torch.float32))
