"""StrataTokenizer: a SentencePiece model, with exactly sentencepiece's ids."""

import re
from itertools import groupby
from typing import Any

from transformers.tokenization_utils_sentencepiece import SentencePieceBackend


class StrataTokenizer(SentencePieceBackend):
    """`tokenizer(text)["input_ids"]` is `SentencePieceProcessor.encode(text)`.

    No start or end token is added, and a "</s>" in the text is text. `special_tokens_pattern="bos"` and
    `split_special_tokens=False` change that. It needs the sentencepiece package.
    """

    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        defaults = {"split_special_tokens": True, "clean_up_tokenization_spaces": False}
        super().__init__(vocab_file=vocab_file, **defaults | kwargs)

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        # With `split_special_tokens` the base class would also pass over the ordinary tokens that a user added.
        added = [token.content for token in self._added_tokens_decoder.values() if not token.special]
        pattern = "|".join(map(re.escape, sorted(added, key=len, reverse=True)))
        pieces: list[str] = []
        for index, part in enumerate(re.split(f"({pattern})", text) if added else [text]):
            # By way of the ids: as a piece, unknown text keeps its spelling, which may be that of a control token.
            pieces += [part] if index % 2 else self.sp_model.id_to_piece(self.sp_model.encode(part))
        return pieces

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
