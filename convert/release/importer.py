"""From the release's files to weights, a tokenizer, and a record of how they were read."""

from dataclasses import dataclass, replace
from typing import Any

from strata.convert.fast_tokenizer import FastForm
from strata.convert.files import Files, file_sha256
from strata.convert.release import layout
from strata.convert.release.checkpoint import Checkpoint, open_checkpoint
from strata.convert.release.comparison import Comparison, compare, refuse_unordered, unordered
from strata.convert.release.hashes import hash_lists, read_hashes
from strata.convert.release.keymap import KeyMap
from strata.convert.release.placement import Row
from strata.convert.release.settings import Setting
from strata.convert.release.weights import Weights
from strata.convert.tokenizer import read_sentencepiece
from strata.errors_strata import StrataError, VerificationError
from strata.tokenization_strata import StrataTokenizer


@dataclass(frozen=True)
class ImportResult:
    checkpoint: str
    sha256: str
    hash_list: str | None  # the release's list that vouches for `sha256`
    tensors: int
    left_out: list[Row]
    settings: dict[str, Setting]
    plan_from: list[str]
    assumptions: list[str]
    key_map: dict[str, Any] | None
    comparison: Comparison | None  # with the dense checkpoint
    fast_tokenizer: FastForm | None = None


def read_tokenizer(files: Files, context: int, vocab_size: int) -> StrataTokenizer:
    tokenizer = read_sentencepiece(files.fetch(layout.TOKENIZER), context)
    if tokenizer.vocab_size > vocab_size:
        raise StrataError(
            f"{layout.TOKENIZER} has {tokenizer.vocab_size} pieces, but the checkpoint has only {vocab_size} "
            "embeddings. They do not belong together."
        )
    return tokenizer


def check_hash(files: Files, name: str) -> tuple[str, str | None]:
    """The file's hash, and the list that confirms it. Memory mapping skips the archive's own checksums."""
    actual, vouching = file_sha256(files.fetch(name)), None
    for hash_list in hash_lists(files):
        for listed, digest in read_hashes(files.fetch(hash_list)):
            if listed == name and digest != actual:
                raise VerificationError(f"{name} does not have the SHA-256 that {hash_list} lists. Download it again.")
            vouching = hash_list if listed == name else vouching
    return actual, vouching


def open_dense(files: Files, key_map: KeyMap) -> Weights:
    return Weights(open_checkpoint(files, layout.DENSE, key_map))


def _compare(files: Files, weights: Weights, key_map: KeyMap, wanted: bool | None) -> Comparison | None:
    """By default only if that costs no download, or if the order of the heads depends on it."""
    undecided = unordered(weights)
    if wanted is None:
        wanted = files.is_at_hand(layout.DENSE) or (bool(undecided) and files.has(layout.DENSE))
    if not wanted or weights.checkpoint.name == layout.DENSE:
        refuse_unordered(weights, undecided, f"no comparison with {layout.DENSE} shows it")
        return None
    try:
        dense = open_dense(files, key_map)
    except StrataError as error:
        raise StrataError(f"{error}\nThat file is only compared with the export; --no-compare does without.") from error
    return compare(weights, dense)


def import_weights(
    files: Files, checkpoint: Checkpoint, key_map: KeyMap, compare_with_dense: bool | None
) -> tuple[Weights, ImportResult]:
    weights, placement = Weights(checkpoint), checkpoint.placement
    sha256, hash_list = check_hash(files, checkpoint.name)
    comparison = _compare(files, weights, key_map, compare_with_dense)
    assumptions, settings = list(placement.assumptions), dict(checkpoint.settings)
    if comparison is None and checkpoint.name != layout.DENSE:
        assumptions.append("Where the checkpoint does not say otherwise, its heads are stored in rising order.")
    settings["tie_word_embeddings"] = replace(settings["tie_word_embeddings"], value=weights.config.tie_word_embeddings)
    return weights, ImportResult(
        checkpoint=checkpoint.name,
        sha256=sha256,
        hash_list=hash_list,
        tensors=sum(row.status == "placed" for row in placement.rows),
        left_out=[row for row in placement.rows if row.status == "left out"],
        settings=settings,
        plan_from=checkpoint.plan_origins,
        assumptions=assumptions,
        key_map=key_map.content or None,
        comparison=comparison,
    )
