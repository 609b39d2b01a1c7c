"""GPT-2's shape and tokenizer with fresh weights, for `strata modules` to find nothing in.

python benchmarks/untrained_gpt2.py gpt2-untrained
"""

from pathlib import Path

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def main(out: Path, source: str = "openai-community/gpt2", seed: int = 0) -> None:
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source)).save_pretrained(out)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
