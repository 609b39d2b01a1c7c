"""Models whose layers mix windows and widths, and a count of the operators that they take."""

import random

from torch.utils._python_dispatch import TorchDispatchMode

from strata.plan_strata import WIDTHS

from helpers.quantization import with_calibration
from helpers.tiny import ALL_LOCAL, tiny_model


class Counting(TorchDispatchMode):
    launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.launches += not func.is_view
        return func(*args, **kwargs or {})


def mixed_model(seed, **fields):
    rng = random.Random(seed)
    windows = [[rng.choice([4, 9, 30, 1000]) for _ in range(3)] for _ in range(4)]
    bits = [[rng.choice([None, *[rng.choices(WIDTHS, k=2)] * 4]) for _ in range(3)] for _ in range(4)]
    bits[0][0], windows[0][0] = [3, 2], 30
    settings = {"head_modes": ALL_LOCAL, "head_windows": windows, "head_bits": bits, "exact_window": 4}
    return with_calibration(tiny_model(position_embedding="rotary", **settings | fields))
