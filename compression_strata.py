"""The settings of the low-bit cache and of sparse V, and the stored form of the keys' centers."""

import base64
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .errors_strata import StrataError

WIDTHS = (3, 4, 8)
DEFAULT_KEY_BITS = 8  # keys are far more fragile than values
DEFAULT_EXACT_WINDOW = 128


def check_threshold(threshold: Any, name: str = "sparse_v_threshold") -> None:
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold < 1:
        raise StrataError(f"{name} must be at least 0 and below 1, as in 1e-6; got {threshold!r}.")


class Compression(NamedTuple):
    """The config's fields of these names. The defaults are lossless."""

    key_bits: int | None = None
    value_bits: int | None = None
    exact_window: int | None = None
    sparse_v_threshold: float = 0.0

    @property
    def is_packed(self) -> bool:
        return (self.key_bits, self.value_bits) != (None, None)

    @property
    def is_lossy(self) -> bool:
        return self.is_packed or self.sparse_v_threshold > 0

    def check(self, spell: Callable[[str], str] = str) -> None:
        """`spell` gives a field the name that the user knows it by."""
        for name, bits in (("key_bits", self.key_bits), ("value_bits", self.value_bits)):
            if bits is not None and (type(bits) is not int or bits not in WIDTHS):
                raise StrataError(f"{spell(name)} must be 3, 4 or 8; got {bits!r}.")
        if self.exact_window is not None and (type(self.exact_window) is not int or self.exact_window < 1):
            raise StrataError(
                f"{spell('exact_window')} must be a whole number of at least 1, as it includes the current token; "
                f"got {self.exact_window!r}."
            )
        check_threshold(self.sparse_v_threshold, spell("sparse_v_threshold"))

    def resolved(self, local_window: int) -> "Compression":
        """Checked, and with the defaults spelled out. Either width switches the low-bit cache on."""
        self.check()
        if not self.is_packed:
            return Compression(sparse_v_threshold=float(self.sparse_v_threshold))
        return Compression(
            self.key_bits or DEFAULT_KEY_BITS,
            self.value_bits or self.key_bits,
            self.exact_window or min(DEFAULT_EXACT_WINDOW, local_window),
            float(self.sparse_v_threshold),
        )


def write_centers(centers: torch.Tensor) -> str:
    """`[layers, kv_heads, head_dim]` as base64 of little-endian bfloat16. As numbers they would swamp config.json."""
    words = centers.cpu().to(torch.bfloat16).view(torch.int16).numpy()
    return base64.b64encode(words.astype("<i2").tobytes()).decode()


def read_centers(text: Any, shape: tuple[int, int, int]) -> torch.Tensor:
    """Zeros for None."""
    if text is None:
        return torch.zeros(shape, device="cpu")
    remedy = "Calibrate them again with `strata localize`, or remove them."
    try:
        data = torch.tensor(list(base64.b64decode(text, validate=True)), dtype=torch.int32, device="cpu")
    except (TypeError, ValueError):
        raise StrataError(f"key_centers must be base64 text. {remedy}") from None
    if len(data) != 2 * shape[0] * shape[1] * shape[2]:
        raise StrataError(
            "key_centers has {} bytes, which does not fit {} layers of {} KV heads with {} channels. Were they "
            "calibrated for another model? {}".format(len(data), *shape, remedy)
        )
    if not (centers := (data[::2] << 16 | data[1::2] << 24).view(torch.float32)).isfinite().all():
        raise StrataError(f"key_centers holds a value that is not finite. {remedy}")
    return centers.view(shape)
