"""The plan under the engine's scheduler: batching, chunks, prefix hits, preemption, aborts and capacity."""

import pytest
import torch
from torch._dynamo.utils import counters
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from helpers.engine import (
    TOLERANCE,
    counting_preemptions,
    engine,
    free_blocks,
    generate,
    hosted_with_sliding_layers,
    largest_error,
    own_model,
    prompts_of,
    sampling,
    saved,
    scheduler_of,
)


@pytest.fixture(
    scope="class",
    params=[(make, sinks) for make in (own_model, hosted_with_sliding_layers) for sinks in (0, 4, 32)],
    ids=lambda param: f"{param[0].__name__}-{param[1]}-sinks",
)
def served(request, tmp_path_factory):
    make, sinks = request.param
    model = make(sinks)
    with engine(saved(model, tmp_path_factory.mktemp("served")), kv_cache_memory_bytes=9 * 2**18) as llm:
        yield model, llm


class TestServed:
    """One engine each, with room for about two long requests."""

    def test_concurrent_requests_give_the_masked_logprobs(self, served):
        model, llm = served
        outputs = generate(llm, prompts_of(1, 31, 33, 260), prompt_logprobs=-1)
        assert largest_error(model, outputs) < TOLERANCE
        with model.using_head_modes(None):
            assert largest_error(model, outputs) > 100 * TOLERANCE

    def test_a_prefix_hit_brings_its_window_and_its_sinks(self, served):
        model, llm = served
        (shared,), tails = prompts_of(260, seed=1), prompts_of(5, 40, seed=2)
        generate(llm, [shared], tokens=1)
        outputs = generate(llm, [shared + tail for tail in tails], tokens=10)
        assert [output.num_cached_tokens for output in outputs] == [256, 256]
        assert largest_error(model, outputs) < TOLERANCE

    def test_a_prefix_whose_sinks_were_evicted_is_no_hit(self, served):
        model, llm = served
        (prompt,), manager = prompts_of(260, seed=5), scheduler_of(llm).kv_cache_manager
        generate(llm, [prompt], tokens=1)
        core = llm.llm_engine
        core.add_request("holder", {"type": "token", "prompt_token_ids": prompt}, sampling(9))
        core.step()
        (name,) = scheduler_of(llm).requests
        windows = [own for own in manager.coordinator.single_type_managers if hasattr(own, "sink_blocks")]
        firsts = {own.req_to_blocks[name][0].block_id for own in windows} - {0}
        core.abort_request(["holder"])
        manager.evict_blocks(firsts)
        outputs = generate(llm, [prompt], tokens=2)
        assert outputs[0].num_cached_tokens == (0 if model.config.sink_tokens else 256)
        assert largest_error(model, outputs) < TOLERANCE

    def test_preempted_requests_resume_exactly(self, served):
        model, llm = served
        with counting_preemptions(llm) as preempted:
            outputs = generate(llm, prompts_of(*[60] * 6, seed=3), tokens=130)
        assert preempted.called
        assert largest_error(model, outputs) < TOLERANCE

    def test_every_block_returns_after_aborts(self, served):
        _, llm = served
        core, (prompt,) = llm.llm_engine, prompts_of(260, seed=4)
        everything = scheduler_of(llm).kv_cache_config.num_blocks - 1  # block 0 stands for a freed one
        generate(llm, [prompt], tokens=1)
        for steps in (1, 2, 30):  # within the prompt, and while decoding
            prompts = [prompt, *prompts_of(300, 20, seed=steps + 10)]
            names = [f"{steps}-{index}" for index in range(len(prompts))]
            for name, tokens in zip(names, prompts, strict=True):
                core.add_request(name, {"type": "token", "prompt_token_ids": tokens}, sampling(100))
            for _ in range(steps):
                core.step()
            assert free_blocks(llm) < everything
            core.abort_request(names)
            assert free_blocks(llm) == everything


@pytest.mark.parametrize("make", [own_model, hosted_with_sliding_layers])
def test_a_compiled_model_gives_the_masked_logprobs(make, tmp_path):
    model, graphs = make(32, (40, 9)), counters["stats"]["unique_graphs"]  # the window of 9 is on the slow path
    with torch.compiler.set_stance("default"), engine(saved(model, tmp_path), enforce_eager=False) as llm:
        assert counters["stats"]["unique_graphs"] > graphs
        assert largest_error(model, generate(llm, prompts_of(150, 3), tokens=8)) < TOLERANCE


def test_a_local_head_holds_only_its_window_and_its_sinks(tmp_path):
    with engine(saved(own_model(32, windows=(64,), share=1), tmp_path)) as llm:
        core, everything, held = llm.llm_engine, free_blocks(llm), []
        core.add_request("long", {"type": "token", "prompt_token_ids": prompts_of(300)[0]}, sampling(100))
        while core.has_unfinished_requests():
            core.step()
            held.append(everything - free_blocks(llm))
    assert set(held[3:-1]) == {3, 4}  # of the 13 that a global head needs


def test_capacity_is_near_the_ideal_by_the_engines_own_count(tmp_path):
    context, window, sinks = 32768, 1024, 32
    shape = {"num_hidden_layers": 32, "num_key_value_heads": 8, "hidden_size": 8, "intermediate_size": 8}
    shape |= {"position_embedding": "rotary", "max_position_embeddings": context}
    room = {}
    for share in (0, 0.25, 0.5, 0.75):
        folder = saved(own_model(sinks, (window,), share, **shape), tmp_path / str(share))
        with engine(folder, dtype="bfloat16", kv_cache_memory_bytes=2**30 + 2**27, max_num_batched_tokens=2048) as llm:
            scheduler = scheduler_of(llm)
            room[share] = get_max_concurrency_for_kv_cache_config(scheduler.vllm_config, scheduler.kv_cache_config)
    gains = {share: requests / room[0] for share, requests in room.items()}
    print(gains)  # docs/serving.md has these
    assert room[0] == pytest.approx(1.125, rel=0.01)  # a dense request takes 1 GiB
    assert gains[0.5] >= 1.75
    for share, gain in gains.items():
        assert gain >= 0.9 / (1 - share + share * (window + sinks + 2048) / context)
