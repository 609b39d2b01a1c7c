"""The processes that share a run under `torchrun`."""

import os
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from strata.errors_strata import StrataError

T = TypeVar("T")

# A process that finds its share in the store waits for the others' whole run. torchrun ends the job if one dies.
_PATIENCE = timedelta(days=7)


def _launched() -> int:
    """How many processes a `torchrun` started, or 1 without one."""
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


@dataclass(frozen=True)
class Processes:
    """The processes that share a run, and this one's place among them."""

    index: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device) -> tuple["Processes", torch.device]:
        """Meet the other processes of a `torchrun`, if there are any. Each gets its own GPU, unless one is named."""
        if (expected := _launched()) == 1:
            return cls(), device
        on_cpu = device.type == "cpu"
        state = PartialState(cpu=on_cpu, timeout=_PATIENCE)
        if state.num_processes != expected:
            raise StrataError(
                f"WORLD_SIZE is {expected}, but {state.num_processes} process joined. Start the command with torchrun."
            )
        return cls(state.process_index, expected), device if on_cpu or device.index is not None else state.device

    @classmethod
    def alone(cls) -> "Processes":
        """For a job that cannot be shared. It is not refused, since one process of a larger program may run it."""
        if (launched := _launched()) > 1:
            warnings.warn(
                f"This job does not split: each of the {launched} processes that runs it does all of the work. "
                "Start it without torchrun. `strata shrink`, `localize`, `audit`, `confirm` and `eval` do split.",
                stacklevel=2,
            )
        return cls()

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, in the order of the processes."""
        return items if self.count == 1 else list(gather_object(items))

    def agreed(self, value: T) -> T:
        """The first process's."""
        return self.gather([value] if self.is_main else [])[0]

    def check_same(self, what: str, value: object) -> None:
        values = self.gather([value])
        if others := [index for index, other in enumerate(values) if other != values[0]]:
            raise StrataError(f"Process {others[0]} has other {what} than process 0. Give every machine the same.")
