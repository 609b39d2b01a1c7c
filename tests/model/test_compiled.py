"""The paths for an accelerator, as far as a CPU can run them: fixed-shape decoding and FlexAttention."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CompileConfig

from strata import StrataError, backend_strata

from helpers.tiny import assert_same, chunked_logits, left_pad, oracle_logits, random_ids, random_plan, tiny_model


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def prompted(model, ids, size=64, mask=None):
    cache = model.new_cache(size, static=True)
    model(ids, attention_mask=mask, cache=cache)
    return cache


def addresses(cache):
    return [state.data_ptr() for store in cache._stores() for state in store.states]


@given(
    seed=st.integers(0, 99),
    window=st.integers(1, 40),
    sinks=st.integers(0, 3),
    sizes=st.lists(st.sampled_from([1, 1, 1, 2, 9]), min_size=1, max_size=6),
    position=st.sampled_from(["learned", "rotary"]),
    padding=st.sampled_from([0, 0.3]),
)
def test_fixed_steps_equal_the_oracle(seed, window, sinks, sizes, position, padding):
    settings = {"num_hidden_layers": 2, "local_window": window, "sink_tokens": sinks, "position_embedding": position}
    model, ids = tiny_model(head_modes=random_plan(2, 3, seed), **settings), random_ids(2, 24, seed=seed)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) >= padding
    cache = model.new_cache(24, static=True)
    logits = chunked_logits(model, ids, sizes, mask.long(), cache)
    for row, real in enumerate(mask):
        assert_same(logits[row, real], oracle_logits(model, ids[row, real][None])[0])
    assert (cache.get_seq_length(), cache.history.counts) == (24, tuple(mask.sum(1).tolist()))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((str(function), [arg.shape for arg in args if isinstance(arg, torch.Tensor)]))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("position", ["learned", "rotary"])
def test_a_fixed_step_repeats_its_operators_and_never_asks_the_device(position):
    model = tiny_model(position_embedding=position)
    cache, steps = prompted(model, random_ids(2, 3)), []
    before = addresses(cache)
    for token in random_ids(12, 2, 1):  # the ring fills and wraps
        with Operators() as operators:
            model(token, attention_mask=token > 0, cache=cache)
        steps.append(operators.seen)
    assert all(step == steps[0] for step in steps)
    crossing = ("_local_scalar_dense", "nonzero", "aten.equal", "lift_fresh", "is_nonzero")
    assert not [name for name, _ in steps[0] if any(part in name for part in crossing)]
    model(random_ids(2, 5), cache=cache)
    cache.reorder_cache(torch.tensor([1, 1]))
    assert addresses(cache) == before


def test_a_replayed_step_is_counted():
    """A CUDA graph replays the operators without the Python around them. So does a trace."""
    from torch.fx.experimental.proxy_tensor import make_fx

    model, ids = tiny_model(position_embedding="rotary"), random_ids(1, 20)
    cache = prompted(model, ids[:, :4])
    replay = make_fx(lambda token: model(token, cache=cache).logits)(ids[:, 4:5])
    logits = [replay(ids[:, at : at + 1]) for at in range(5, 15)] + [model(ids[:, 15:], cache=cache).logits]
    assert_same(torch.cat(logits, dim=1), oracle_logits(model, ids)[:, 5:])


@pytest.mark.parametrize("position", ["learned", "rotary"])
def test_forward_compiles_once_and_whole(position):
    model, ids, counter = tiny_model(position_embedding=position), random_ids(2, 20), CompileCounter()
    step = torch.compile(model.forward, backend=counter, fullgraph=True)
    for _ in range(2):  # nor does another cache compile again
        cache = prompted(model, ids[:, :4])
        logits = torch.cat([step(token.clone(), cache=cache).logits for token in ids[:, 4:].split(1, dim=1)], dim=1)
        assert_same(logits, oracle_logits(model, ids)[:, 4:])
    assert counter.frame_count == 1


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 1}, {"prefill_chunk_size": 4}])
def test_generate_compiles_once_on_request(options):
    model, counter = tiny_model(position_embedding="rotary"), CompileCounter()
    ids, mask = left_pad([random_ids(10), random_ids(5, seed=1)])
    options = options | {"attention_mask": mask, "max_new_tokens": 16}
    config = CompileConfig(backend=lambda *args, **kwargs: counter(*args), mode=None, fullgraph=True)
    assert torch.equal(model.generate(ids, compile_config=config, **options), model.generate(ids, **options))
    assert counter.frame_count == (0 if "num_beams" in options else 1)  # transformers never compiles a beam search


def test_assisted_decoding_keeps_working_on_a_fixed_cache():
    model, ids = tiny_model(), random_ids(1, 6).repeat(1, 3)
    config = CompileConfig(backend="eager", mode=None)
    drafted = model.generate(ids, max_new_tokens=20, prompt_lookup_num_tokens=3, compile_config=config)
    assert torch.equal(drafted, model.generate(ids, max_new_tokens=20))


def test_a_copy_and_a_cropped_cache_go_on_from_the_fixed_steps():
    model, ids = tiny_model(local_window=30), random_ids(1, 20)
    cache, expected = prompted(model, ids[:, :4]), oracle_logits(model, ids)
    chunked_logits(model, ids[:, :12], [1], cache=cache)
    twin = copy.deepcopy(cache)
    cache.crop(-5)
    assert_same(chunked_logits(model, ids, [1], cache=cache), expected[:, 7:])
    assert_same(chunked_logits(model, ids, [1], cache=twin), expected[:, 12:])


def test_a_full_cache_refuses_and_keeps_what_it_has():
    model, ids = tiny_model(local_window=30), random_ids(1, 9)
    cache = prompted(model, ids[:, :7], size=8)
    with pytest.raises(StrataError, match="holds 8 tokens, not 9"):
        model(ids[:, 7:], cache=cache)
    model(ids[:, 7:8], cache=cache)
    with pytest.raises(RuntimeError, match="static cache is full"):
        model(ids[:, 8:], cache=cache)
    with pytest.raises(StrataError, match="crop takes"):
        cache.crop(-9)
    cache.crop(-1)
    assert_same(model(ids[:, 7:8], cache=cache).logits, oracle_logits(model, ids)[:, 7:8])


def test_misuse_of_a_fixed_cache_is_named():
    model, ids = tiny_model(max_position_embeddings=8), random_ids(2, 8)
    with pytest.raises(StrataError, match="needs max_cache_len"):
        model.new_cache(static=True)
    with pytest.raises(StrataError, match="holds 2 rows"):
        model(ids[:1, :1], cache=prompted(model, ids))
    with pytest.raises(RuntimeError, match="longer than max_position_embeddings"):
        model(ids[:, :1], cache=prompted(model, ids))
    with pytest.raises(StrataError, match="cannot take gradients"), torch.enable_grad():
        prompted(model, ids)
    with pytest.raises(StrataError, match="needs a static cache"):
        model.generate(ids[:, :2], cache=model.new_cache(), max_new_tokens=2, compile_config=CompileConfig())


@given(tokens=st.integers(2, 700), window=st.integers(1, 400), sinks=st.sampled_from([0, 4, 128, 200]))
def test_the_block_mask_is_the_one_that_torch_finds_token_by_token(tokens, window, sinks):
    def rule(row, head, query, key):
        return (key <= query) & ((head == 0) | (query - key < window) | (key < sinks))

    def marked(counts, order):
        return [
            [sorted(keys[:count].tolist()) for count, keys in zip(*head, strict=True)]
            for head in zip(counts[0], order[0], strict=True)
        ]

    ours = backend_strata.block_mask(torch.tensor([tokens, window]), sinks, tokens)
    theirs = create_block_mask(rule, None, 2, tokens, tokens, device="cpu")
    assert marked(ours.kv_num_blocks, ours.kv_indices) == marked(theirs.kv_num_blocks, theirs.kv_indices)
    assert marked(ours.full_kv_num_blocks, ours.full_kv_indices) == marked(
        theirs.full_kv_num_blocks, theirs.full_kv_indices
    )
