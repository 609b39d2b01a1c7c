"""The plan under the engine's scheduler: batching, chunks, prefix hits, preemption, aborts and capacity."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from vllm.distributed import cleanup_dist_env_and_memory

from strata.convert.plan import read_plan
from strata.generation_strata import CACHE_KEY
from strata.serving.attention import PagedAttention
from strata.serving.reference import read_rows
from strata.workflows.for_serving import size_in_vllm

from helpers.engine import (
    assert_gives_the_logprobs,
    counting_preemptions,
    engine,
    free_blocks,
    generate,
    hosted_with_sliding_layers,
    model_logits,
    own_model,
    prompts_of,
    room_of,
    sampling,
    saved,
    scheduler_of,
    token_errors,
    with_bits,
)
from helpers.tiny import tiny_model

STORED_PLAN = Path(__file__).parents[2] / "benchmarks/results/smollm2-ten/plan.json"


@pytest.fixture(
    scope="class",
    params=[
        (own_model, 32, False),
        (own_model, 4, True),
        (hosted_with_sliding_layers, 0, False),
        (hosted_with_sliding_layers, 18, True),
    ],
    ids=lambda param: f"{param[0].__name__}-{param[1]}-sinks{'-bits' if param[2] else ''}",
)
def served(request, tmp_path_factory):
    make, sinks, has_bits = request.param
    model, memory = (with_bits(make(sinks)), 2**20) if has_bits else (make(sinks), 9 * 2**18)
    with engine(saved(model, tmp_path_factory.mktemp("served")), kv_cache_memory_bytes=memory) as llm:
        yield model, llm


def start(llm, name, prompt, tokens):
    llm.llm_engine.add_request(name, {"type": "token", "prompt_token_ids": prompt}, sampling(tokens))


class TestServed:
    """One engine each, with room for about two long requests."""

    def test_concurrent_requests_give_the_models_logprobs(self, served):
        model, llm = served
        outputs = generate(llm, prompts_of(1, 31, 33, 260), prompt_logprobs=-1)
        assert_gives_the_logprobs(model, outputs)
        with model.using_compression() if model.config.plan.quantizer else model.using_head_modes(None):
            assert token_errors(model, outputs, model_logits).mean() > 0.2

    def test_the_pages_hold_the_bytes_of_the_models_own_cache(self, served):
        model, llm = served
        (prompt,), steps, attend = prompts_of(250, seed=6), {}, PagedAttention.attend

        def record(layer, batch, *states):
            attend(layer, batch, *states)
            steps[layer.paged] = batch.step

        with mock.patch.object(PagedAttention, "attend", record):
            generate(llm, [prompt], tokens=1)
        with torch.no_grad(), model.using_plain_torch():
            model(torch.tensor([prompt]), **{CACHE_KEY: (cache := model.new_cache())})
        equal = []
        for (paged, step), cached in zip(steps.items(), cache.layers, strict=True):
            for part in cached.parts:
                for place, number in enumerate(part.group.heads):
                    head, count = paged.heads[number], len(prompt) - part.group.lag
                    for which in range(2 if head.quantized else 0):
                        rows, window = part.stores[1].states[which][0, place], part.group.quantized_window or count
                        numbers = torch.arange(max(count - window, 0), count)
                        held = read_rows(step, head.quantized, 0, numbers + part.group.sinks, which, rows.shape[1])
                        equal.append((held == rows[numbers % window]).all(1))
        if model.config.plan.quantizer:
            assert torch.cat(equal).float().mean() > 0.98
        else:
            assert not equal

    def test_a_prefix_hit_brings_its_window_and_its_sinks(self, served):
        model, llm = served
        (shared,), tails = prompts_of(260, seed=1), prompts_of(5, 40, seed=2)
        generate(llm, [shared], tokens=1)
        outputs = generate(llm, [shared + tail for tail in tails], tokens=10)
        assert [output.num_cached_tokens for output in outputs] == [256, 256]
        assert_gives_the_logprobs(model, outputs)

    def test_requests_that_branch_within_a_chunk_find_their_shared_prefix(self, served):
        model, llm = served
        (shared,), tails = prompts_of(165, seed=7), prompts_of(90, 80, 70, seed=8)
        outputs = [generate(llm, [shared + tail], tokens=2)[0] for tail in tails]
        assert outputs[-1].num_cached_tokens == 160
        assert_gives_the_logprobs(model, outputs)

    def test_a_prefix_whose_sinks_were_evicted_is_no_hit(self, served):
        model, llm = served
        (prompt,), manager = prompts_of(260, seed=5), scheduler_of(llm).kv_cache_manager
        generate(llm, [prompt], tokens=1)
        core = llm.llm_engine
        start(llm, "holder", prompt, 9)
        core.step()
        (name,) = scheduler_of(llm).requests
        windows = [one for one in manager.coordinator.single_type_managers if getattr(one, "sink_blocks", 0)]
        firsts = {window.req_to_blocks[name][0].block_id for window in windows}
        core.abort_request(["holder"])
        manager.evict_blocks(firsts)
        outputs = generate(llm, [prompt], tokens=2)
        assert outputs[0].num_cached_tokens == (0 if model.config.sink_tokens else 256)
        assert_gives_the_logprobs(model, outputs)

    def test_preempted_requests_resume_exactly(self, served):
        model, llm = served
        with counting_preemptions(llm) as preempted:
            outputs = generate(llm, prompts_of(*[90] * 8, seed=3), tokens=130)
        assert preempted.called
        assert_gives_the_logprobs(model, outputs)

    def test_every_block_returns_after_aborts(self, served):
        _, llm = served
        core, (prompt,) = llm.llm_engine, prompts_of(260, seed=4)
        everything = scheduler_of(llm).kv_cache_config.num_blocks - 1  # block 0 stands for a freed one
        generate(llm, [prompt], tokens=1)
        for steps in (1, 2, 30):  # within the prompt, and while decoding
            prompts = [prompt, *prompts_of(300, 20, seed=steps + 10)]
            names = [f"{steps}-{index}" for index in range(len(prompts))]
            for name, tokens in zip(names, prompts, strict=True):
                start(llm, name, tokens, 100)
            for _ in range(steps):
                core.step()
            assert free_blocks(llm) < everything
            core.abort_request(names)
            assert free_blocks(llm) == everything


@pytest.mark.parametrize("make", [own_model, hosted_with_sliding_layers])
def test_a_compiled_model_gives_its_logprobs(make, tmp_path):
    model, graphs = with_bits(make(4, (40, 9))), counters["stats"]["unique_graphs"]
    with torch.compiler.set_stance("default"), engine(saved(model, tmp_path), enforce_eager=False) as llm:
        assert counters["stats"]["unique_graphs"] > graphs
        assert_gives_the_logprobs(model, generate(llm, prompts_of(150, 3), tokens=8))


def test_a_request_holds_its_window_and_its_sinks_and_never_more_than_it_reserves(tmp_path):
    model = own_model(4, windows=(33,), share=1)
    with engine(saved(model, tmp_path), max_num_batched_tokens=200, block_size=16, enable_prefix_caching=False) as llm:
        core, everything, held = llm.llm_engine, free_blocks(llm), []
        start(llm, "long", prompts_of(410)[0], 40)
        while core.has_unfinished_requests():
            core.step()
            held.append(everything - free_blocks(llm))
        reserved = (everything + 1) / room_of(llm)
    assert set(held[3:-1]) == {4}  # of the 29 that a global head needs
    assert 6 <= max(held) <= reserved == 7  # a chunk of 13 blocks gets only those that a later step reads


def test_a_cache_that_a_lone_request_would_overflow_is_refused(tmp_path):
    folder = saved(with_bits(own_model(4, windows=(40,), share=1)), tmp_path)
    settings = {"max_num_batched_tokens": 512, "long_prefill_token_threshold": 16, "kv_cache_memory_bytes": 2**20}
    with (
        pytest.raises(ValueError, match="while it runs alone"),
        engine(folder, **settings),
    ):
        pass
    cleanup_dist_env_and_memory()


def test_the_stored_plan_holds_eight_times_the_requests_by_the_engines_own_count(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_KERNELS", "0")  # nothing is run, so nothing need be compiled
    shape = {
        "num_hidden_layers": 30,
        "num_attention_heads": 3,
        "head_dim": 64,
        "hidden_size": 8,
        "intermediate_size": 8,
    }
    model = tiny_model(torch.bfloat16, head_modes=None, max_position_embeddings=8192, **shape)
    model.config.set_plan(plan := read_plan(STORED_PLAN, model.config.plan))
    defaults = dict.fromkeys(("block_size", "max_num_batched_tokens"))
    with engine(saved(model, tmp_path), dtype="bfloat16", kv_cache_memory_bytes=2**28, **defaults) as llm:
        request = 2**28 / room_of(llm)
    assert request == pytest.approx(size_in_vllm(plan, 8192, itemsize=2, ranks=1).cpu_bytes, rel=0.001)
    assert plan.dense().nbytes(8192, torch.bfloat16) / request >= 8
    assert plan.nbytes(8192, torch.bfloat16) / request >= 0.8
