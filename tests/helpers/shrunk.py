"""A plan of version 3 for any tiny source: windows and bits for each head, in the calibrated code."""

from types import SimpleNamespace

from strata.convert.plan import write_plan
from strata.convert.source import open_source

from helpers.quantization import with_calibration

# For the tiny Llama. Head 1.0 has no bits, and head 2.1 keeps only exact tokens.
MODES = [["GLOBAL", "LOCAL"], ["LOCAL", "LOCAL"], ["GLOBAL", "LOCAL"]]
WINDOWS = [[None, 32], [None, None], [None, 4]]
HEAD_BITS = [[[5, 4], [3, 2]], [None, [6, 3]], [[8, 8], None]]


def calibration_for(source, seed=0):
    return with_calibration(SimpleNamespace(config=open_source(source).config), seed).config.calibration


def shrunk_plan(source, **changes):
    heads = {"head_modes": MODES, "local_window": 16, "sink_tokens": 4, "head_windows": WINDOWS}
    bits = {"exact_window": 4, "head_bits": HEAD_BITS, "calibration": calibration_for(source)}
    return open_source(source).config.plan.with_fields(**heads | bits | changes)


def written(plan, folder):
    folder.mkdir(exist_ok=True)
    write_plan(plan, folder)
    return folder / "plan.json"
