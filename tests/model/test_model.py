"""What users of any transformers model expect."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, pipeline

from strata import StrataError, StrataForCausalLM, StrataModel

from helpers.sources import tiny_tokenizer
from helpers.tiny import ALL_LOCAL, MIXED, assert_same, chunked_logits, left_pad, oracle_logits, random_ids, tiny_model


def test_labels_give_the_mean_loss_of_the_real_tokens_under_right_padding():
    model, ids = tiny_model(), random_ids(2, 20)
    mask = torch.arange(20) < torch.tensor([[20], [11]])
    losses = [
        torch.nn.functional.cross_entropy(oracle_logits(model, row[None])[0, :-1], row[1:], reduction="none")
        for row in (ids[0], ids[1, :11])
    ]
    loss = model(ids, mask.long(), labels=ids.masked_fill(~mask, -100)).loss
    assert loss.item() == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_embeddings_tuples_and_logits_to_keep_give_the_same_logits():
    model, ids = tiny_model(), random_ids(2, 20)
    logits = model(ids).logits
    assert torch.equal(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, logits)
    assert torch.equal(model(ids, return_dict=False)[0], logits)
    assert_same(model(ids, logits_to_keep=3).logits, logits[:, -3:])
    assert_same(model(ids, logits_to_keep=torch.tensor([4, 1])).logits, logits[:, [4, 1]])


def test_hidden_states_stand_in_the_callers_columns():
    model, rows = tiny_model(), [random_ids(12), random_ids(5, seed=1)]
    padded = model(*left_pad(rows), output_hidden_states=True).hidden_states
    alone = model(rows[1][None], output_hidden_states=True).hidden_states
    assert len(padded) == 5
    assert_same([states[1, -5:] for states in padded], [states[0] for states in alone])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.05), (torch.bfloat16, 0.4)])
def test_narrow_dtypes_stay_close_and_store_their_own_width(dtype, tolerance):
    ids, mask = left_pad([random_ids(30), random_ids(21, seed=1)])
    expected = chunked_logits(tiny_model(position_embedding="rotary"), ids, [30], mask)
    model = tiny_model(dtype, position_embedding="rotary")
    cache = model.new_cache()
    logits = chunked_logits(model, ids, [11, 1, 1], mask, cache)
    assert logits.dtype == dtype
    assert cache.nbytes == 2 * (6 * 30 + 6 * 8) * 2 * 8 * dtype.itemsize
    assert_same(logits.double()[mask.bool()], expected[mask.bool()], tolerance)


def test_a_trip_through_bfloat16_leaves_the_rotation_exact():
    model, ids = tiny_model(position_embedding="rotary"), random_ids(1, 300)
    rounded = tiny_model(position_embedding="rotary")
    rounded.load_state_dict({name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
    assert torch.equal(model.bfloat16().double()(ids).logits, rounded(ids).logits)


@pytest.mark.parametrize("overrides", [{}, {"position_embedding": "rotary", "tie_word_embeddings": True}])
def test_the_plan_is_config_and_the_weights_stay_the_same(tmp_path, overrides):
    model, ids = tiny_model(**overrides), random_ids(1, 20)
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    base = AutoModel.from_pretrained(tmp_path)
    assert type(base) is StrataModel
    assert torch.equal(base(ids).last_hidden_state, model.model(ids).last_hidden_state)
    for plan in (ALL_LOCAL, None):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, head_modes=plan)
        assert not torch.allclose(loaded(ids).logits, model(ids).logits)
        with model.using_head_modes(plan):
            assert_same(loaded(ids).logits, oracle_logits(model, ids))
    assert model.config.head_modes == MIXED


def test_a_refused_plan_leaves_the_old_one():
    model = tiny_model()
    with pytest.raises(StrataError, match="layers"):
        model.set_head_modes([["LOCAL"] * 3])
    assert model.config.head_modes == MIXED


@pytest.mark.parametrize("offload", [False, True])
def test_device_map_auto_generates_the_same(tmp_path, offload):
    model, ids = tiny_model(position_embedding="rotary"), random_ids(1, 20)
    model.save_pretrained(tmp_path / "model")
    limits = {"max_memory": {"cpu": 150_000}, "offload_folder": tmp_path / "offload"} if offload else {}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map="auto", **limits)
    assert ("disk" in getattr(loaded, "hf_device_map", {}).values()) == offload
    generated = loaded.generate(ids if offload else ids.to(loaded.device), max_new_tokens=10)
    assert torch.equal(generated.cpu(), model.generate(ids, max_new_tokens=10))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(reentrant):
    ids, mask = left_pad([random_ids(20), random_ids(13, seed=1)])
    gradients, runs = [], []
    for checkpointing in (False, True):
        model = tiny_model().train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_, kind=checkpointing: runs.append(kind))
        model(ids, mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert runs == [False, True, True]
    assert_same(*gradients)


def test_trainer_learns_evaluates_and_resumes_to_the_same_weights(tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in random_ids(8, 20)]

    def train(resume=None):
        model = tiny_model(torch.float32, tie_word_embeddings=True, attention_dropout=0.1, residual_dropout=0.1)
        arguments = TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            gradient_checkpointing=True,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        before = trainer.evaluate()["eval_loss"]
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.evaluate()["eval_loss"] < before
        assert trainer.predict(rows).predictions.shape == (8, 20, 97)
        return model.state_dict()

    assert_same(train(), train(str(tmp_path / "checkpoint-3")), 1e-6)
    assert StrataForCausalLM.from_pretrained(tmp_path / "checkpoint-6").config.head_modes == MIXED


def test_pipeline_generates_what_generate_does(localized):
    prompt, tokenizer = "kazu mitor elan " * 12, AutoTokenizer.from_pretrained(localized)
    ids = tiny_tokenizer()(prompt, return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(localized).generate(ids, max_new_tokens=8, do_sample=False)
    generator = pipeline("text-generation", model=str(localized), device="cpu")
    (result,) = generator(prompt, max_new_tokens=8, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"] == expected[0].tolist()
    assert tokenizer.decode(expected[0]).startswith(prompt)


def test_learned_positions_end_at_the_last_real_token():
    model = tiny_model(max_position_embeddings=16)
    ids, mask = left_pad([random_ids(20)])
    mask[:, :4] = 0
    assert_same(model(ids, mask).logits[:, 4:], model(ids[:, 4:]).logits)
    with pytest.raises(StrataError, match="needs 17 positions, but this model has learned only 16"):
        model(random_ids(1, 17))
    with pytest.raises(StrataError, match="has learned only 16"):
        model.generate(random_ids(1, 10), max_new_tokens=10)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"graph": {"nodes": []}}, "no graph adapter"),
        ({"token_type_ids": torch.ones(1, 4)}, "token_type_ids"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "4D mask"),
        ({"attention_mask": torch.ones(1, 5)}, r"need \(1, 4\)"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]])}, "packed sequences"),
        ({"position_ids": torch.tensor([[0, 1, 2]])}, "position_ids has shape"),
        ({"seq_idx": torch.tensor([[0, 1]])}, "seq_idx has shape"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 5])}, "rise from 0 to the 4 real"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4]), "cu_seq_lens_k": torch.tensor([0, 4])}, "must be equal"),
        ({"is_causal": False}, "is_causal"),
        ({"debug_io": True}, "debug_io"),
        ({"encoder_hidden_states": torch.ones(1, 4, 24)}, "encoder_hidden_states"),
        ({"logits_to_keep": torch.ones(1, 1, 1)}, "logits_to_keep"),
        ({"inputs_embeds": torch.ones(1, 4, 24)}, "exactly one"),
        ({"input_ids": random_ids(1, 0)}, "at least one token"),
    ],
)
def test_input_that_cannot_be_honoured_is_refused_by_name(arguments, message):
    model, ids = tiny_model(), random_ids(1, 4)
    cache = model.new_cache()
    with pytest.raises(StrataError, match=message):
        model(**{"input_ids": ids, "cache": cache} | arguments)
    assert torch.equal(model(ids, cache=cache).logits, model(ids).logits)
