"""Under other people's hooks and arguments, a Strata model does what the stock Llama with its weights does."""

import copy

import pytest
import torch
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, WatermarkingConfig

from strata import StrataConfig, StrataError, StrataForCausalLM

from helpers.graphs import graph_model, simple_graph
from helpers.tiny import VOCAB, assert_same, chunked_logits, left_pad, random_ids, tiny_config, tiny_model

IDS, MASK = left_pad([random_ids(14), random_ids(9, seed=1)])
REAL = MASK.bool()
CLOSE = 1e-5  # Llama rotates and normalizes in float32


def twins():
    """All global, since that is the source model."""
    ours = tiny_model(position_embedding="rotary", head_modes=None, num_hidden_layers=2, eos_token_id=2, bos_token_id=1)
    shared = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")
    sizes = {name: getattr(ours.config, name) for name in (*shared, "num_key_value_heads", "pad_token_id")}
    stock = LlamaForCausalLM(LlamaConfig(**sizes)).double().eval()
    stock.load_state_dict(ours.state_dict())
    return ours, stock


@pytest.fixture(scope="module")
def pair():
    return twins()


@pytest.mark.parametrize(
    "name", ["layers.0", "layers.1.mlp", "layers.0.self_attn.v_proj", "layers.1.self_attn.o_proj", "norm"]
)
def test_a_hook_that_steers_one_column_steers_the_same_token_as_in_stock(pair, name):
    def steer(module, args, output):
        return output + (torch.arange(14) == 7)[:, None]

    logits = []
    for model in pair:
        with model.model.get_submodule(name).register_forward_hook(steer):
            logits.append(model(IDS, MASK).logits[REAL])
    assert_same(*logits, CLOSE)
    assert not torch.allclose(logits[0], pair[0](IDS, MASK).logits[REAL])


@pytest.mark.parametrize("overrides", [{}, {"position_embedding": "rotary", "qk_norm": True, "key_bits": 8}])
def test_every_module_sees_a_token_in_the_callers_column(overrides):
    model, ids = graph_model(**overrides), random_ids(1, 30)
    mask = (torch.arange(30) % 4 > 0)[None]

    def outputs(*inputs):
        seen = {}
        modules = {name: module for name, module in model.named_modules() if "graph_adapter." not in name}
        hooks = [
            module.register_forward_hook(lambda _, args, output, name=name: seen.update({name: output}))
            for name, module in modules.items()
        ]
        model(*inputs, graph=simple_graph(start=10))
        for hook in hooks:
            hook.remove()
        seen["model.graph_adapter"] = seen["model.graph_adapter"][0]
        return {name: output[0] for name, output in seen.items() if torch.is_tensor(output)}

    padded, alone = outputs(ids, mask), outputs(ids[mask][None])
    assert len(alone) > 50
    for name, states in alone.items():
        assert_same(padded[name][..., mask[0], :], states)


@pytest.mark.parametrize(
    ("asked", "kept"),
    [(True, [0, 1, 2]), ([1], [1]), (-1, [2]), ((0, -1, 9), [0, 2]), (2, [2])],
)
@pytest.mark.parametrize("in_config", [False, True])
def test_only_the_hidden_states_asked_for_are_kept(pair, asked, kept, in_config, monkeypatch):
    ours, stock = pair
    expected = stock(IDS, MASK, output_hidden_states=True).hidden_states
    if in_config:
        monkeypatch.setitem(vars(ours.config), "output_hidden_states", asked)
    states = ours(IDS, MASK, **{} if in_config else {"output_hidden_states": asked}).hidden_states
    assert [index for index, state in enumerate(states) if state is not None] == kept
    assert_same([states[index][REAL] for index in kept], [expected[index][REAL] for index in kept], CLOSE)


def test_the_last_hidden_state_comes_before_the_norm_on_request(pair):
    output = pair[0].model(IDS, MASK, output_hidden_states=True, tie_last_hidden_states=False)
    assert not torch.allclose(output.hidden_states[-1], output.last_hidden_state)
    assert torch.equal(pair[0].model.norm(output.hidden_states[-1]), output.last_hidden_state)


def test_logits_to_keep_lists_or_marks_columns_for_each_row(pair):
    model = pair[0]
    logits = model(IDS, MASK).logits
    assert_same(model(IDS, MASK, logits_to_keep=REAL).logits, logits[REAL])
    assert_same(model(IDS, MASK, logits_to_keep=torch.tensor([[3], [8]])).logits[:, 0], logits[[0, 1], [3, 8]])


@pytest.mark.parametrize(("name", "value"), [("output_attentions", True), ("is_causal", False)])
def test_an_argument_is_refused_in_the_config_too(name, value):
    model = tiny_model(attn_implementation="eager", **{name: value})
    with pytest.raises(StrataError, match=name):
        model(IDS)
    assert model(IDS, **{name: not value}).logits.shape == (2, 14, VOCAB)


def test_llamas_names_in_a_config_are_honoured_or_refused(tmp_path):
    ours = set(StrataConfig().to_dict())
    assert set(LlamaConfig().to_dict()) - ours - {"rope_parameters"} == {
        "rms_norm_eps",
        "attention_bias",
        "pretraining_tp",  # which Llama ignores too
    }
    config = tiny_config(rms_norm_eps=0.5, attention_bias=True)
    assert (config.norm_eps, config.qkv_bias, config.output_bias) == (0.5, True, True)
    assert set(config.to_dict()) == ours
    tiny_model().save_pretrained(tmp_path)
    assert StrataForCausalLM.from_pretrained(tmp_path, rms_norm_eps=0.25).model.norm.eps == 0.25
    with pytest.raises(StrataError, match="sliding_window"):
        tiny_config(sliding_window=4)


@pytest.mark.parametrize(("position", "trains"), [("rotary", False), ("learned", True)])
def test_the_pad_embedding_trains_only_where_the_source_trains_it(position, trains):
    model = tiny_model(position_embedding=position)
    model(IDS, labels=IDS).loss.backward()
    assert bool(model.get_input_embeddings().weight.grad[0].any()) == trains


def test_a_pad_id_outside_the_vocabulary_still_builds():
    assert tiny_model(position_embedding="rotary", pad_token_id=VOCAB).get_input_embeddings().padding_idx is None


def test_attention_dropout_is_off_once_every_dropout_module_is():
    model = tiny_model(attention_dropout=0.5).train()
    assert not torch.equal(model(IDS).logits, model(IDS).logits)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    assert torch.equal(model(IDS).logits, model(IDS).logits)


SAMPLING = {"do_sample": True, "top_k": 0}
GENERATE = [
    {"min_new_tokens": 6, "eos_token_id": list(range(3, 60))},
    {"min_length": 19, "max_length": 22, "max_new_tokens": None, "eos_token_id": list(range(3, 60))},
    {"num_beams": 3, "early_stopping": True, "length_penalty": 2.0, "num_return_sequences": 2},
    SAMPLING | {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "renormalize_logits": True},
    SAMPLING | {"typical_p": 0.8, "epsilon_cutoff": 1e-3, "eta_cutoff": 1e-3, "top_h": 0.6},
    {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.5},
    {"encoder_no_repeat_ngram_size": 1, "bad_words_ids": [[5]], "sequence_bias": [[[7], 2.0]]},
    {"forced_bos_token_id": 4, "forced_eos_token_id": 5, "remove_invalid_values": True},
    {"suppress_tokens": list(range(40)), "begin_suppress_tokens": list(range(40, 80))},
    {"exponential_decay_length_penalty": (2, 3.0), "pad_token_id": 0, "bos_token_id": 1},
    {"guidance_scale": 2.0},
    {"watermarking_config": WatermarkingConfig(bias=5.0)},
    {"use_cache": False, "max_time": 600.0},
    {"cache_implementation": "dynamic", "prefill_chunk_size": 4, "disable_compile": True},
    {"output_scores": True, "output_hidden_states": True},
]


@pytest.mark.parametrize("options", GENERATE, ids=lambda options: next(reversed(options)))
def test_generate_gives_what_stock_gives(pair, options):
    options, results = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True} | options, []
    for model in pair:
        torch.manual_seed(0)
        results.append(model.generate(IDS, attention_mask=MASK, **options))
    ours, stock = results
    assert ours.keys() == stock.keys()
    assert torch.equal(ours.sequences, stock.sequences)
    assert_same(ours.logits, stock.logits, CLOSE)
    if options.get("output_hidden_states"):
        assert_same(ours.hidden_states[1:], stock.hidden_states[1:], CLOSE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assistant_early_exit": 1}, "assistant_early_exit"),
        ({"output_attentions": True, "return_dict_in_generate": True, "num_beams": 2}, "output_attentions"),
        ({"prefill_chunk_size": 0, "num_beams": 2}, "prefill_chunk_size"),
        ({"use_cache": False}, "use_cache"),
        ({"cache_implementation": "offloaded"}, "offloaded"),
    ],
)
@pytest.mark.parametrize("place", ["call", "config"])
def test_a_refused_generate_leaves_model_and_cache_as_they_were(options, message, place):
    model, ids = tiny_model(), random_ids(1, 20)
    cache, config = model.new_cache(), copy.deepcopy(model.config)
    chunked_logits(model, ids[:, :12], [12], cache=cache)
    if place == "config":
        model.generation_config, options = GenerationConfig(**options), {}
    with pytest.raises(StrataError, match=message):
        model.generate(ids, cache=cache, max_new_tokens=3, **options)
    assert (model.config, cache.batch_size, cache.record_past) == (config, 1, False)
    assert_same(chunked_logits(model, ids, [8], cache=cache), model(ids).logits[:, 12:])


@pytest.mark.parametrize("position", ["learned", "rotary"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prefill_chunk_size": 4}, {"num_beams": 2}])
def test_a_right_padded_batch_generates_what_its_rows_do_alone(position, options):
    model, options = tiny_model(position_embedding=position), options | {"max_new_tokens": 8}
    ids, mask = IDS.flip(1), MASK.flip(1)
    together = model.generate(ids, attention_mask=mask, **options)
    for row, real in enumerate(mask.bool()):
        assert torch.equal(together[row, -8:], model.generate(ids[row, real][None], **options)[0, -8:])


def test_drafts_after_right_padding_are_refused():
    with pytest.raises(StrataError, match="right padding"):
        tiny_model().generate(IDS.flip(1)[1:], attention_mask=MASK.flip(1)[1:], prompt_lookup_num_tokens=2)


def test_a_full_cache_never_looks_empty():
    model = tiny_model()
    cache = model.new_cache()
    assert [(layer.is_initialized, layer.keys, layer.values) for layer in cache.layers] == [(False, None, None)] * 4
    model(IDS, cache=cache)
    assert cache.is_initialized
    for layer in cache.layers:
        assert layer.is_initialized
        for walk in (lambda walked: walked.keys, lambda walked: walked.values, type(layer).reset):
            with pytest.raises(StrataError, match="heads apart"):
                walk(layer)


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("compression", [(), (8, 8, 3)])
def test_a_cache_follows_the_model_to_another_dtype(width, static, compression):
    model, ids = graph_model().set_compression(*compression), random_ids(1, 40)
    graph, cache = None if static else simple_graph(), model.new_cache(40, static=static)
    with torch.no_grad(), model.using_plain_torch():
        expected = model(ids, graph=graph).logits[:, 30:]
        model(ids[:, :30], cache=cache, graph=graph)
    with model.float().using_plain_torch():
        assert_same(chunked_logits(model, ids, [width], cache=cache).double(), expected, 0.05 if compression else 1e-4)
