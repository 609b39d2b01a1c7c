"""What takes torch's compiler long: generated code, FlexAttention, and a graph with breaks."""

import shutil

import pytest
import torch
from transformers import CompileConfig

from strata import StrataForCausalLM, backend_strata

from helpers.tiny import assert_same, chunked_logits, left_pad, oracle_logits, random_ids, tiny_model

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def test_inductor_gives_the_same_text():
    model = tiny_model(torch.float32, num_hidden_layers=1, head_modes=[["LOCAL", "GLOBAL", "LOCAL"]])
    ids, config = random_ids(2, 5), CompileConfig(fullgraph=True)
    assert torch.equal(*(model.generate(ids, max_new_tokens=16, compile_config=given) for given in (config, None)))


def test_flex_attention_equals_the_oracle_and_fills_the_cache(tmp_path, monkeypatch):
    model = tiny_model(position_embedding="rotary", head_dim=16, local_window=70)
    model.save_pretrained(tmp_path)
    flex = StrataForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="flex_attention")
    masks, block_mask = [], backend_strata.block_mask
    monkeypatch.setattr(backend_strata, "block_mask", lambda *args: masks.append(block_mask(*args)) or masks[-1])
    for prompt in (500, 390):  # another length may compile again, and must still be right
        rows = [random_ids(prompt + 10), random_ids(300, seed=1)]
        ids, mask = left_pad(rows)
        logits = chunked_logits(flex, ids, [prompt, 1, 9], mask).double()
        for row, row_logits in zip(rows, logits, strict=True):
            assert_same(row_logits[-len(row) :], oracle_logits(model, row[None])[0], 1e-4)
    assert len(masks) == 2 * 3  # the layers with local heads
    assert masks[1].to_dense()[0, 0, -1].tolist() == [1, 0, 1, 1]  # the sinks and the window


def test_compiling_with_breaks_follows_masks_and_packed_rows():
    model = tiny_model(num_hidden_layers=1, head_modes=[["LOCAL", "GLOBAL", "LOCAL"]])
    compiled, positions = torch.compile(model, backend="eager"), torch.arange(16)[None]
    ids, mask = left_pad([random_ids(16), random_ids(9, seed=1)])
    for inputs in ((ids, mask, positions), (ids, mask.flip(0), positions % 11)):
        assert_same(compiled(*inputs).logits, model(*inputs).logits)
