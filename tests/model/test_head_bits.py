"""Bits for each head, the calibrated code and the FP8 cache. In float64, since rounding can flip a code."""

import copy
import hashlib
import json
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from strata import StrataConfig, StrataError, StrataForCausalLM
from strata.generation_strata import CACHE_KEY
from strata.quantization_strata import Calibration, integer_levels

from helpers.hosted import hosted_model
from helpers.plans import planned_bytes
from helpers.quantization import compressed_logits, random_bits, with_calibration, with_centers
from helpers.tiny import (
    assert_same,
    chunked_logits,
    left_pad,
    random_ids,
    random_plan,
    random_windows,
    tiny_config,
    tiny_model,
)

FILE = "calibration.safetensors"


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def drawn_model(seed=0, code="calibrated", exact=2, sinks=1, common=None, **settings):
    modes = random_plan(2, 3, seed)
    model = tiny_model(
        num_hidden_layers=2, head_modes=modes, head_windows=random_windows(modes, seed), sink_tokens=sinks, **settings
    )
    if code.startswith("float8"):
        return model.set_compression(cache_dtype=code)
    model.set_compression(common, None, exact, head_bits=random_bits(model.config, seed))
    return with_calibration(model, seed) if code == "calibrated" else with_centers(model)


DRAWN = {
    "seed": st.integers(0, 999),
    "code": st.sampled_from(["calibrated", "calibrated", "plain", "float8_e4m3fn", "float8_e5m2"]),
    "exact": st.sampled_from([1, 2, 5]),
    "sinks": st.integers(0, 3),
    "common": st.sampled_from([None, 5]),
}


@given(
    **DRAWN,
    sizes=st.lists(st.sampled_from([1, 1, 2, 3, 7, 30]), min_size=1, max_size=4),
    padding=st.sampled_from([0, 0.3]),
    head_dim=st.sampled_from([6, 8]),
    static=st.booleans(),
)
def test_every_path_equals_the_oracle(sizes, padding, static, **drawn):
    model, ids = drawn_model(**drawn), random_ids(2, 30)
    mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(drawn["seed"])) >= padding
    whole = model(ids, attention_mask=mask, use_cache=False).logits
    chunked = chunked_logits(model, ids, sizes, mask.long(), model.new_cache(30, static=True) if static else None)
    for row, real in enumerate(mask):
        expected = compressed_logits(model, ids[row, real])
        assert_same(whole[row, real], expected)
        assert_same(chunked[row, real], expected)


@pytest.mark.parametrize("code", ["calibrated", "float8_e4m3fn"])
@pytest.mark.parametrize("sizes", [[300], [3, 150, 1, 140]])
def test_steps_of_several_blocks_equal_the_oracle(code, sizes):
    model, (ids, mask) = drawn_model(code=code), left_pad([random_ids(300), random_ids(170, seed=1)])
    for row, real, logits in zip(ids, mask.bool(), chunked_logits(model, ids, sizes, mask), strict=True):
        assert_same(logits[real], compressed_logits(model, row[real]))


@pytest.mark.parametrize("code", ["calibrated", "plain", "float8_e5m2"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_beams_and_drafts_equal_generation_with_no_cache(code, options):
    model, ids = drawn_model(code=code), random_ids(1, 9).repeat(1, 2)
    expected = model.generate(ids, max_new_tokens=12, use_cache=False, num_beams=options.get("num_beams", 1))
    assert torch.equal(model.generate(ids, max_new_tokens=12, **options), expected)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gemma4_text"])
def test_hosted_layers_agree_on_every_path_and_lose_less_with_more_bits(family):
    model, ids = with_calibration(hosted_model(family)), random_ids(1, 30)
    exact, errors = model(ids).logits, []
    for bits in (4, 8):
        model.set_compression(exact_window=2, head_bits=[[[bits] * 2] * len(row) for row in model.config.head_modes])
        errors.append(((whole := model(ids).logits) - exact).norm())
        assert (chunked_logits(model, ids, [5, 1, 1, 3]) - whole).norm() < 0.3 * errors[-1]
    assert errors[0] > 5 * errors[1] > 0


def test_a_static_step_compiles_whole():
    model, ids = drawn_model(), random_ids(1, 16)
    cache, step = model.new_cache(16, static=True), torch.compile(model.forward, fullgraph=True, backend="eager")
    model(ids[:, :12], cache=cache)
    logits = torch.cat([step(token, cache=cache).logits for token in ids[:, 12:].split(1, dim=1)], dim=1)
    assert_same(logits[0], compressed_logits(model, ids[0])[12:])


def test_each_head_stores_just_its_own_bits():
    modes, bits = [["GLOBAL", "GLOBAL", "LOCAL"]], [[[5, 2], None, [6, 3]]]
    settings = {"head_dim": 16, "local_window": 20, "sink_tokens": 1, "exact_window": 4}
    model = tiny_model(torch.float32, num_hidden_layers=1, head_modes=modes, head_bits=bits, **settings)
    cache = model(random_ids(1, 261), cache=model.new_cache(261))[CACHE_KEY]
    exact = 5 * 2 * 16 * 4
    expected = (exact + 256 * (12 + 6)) + 261 * 2 * 16 * 4 + (exact + 16 * (14 + 8))
    assert cache.nbytes == expected == planned_bytes(model.config, 261, torch.float32)[0]


def test_fp8_takes_one_byte_a_channel():
    model, ids = tiny_model(torch.float32), random_ids(1, 40)
    before = model(ids)[CACHE_KEY].nbytes
    assert model.set_compression(cache_dtype="float8_e4m3fn")(ids)[CACHE_KEY].nbytes * 4 == before


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_integer_levels_round_a_gaussian_nearly_as_well_as_any(bits):
    (numbers, unit), draws = integer_levels(bits), torch.randn(20_000, generator=torch.Generator().manual_seed(0)).abs()
    error = (draws[:, None] - numbers * unit).square().min(1).values.mean()
    assert numbers.diff().min() > 0
    assert numbers.max() == (255 if bits == 8 else 127)
    assert error < (6 if bits == 8 else 2.9) * 4.0**-bits  # the limit for many levels is 2.72


@pytest.mark.parametrize("make", [drawn_model, lambda: with_calibration(hosted_model("gpt_neox").set_compression(4))])
def test_the_calibration_is_saved_beside_the_config_and_loaded_with_it(make, tmp_path):
    model, ids = make().float(), random_ids(1, 30)
    model.save_pretrained(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())
    assert written["calibration"] == hashlib.sha256((tmp_path / FILE).read_bytes()).hexdigest()
    assert written["strata_format"] == 3
    for loaded in (AutoModelForCausalLM.from_pretrained(tmp_path), StrataForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(loaded(ids).logits, model(ids).logits)
    for config in (copy.deepcopy(model.config), pickle.loads(pickle.dumps(model.config))):
        assert config.calibration.data == model.config.calibration.data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), f"has no {FILE}"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot be read as a calibration"),
        (lambda path: drawn_model(seed=1).config.calibration.write(path), "belongs to another plan"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "is no calibration"),
        (lambda path: save_file({"a": torch.ones(1)}, path, {"strata_calibration": "2"}), "Upgrade"),
    ],
)
def test_a_folder_with_the_wrong_calibration_is_refused(damage, message, tmp_path):
    drawn_model().save_pretrained(tmp_path)
    damage(tmp_path / FILE)
    with pytest.raises(StrataError, match=message):
        StrataForCausalLM.from_pretrained(tmp_path)


def test_a_calibration_must_fit_the_model_and_have_inverses():
    config = drawn_model().config
    with pytest.raises(StrataError, match="another model"):
        config.calibration.check(tiny_config(num_hidden_layers=1, head_modes=None))
    flat = config.calibration.tensors | {"0.key_bases": torch.zeros_like(config.calibration.tensors["0.key_bases"])}
    with pytest.raises(StrataError, match="no inverse"):
        Calibration.of(flat).check(config.attention_layers)


def test_a_config_that_only_names_its_calibration_does_not_run_in_another_code():
    model = drawn_model()
    model.config.calibration = "0" * 64
    with pytest.raises(StrataError, match="tensors are not loaded"):
        model(random_ids(1, 9))


def test_a_saved_cache_belongs_to_its_bits_and_its_calibration(tmp_path):
    model, ids = drawn_model(), random_ids(1, 21)
    model(ids[:, :20])[CACHE_KEY].save(tmp_path / "cache")
    logits = model(ids[:, 20:], cache=model.load_cache(tmp_path / "cache")).logits
    assert_same(logits, model(ids).logits[:, 20:])
    with pytest.raises(StrataError, match="another plan"):
        with_calibration(model, seed=1).load_cache(tmp_path / "cache")


def test_a_config_of_an_older_format_is_written_in_the_newest():
    assert StrataConfig(strata_format=1).to_dict()["strata_format"] == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({"head_bits": [[pair]]}, "layer 0, head 0") for pair in (4, [4], [4, 7], [4.0, 4], [4, None], "44", [])),
        ({"head_bits": [[None, None]]}, "lists 2 heads"),
        ({"cache_dtype": "int8"}, "float8_e4m3fn or float8_e5m2"),
        ({"cache_dtype": "float8_e5m2", "head_bits": [[[4, 4]]]}, "does not go with bits"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(StrataError, match=message):
        StrataConfig(num_hidden_layers=1, num_attention_heads=1, **fields)
