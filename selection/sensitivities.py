"""What every choice costs each head, in each check. `strata shrink` stores it, so other sizes need no model."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from strata.convert.formats import MAX_JSON_SIZE, build_record, check_format, read_json
from strata.errors_strata import StrataError
from strata.plan_strata import WIDTHS, Selection
from strata.selection.search_space import SearchSpace

PRICES_FILE = "prices.json"
PRICES_FORMAT = "strata-prices"
PRICES_VERSION = 2  # the first had three checks

CHECKS = KL, RECALL, TASKS, PROSE, REPLIES = range(5)
# A rounded vector's squared error over its squared length. Up to 6 bits they follow Max (1960).
ERRORS = dict(zip(WIDTHS, (0.1175, 0.0345, 0.0095, 0.0025, 0.00066, 0.00009), strict=True))
_MAX_WINDOWS = 32


@dataclass(frozen=True, eq=False)
class Sensitivities:
    """KL is in nats a token. The others are the shares lost, and all zero where the model has none to lose."""

    space: SearchSpace
    dropped: np.ndarray  # [checks, heads, windows]: of the tokens that a window drops
    rounded: np.ndarray  # [checks, heads, windows, 2]: of the keys and the values that it packs, at an error of 1
    factors: np.ndarray  # [heads, windows, rank]. Two heads add twice their product to KL.
    allowed: np.ndarray  # [checks]: the losses that a plan aims to stay below
    fisher: np.ndarray | None = None  # an audit's, over the heads that can be local, in place of all the above for KL
    kl_scale: float = 1.0  # of `fisher`

    @cached_property
    def costs(self) -> np.ndarray:
        """`[checks, heads, choices]`, for each head alone."""
        errors = np.array([[ERRORS[width] for width in bits] if bits else [0, 0] for bits in self.space.bits])
        return (self.dropped[..., None] + self.rounded @ errors.T).reshape(len(CHECKS), self.space.heads, -1)

    @property
    def has_check(self) -> np.ndarray:
        return (self.costs.max((1, 2)) > 0) | ((np.array(CHECKS) == KL) & (self.fisher is not None))

    def losses(self, chosen: np.ndarray) -> np.ndarray:
        heads = np.arange(len(chosen))
        losses, factors = self.costs[:, heads, chosen].sum(1), self.factors[heads, self.space.window_of(chosen)]
        losses[KL] = max(losses[KL] + np.square(factors.sum(0)).sum() - np.square(factors).sum(), 0)
        if self.fisher is not None:
            local = self.space.is_local(chosen)
            losses[KL] = max(self.kl_scale * (local @ self.fisher @ local) / 2, 0)
        return losses

    def scaled(self, scales: np.ndarray) -> "Sensitivities":
        return replace(
            self,
            dropped=self.dropped * scales[:, None, None],
            rounded=self.rounded * scales[:, None, None, None],
            factors=self.factors * scales[KL] ** 0.5,
            kl_scale=self.kl_scale * scales[KL],
        )


@dataclass(frozen=True)
class _Stored:
    choices: SearchSpace
    selection: Selection
    calibration: str | None
    allowed: list[float]
    dropped: list[float]
    rounded: list[float]
    factors: list[float]


def prices_to_dict(sensitivities: Sensitivities, selection: Selection, calibration: str | None) -> dict[str, Any]:
    """Arrays are flat, to five digits."""
    arrays = (sensitivities.allowed, sensitivities.dropped, sensitivities.rounded, sensitivities.factors)
    stored = _Stored(
        sensitivities.space, selection, calibration, *([float(f"{x:.5g}") for x in array.flat] for array in arrays)
    )
    return {"format": PRICES_FORMAT, "version": PRICES_VERSION, **asdict(stored)}


def _unflatten(stored: _Stored) -> Sensitivities:
    space = stored.choices
    sizes = [space.context, space.itemsize, *space.windows, *(row.window for row in space.rows if row.window)]
    is_sound = (
        0 < len(space.windows) <= _MAX_WINDOWS
        and list(space.windows) == sorted(set(space.windows))
        and min(sizes) > 0 <= space.sinks
        and all(row.kv_heads >= 0 and (row.head_dim > 0 or not row.kv_heads) for row in space.rows)
        and any(row.kv_heads for row in space.rows)
        and len(stored.allowed) == len(CHECKS)
        and min(stored.allowed) > 0 <= min(stored.dropped + stored.rounded, default=0)
    )
    shape = (space.heads, len(space.windows) + 1) if is_sound else (1, 1)
    each = shape[0] * shape[1]
    counts = len(stored.dropped), len(stored.rounded), len(stored.factors) % each
    if not is_sound or counts != (len(CHECKS) * each, 2 * len(CHECKS) * each, 0):
        raise StrataError("its prices do not fit its choices. The file is damaged: run `strata shrink` again.")
    return Sensitivities(
        space,
        np.reshape(stored.dropped, (len(CHECKS), *shape)),
        np.reshape(stored.rounded, (len(CHECKS), *shape, 2)),
        np.reshape(stored.factors, (*shape, len(stored.factors) // each)),
        np.array(stored.allowed),
    )


def _from_version_1(stored: _Stored) -> _Stored:
    """Prose and replies cost nothing there."""
    dropped, rounded = ([*costs, *[0.0] * (2 * len(costs) // 3)] for costs in (stored.dropped, stored.rounded))
    return replace(stored, allowed=stored.allowed + stored.allowed[1:], dropped=dropped, rounded=rounded)


def read_prices(path: Path) -> tuple[Sensitivities, Selection, str | None]:
    """With the record of their text and weights, and the hash of their calibration."""
    content = read_json(path, MAX_JSON_SIZE, "a file of prices")
    try:
        if not isinstance(content, dict) or "format" not in content:
            raise StrataError("this is no file of prices. `strata shrink` writes one.")
        check_format(content, PRICES_FORMAT, PRICES_VERSION, "file of prices")
        stored = build_record(_Stored, content, "prices")
        stored = _from_version_1(stored) if content.get("version", 1) == 1 else stored
        return _unflatten(stored), stored.selection, stored.calibration
    except StrataError as error:
        raise StrataError(f"{path}: {error}") from error
