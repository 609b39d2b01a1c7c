"""StrataTokenizer: a SentencePiece model, with exactly sentencepiece's ids."""

import re
from itertools import groupby
from typing import Any

from transformers.tokenization_utils_base import BatchEncoding
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

from .errors_strata import StrataError

Offsets = list[tuple[int, int]]


class StrataTokenizer(SentencePieceBackend):
    """`tokenizer(text)["input_ids"]` is `SentencePieceProcessor.encode(text)`.

    No start or end token is added, and a "</s>" in the text is text. `special_tokens_pattern="bos"` and
    `split_special_tokens=False` change that. `return_offsets_mapping=True` gives sentencepiece's offsets. It needs the
    sentencepiece package.
    """

    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        defaults = {"split_special_tokens": True, "clean_up_tokenization_spaces": False}
        super().__init__(vocab_file=vocab_file, **defaults | kwargs)

    def _split(self, text: str, special: bool = False) -> list[str]:
        """Text and added tokens, in turns."""
        added = [token.content for token in self._added_tokens_decoder.values() if special or not token.special]
        pattern = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        return re.split(f"({pattern})", text) if added else [text]

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        pieces: list[str] = []
        # With `split_special_tokens` the base class would also pass over the ordinary tokens that a user added.
        for index, part in enumerate(self._split(text)):
            # By way of the ids: as a piece, unknown text keeps its spelling, which may be that of a control token.
            pieces += [part] if index % 2 else self.sp_model.id_to_piece(self.sp_model.encode(part))
        return pieces

    def _piece_offsets(self, text: str) -> Offsets:
        if hasattr(self.sp_model, "encode_as_offset_mapping"):
            found = self.sp_model.encode_as_offset_mapping(text)
            ids, offsets = found["ids"], list(found["offsets"])
        else:  # older sentencepiece
            pieces = self.sp_model.encode_as_immutable_proto(text).pieces
            ids, offsets = [piece.id for piece in pieces], [(piece.begin, piece.end) for piece in pieces]
        # sentencepiece gives a character to its last byte alone.
        for index in reversed(range(len(ids) - 1)):
            if self.sp_model.is_byte(ids[index]) and offsets[index][0] == offsets[index][1]:
                offsets[index] = offsets[index + 1]
        return offsets

    def _offsets(self, text: str, split_special_tokens: bool) -> Offsets:
        offsets, start = [], 0
        for index, part in enumerate(self._split(text, special=not split_special_tokens)):
            spans = [(0, len(part))] if index % 2 else self._piece_offsets(part)
            offsets += [(start + first, start + last) for first, last in spans]
            start += len(part)
        if len(offsets) != len(self.tokenize(text, split_special_tokens=split_special_tokens)):
            raise StrataError("Offsets cannot be given beside added tokens that strip the spaces around them.")
        return offsets

    def _encode_plus(self, text: Any, *args: Any, **kwargs: Any) -> BatchEncoding:
        if not kwargs.pop("return_offsets_mapping", False):
            return super()._encode_plus(text, *args, **kwargs)
        is_single = isinstance(text, str)
        texts = [text] if is_single else text
        is_plain = all(isinstance(row, str) for row in texts) and kwargs.get("text_pair") is None
        if not is_plain or kwargs.get("is_split_into_words"):
            raise StrataError("Offsets are given for a text or a list of texts, not for pairs or split words.")
        inner: dict[str, Any] = kwargs | {"return_tensors": None, "return_special_tokens_mask": True}
        encoded = dict(super()._encode_plus(text, *args, **inner))
        masks = (encoded.get if kwargs.get("return_special_tokens_mask") else encoded.pop)("special_tokens_mask", [])
        rows = []
        for row, mask in zip(texts, [masks] if is_single else masks, strict=True):
            offsets = self._offsets(row, kwargs.get("split_special_tokens", self.split_special_tokens))
            kept = iter(offsets[len(offsets) - mask.count(0) :] if self.truncation_side == "left" else offsets)
            rows.append([(0, 0) if is_special else next(kept) for is_special in mask])
        encoded["offset_mapping"] = rows[0] if is_single else rows
        return BatchEncoding(encoded, tensor_type=kwargs.get("return_tensors"), prepend_batch_axis=is_single)

    def _convert_id_to_token(self, index: int) -> str:
        """A model may have more embeddings than the tokenizer has pieces."""
        return self.sp_model.id_to_piece(index if index < self.vocab_size else self.sp_model.unk_id())

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """sentencepiece's decoding, except that special and added tokens are spelled out."""
        text, added = "", self._added_tokens_encoder
        for is_added, group in groupby(tokens, added.__contains__):
            run = list(group)
            if is_added:
                text += "".join(run)
            elif text.removeprefix(self.bos_token or ""):
                # Alone, the run would lose its first space, as the start of a text does.
                unknown = [self.sp_model.id_to_piece(self.sp_model.unk_id())]
                text += self.sp_model.decode_pieces(unknown + run).removeprefix(self.sp_model.decode_pieces(unknown))
            else:
                text += self.sp_model.decode_pieces(run)
        return text


StrataTokenizer.register_for_auto_class()
