"""TRL's trainers, on a folder with a plan."""

import math

import peft
import pytest
import torch
import trl
from datasets import Dataset

from helpers.sources import texts, tiny_tokenizer
from helpers.tiny import tiny_model


def losses(kind, config, folder, records, adapter, **options):
    tokenizer = tiny_tokenizer()
    tiny_model(torch.float32, vocab_size=len(tokenizer), attention_dropout=0.1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    arguments = config(folder / "out", max_steps=6, learning_rate=1e-2, use_cpu=True, bf16=False, **quiet, **options)
    trainer = kind(str(folder), args=arguments, train_dataset=Dataset.from_list(records), peft_config=adapter)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("packing", [False, True])
def test_sft_lowers_the_loss(tmp_path, packing):
    records = [{"text": text[:80]} for text in texts(4)]
    history = losses(trl.SFTTrainer, trl.SFTConfig, tmp_path, records, peft.LoraConfig(), packing=packing)
    assert history[-1] < history[0] - 0.02


@pytest.mark.parametrize("with_lora", [False, True])
def test_dpo_starts_level_with_its_reference_and_learns(tmp_path, with_lora):
    records = [{"prompt": text[:40], "chosen": text[40:70], "rejected": text[70:100]} for text in texts(4)]
    history = losses(trl.DPOTrainer, trl.DPOConfig, tmp_path, records, peft.LoraConfig() if with_lora else None)
    assert history[0] == pytest.approx(math.log(2), abs=1e-4)
    assert history[-1] < history[0] - 0.02
