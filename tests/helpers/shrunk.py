"""A plan of version 3 for any tiny source: windows and bits for each head, in the calibrated code."""

from dataclasses import replace
from types import SimpleNamespace

from strata.configuration_strata import Compression
from strata.convert.plan import Plan
from strata.convert.source import open_source

from helpers.quantization import with_calibration

# For the tiny Llama. Head 1.0 has no bits, and head 2.1 keeps only exact tokens.
MODES = [["GLOBAL", "LOCAL"], ["LOCAL", "LOCAL"], ["GLOBAL", "LOCAL"]]
WINDOWS = [[None, 32], [None, None], [None, 4]]
HEAD_BITS = [[[5, 4], [3, 2]], [None, [6, 3]], [[8, 8], None]]


def calibration_for(source, seed=0):
    return with_calibration(SimpleNamespace(config=open_source(source).config), seed).config.calibration


def shrunk_plan(source, **changes):
    compression = Compression(exact_window=4, head_bits=HEAD_BITS)
    plan = Plan(MODES, 16, 4, None, compression, head_windows=WINDOWS, calibration=calibration_for(source))
    return replace(plan, **changes)


def written(plan, folder):
    folder.mkdir(exist_ok=True)
    plan.write(folder)
    return folder / "plan.json"
