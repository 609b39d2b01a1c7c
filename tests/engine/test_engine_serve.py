"""`strata serve` on the real engines, with the real OpenAI client."""

import json
import os

import psutil
import pytest

import strata

from helpers.servers import OFFLINE, STRATA, generated, serving, streamed_chat
from helpers.sources import save_source, stock_model, texts

MESSAGES = [{"role": "user", "content": texts(1, words=40)[0]}]
SMALL = ["--enforce-eager", "--kv-cache-memory-bytes", 2**25, "--gpu-memory-utilization", 0.05]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    base = tmp_path_factory.mktemp("served")
    source = save_source(base / "source", stock_model(head_dim=32, max_position_embeddings=256, vocab_size=300))
    (base / "plan.json").write_text(json.dumps([["LOCAL", "GLOBAL"], ["LOCAL", "LOCAL"], ["GLOBAL", "LOCAL"]]))
    strata.convert_model(source, base / "half", plan=base / "plan.json", window=32, sinks=32)
    return base / "half"


@pytest.mark.parametrize("flags", [SMALL, ["--engine", "transformers"]], ids=["vllm by default", "transformers"])
def test_both_engines_stream_the_chat_that_generate_gives(folder, tmp_path, flags):
    expected = generated(folder, MESSAGES)
    assert expected != generated(folder, MESSAGES, head_modes=None)
    environment = os.environ | OFFLINE | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "TORCH_COMPILE_DISABLE": "1"}
    with serving([*STRATA, "serve", folder, "--dtype", "float32", *flags], tmp_path / "log", env=environment) as served:
        process, client = served
        assert streamed_chat(client, folder, MESSAGES) == expected
        children = psutil.Process(process.pid).children(recursive=True)
    assert psutil.wait_procs(children, timeout=60)[1] == []
    assert ("Strata: A request of 256 tokens reserves" in (tmp_path / "log").read_text()) == (flags is SMALL)
