"""Packed sequences and PEFT's adapters."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DataCollatorWithFlattening

from strata import StrataError

from helpers.tiny import assert_same, random_ids, tiny_model

SMALL = {"num_hidden_layers": 2, "head_modes": [["LOCAL", "GLOBAL", "LOCAL"], ["LOCAL"] * 3]}


@settings(max_examples=20)
@given(
    rows=st.lists(st.lists(st.integers(1, 14), min_size=1, max_size=3), min_size=1, max_size=2),
    position=st.sampled_from(["learned", "rotary"]),
    compression=st.sampled_from([(), (4, 4, 3, 0.01)]),
    side=st.sampled_from(["left", "right"]),
    keyword=st.sampled_from(["position_ids", "seq_idx", "cu_seq_lens_q"]),
)
def test_each_packed_sequence_gives_what_it_gives_alone(rows, position, compression, side, keyword):
    model = tiny_model(position_embedding=position, **SMALL).set_compression(*compression)
    lengths = [length for row in rows for length in row]
    sequences = random_ids(sum(lengths)).split(lengths)

    def laid_out(parts):
        joined = torch.cat(list(parts)).split([sum(row) for row in rows])
        return torch.nn.utils.rnn.pad_sequence(joined, batch_first=True, padding_side=side)

    boundaries = {
        "position_ids": laid_out(map(torch.arange, lengths)),
        "seq_idx": laid_out(torch.full((length,), number) for number, length in enumerate(lengths)),
        "cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0),
    }
    ids = laid_out(sequences)
    logits = model(ids, ids > 0, **{keyword: boundaries[keyword]}).logits
    assert_same(logits[ids > 0], torch.cat([model(sequence[None]).logits[0] for sequence in sequences]))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_flattened_batch_trains_as_the_padded_one_does(checkpointing):
    rows, gradients = [random_ids(length, seed=length) for length in (15, 4, 11)], []
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    padded = {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}
    for batch in (collator([{"input_ids": row.tolist()} for row in rows]), padded):
        model = tiny_model(**SMALL).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        model(**batch).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert_same(*gradients, 1e-6)


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def test_lora_with_no_targets_named_takes_llamas_and_merges(peft):
    model, ids = peft.get_peft_model(tiny_model(**SMALL), peft.LoraConfig(init_lora_weights=False)), random_ids(1, 20)
    assert model.peft_config["default"].target_modules == {"q_proj", "v_proj"}
    adapted = model(ids).logits
    assert not torch.allclose(adapted, tiny_model(**SMALL)(ids).logits)
    assert_same(model.merge_and_unload()(ids).logits, adapted)


def test_prompt_tuning_generates_what_its_forward_pass_predicts(peft):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(tiny_model(torch.float32, **SMALL), config).eval()
    text = model.generate(input_ids=random_ids(1, 12), max_new_tokens=6)
    assert torch.equal(model(input_ids=text).logits[:, -7:-1].argmax(-1), text[:, -6:])


def test_prefix_tuning_is_refused_by_name(peft):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = peft.get_peft_model(tiny_model(**SMALL), config)
    for call in (model, model.generate):
        with pytest.raises(StrataError, match="prefix tuning"):
            call(input_ids=random_ids(1, 12))
