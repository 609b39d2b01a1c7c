"""Tekken and SentencePiece files as tokenizers that `AutoTokenizer` loads, and the latter's `tokenizers` form."""

import random
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from strata.convert.formats import read_json
from strata.errors_strata import StrataError, VerificationError
from strata.tokenization_strata import StrataTokenizer

SAMPLES = (
    "A long context costs memory: 1,024 heads (25%) keep a window, don't they?",
    "Die Straße führt über den Fluss, 3,5 km östlich.",
    "Ұзын мәтін жадты көп алады, ал әр бас өз терезесін сақтайды.",  # noqa: RUF001
    "Длинный контекст стоит памяти — ещё и времени.",
    "长上下文需要更多内存，每个头都保存全部历史。",  # noqa: RUF001
    "السياق الطويل يستهلك الذاكرة، وكل رأس يحفظ التاريخ ١٢٣",
    "Ένα μακρύ κείμενο; लंबा संदर्भ; 긴 문맥; 長いコンテキスト 🙂",
    "",
    " ",
    "  two  spaces,\ta tab\r\nand lines\n\n  ",
    "no\u00a0break\u3000wide\u200bzero \u2581 \ufb01 \uff21 \u00bd",
    "<s> and </s>, <unk> <pad> <0x41> as text</s>",
)


def read_tekken(path: Path) -> PreTrainedTokenizerFast:
    """Mistral's own format as a `tokenizers` form, which needs no mistral-common to be loaded again."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tokenizer: Any = convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True  # as mistral-common does, and the conversion does not
    return tokenizer


def split_as_tekken(tokenizer: Any, path: Path) -> None:
    """Mistral's older tokenizer.json files split text by another pattern than the one that the model was trained on."""
    words = pre_tokenizers.Split(Regex(read_json(path)["config"]["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])


def read_sentencepiece(path: Path, context: int) -> StrataTokenizer:
    """Its special tokens are the model's own: a new one would have no embedding."""
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
        ids = {"unk": model.unk_id(), "bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id()}
        pieces = {f"{name}_token": model.id_to_piece(index) for name, index in ids.items() if index >= 0}
        pieces.setdefault("pad_token", pieces.get("eos_token", pieces["unk_token"]))
    except (RuntimeError, KeyError, IndexError, ValueError) as error:
        raise StrataError(f"{path} is not a whole SentencePiece model. Download it again.") from error
    return StrataTokenizer(str(path), model_max_length=context, **pieces)


def write_sentencepiece(tokenizer: StrataTokenizer, folder: Path) -> None:
    """Save it beside a config, and hold what `AutoTokenizer` loads from there against sentencepiece itself."""
    tokenizer.save_pretrained(folder)
    saved = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if saved(list(SAMPLES), verbose=False)["input_ids"] != tokenizer.sp_model.encode(list(SAMPLES)):
        raise VerificationError("The saved tokenizer gives other ids than sentencepiece; nothing was written.")


FAST_FOLDER = "fast_tokenizer"
_SPACE = "\u2581"
_SENTENCES = 2000
_LONG_TEXTS, _LONG_PIECES = 8, 32768
# `tokenizers` applies a normalization table to whole graphemes, and sentencepiece to the longest match.
_MARKS = ("Vie\u0323\u0302t", "e\u0302\u0323", "a\u0301\u0308\u0327", "\u0627\u0653\u064e", "\u1112\u1161\u11ab")


@dataclass(frozen=True)
class FastForm:
    """`offered` means equal ids on all `texts`. `differs_on` names the harder kinds of text where they were not."""

    offered: bool
    texts: int
    disagreements: int
    differs_on: list[str]

    def __str__(self) -> str:
        if not self.offered:
            return f"no fast form, since it gave other ids on {self.disagreements} of {self.texts:,} test texts"
        but = f", but not on {' or '.join(self.differs_on)}" if self.differs_on else ""
        return f"the fast form in {FAST_FOLDER}/ gave the same ids on {self.texts:,} test texts{but}"


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(rf"\A +|[ {_SPACE}]+\z"), ""), normalizers.Replace(Regex(" +"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def _guard(reserved: list[str], ordinary: list[str]) -> pre_tokenizers.PreTokenizer | None:
    """Cut a literal "</s>" or "<0x41>" where no piece spans the cut, so that it cannot match its own entry."""

    def literal(text: str) -> str:
        return "".join(f"\\x{{{ord(character):x}}}" for character in text)

    joined, known = {pair for piece in ordinary for pair in pairwise(piece)}, set(ordinary)
    cuts = []
    for piece in reserved:
        free = [at for at, pair in enumerate(pairwise(piece), 1) if pair not in joined]
        # Next to a known character if possible, since two unknown ones make a single token.
        if free := sorted(free, key=lambda at: known.isdisjoint(piece[at - 1 : at + 1])):
            cuts.append(f"{literal(piece[: free[0]])}(?={literal(piece[free[0] :])})")
    return pre_tokenizers.Split(Regex("|".join(cuts)), "merged_with_previous") if cuts else None


def _merges(pieces: list[str]) -> list[tuple[str, str]]:
    """sentencepiece merges any two neighbours that make a piece, the earliest piece first."""
    known = set(pieces)
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    return [pair for pair in splits if known.issuperset(pair)]


def build_fast(tokenizer: StrataTokenizer) -> PreTrainedTokenizerFast:
    """transformers' own conversion depends on its version, and takes a literal "</s>" for the token."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    spec, kinds = proto.trainer_spec, ModelProto.SentencePiece
    ranked = sorted(proto.pieces, key=lambda entry: -entry.score)
    ordinary = [entry.piece for entry in ranked if entry.type in (kinds.NORMAL, kinds.USER_DEFINED)]
    if spec.model_type == spec.BPE:
        ids = {entry.piece: index for index, entry in enumerate(proto.pieces)}
        options = {"unk_token": tokenizer.unk_token, "fuse_unk": True, "byte_fallback": spec.byte_fallback}
        backend = Tokenizer(models.BPE(ids, _merges(ordinary), **options))
    else:
        scores = [(entry.piece, entry.score) for entry in proto.pieces]
        backend = Tokenizer(models.Unigram(scores, tokenizer.unk_token_id, spec.byte_fallback))
        backend.pre_tokenizer = _guard(sorted({piece for piece, _ in scores} - set(ordinary)), ordinary)
    backend.normalizer = _normalizer(proto.normalizer_spec)
    first_space = [decoders.Strip(" ", 1, 0)] if proto.normalizer_spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *first_space]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        split_special_tokens=True,
        model_max_length=tokenizer.model_max_length,
        model_input_names=tokenizer.model_input_names,
        chat_template=tokenizer.chat_template,
        response_template=tokenizer.response_template,
        **tokenizer.special_tokens_map,
    )


def _probes(tokenizer: StrataTokenizer) -> tuple[list[str], dict[str, list[str]]]:
    """Texts that must agree, and by name the kinds on which the two libraries are known to part."""
    pieces = [piece.replace(_SPACE, " ") for piece in tokenizer.sp_model.id_to_piece(list(range(tokenizer.vocab_size)))]
    rng = random.Random(0)

    def drawn(count: int, length: int) -> list[str]:
        return ["".join(rng.choices(pieces, k=length)) for _ in range(count)]

    # sentencepiece sums a unigram path in float32, so it settles ties another way, and deep in a text near ties too.
    hard = {"stacked combining marks": list(_MARKS), "long texts": drawn(_LONG_TEXTS, _LONG_PIECES)}
    return [*SAMPLES, *pieces, *drawn(_SENTENCES, 24)], hard


def write_fast(tokenizer: StrataTokenizer, folder: Path) -> FastForm:
    """Write the fast form into a subfolder of `folder` if it agrees. The default tokenizer stays the exact one."""
    fast = build_fast(tokenizer)

    def disagreements(texts: list[str]) -> int:
        pairs = zip(fast(texts, verbose=False)["input_ids"], tokenizer.sp_model.encode(texts), strict=True)
        return sum(ours != theirs for ours, theirs in pairs)

    texts, hard = _probes(tokenizer)
    differing = disagreements(texts)
    if not differing:
        fast.save_pretrained(folder / FAST_FOLDER)
    return FastForm(not differing, len(texts), differing, [kind for kind in hard if disagreements(hard[kind])])
