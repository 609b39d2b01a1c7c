"""One visibility rule, and every path agrees."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from strata.plan_strata import is_visible

from helpers.tiny import (
    ALL_LOCAL,
    MIXED,
    assert_same,
    chunked_logits,
    left_pad,
    oracle_attention,
    oracle_logits,
    random_ids,
    random_plan,
    tiny_model,
)

plans = st.one_of(st.sampled_from([MIXED, ALL_LOCAL, None]), st.integers(0, 99).map(lambda s: random_plan(4, 3, s)))
chunk_sizes = st.lists(st.sampled_from([1, 1, 2, 3, 7, 20]), min_size=1, max_size=4)


@st.composite
def models(draw):
    return tiny_model(
        head_modes=draw(plans),
        local_window=draw(st.integers(1, 9)),
        sink_tokens=draw(st.integers(0, 4)),
        num_attention_heads=draw(st.sampled_from([3, 6])),
        position_embedding=draw(st.sampled_from(["learned", "rotary"])),
    )


def test_the_rule_shows_the_window_and_the_sinks():
    keys = torch.arange(10)
    assert keys[is_visible(torch.tensor(7), keys, 3, 2)].tolist() == [0, 1, 5, 6, 7]
    assert keys[is_visible(torch.tensor(0), keys, 3, 2)].tolist() == [0]
    assert keys[is_visible(torch.tensor(3), keys)].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("changed", "matters"), [(1, True), (2, False), (13, False), (14, True)])
def test_local_head_ignores_the_token_just_outside_its_window(changed, matters):
    model = tiny_model(num_hidden_layers=1, head_modes=[["LOCAL"] * 3])
    ids = random_ids(1, 20)
    other = ids.clone()
    other[0, changed] = 0
    assert torch.equal(model(ids).logits[0, -1], model(other).logits[0, -1]) != matters


@pytest.mark.parametrize("sinks", [0, 2])
@pytest.mark.parametrize("length", [1, 5, 6, 7, 8, 9, 12, 13])
def test_every_path_equals_the_oracle_at_the_window_boundaries(length, sinks):
    model, ids = tiny_model(sink_tokens=sinks), random_ids(2, length)
    expected = oracle_logits(model, ids)
    assert_same(model(ids, use_cache=False).logits, expected)
    for sizes in ([length], [1], [5], [6], [7], [6, 1, 1, 1]):
        assert_same(chunked_logits(model, ids, sizes), expected)


@given(models(), chunk_sizes, st.data())
def test_chunks_of_any_size_equal_the_oracle(model, sizes, data):
    window = model.config.local_window
    length = data.draw(st.sampled_from([max(window - 1, 1), window, window + 1, 2 * window]) | st.integers(1, 40))
    ids = random_ids(2, length)
    expected = oracle_logits(model, ids)
    assert_same(model(ids).logits, expected)
    assert_same(chunked_logits(model, ids, sizes), expected)


@given(models(), chunk_sizes, st.lists(st.sampled_from(["left", "right", "holes", "none"]), min_size=1, max_size=3))
def test_a_padded_row_equals_the_row_alone(model, sizes, paddings):
    ids, columns = random_ids(len(paddings), 30), torch.arange(30)
    patterns = {"left": columns >= 11, "right": columns < 17, "holes": columns % 5 > 1, "none": columns >= 0}
    mask = torch.stack([patterns[padding] for padding in paddings])
    for logits in (model(ids, mask.long(), use_cache=False).logits, chunked_logits(model, ids, sizes, mask.long())):
        assert logits.isfinite().all()
        for row, real in enumerate(mask):
            assert_same(logits[row, real], oracle_logits(model, ids[row, real][None])[0])


@pytest.mark.parametrize(("window", "sinks"), [(5, 3), (130, 0), (300, 4)])
def test_steps_longer_than_a_block_equal_the_oracle(window, sinks):
    model = tiny_model(local_window=window, sink_tokens=sinks, position_embedding="rotary")
    rows = [random_ids(700), random_ids(431, seed=1)]
    ids, mask = left_pad(rows)
    for sizes in ([700], [255, 1, 1, 1, 300]):
        logits = chunked_logits(model, ids, sizes, mask)
        for row, tokens in enumerate(rows):
            assert_same(logits[row, -len(tokens) :], oracle_logits(model, tokens[None])[0])


def test_gradients_equal_the_oracles_also_through_a_cache():
    model, ids = tiny_model(), random_ids(2, 20)

    def gradients(logits):
        return torch.autograd.grad(logits.square().mean(), list(model.parameters()))

    with oracle_attention(model):
        expected = gradients(model(ids, use_cache=False).logits)
    assert_same(gradients(model(ids).logits), expected)

    cache = model.new_cache()
    logits = torch.cat([model(part, cache=cache).logits for part in ids.split([9, 1, 1, 8, 1], dim=1)], dim=1)
    with torch.no_grad():  # must not overwrite what the graph above has saved
        model(ids[:, :1], cache=cache)
    assert_same(gradients(logits), expected)


def test_a_graph_head_without_a_graph_is_a_local_head():
    model, ids = tiny_model(), random_ids(1, 20)
    with_graph_head = model(ids).logits
    model.set_head_modes([[mode.removesuffix("_GRAPH") for mode in row] for row in MIXED])
    assert torch.equal(model(ids).logits, with_graph_head)


class Operations(TorchDispatchMode):
    """Records the largest storage that an operation returns, and the query-key pairs given to attention."""

    def __init__(self):
        super().__init__()
        self.largest = self.pairs = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "scaled_dot_product" in str(func):
            self.pairs += args[0].shape[:3].numel() * args[1].shape[2]
        given = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if torch.is_tensor(leaf)}
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and leaf.untyped_storage().data_ptr() not in given:
                self.largest = max(self.largest, leaf.untyped_storage().nbytes() // leaf.element_size())
        return result


@pytest.mark.parametrize("sizes", [[2048], [1024]])
def test_no_tensor_is_tokens_by_tokens_even_with_padding(sizes):
    model = tiny_model(torch.float32, position_embedding="rotary")
    ids, mask = left_pad([random_ids(2048), random_ids(1500)])
    with Operations() as operations:
        chunked_logits(model, ids, sizes, mask)
    assert 0 < operations.largest <= 2 * 3 * 128 * 2048  # rows, KV heads, one block, tokens


def test_local_prefill_does_work_linear_in_the_length():
    model = tiny_model(torch.float32, head_modes=ALL_LOCAL, position_embedding="rotary")
    pairs = []
    for length in (512, 4096):
        with Operations() as operations:
            chunked_logits(model, random_ids(1, length), [length])
        pairs.append(operations.pairs)
    assert 7 < pairs[1] / pairs[0] < 9


def test_decoding_copies_no_cached_keys():
    model, ids = tiny_model(torch.float32, local_window=400), random_ids(2, 601)
    cache = model.new_cache()
    chunked_logits(model, ids[:, :600], [599, 1], cache=cache)  # the first step after a prompt makes room
    with Operations() as operations:
        chunked_logits(model, ids, [1], cache=cache)
    assert 0 < operations.largest < 400 * model.config.head_dim  # less than one local head's keys
