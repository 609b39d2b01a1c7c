"""The SentencePiece tokenizer, against sentencepiece itself, on models trained here."""

import pickle
import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

from strata import Node, PredicateGraph, StrataConfig, StrataError, StrataTokenizer
from strata.convert.tokenizer import FAST_FOLDER, read_sentencepiece, write_fast, write_sentencepiece

from helpers.releases import train_sentencepiece

SCRIPTS = {
    "Latin": "abcdefgilmnorstuäß",
    "Cyrillic": "абвгдежқңөұүһіыя",
    "Han": "长上下文需要更多内存每个头",
    "Arabic": "ابتثجحدرسعقلمن",
    "Devanagari": "कखगचजतदनपमरल",
}
AWKWARD = [
    " ",
    "  ",
    "\t",
    "\n",
    "\r\n",
    "\u00a0",
    "\u3000",
    "\u200b",
    "\u2581",
    "</s>",
    "<s>",
    "<unk>",
    "<0x41>",
    "🙂",
    "1",
]
KINDS = {
    "unigram": {},
    "bpe": {"model_type": "bpe", "pad_id": 3},
    "unigram with bytes": {"byte_fallback": True, "bos_id": -1},
    "bpe that keeps spaces": {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    },
    "unigram without a first space": {"add_dummy_prefix": False, "eos_id": -1},
}


def sentences(count, seed):
    """No word repeats a letter: "a" + "aa" ties with "aa" + "a", and then no fast form is offered."""
    rng = random.Random(seed)
    return [
        " ".join("".join(rng.sample(letters, k=rng.randint(1, 5))) for _ in range(10))
        for _ in range(count)
        for letters in SCRIPTS.values()
    ]


def text_of(*extra):
    words = [word for line in sentences(2, seed=1) for word in line.split()]
    return st.lists(st.sampled_from(words) | st.sampled_from([*AWKWARD, *extra]), max_size=30).map("".join)


@cache
def trained(**options):
    return train_sentencepiece(sentences(60, seed=0), vocab_size=600, **options)


def save(folder, model):
    (folder / "sp.model").write_bytes(model)
    StrataConfig().save_pretrained(folder)
    write_sentencepiece(tokenizer := read_sentencepiece(folder / "sp.model", 8192), folder)
    (folder / "sp.model").unlink()
    return write_fast(tokenizer, folder)


@pytest.fixture(scope="module", params=KINDS)
def saved(request, tmp_path_factory):
    """sentencepiece, our tokenizer as `AutoTokenizer` loads it, the fast form likewise, and what was said of that."""
    model, folder = trained(**KINDS[request.param]), tmp_path_factory.mktemp("tokenizer")
    form = save(folder, model)
    fast = AutoTokenizer.from_pretrained(folder, subfolder=FAST_FOLDER)
    return SentencePieceProcessor(model_proto=model), AutoTokenizer.from_pretrained(folder), fast, form


@given(text=text_of("e\u0323\u0302", "\u064e\u0651", "\ufb01") | st.text())
def test_ids_and_decoding_are_sentencepieces(saved, text):
    model, tokenizer, *_ = saved
    ids = tokenizer(text)["input_ids"]
    assert ids == model.encode(text)
    if model.unk_id() not in ids:
        assert tokenizer.decode(ids) == model.decode(ids)


def test_whole_sentences_in_five_scripts_pad_and_come_back(saved):
    model, tokenizer, *_ = saved
    lines = sentences(4, seed=2)
    batch = tokenizer(lines, padding=True, padding_side="left", return_tensors="pt")
    assert isinstance(tokenizer, StrataTokenizer)
    assert list(batch) == ["input_ids", "attention_mask"]
    assert [row[mask.bool()].tolist() for row, mask in zip(*batch.values(), strict=True)] == model.encode(lines)
    assert tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True) == lines
    assert len(tokenizer) == model.vocab_size()  # a new pad token would have no embedding
    assert pickle.loads(pickle.dumps(tokenizer))(lines)["input_ids"] == model.encode(lines)


@given(text=text_of("\ufb01"))
def test_offsets_rise_and_a_span_anchors_where_its_word_ends(saved, text):
    model, tokenizer, *_ = saved
    word = sentences(1, seed=3)[1].split()[0]
    head = f"{text} {word}"
    encoded = tokenizer(f"{head} {text}", return_offsets_mapping=True)
    assert encoded["input_ids"] == model.encode(f"{head} {text}")
    assert len(encoded["offset_mapping"]) == len(encoded["input_ids"])
    assert encoded["offset_mapping"] == sorted(encoded["offset_mapping"])
    graph = PredicateGraph([Node("n", span=(len(text) + 1, len(head)))]).anchored(f"{head} {text}", tokenizer)
    assert graph.anchors["n"] == len(model.encode(head)) - 1


@pytest.mark.parametrize("side", ["left", "right"])
def test_offsets_follow_padding_truncation_special_and_added_tokens(tmp_path, side):
    save(tmp_path, trained(byte_fallback=True))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, special_tokens_pattern="bos", truncation_side=side)
    tokenizer.add_tokens(["<mark>"])
    lines = [sentences(1, seed=2)[1], "ж<mark>🙂"]
    options = {"padding": True, "padding_side": side, "truncation": True, "max_length": 12, "return_tensors": "pt"}
    batch = tokenizer(lines, return_offsets_mapping=True, **options)
    assert list(batch) == ["input_ids", "attention_mask", "offset_mapping"]
    assert batch["input_ids"].tolist() == tokenizer(lines, **options)["input_ids"].tolist()
    for line, ids, offsets in zip(lines, batch["input_ids"].tolist(), batch["offset_mapping"].tolist(), strict=True):
        for piece, (start, end) in zip(tokenizer.convert_ids_to_tokens(ids), offsets, strict=True):
            spelled = "" if piece in ("<s>", "</s>") else "🙂" if piece.startswith("<0x") else piece.strip("▁")
            assert line[start:end].strip() == spelled
    assert tokenizer(lines[1], return_offsets_mapping=True, return_tensors="pt")["offset_mapping"].shape[::2] == (1, 2)
    with pytest.raises(StrataError, match="not for pairs"):
        tokenizer(*lines, return_offsets_mapping=True)


@given(text=text_of())
def test_the_fast_form_agrees_where_it_says_so(saved, text):
    model, _, fast, form = saved
    assert (fast.is_fast, form.offered) == (True, True)
    assert fast(text)["input_ids"] == model.encode(text)


def test_the_fast_form_has_offsets_and_owns_up_to_stacked_marks(saved):
    model, _, fast, form = saved
    line = sentences(1, seed=3)[1]
    encoded = fast(line, return_offsets_mapping=True)
    assert encoded["offset_mapping"][-1][1] == len(line)
    assert fast.decode(encoded["input_ids"]) == line
    stacked = "\u1112\u1161\u11ab Vie\u0323\u0302t"
    assert fast(stacked)["input_ids"] == model.encode(stacked) or "stacked combining marks" in form.differs_on


def test_a_fast_form_that_disagrees_is_not_offered(tmp_path):
    form = save(tmp_path, trained(treat_whitespace_as_suffix=True))
    assert (form.offered, form.disagreements > 0, (tmp_path / FAST_FOLDER).exists()) == (False, True, False)


def test_special_and_added_tokens(tmp_path):
    save(tmp_path, trained())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    first, second = tokenizer(["abc", "def"])["input_ids"]
    ids = [tokenizer.bos_token_id, *first, tokenizer.eos_token_id, *second]
    assert tokenizer.decode(ids) == "<s>abc</s> def"
    assert tokenizer.decode([*ids, 10**6], skip_special_tokens=True).startswith("abc def")
    assert tokenizer.eos_token_id not in tokenizer("abc</s>")["input_ids"]
    assert tokenizer("abc</s>", split_special_tokens=False)["input_ids"] == [*first, tokenizer.eos_token_id]
    assert (
        AutoTokenizer.from_pretrained(tmp_path, special_tokens_pattern="bos")("abc")["input_ids"]
        == ids[: len(first) + 1]
    )
    tokenizer.add_tokens(["[EVENT]"])
    assert tokenizer("abc[EVENT]")["input_ids"] == [*first, tokenizer.vocab_size]
