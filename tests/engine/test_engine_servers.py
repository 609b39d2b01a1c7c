"""The two commands answer the real OpenAI client, each from two tensor-parallel ranks."""

import os
import sys
from pathlib import Path

import psutil
import torch
from transformers import AutoTokenizer

from helpers.engine import TOLERANCE, hosted_with_sliding_layers, model_logits, own_model, prompts_of, saved, with_bits
from helpers.servers import OFFLINE, generated, serving, streamed_chat
from helpers.sources import texts, tiny_tokenizer

BIN = Path(sys.executable).parent
MESSAGES = [{"role": "user", "content": texts(1, words=80)[0]}]
FLAGS = ["--tensor-parallel-size", 2, "--dtype", "float32", "--enforce-eager", "--max-num-batched-tokens", 112]
FLAGS += ["--max-num-seqs", 8, "--kv-cache-memory-bytes", 2**25, "--gpu-memory-utilization", 0.05]
ENVIRONMENT = os.environ | OFFLINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "TORCH_COMPILE_DISABLE": "1"}


def with_tokenizer(model, folder):
    tiny_tokenizer().save_pretrained(folder)
    return saved(model, folder)


def assert_gives_the_logprobs(client, folder, model):
    prompts = prompts_of(200, 7)
    extra = {"return_tokens_as_token_ids": True}
    reply = client.completions.create(
        model=str(folder), prompt=prompts, max_tokens=8, temperature=0, logprobs=0, extra_body=extra
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        new = [int(token.removeprefix("token_id:")) for token in choice.logprobs.tokens]
        with torch.no_grad():
            best = model_logits(model, torch.tensor([prompt + new[:-1]]))[0, -8:].log_softmax(-1).max(-1)
        assert new == best.indices.tolist()
        # Where rounding flips a code, they differ by more than they otherwise may.
        assert (torch.tensor(choice.logprobs.token_logprobs) - best.values).abs().mean() < 10 * TOLERANCE


def test_strata_serve_streams_the_same_chat_from_both_engines(tmp_path, monkeypatch):
    model = with_bits(own_model(4, vocab_size=len(tiny_tokenizer()), position_embedding="rotary"))
    model.config.verdict_reach = 100
    folder, replies = with_tokenizer(model, tmp_path / "model"), {}
    assert len(AutoTokenizer.from_pretrained(folder).apply_chat_template(MESSAGES)["input_ids"]) > 4 + 96
    with serving([BIN / "strata", "serve", folder, *FLAGS], tmp_path / "log", env=ENVIRONMENT) as (process, client):
        replies["vllm"] = streamed_chat(client, folder, MESSAGES)
        assert_gives_the_logprobs(client, folder, model)
        processes = [server := psutil.Process(process.pid), *server.children(recursive=True)]
        assert {link.laddr.ip for process in processes for link in process.net_connections()} == {"127.0.0.1"}
    assert psutil.wait_procs(processes, timeout=60)[1] == []
    for logged in ("Strata: The 2 ranks hold", "Strata: A request of 512 tokens reserves"):
        assert logged in (tmp_path / "log").read_text()
    command = [BIN / "strata", "serve", folder, "--engine", "transformers", "--device", "cpu"]
    with serving(command, tmp_path / "other log", env=ENVIRONMENT | {"STRATA_KERNELS": "0"}) as (_, client):
        replies["transformers"] = streamed_chat(client, folder, MESSAGES)
    assert [(tmp_path / name).read_text().count("gone beyond 100 tokens") for name in ("log", "other log")] == [1, 1]
    monkeypatch.setenv("STRATA_KERNELS", "0")  # as in that server, since whole layers take long to compile
    assert replies["vllm"] == replies["transformers"] == generated(folder, MESSAGES)
    assert replies["vllm"] != generated(folder, MESSAGES, head_modes=None)


def test_plain_vllm_serve_finds_the_plugin(tmp_path):
    model = with_bits(hosted_with_sliding_layers(4))
    command = [BIN / "vllm", "serve", folder := with_tokenizer(model, tmp_path / "model"), "--host", "127.0.0.1"]
    with serving([*command, *FLAGS], tmp_path / "log", env=ENVIRONMENT) as (_, client):
        assert_gives_the_logprobs(client, folder, model)
    assert "plain torch" not in (tmp_path / "log").read_text()
