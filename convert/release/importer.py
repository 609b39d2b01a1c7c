"""An import: the weights, held against their hash and the dense checkpoint, and a record of how they were read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from strata.convert.families import LM_HEAD, expected_shapes
from strata.convert.formats import file_sha256
from strata.convert.hub import Files
from strata.convert.parity import take_probe
from strata.convert.precision import HALF_PRECISION, check_precision, sample_ids
from strata.convert.release import layout
from strata.convert.release.checkpoint import Checkpoint, Weights, open_checkpoint
from strata.convert.release.layout import hash_lists, read_hashes
from strata.convert.release.names import KeyMap
from strata.convert.release.placement import Piece, Row, Setting
from strata.convert.tokenizer import FastForm, read_sentencepiece
from strata.display.parts import Rows, first_few
from strata.errors_strata import StrataError, VerificationError
from strata.tokenization_strata import StrataTokenizer

# A head is recognized when its match is this much nearer than the next best. Unrelated heads are about equally far.
_CLEARLY_NEARER = 0.5
_BLOCK = 1 << 22
_SHOWN = 4  # tensors that a row names


@dataclass(frozen=True)
class Difference:
    tensor: str
    largest: float | None  # None if the dense checkpoint has no tensor of this name and shape
    relative: float | None  # the norm of the difference over that of the dense tensor

    def __str__(self) -> str:
        how = "has no counterpart" if self.largest is None else f"by up to {self.largest:.3g}"
        return f"{self.tensor} {how}"


@dataclass(frozen=True)
class Comparison:
    tensors: int
    equal: int
    differences: list[Difference]
    reordered: list[str]  # stored in another head order than their names say, and put back in the dense one's

    def rows(self) -> Rows:
        rows = [("Dense", f"{self.equal} of {self.tensors} tensors equal the dense checkpoint's")]
        if differences := sorted(self.differences, key=lambda row: -(row.relative or float("inf"))):
            rows.append(("Differing", first_few(differences, _SHOWN)))
        if self.reordered:
            rows.append(("Reordered", f"heads put back in the dense order: {first_few(self.reordered, _SHOWN)}"))
        return rows


def _projections(weights: Weights) -> Iterator[tuple[str, list[Piece]]]:
    for name, pieces in weights.pieces.items():
        if pieces[0].heads is not None and name.endswith(".weight"):
            yield name, pieces


def unordered(weights: Weights) -> list[str]:
    """Whole projections in a layer with split ones. They may follow the source's head order, or that of the split."""
    split = set()
    for _, pieces in _projections(weights):
        parts = sorted((piece.heads for piece in pieces if piece.heads), key=min)
        if len(parts) > 1:
            split.add(pieces[0].reading.layer)
    return [
        name
        for name, pieces in _projections(weights)
        if pieces[0].reading.layer in split and pieces[0].reading.heads is None
    ]


def refuse_unordered(weights: Weights, names: list[str], because: str) -> None:
    if names:
        stored = ", ".join(dict.fromkeys(str(weights.pieces[name][0].stored) for name in names[:4]))
        raise StrataError(
            f"{weights.checkpoint.name} cannot be imported: the order of the heads is ambiguous in {len(names)} "
            f"projections, such as {stored}. They are whole where their neighbours are split by mode, and {because}. "
            'State the order in a --key-map: "heads": "all" for the source\'s, or "global+local".'
        )


def _match_heads(ours: torch.Tensor, theirs: torch.Tensor) -> list[int] | None:
    """For each of our heads, the dense head that it is. None if that is not clear. Both are `[heads, values]`."""
    if len(ours) == 1 or torch.equal(ours, theirs):
        return list(range(len(ours)))
    distances, nearest = torch.cdist(ours, theirs, compute_mode="donot_use_mm_for_euclid_dist").topk(2, largest=False)
    order = nearest[:, 0].tolist()
    is_clear = len(set(order)) == len(order) and (distances[:, 0] < _CLEARLY_NEARER * distances[:, 1]).all()
    return order if is_clear else None


def _align(export: Weights, dense: Weights, names: list[str]) -> list[str]:
    """Give each stored head the number that it has in the dense checkpoint. Returns the tensors that this changed."""
    undecided, reordered = unordered(export), []
    for (name, ours), (_, theirs) in zip(export.read(names), dense.read(names), strict=True):
        by_head = [
            (t.t() if "o_proj" in name else t).float().reshape(export.config.kv_heads, -1) for t in (ours, theirs)
        ]
        if (order := _match_heads(*by_head)) is None:
            continue
        undecided = [other for other in undecided if other != name]
        if order == sorted(order):
            continue
        reordered.append(name)
        for target in {name, name.replace(".weight", ".bias")} & export.pieces.keys():
            export.pieces[target] = [_renumber(piece, order, export) for piece in export.pieces[target]]
    refuse_unordered(export, undecided, "their values do not match the dense checkpoint's in any order")
    return reordered


def _renumber(piece: Piece, order: list[int], export: Weights) -> Piece:
    if piece.heads is None:
        return piece
    heads = tuple(order[head] for head in piece.heads)
    if set(heads) != set(piece.heads):
        raise StrataError(
            f"{export.checkpoint.name} was not exported under this plan: by value, {piece.stored} holds heads "
            f"{sorted(heads)} of the dense checkpoint, where the plan has {sorted(piece.heads)}. Pass its own --plan."
        )
    return replace(piece, heads=heads)


def _difference(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> Difference | None:
    largest = squares = dense_squares = 0.0
    rows = max(_BLOCK // ours[0].numel(), 1)
    for a, b in zip(ours.split(rows), theirs.split(rows), strict=True):
        dense_squares += float(b.float().norm()) ** 2
        if not torch.equal(a, b):
            gap = a.double() - b.double()
            largest, squares = max(largest, float(gap.abs().max())), squares + float(gap.norm()) ** 2
    if not torch.tensor([largest, squares, dense_squares], dtype=torch.float64).isfinite().all():
        raise StrataError(f"{name} has values that are not finite in one of the two checkpoints, which is damaged.")
    return Difference(name, largest, (squares / dense_squares) ** 0.5 if dense_squares else None) if largest else None


def compare(export: Weights, dense: Weights) -> Comparison:
    """Put the export's heads in the dense checkpoint's order, and list the tensors that then differ."""
    ours, theirs = expected_shapes(export.config), expected_shapes(dense.config)
    if LM_HEAD in ours or LM_HEAD in theirs:
        for shapes, weights in ((ours, export), (theirs, dense)):
            shapes[LM_HEAD] = (weights.config.vocab_size, weights.config.hidden_size)
    shared = [name for name, shape in ours.items() if theirs.get(name) == shape]
    projections = dict(_projections(export))
    reordered = _align(export, dense, [name for name in shared if name in projections])
    differences = [Difference(name, None, None) for name in ours | theirs if name not in shared]
    for (name, a), (_, b) in zip(export.read(shared), dense.read(shared), strict=True):
        if difference := _difference(name, a, b):
            differences.append(difference)
    return Comparison(len(ours | theirs), len(ours | theirs) - len(differences), differences, reordered)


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

    def rows(self) -> Rows:
        vouched = f"its hash is the one in {self.hash_list}" if self.hash_list else "no listed hash was found for it"
        rows = [("Imported", f"{self.tensors} tensors of {self.checkpoint}; {vouched}")]
        for reason in dict.fromkeys(row.to for row in self.left_out):
            names = [row.name for row in self.left_out if row.to == reason]
            rows.append(("Left out", f"{first_few(names, _SHOWN)} ({reason})"))
        if self.comparison:
            rows += self.comparison.rows()
        if self.fast_tokenizer:
            rows.append(("Tokenizer", f"exactly sentencepiece's ids; {self.fast_tokenizer}"))
        return rows + [("Assumed", assumption) for assumption in self.assumptions]


def read_tokenizer(files: Files, context: int, vocab_size: int) -> StrataTokenizer:
    tokenizer = read_sentencepiece(files.fetch(layout.TOKENIZER), context)
    if tokenizer.vocab_size > vocab_size:
        raise StrataError(
            f"{layout.TOKENIZER} has {tokenizer.vocab_size} pieces, but the checkpoint has only {vocab_size} "
            "embeddings. They do not belong together."
        )
    return tokenizer


def check_import_precision(weights: Weights, tokenizer: StrataTokenizer, dtype: torch.dtype) -> None:
    """Refuse a dtype in which the checkpoint does not work. Only one layer is in memory at a time."""
    ids = sample_ids(weights.config, tokenizer)
    reference = take_probe(weights.stream_model(torch.float32), ids)
    if dtype in HALF_PRECISION:
        check_precision(weights.stream_model(dtype), reference)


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
    if files.commit and files.folder:
        assumptions.append("The release has no file that the cache lacks: HF_HUB_OFFLINE is set.")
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
