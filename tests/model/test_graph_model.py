"""The model with a graph: every path agrees with the oracle, and without a graph nothing changes."""

import copy
import json
import re
from collections import UserList

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from strata import Event, PredicateGraph, Scope, StrataConfig, StrataError, StrataForCausalLM
from strata.convert.families import expected_shapes

from helpers.graphs import PROGRAMS, graph_model, oracle_graph_logits, random_graph, simple_graph
from helpers.tiny import MIXED, assert_same, left_pad, random_ids, tiny_config, tiny_model

MODEL = graph_model()
IDS = random_ids(1, 40)
STATE_BYTES = 10 * 8


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def fed(model, ids, sizes, graph, mask=None, every_call=False, cache=None):
    cache, logits = model.new_cache() if cache is None else cache, []
    while (start := cache.get_seq_length()) < ids.shape[1]:
        end = start + sizes[len(logits) % len(sizes)]
        given = graph if every_call or not logits else None
        logits.append(
            model(ids[:, start:end], None if mask is None else mask[:, :end], cache=cache, graph=given).logits
        )
    return torch.cat(logits, dim=1)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(4, 50), min_size=1, max_size=3),
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    seed=st.integers(0, 10**6),
    every_call=st.booleans(),
)
def test_one_pass_chunks_and_padded_batches_agree_with_the_oracle(lengths, sizes, seed, every_call):
    rows = [random_ids(length, seed=seed + row) for row, length in enumerate(lengths)]
    graphs = [None if row == 1 and seed % 2 else random_graph(length, seed + row) for row, length in enumerate(lengths)]
    ids, mask = left_pad(rows)
    whole, chunked = MODEL(ids, mask, graph=graphs).logits, fed(MODEL, ids, sizes, graphs, mask, every_call)
    for row, (tokens, graph) in enumerate(zip(rows, graphs, strict=True)):
        expected = oracle_graph_logits(MODEL, tokens, graph) if graph else MODEL(tokens[None]).logits[0]
        assert_same(whole[row, -len(tokens) :], expected)
        assert_same(chunked[row, -len(tokens) :], expected)


def test_a_scope_longer_than_a_block_of_readers_agrees_with_the_oracle():
    ids, graph = random_ids(560), simple_graph(start=4)
    assert_same(MODEL(ids[None], graph=graph).logits[0], oracle_graph_logits(MODEL, ids, graph))


def test_without_a_graph_the_logits_are_bit_equal_to_those_of_local_heads():
    plain = tiny_model(head_modes=[[mode.replace("_GRAPH", "") for mode in row] for row in MIXED])
    plain.load_state_dict({name: t for name, t in MODEL.state_dict().items() if "graph_adapter" not in name})
    expected = plain(IDS).logits
    for graph in (None, [None], {}, simple_graph() | {"scopes": []}):
        assert torch.equal(MODEL(IDS, graph=graph).logits, expected)
    assert torch.equal(fed(MODEL, IDS, [7, 1], None), fed(plain, IDS, [7, 1], None))


def test_a_graph_changes_exactly_its_scoped_tokens():
    changed = (MODEL(IDS, graph=simple_graph(20, 25)).logits != MODEL(IDS).logits).any(-1)[0]
    assert changed.nonzero()[:, 0].tolist() == [20, 21, 22, 23, 24]


def test_no_read_sees_a_node_that_is_anchored_later():
    graph = simple_graph(start=0, ARG0="n3")
    logits, plain = MODEL(IDS, graph=graph).logits[0], MODEL(IDS).logits[0]
    assert torch.equal(logits[:8], plain[:8])
    assert (logits[8] - plain[8]).abs().max() > 1e-3
    other = torch.cat([IDS[:, :8], random_ids(1, 32, seed=1)], dim=1)
    assert torch.equal(MODEL(other, graph=graph).logits[0, :8], logits[:8])


def test_a_node_outlasts_the_window_of_a_model_with_only_local_heads():
    model, ids = graph_model(head_modes=[["LOCAL"] * 3] * 3 + [["LOCAL_GRAPH"] * 3]), random_ids(1, 90)
    other = ids.clone()
    other[0, 5] += 1
    assert_same(model(ids).logits[0, -1], model(other).logits[0, -1])
    last, changed = (fed(model, tokens, [1], simple_graph(start=85))[0, -1] for tokens in (ids, other))
    assert (last - changed).abs().max() > 1e-3


def test_a_global_head_keeps_its_program():
    with MODEL.using_head_modes(None):
        assert_same(fed(MODEL, IDS, [9, 1], simple_graph())[0], oracle_graph_logits(MODEL, IDS[0], simple_graph()))


def test_graph_state_grows_with_nodes_and_not_with_tokens():
    def sizes(tokens, graph):
        fed(MODEL, random_ids(1, tokens), [50, 1], graph, cache=(cache := MODEL.new_cache()))
        return cache.nbytes, cache.graph_nbytes

    assert sizes(100, None) == (sizes(100, simple_graph())[0], 0)
    assert sizes(100, simple_graph(20, 25))[1] == sizes(400, simple_graph(20, 25))[1] == 3 * STATE_BYTES
    assert sizes(100, simple_graph())[1] == sizes(400, simple_graph())[1] == 3 * STATE_BYTES + 31 * 32 * 8


TWO_GRAPHS = [simple_graph(start=15), random_graph(18, 3) | {"scopes": [{"event": "e1", "start": 10, "end": None}]}]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 2}],
    ids=["greedy", "beams", "sampling"],
)
def test_generate_gives_the_same_with_and_without_a_cache(options):
    ids, mask = left_pad([random_ids(24), random_ids(18, seed=1)])

    def run(**more):
        torch.manual_seed(0)
        return MODEL.generate(ids, attention_mask=mask, max_new_tokens=14, **options | {"graph": TWO_GRAPHS} | more)

    expected = run(use_cache=False)
    for more in ({}, {"prefill_chunk_size": 5}, {"cache": MODEL.new_cache()}):
        assert torch.equal(run(**more), expected)
    assert not torch.equal(run(graph=None), expected)


def test_greedy_generation_follows_the_oracle_and_beams_keep_their_own_rows_graph():
    text = MODEL.generate(IDS[:, :24], graph=json.dumps(simple_graph()), max_new_tokens=12)[0]
    assert oracle_graph_logits(MODEL, text, simple_graph())[23:-1].argmax(-1).tolist() == text[24:].tolist()
    ids, beams = random_ids(2, 18), {"num_beams": 3, "max_new_tokens": 8}
    alone = [MODEL.generate(row[None], graph=graph, **beams)[0] for row, graph in zip(ids, TWO_GRAPHS, strict=True)]
    assert torch.equal(MODEL.generate(ids, graph=TWO_GRAPHS, **beams), torch.stack(alone))


@pytest.mark.parametrize("drafting", [{"prompt_lookup_num_tokens": 4}, {"assistant_model": tiny_model(seed=1)}])
def test_drafts_that_are_taken_back_leave_no_trace(drafting):
    ids, options = random_ids(1, 8).repeat(1, 6), {"graph": simple_graph(start=4), "max_new_tokens": 20}
    assert torch.equal(MODEL.generate(ids, **options, **drafting), MODEL.generate(ids, **options))


@pytest.mark.parametrize("dense", [False, True])
def test_a_node_that_is_taken_back_is_written_again_from_the_new_token(dense):
    graph = simple_graph(start=2, ARG0="n1", ARG1="late")
    graph["nodes"].append({"id": "late", "token": 55})
    ids = random_ids(1, 60)
    other = torch.cat([ids[:, :50], random_ids(1, 10, seed=1)], dim=1)
    with MODEL.using_head_modes(None if dense else MIXED):
        MODEL(ids[:, :50], cache=(cache := MODEL.new_cache()), graph=graph)
        cache.record_past = not dense
        MODEL(ids[:, 50:], cache=cache)
        cache.crop(-10)
        assert len(cache.graphs[0].states.values) == 3
        assert_same(fed(MODEL, other, [3], None, cache=cache), MODEL(other, graph=graph).logits[:, 50:])


def test_a_row_that_is_back_before_its_first_eviction_can_go_back_further():
    model, ids, graph = graph_model(local_window=60), random_ids(1, 64), simple_graph(start=2)
    model(ids[:, :60], cache=(cache := model.new_cache()), graph=graph)
    cache.activate_past_recording()
    model(ids[:, 60:], cache=cache)
    cache.crop(-4)
    cache.crop(-40)
    assert_same(model(ids[:, 20:], cache=cache).logits, model(ids, graph=graph).logits[:, 20:])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_a_later_turn_adds_nodes_events_and_scopes(options):
    cache = MODEL.new_cache()
    first = MODEL.generate(IDS[:, :24], graph=simple_graph(), cache=cache, max_new_tokens=4)
    text = torch.cat([first, random_ids(1, 12, seed=2)], dim=1)
    added = PredicateGraph([{"id": "n4", "token": 30}], [Event("e2", {"ARG0": "n4", "ARG1": "e1"})], [Scope("e2", 34)])
    whole, options = PredicateGraph.of(simple_graph()).extended(added), options | {"max_new_tokens": 8}
    expected = MODEL.generate(text, graph=whole, **options)
    for graph in (added, whole):
        assert torch.equal(MODEL.generate(text, graph=graph, cache=copy.deepcopy(cache), **options), expected)
    assert not torch.equal(MODEL.generate(text, cache=cache, **options), expected)


def test_a_cache_from_inference_mode_goes_on_under_autograd():
    model = graph_model()
    with torch.inference_mode():
        model(IDS[:, :24], cache=(cache := model.new_cache()), graph=simple_graph())
    with torch.enable_grad():
        model(IDS[:, 24:], cache=cache).logits.sum().backward()
    assert model.model.graph_adapter.out_proj.weight.grad.abs().sum() > 0


def test_any_sequence_holds_a_batchs_graphs():
    ids = random_ids(2, 18)
    assert torch.equal(MODEL(ids, graph=UserList(TWO_GRAPHS)).logits, MODEL(ids, graph=TWO_GRAPHS).logits)


def test_a_first_graph_may_come_in_a_later_turn():
    graph = simple_graph(start=12)
    MODEL(IDS[:, :3], cache=(cache := MODEL.new_cache()))
    assert_same(MODEL(IDS[:, 3:], cache=cache, graph=graph).logits, MODEL(IDS, graph=graph).logits[:, 3:])


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            simple_graph(ARG9="n1"),
            "Event 'e1' has the unknown role 'ARG9'. This model's programs know ARG0, ARG1, ARG2",
        ),
        (simple_graph(ARG0="n9"), "dangling edge: ARG0 leads to the unknown id 'n9'"),
        ({"events": [{"id": "e", "node": "e"}]}, "its node 'e' is no node's id"),
        ({"scopes": [{"event": "e9", "start": 1}]}, "'e9' is no event's id"),
        ({"nodes": [{"id": "n", "token": 40}]}, "anchored at token 40, outside the text: the row has 40 real tokens"),
        ({"nodes": [{"id": "n", "span": [0, 4]}]}, "model.anchor_graph(graph, text, tokenizer)"),
        ([simple_graph()] * 2, "got 2 for 1 rows"),
        ([], "got 0 for 1 rows"),
    ],
)
def test_forward_and_generate_refuse_a_bad_graph_by_cause(graph, message):
    for call in (MODEL, lambda ids, **kwargs: MODEL.generate(ids, max_new_tokens=2, **kwargs)):
        with pytest.raises(StrataError, match=re.escape(message)):
            call(IDS, graph=graph)


def test_an_anchor_counts_real_tokens_and_the_error_names_its_row():
    ids, mask = left_pad([random_ids(20), random_ids(8)])
    for call in (MODEL, lambda ids, **kwargs: MODEL.generate(ids, max_new_tokens=2, num_beams=2, **kwargs)):
        with pytest.raises(StrataError, match="Graph of row 1: Node 'n3' is anchored at token 8, outside the text"):
            call(ids, attention_mask=mask, graph=[simple_graph()] * 2)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (
            {"nodes": [{"id": "n4", "token": 9}]},
            "Node 'n4' is new, and anchored at token 9, but the cache already holds",
        ),
        ({"nodes": [{"id": "n1", "token": 30}]}, "Node 'n1' was anchored at token 3 and now is at token 30"),
        ({"nodes": [{"id": "n4", "token": 5000}]}, "outside any text that this model can read"),
        ({"scopes": [{"event": "e1", "start": 10}]}, "A scope of event 'e1' is new, and starts at token 10"),
        ({"events": [{"id": "n1"}]}, "The id 'n1' stands twice"),
    ],
)
def test_a_refused_turn_leaves_the_cache_whole(graph, message):
    MODEL(IDS[:, :24], cache=(cache := MODEL.new_cache()), graph=simple_graph())
    with pytest.raises(StrataError, match=re.escape(message)):
        MODEL(IDS[:, 24:], cache=cache, graph=graph)
    assert_same(MODEL(IDS[:, 24:], cache=cache).logits, MODEL(IDS, graph=simple_graph()).logits[:, 24:])


def test_a_model_with_no_adapter_refuses_a_graph():
    with pytest.raises(StrataError, match=r"no graph adapter\. `strata graph train` makes one"):
        tiny_model().generate(IDS, graph=simple_graph(), max_new_tokens=2)
    model = tiny_model()
    model.config.graph_programs = PROGRAMS
    with pytest.raises(StrataError, match="graph_programs has changed"):
        model(IDS, graph=simple_graph())


def test_the_config_holds_the_releases_shape_and_no_longer_program():
    modes = [["GLOBAL"] * 16] * 23 + [["LOCAL_GRAPH"] * 15 + ["GLOBAL"]]
    config = StrataConfig(head_modes=modes, graph_programs=[["ARG1", f"ARG{i}"] for i in range(15)] + [None])
    assert expected_shapes(config)["model.graph_adapter.gate.choice_proj.bias"] == (15 + 1,)
    with pytest.raises(StrataError, match="one or two roles"):
        tiny_config(graph_programs=[["A", "B", "C"]] * 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_adapter_is_saved_and_loaded_with_the_weights(tmp_path, dtype):
    model = graph_model(dtype=dtype)
    model.save_pretrained(tmp_path)
    assert expected_shapes(model.config) == {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
    logits = loaded.to("cpu")(IDS, graph=simple_graph()).logits
    assert torch.equal(logits, model(IDS, graph=simple_graph()).logits)
    assert_same(logits.double(), MODEL(IDS, graph=simple_graph()).logits, 60 * torch.finfo(dtype).eps)


def test_a_loss_reaches_every_weight_of_the_adapter_also_under_checkpointing_and_autocast():
    model = StrataForCausalLM(tiny_config(graph_programs=PROGRAMS)).train()
    model.gradient_checkpointing_enable()
    with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
        model(IDS, labels=IDS, graph=simple_graph()).loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.model.graph_adapter.parameters())
