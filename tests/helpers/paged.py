"""One layer's pages without an engine. A block that is freed or was never written holds NaN."""

from dataclasses import dataclass
from itertools import accumulate
from unittest import mock

import torch
from hypothesis import strategies as st

from strata.kernels.pages import PagedLayer, PagedStep
from strata.serving import reference
from strata.serving.seating import seat_heads
from strata.serving.slabs import Sizing, find_layout

from helpers.quantization import with_calibration, with_centers
from helpers.tiny import tiny_model

NAN = 255  # in every byte


def one_layer(windows, bits=None, code="calibrated", repeats=2, **fields):
    """A model with a KV head for each of `windows`, and of `bits`."""
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": len(windows), "num_attention_heads": repeats * len(windows)}
    modes = [["LOCAL" if window else "GLOBAL" for window in windows]]
    model = tiny_model(head_modes=modes, head_windows=[list(windows)], head_bits=bits and [bits], **sizes | fields)
    return {"plain": with_centers, "calibrated": with_calibration}[code](model) if bits and any(bits) else model


@dataclass
class Case:
    model: torch.nn.Module
    steps: list  # each has every request's new tokens
    softcap: float | None = None
    has_sink_logits: bool = False


def cases(head_dims, widths, codes=("calibrated", "plain"), most_tokens=70):
    bits = st.none() | st.tuples(st.sampled_from(widths), st.sampled_from(widths))
    heads = st.lists(st.tuples(st.sampled_from([None, 1, 9, 21, 40, 2**62]), bits), min_size=1, max_size=3)

    def make(heads, steps, softcap, has_sink_logits, **fields):
        windows, bits = zip(*heads, strict=True)
        return Case(one_layer(windows, list(bits), **fields), steps, softcap, has_sink_logits)

    return st.builds(
        make,
        heads,
        st.lists(st.tuples(*[st.sampled_from([0, 1, 3, 20, most_tokens])] * 2).filter(any), min_size=2, max_size=3),
        st.sampled_from([None, 2.0]),
        st.booleans(),
        code=st.sampled_from(codes),
        repeats=st.sampled_from([1, 3]),
        head_dim=st.sampled_from(head_dims),
        sink_tokens=st.sampled_from([0, 3, 18]),
        exact_window=st.sampled_from([1, 5, 20]),
    )


class Pager:
    """It gives a request only the blocks that the plugin's scheduler must, in a random order."""

    def __init__(self, case, dtype, stored=None):
        plan, self.case, self.ends = case.model.config.plan, case, [0] * len(case.steps[0])
        (shape,), stored, totals = plan.layers, stored or dtype, list(map(sum, zip(*case.steps, strict=True)))
        self.layout = find_layout(plan, 1, Sizing(max(totals) + 100, stored.itemsize, largest_block=32))
        self.layer = PagedLayer(
            seat_heads(plan, self.layout, 0, 0, stored, torch.device("cpu")),
            repeats=shape.heads // shape.kv_heads,
            head_dim=shape.head_dim,
            dtype=stored,
            scale=shape.head_dim**-0.5,
            softcap=case.softcap,
            sink_logits=torch.linspace(-2, 4, shape.heads) if case.has_sink_logits else None,
        )
        self.tables = [
            torch.zeros(len(totals) + 1, max(totals) // slab.block_size + 2, dtype=torch.int32)
            for slab in self.layout.slabs
        ]
        self.free = (1 + torch.randperm(sum(table.numel() for table in self.tables))).tolist()
        self.pages = torch.full((len(self.free) + 1, self.layout.page_bytes), NAN, dtype=torch.uint8)
        heads = shape.heads, shape.kv_heads, shape.kv_heads
        self.states = [[torch.randn(total, count, shape.head_dim).to(dtype) for count in heads] for total in totals]

    def _allocate(self, request, start, end):
        for ((window, sinks, is_exact), size), table in zip(self.layout.slabs, self.tables, strict=True):
            for column, block in enumerate(table[request, : -(-end // size)].tolist()):
                is_kept, after = window is None or column * size < sinks, (column + 1) * size
                if block and not is_kept and after <= start - window + 1:
                    self.pages[block] = NAN
                elif not block and after > start and (is_kept or not is_exact or after > end - window + 1):
                    table[request, column] = self.free.pop()

    def steps(self):
        """Each with its query, keys and values. As under a CUDA graph, a request and two tokens are padding."""
        sizes = [slab.block_size for slab in self.layout.slabs]
        for counts in self.case.steps:
            spans = [slice(start, start + count) for start, count in zip(self.ends, counts, strict=True)]
            self.ends = [span.stop for span in spans]
            for request, span in enumerate(spans):
                self._allocate(request, span.start, span.stop)
            states = [
                torch.cat(
                    [*(whole[span] for whole, span in zip(kind, spans, strict=True)), kind[0].new_ones(2, *shape)]
                )
                for kind in zip(*self.states, strict=True)
                for shape in [kind[0].shape[1:]]
            ]
            starts, lengths = (
                torch.tensor(numbers).int() for numbers in ([0, *accumulate([*counts, 0])], [*self.ends, 0])
            )
            yield PagedStep(self.pages, self.tables, sizes, starts, lengths, max(counts)), states


def assert_equals_the_reference(attend_of, case, dtype, stored=None, tolerance=3e-5):
    """In the bytes that it writes, but for a rare code that rounding flips, and in what it reads from its own bytes."""
    pager = Pager(case, dtype, stored)
    attend = attend_of(pager.layer)
    for step, states in pager.steps():
        before, (expected, actual) = pager.pages.clone(), torch.full((2, *states[0].shape), torch.nan, dtype=dtype)
        reference.attend(pager.layer, step, *states, expected)
        written = pager.pages.clone()
        pager.pages.copy_(before)
        attend(step, *states, actual)
        assert (pager.pages != written).sum() <= pager.layer.is_quantized * (2 + (written != before).sum() // 2000)
        with mock.patch.object(reference, "_store"):
            reference.attend(pager.layer, step, *states, expected)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    assert (pager.pages[0] == NAN).all()
