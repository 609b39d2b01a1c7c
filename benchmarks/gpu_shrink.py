"""`shrink` on four layers of Llama-3-8B's shape at 32k tokens: its time and peak memory, below its own forecast.

Run it through `gpu_all.py`. Weights and token ids are random, so the verdict means nothing.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import strata
from strata.benchmarks.gpu import FULL, TINY
from strata.runtime import memory
from strata.runtime.device import parse_device
from strata.runtime.timing import seconds
from strata.terminal import size

LAYERS = 4  # of 32, so that the job takes minutes


def main(tiny: bool) -> None:
    shape, context = (TINY.llama, 128) if tiny else (FULL.llama | {"num_hidden_layers": LAYERS}, 32768)
    device = parse_device(None)
    with device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape), dtype=torch.float32 if tiny else torch.bfloat16)
    documents = torch.randint(3, shape["vocab_size"], (10, context)).tolist()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(source := Path(folder, "source"))
        del model

        def shrink() -> None:
            counts: dict[str, Any] = {"documents": 8, "calibration_documents": 2, "recall_probes": 2, "contexts": 8}
            strata.shrink(
                source,
                Path(folder, "small"),
                data=documents,
                times=1.2 if tiny else 8,
                store=False,
                progress=True,
                **counts,
            )

        before = memory.settled_bytes(device)
        with memory.watching_peak(device) as peak:
            print(f"It took {seconds(shrink):.0f} s, and {size(max(peak() - before, 1))} of memory on {device}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    main(parser.parse_args().tiny)
