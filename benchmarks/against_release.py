"""Prefill and decoding beside another checkout, padded and not, with the two taking turns at every step.

    python against_release.py FOLDER    # a checkpoint that the other checkout wrote, with its own copy of the code

The folder's own code runs on the installed kernels, so this compares all that lies above them.
"""

import os
import statistics
import sys
import time
from typing import Any

import torch
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from strata import StrataForCausalLM

PROMPT, PROMPTS, TOKENS = 1280, 4, 100


def timed(model: Any, ids: torch.Tensor, mask: torch.Tensor, cache: Any) -> float:
    start = time.perf_counter()
    model(ids, attention_mask=mask, cache=cache, logits_to_keep=1)
    return time.perf_counter() - start


def ratios(models: list[Any], padding: int) -> tuple[float, float]:
    """Today's speed over the folder's, in prefill and in decoding: medians over pairs of turns."""
    ids = torch.randint(100, 1000, (2, PROMPT + TOKENS))
    mask = (torch.arange(PROMPT + TOKENS) >= torch.tensor([[0], [padding]])).long()

    def ratio(turn: int, start: int, end: int) -> float:
        order = (0, 1) if turn % 2 else (1, 0)
        times = {own: timed(models[own], ids[:, start:end], mask[:, :end], caches[own]) for own in order}
        return times[0] / times[1]

    prefill = []
    for turn in range(PROMPTS):
        caches = [model.new_cache() for model in models]
        prefill.append(ratio(turn, 0, PROMPT))
    return statistics.median(prefill), statistics.median(ratio(at, at, at + 1) for at in range(PROMPT, len(ids[0])))


@torch.no_grad()
def main(folder: str) -> None:
    theirs: Any = get_class_from_dynamic_module("modeling_strata.StrataForCausalLM", folder)
    models = [kind.from_pretrained(folder, dtype=torch.float32) for kind in (theirs, StrataForCausalLM)]
    models[1].load_state_dict(models[0].state_dict(), assign=True)  # the same memory, so neither lies better
    for model in models:
        model(torch.ones(2, 40, dtype=torch.long))
    for path, switch in (("kernels", "1"), ("plain torch", "0")):
        os.environ["STRATA_KERNELS"] = switch
        for padding in (0, PROMPT // 3):
            prefill, decoding = ratios(models, padding)
            print(f"{path:12} {'padded' if padding else 'unpadded':9} prefill {prefill:.3f}  decoding {decoding:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
