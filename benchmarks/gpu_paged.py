"""One layer's paged kernels, as the vLLM plugin calls them in a decoding step, beside SDPA on a 16-bit cache.

Run it through `gpu_all.py`. It needs no vLLM.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import LlamaConfig

from strata.benchmarks.gpu import FULL, GRAPH, TINY, Cell, Sizes, replayed, shrunk_plan
from strata.convert.families import convert_config
from strata.kernels.gpu.paged_attention import PagedAttention
from strata.kernels.pages import PagedLayer, PagedStep
from strata.runtime.timing import Spread, seconds, take_turns
from strata.sdpa_strata import fused_attention
from strata.serving.seating import seat_heads
from strata.serving.slabs import Sizing, find_layout


def calls(sizes: Sizes, cell: Cell, device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], Any]]:
    """The pages hold random codes with small scales, and every block of a request is its own."""
    shape: dict[str, Any] = sizes.llama | {"num_hidden_layers": 1}
    config, (tokens, batch) = convert_config(LlamaConfig(**shape)), cell
    plan, heads, size = shrunk_plan(config, sizes.window), config.num_attention_heads, config.head_size
    layout = find_layout(plan, 1, Sizing(tokens, dtype.itemsize))
    seats = seat_heads(plan, layout, 0, 0, dtype, device)
    attend = PagedAttention(PagedLayer(seats, heads // config.kv_heads, size, dtype, size**-0.5), device)
    block_sizes = [slab.block_size for slab in layout.slabs]
    counts = [batch * -(-tokens // block_size) for block_size in block_sizes]
    numbers = 1 + torch.randperm(sum(counts), device=device, dtype=torch.int32)
    pages = torch.randint(60, (1 + sum(counts), layout.page_bytes), dtype=torch.uint8, device=device)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=device)
    tables, lengths = [part.view(batch, -1) for part in numbers.split(counts)], torch.full_like(starts[1:], tokens)
    step = PagedStep(pages, tables, block_sizes, starts, lengths, most_queries=1)

    random = partial(torch.randn, device=device, dtype=dtype)
    query, keys, values, output = (random(batch, count, size) for count in (heads, *[config.kv_heads] * 2, heads))
    dense = [random(batch, config.kv_heads, tokens, size) for _ in range(2)]
    return {
        "SDPA": partial(fused_attention, query[:, :, None], dense, 0.0),
        "Paged": partial(attend, step, query, keys, values, output),
    }


@torch.no_grad()
def main(tiny: bool) -> None:
    sizes, device = TINY if tiny else FULL, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype, repeats = (torch.bfloat16, 100) if device.type == "cuda" else (torch.float32, 1)

    def repeated(call: Callable[[], Any]) -> None:
        for _ in range(repeats):
            call()
        torch.get_device_module(device).synchronize()

    print("| Tokens | Batch | Called | SDPA | Paged, times as fast |\n|---|---|---|---|---|")
    for cell in sizes.llama_cells:
        for name in ("directly", f"from a {GRAPH}"):
            as_graph, found = GRAPH in name and device.type == "cuda", calls(sizes, cell, device, dtype)
            timed = {
                path: partial(seconds, partial(repeated, replayed(call, as_graph))) for path, call in found.items()
            }
            times = take_turns(timed, sizes.rounds, warm_up=1)
            each, gain = Spread.of(times["SDPA"]).median / repeats, Spread.of_ratios(times["SDPA"], times["Paged"])
            print(f"| {cell[0]} | {cell[1]} | {name} | {1e6 * each:.0f} us | {gain} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    main(parser.parse_args().tiny)
