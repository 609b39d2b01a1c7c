"""Another model as the reference."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from strata.convert.source import Pretrained, Source, choose_context
from strata.errors_strata import StrataError


def _pieces(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {index: piece for piece, index in tokenizer.get_vocab().items()}


def check_reference(reference: Pretrained, source: Source, context: int) -> int:
    """Refuse a reference that cannot score the same tokens, without reading weights. Returns its vocabulary size."""
    config: Any = reference.read_config()
    choose_context(config, context, reference.location)
    size, theirs, ours = int(config.get_text_config().vocab_size), reference.read_tokenizer(), source.tokenizer
    if ours is None or theirs is None:
        if size != source.config.vocab_size:
            raise StrataError(
                f"The reference {reference.location} has {size} embeddings and the model {source.config.vocab_size}, "
                "and one of them has no tokenizer to show that their ids agree."
            )
        return size
    # A chat model may add or rename special tokens, which ordinary text does not contain.
    added = {*ours.get_added_vocab().values(), *theirs.get_added_vocab().values()}
    mine, other = _pieces(ours), _pieces(theirs)
    for index in sorted((mine.keys() | other.keys()) - added):
        if mine.get(index) != other.get(index):
            raise StrataError(
                f"The reference {reference.location} has another tokenizer: id {index} is {other.get(index)!r} there "
                f"and {mine.get(index)!r} in the model. Perplexities can be compared only on the same tokens."
            )
    return size
