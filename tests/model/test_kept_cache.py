"""A cache that is kept, on disk or in memory, continues rightly or is refused."""

import copy
import gc
import itertools
import pickle
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from strata import StrataError, StrataForCausalLM, cache_strata, restore_points_strata, stores_strata

from helpers.graphs import graph_model, simple_graph
from helpers.tiny import ALL_LOCAL, assert_same, chunked_logits, left_pad, random_ids, tiny_model

IDS, MASK = left_pad([random_ids(40), random_ids(31, seed=1)])
REAL = MASK.bool()


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def read(model, tokens, **options):
    cache = model.new_cache(**options)
    chunked_logits(model, IDS[:, :tokens], [tokens - 2, 1, 1], MASK, cache)
    return cache


@pytest.fixture
def saved(tmp_path):
    model = tiny_model(position_embedding="rotary")
    read(model, 20).save(tmp_path / "prompt.safetensors")
    return model, tmp_path / "prompt.safetensors"


@pytest.mark.parametrize("tokens", [4, 25])
@pytest.mark.parametrize("compression", [(), (4, 3, 3)])
@pytest.mark.parametrize(("saved_static", "loaded_static"), [(False, False), (True, False), (False, True)])
def test_a_saved_cache_continues_in_a_model_loaded_anew(tmp_path, tokens, compression, saved_static, loaded_static):
    model = tiny_model(position_embedding="rotary").set_compression(*compression)
    model.save_pretrained(tmp_path)
    read(model, tokens, max_cache_len=40, static=saved_static).save(tmp_path / "cache")
    other = StrataForCausalLM.from_pretrained(tmp_path)
    cache = other.load_cache(tmp_path / "cache", 40 if loaded_static else None, static=loaded_static)
    cache.save(tmp_path / "cache")
    real = REAL[:, tokens:]
    assert_same(chunked_logits(other, IDS, [1, 1, 4], MASK, cache)[real], model(IDS, MASK).logits[:, tokens:][real])


def test_generate_reads_only_what_follows_a_saved_cache(saved):
    (model, path), widths = saved, []
    expected = model.generate(IDS, attention_mask=MASK, max_new_tokens=3)
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert torch.equal(
        model.generate(IDS, attention_mask=MASK, max_new_tokens=3, cache=model.load_cache(path)), expected
    )
    assert sum(widths) == 20 + 2


def test_a_saved_cache_keeps_its_graphs(tmp_path):
    model, ids, graphs = graph_model(), random_ids(2, 40), [None, simple_graph()]
    model(ids[:, :25], cache=(cache := model.new_cache()), graph=graphs)
    cache.save(tmp_path / "cache")
    logits = chunked_logits(model, ids, [1, 5], cache=model.load_cache(tmp_path / "cache"))
    assert_same(logits, model(ids, graph=graphs).logits[:, 25:])


def test_a_file_holds_no_spare_slots_and_says_its_version(saved):
    with safe_open(saved[1], "pt") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("strata-cache", "2")
        assert file.get_tensor("layers.0.groups.0.exact.keys").shape == (2, 1, 20, 8)
        assert file.get_tensor("layers.0.groups.1.exact.values").shape == (2, 2, 8, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.model.layers[3].mlp.up_proj.weight[5, 5].add_(1e-9), "other weights"),
        (lambda model: model.float(), "another dtype"),
        (lambda model: model.config.rope_parameters.update(rope_theta=5.0), "other weights"),
        (lambda model: model.set_head_modes(ALL_LOCAL), "another plan"),
        (lambda model: setattr(model.config, "local_window", 7), "another plan"),
        (lambda model: model.set_compression(8), "another plan"),
    ],
)
def test_a_cache_of_other_weights_or_another_plan_is_refused(saved, change, message):
    model, path = saved
    change(model)
    with pytest.raises(StrataError, match=message):
        model.load_cache(path)


def _newer(path):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata | {"version": "3"})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cannot be read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500] + bytes(500)), "damaged"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "no saved cache"),
        (_newer, "Upgrade"),
    ],
)
def test_a_bad_file_is_named(saved, spoil, message):
    model, path = saved
    spoil(path)
    with pytest.raises(StrataError, match=message):
        model.load_cache(path)


def test_a_cache_is_saved_only_under_the_weights_that_filled_it(saved, tmp_path):
    (model, path), twin = saved, copy.deepcopy(saved[0])
    before, cache, shared, orphan = path.read_bytes(), read(model, 20), read(model, 20), read(twin, 20)
    copy.deepcopy(cache).save(tmp_path / "copy")
    twin(IDS[:, 20:21], cache=shared)
    del twin
    gc.collect()
    for unknown in (shared, orphan, pickle.loads(pickle.dumps(cache))):
        with pytest.raises(StrataError, match="not known which weights"):
            unknown.save(path)
    with pytest.raises(StrataError, match="empty"):
        model.new_cache().save(path)
    for target in (tmp_path / "absent" / "cache", tmp_path):
        with pytest.raises(StrataError, match="cannot be written"):
            cache.save(target)
    model.model.norm.weight.mul_(2)
    with pytest.raises(StrataError, match="weights have changed"):
        cache.save(path)
    assert path.read_bytes() == before
    assert {file.name for file in tmp_path.iterdir()} == {"copy", path.name}


def test_a_static_cache_too_small_for_the_file_is_refused(saved):
    with pytest.raises(StrataError, match="holds 20 tokens"):
        saved[0].load_cache(saved[1], 10, static=True)


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 4}, {"num_beams": 2}])
@pytest.mark.parametrize(("static", "column"), [(False, 0), (True, 19)])
def test_generate_takes_a_cache_of_another_text(options, static, column):
    model, ids = tiny_model(), random_ids(1, 30)
    cache, other = model.new_cache(64, static=static), ids.clone()
    chunked_logits(model, ids[:, :20], [18, 1, 1], cache=cache)
    other[0, column] = ids[0, column] % 90 + 1
    options = options | {"max_new_tokens": 4}
    assert torch.equal(model.generate(other, cache=cache, **options), model.generate(other, **options))


def test_the_cached_text_follows_crops_and_reordered_rows_and_ignores_padding():
    model = tiny_model(local_window=64)
    cache = read(model, 30)
    cache.crop(-10)
    cache.reorder_cache(torch.tensor([1, 0]))
    ids, options = IDS.masked_fill(~REAL, 5).flip(0), {"attention_mask": MASK.flip(0), "max_new_tokens": 2}
    ids[:, 20:] = 7
    assert (cache.shared_columns(IDS, MASK, 0), cache.shared_columns(ids, MASK.flip(0), 0)) == (0, 20)
    assert torch.equal(model.generate(ids, cache=cache, **options), model.generate(ids, **options))


def interrupted_at(line, action):
    """Run `action`, with Ctrl-C before the given line of all that it runs in the cache's files. Whether that came."""
    lines, files = (
        itertools.count(),
        [module.__file__ for module in (cache_strata, restore_points_strata, stores_strata)],
    )

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in files else None

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


ACTIONS = {
    "token": lambda model, cache: model(IDS[:, 20:21], cache=cache),
    "chunk": lambda model, cache: model(IDS[:, 20:23], cache=cache),
    "crop": lambda model, cache: cache.crop(-1),
    "reorder": lambda model, cache: cache.reorder_cache(torch.tensor([1, 0])),
    "reset": lambda model, cache: cache.reset(),
}


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("static", [False, True])
def test_after_ctrl_c_a_cache_is_right_or_refuses(action, static):
    model = tiny_model(num_hidden_layers=1, head_modes=[["LOCAL", "GLOBAL", "LOCAL"]]).set_compression(8, 8, 3)
    expected, filled, refusals = model(IDS, MASK).logits, read(model, 19, max_cache_len=40, static=static), 0
    filled.record_past = action == "crop"
    model(IDS[:, 19:20], cache=filled)
    for line in itertools.count(step=3 if action in ("token", "chunk") else 1):
        cache = copy.deepcopy(filled)
        if not interrupted_at(line, lambda cache=cache: ACTIONS[action](model, cache)):
            break
        seen, rows = cache.get_seq_length(), [1, 0] if cache.history.counts == (11, 20) else [0, 1]
        try:
            logits = model(IDS[rows, seen : seen + 1], MASK[rows, : seen + 1], cache=cache).logits[:, 0]
        except StrataError as error:
            assert "Call `reset`" in str(error)  # noqa: PT017
            refusals += 1
        else:
            assert_same(logits[REAL[rows, seen]], expected[rows, seen][REAL[rows, seen]])
    assert refusals
