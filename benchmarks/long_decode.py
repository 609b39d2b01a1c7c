"""Memory and speed over thousands of decoding steps, on a small model whose heads are all local.

python benchmarks/long_decode.py benchmarks/all-local.json
"""

import statistics
import time
from pathlib import Path

import torch
import typer

from strata import StrataForCausalLM
from strata.convert.source import Pretrained, open_config
from strata.runtime.memory import settled_bytes


@torch.no_grad()
def main(config_file: Path, window: int = 256, steps: int = 4000, every: int = 1000) -> None:
    """Print the cache, the resident memory and the median step, after a warm-up of `every` steps and as it goes on."""
    config = open_config(Pretrained(str(config_file), None, config_file)).config
    config.local_window, config.sink_tokens = window, 4
    torch.manual_seed(0)
    model = StrataForCausalLM(config).set_head_modes([["LOCAL"] * config.kv_heads] * config.num_hidden_layers).eval()
    cache, token, first = model.new_cache(), torch.zeros(1, 1, dtype=torch.long), None
    print("| Steps | Cache bytes | Resident memory, more than at step 0 | Median step |\n|---|---|---|---|")
    for done in range(0, steps + 1, every):
        times = []
        for _ in range(every):
            start = time.perf_counter()
            token = model(token, cache=cache).logits.argmax(-1)
            times.append(time.perf_counter() - start)
        resident = settled_bytes(model.device)
        first = first or resident
        print(
            f"| {done} | {cache.nbytes} | {(resident - first) // 1024} KiB | {statistics.median(times) * 1e3:.2f} ms |"
        )


if __name__ == "__main__":
    typer.run(main)
