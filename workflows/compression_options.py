"""The flags that switch on the low-bit cache and sparse V."""

from dataclasses import dataclass, replace
from typing import Any

from strata.configuration_strata import Compression
from strata.convert.plan import Plan
from strata.errors_strata import StrataError


@dataclass(frozen=True, kw_only=True, eq=False)
class CompressionFlags:
    """None keeps what the model or the plan file has."""

    key_bits: int | None = None
    value_bits: int | None = None
    exact_window: int | None = None
    sparse_v_threshold: float | None = None

    @property
    def compression_flags(self) -> dict[str, Any]:
        """Those that were given."""
        return {name: value for name in Compression._fields if (value := getattr(self, name)) is not None}

    def compressed(self, plan: Plan) -> Plan:
        if not (given := self.compression_flags):
            return plan
        Compression(**given).check(lambda name: f"--{name.replace('_', '-')}")
        if not (chosen := plan.compression._replace(**given)).is_packed and self.exact_window is not None:
            raise StrataError("--exact-window applies only to a low-bit cache. Pass --key-bits or --value-bits.")
        return replace(plan, compression=chosen.resolved(plan.local_window))
