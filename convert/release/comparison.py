"""An export beside the dense checkpoint, by value. It also shows in which order an export stores its heads."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from strata.convert.release.placement import Piece
from strata.convert.release.weights import Weights
from strata.convert.shapes import LM_HEAD, expected_shapes
from strata.errors_strata import StrataError

# A head is recognized when its match is this much nearer than the next best. Unrelated heads are about equally far.
_CLEARLY_NEARER = 0.5
_BLOCK = 1 << 22


@dataclass(frozen=True)
class Difference:
    tensor: str
    largest: float | None  # None if the dense checkpoint has no tensor of this name and shape
    relative: float | None  # the norm of the difference over that of the dense tensor


@dataclass(frozen=True)
class Comparison:
    tensors: int
    equal: int
    differences: list[Difference]
    reordered: list[str]  # stored in another head order than their names say, and put back in the dense one's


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
