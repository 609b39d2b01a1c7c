"""The low-bit code of one vector."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from strata.plan_strata import row_bytes
from strata.quantization_strata import Codec, lloyd_max_levels, rotation_matrix

from helpers.quantization import rounded

WIDTHS = [2, 3, 4, 5, 6, 8]
# Of a unit Gaussian, after Max (1960). The last is the limit for many levels, sqrt(3) pi / 2 over their number squared.
ERRORS = {2: 0.1175, 3: 0.0345, 4: 0.0095, 5: 0.0025, 6: 0.000644, 8: math.sqrt(3) * math.pi / 2 / 4**8}


def codec(bits, head_dim=64, dtype=torch.float32):
    return Codec(bits, head_dim, torch.device("cpu"), dtype)


def relative_error(bits, vectors):
    quantizer, rotated = codec(bits, vectors.shape[1]), vectors @ rotation_matrix(vectors.shape[1]).float()
    return float(
        ((quantizer.decode(quantizer.encode(rotated)) - rotated).square().sum(1) / rotated.square().sum(1)).mean()
    )


def test_the_levels_are_the_published_ones():
    assert lloyd_max_levels(3).tolist() == pytest.approx([0.2451, 0.7560, 1.3439, 2.1519], abs=5e-5)
    expected = [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326]
    assert lloyd_max_levels(4).tolist() == pytest.approx(expected, abs=5e-5)


@pytest.mark.parametrize("bits", WIDTHS)
def test_each_level_is_the_mean_of_its_cell_and_the_error_is_the_least_there_is(bits):
    levels = lloyd_max_levels(bits).numpy()
    edges, error = [0, *(levels[1:] + levels[:-1]) / 2, math.inf], 0
    for level, low, high in zip(levels, edges, edges[1:], strict=False):
        assert stats.truncnorm.mean(low, high) == pytest.approx(level, abs=1e-9)
        error += 2 * integrate.quad(lambda x, c=level: (x - c) ** 2 * math.exp(-x * x / 2), low, high)[0]
    assert error / math.sqrt(2 * math.pi) == pytest.approx(ERRORS[bits], rel=0.01)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("head_dim", [64, 80, 128])
def test_the_error_matches_theory_even_with_outlier_channels(bits, head_dim):
    vectors = torch.randn(4000, head_dim)
    rounding = 2**-16 / 6  # about what the scale's 8 bits add
    assert relative_error(bits, vectors) == pytest.approx(ERRORS[bits] + rounding, rel=0.08)
    vectors[:, [3, 17]] *= 50
    assert relative_error(bits, vectors) < 1.25 * ERRORS[bits]


@given(bits=st.sampled_from(WIDTHS), channels=st.integers(1, 70) | st.just(128), seed=st.integers(0, 99))
def test_codes_are_packed_with_no_spare_byte_and_come_back(bits, channels, seed):
    codes = torch.randint(2**bits, (2, 3, channels), generator=torch.Generator().manual_seed(seed))
    packed = Codec(bits, channels, torch.device("cpu"), torch.float32).pack(codes)
    assert (packed.dtype, packed.shape[-1]) == (torch.uint8, math.ceil(channels * bits / 8))
    number = sum(code << bits * place for place, code in enumerate(codes[0, 0].tolist()))
    assert int.from_bytes(bytes(packed[0, 0].tolist()), "little") == number
    for dtype in (torch.float32, torch.float64):
        table = Codec(bits, channels, torch.device("cpu"), dtype)
        with torch.autocast("cpu"):
            assert torch.equal(table.pack(codes), packed)
            assert torch.equal(table.levels_of(torch.nn.functional.pad(packed, (0, 2))), table.levels[codes])


@pytest.mark.parametrize("has_integer_levels", [False, True])
@pytest.mark.parametrize("head_dim", [8, 128])
@pytest.mark.parametrize("bits", WIDTHS)
def test_each_channel_gets_its_nearest_level(bits, head_dim, has_integer_levels):
    table = Codec(bits, head_dim, torch.device("cpu"), torch.float64, has_integer_levels)
    vectors = torch.randn(200, head_dim, dtype=torch.float64) ** 3
    units = vectors / vectors.norm(dim=-1, keepdim=True)
    nearest = (units[..., None] - table.levels).abs().argmin(-1)
    assert torch.equal(table.levels_of(table.encode(vectors)), table.levels[nearest])


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_default_dtype_does_not_change_a_code(bits):
    vectors = torch.randn(200, 64) ** 3
    torch.set_default_dtype(torch.bfloat16)
    try:
        rows = codec(bits).encode(vectors)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(rows, codec(bits).encode(vectors))


@pytest.mark.parametrize("bits", WIDTHS)
def test_a_channel_of_zero_takes_the_smallest_positive_level(bits):
    table = codec(bits)
    assert torch.equal(table.levels_of(table.encode(torch.eye(64)[0]))[1:], table.levels[:1].expand(63))


def test_three_bits_take_three_and_a_quarter_with_the_scale():
    assert codec(3).encode(torch.randn(64)).nbytes == row_bytes(64, 3) == 64 * 3.25 / 8


@pytest.mark.parametrize("head_dim", [1, 2, 5, 24, 64])
def test_the_rotation_is_orthogonal_and_leaves_the_global_seed_alone(head_dim):
    before, rotation = torch.get_rng_state(), rotation_matrix.__wrapped__(head_dim)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(head_dim, dtype=torch.float64))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.allclose(rotation.abs(), rotation.abs().max()) == (head_dim in (1, 2, 64))


@pytest.mark.parametrize("bits", WIDTHS)
def test_a_row_is_the_nearest_levels_at_the_vectors_length(bits):
    vectors, rotation, quantizer = torch.randn(50, 24).double(), rotation_matrix(24), codec(bits, 24, torch.float64)
    decoded = quantizer.decode(quantizer.encode(vectors @ rotation)) @ rotation.T
    torch.testing.assert_close(decoded, rounded(vectors, bits))
    torch.testing.assert_close(decoded.norm(dim=1), vectors.norm(dim=1), rtol=2**-8, atol=0)


@pytest.mark.parametrize("bits", WIDTHS)
def test_zero_tiny_and_huge_vectors_stay_finite_and_nan_stays_nan(bits):
    quantizer, vector = codec(bits), torch.randn(64)
    assert not quantizer.decode(quantizer.encode(torch.zeros(64))).any()
    for size in (2.0**-100, 2.0**20, 2.0**100):
        assert torch.equal(
            quantizer.decode(quantizer.encode(vector * size)), quantizer.decode(quantizer.encode(vector)) * size
        )
    assert quantizer.decode(quantizer.encode(torch.full((64,), torch.finfo().max))).isfinite().all()
    assert quantizer.decode(quantizer.encode(vector.index_fill(0, torch.tensor(5), torch.nan))).isnan().all()
