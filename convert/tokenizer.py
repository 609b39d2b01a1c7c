"""A SentencePiece model file as a tokenizer that `AutoTokenizer` loads."""

from pathlib import Path

from transformers import AutoTokenizer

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
