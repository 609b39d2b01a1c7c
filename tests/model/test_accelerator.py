"""The same paths on an accelerator, whose attention kernels differ from the CPU's."""

import pytest
import torch
from transformers import CompileConfig

import strata

from helpers.recalling import documents
from helpers.tiny import assert_same, chunked_logits, left_pad, oracle_logits, random_ids, tiny_model

DEVICE = torch.accelerator.current_accelerator(check_available=True)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs an accelerator")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.1), (torch.bfloat16, 0.8)])
@pytest.mark.parametrize("heads", [3, 6])
@pytest.mark.parametrize("sizes", [[900], [600, 1, 1, 37]])
@pytest.mark.parametrize("second_row", [900, 431])
def test_every_path_equals_the_cpu_oracle(dtype, tolerance, heads, sizes, second_row):
    model = tiny_model(position_embedding="rotary", num_attention_heads=heads, local_window=70, head_dim=64)
    rows = [random_ids(900), random_ids(second_row, seed=1)]
    expected = [oracle_logits(model, row[None])[0] for row in rows]
    ids, mask = (tensor.to(DEVICE) for tensor in left_pad(rows))
    logits = chunked_logits(model.to(DEVICE, dtype), ids, sizes, mask).cpu().double()
    for row, wanted in enumerate(expected):
        assert_same(logits[row, -len(wanted) :], wanted, tolerance)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}])
def test_generation_equals_the_cpus(options):
    model, ids = tiny_model(torch.float32), random_ids(1, 10).repeat(1, 3)
    expected = model.generate(ids, max_new_tokens=20, **options)
    assert torch.equal(model.to(DEVICE).generate(ids.to(DEVICE), max_new_tokens=20, **options).cpu(), expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}])
def test_a_low_bit_cache_and_sparse_v_give_the_cpus_text(options):
    model, ids = tiny_model(key_bits=4, value_bits=3, exact_window=3, sparse_v_threshold=0.05), random_ids(1, 30)
    expected = model.generate(ids, max_new_tokens=20, **options)
    assert torch.equal(model.to(DEVICE).generate(ids.to(DEVICE), max_new_tokens=20, **options).cpu(), expected)


def test_the_opt_in_paths_give_the_cpus_text():
    model, ids = (
        tiny_model(torch.float32, position_embedding="rotary", head_dim=64, local_window=70),
        random_ids(2, 500),
    )
    expected = model.generate(ids, max_new_tokens=20)
    model.to(DEVICE).set_attn_implementation("flex_attention")
    actual = model.generate(ids.to(DEVICE), max_new_tokens=20, compile_config=CompileConfig(fullgraph=True))
    assert torch.equal(actual.cpu(), expected)


def test_every_batch_is_prefilled_in_a_profile(source):
    result = strata.profile(source, quick=True, device=DEVICE)
    assert [cell.prefill is not None for cell in result.cells] == [True] * 6


def test_layers_can_be_split_between_devices(tmp_path):
    model = tiny_model(torch.float32, max_position_embeddings=64)
    ids, mask = left_pad([random_ids(20), random_ids(9, seed=1)])
    model.save_pretrained(tmp_path)
    split = strata.StrataForCausalLM.from_pretrained(tmp_path, device_map="auto", max_memory={0: 90_000, "cpu": 10**9})
    assert len(set(split.hf_device_map.values())) == 2
    generated = split.generate(ids.to(DEVICE), attention_mask=mask.to(DEVICE), max_new_tokens=10)
    assert torch.equal(generated.cpu(), model.generate(ids, attention_mask=mask, max_new_tokens=10))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [[16384], [8192]])
def test_no_kernel_falls_back_to_tokens_by_tokens(dtype, sizes):
    model = tiny_model(dtype, position_embedding="rotary", head_dim=64).to(DEVICE)
    ids, mask = (tensor.to(DEVICE) for tensor in left_pad([random_ids(16384), random_ids(12000)]))
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    chunked_logits(model, ids, sizes, mask)
    one_head_of_scores = 2 * 16384**2 * dtype.itemsize
    assert torch.accelerator.max_memory_allocated() - before < one_head_of_scores / 2


def test_localize_finds_what_the_cpu_finds(source, data, tmp_path):
    cpu, other = (
        strata.localize(source, tmp_path / name, data=data, documents=10, device=name) for name in ("cpu", DEVICE.type)
    )
    assert other.provenance["plan_sha256"] == cpu.provenance["plan_sha256"]
    assert other.perplexity.ratio == pytest.approx(cpu.perplexity.ratio, rel=1e-4)


def test_the_audit_finds_what_the_cpu_finds(recalling):
    options = {"data": documents(2), "exact": True, "pool": 4, "pool_around": 1}
    cpu, other = (strata.audit(recalling / "model", device=name, **options) for name in ("cpu", DEVICE.type))
    assert other.recall.parts == pytest.approx(cpu.recall.parts, abs=0.01)
    assert other.exact.pairs == pytest.approx(cpu.exact.pairs, rel=0.01)
