"""The values of a placed checkpoint, under the model's names and in the source's head order."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import groupby

import torch

from strata.convert.release.checkpoint import Checkpoint
from strata.convert.release.placement import Piece, head_width
from strata.convert.shapes import EMBEDDING, LM_HEAD, expected_shapes
from strata.errors_strata import StrataError
from strata.modeling_strata import StrataForCausalLM


class Weights:
    """Reads a layer at a time, so that only what the caller keeps stays in memory."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.require_placed()
        self.pieces = checkpoint.placement.pieces
        if LM_HEAD in self.pieces and torch.equal(*(tensor for _, tensor in self.read([EMBEDDING, LM_HEAD]))):
            self.config.tie_word_embeddings = True

    @property
    def names(self) -> list[str]:
        return list(expected_shapes(self.config))

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest that holds every stored tensor exactly."""
        return reduce(torch.promote_types, {piece.stored.dtype for found in self.pieces.values() for piece in found})

    def _part(self, piece: Piece, stored: torch.Tensor) -> torch.Tensor:
        """The piece's rows. In attention: `[heads, rows of a head, ...]`, with o_proj's columns as rows."""
        reading = piece.reading
        tensor = stored[0] if stored.ndim == (3 if reading.kind == "weight" else 2) else stored
        tensor = tensor.t() if reading.transposed else tensor
        index = reading.roles.index(piece.role)
        if piece.heads is None:
            return tensor.chunk(len(reading.roles))[index]
        tensor = tensor.t() if piece.role == "o_proj" else tensor
        count, widths = len(piece.heads), [head_width(self.config, role) for role in reading.roles]
        if reading.interleaved:
            return tensor.unflatten(0, (count, sum(widths))).split(widths, dim=1)[index]
        return tensor.split([count * width for width in widths])[index].unflatten(0, (count, widths[index]))

    def _assemble(self, name: str, stored: dict[str, torch.Tensor]) -> torch.Tensor:
        pieces = self.pieces[name if name in self.pieces else EMBEDDING]  # a tied head is the embedding
        parts = [self._part(piece, stored[piece.stored.name]) for piece in pieces]
        if pieces[0].heads is None:
            return parts[0].flatten() if "norm" in pieces[0].role else parts[0]
        order = [head for piece in pieces for head in piece.heads or ()]
        is_in_order = len(parts) == 1 and order == sorted(order)
        rows = (parts[0] if is_in_order else torch.cat(parts)[torch.tensor(order).argsort()]).flatten(0, 1)
        return rows.t() if pieces[0].role == "o_proj" else rows

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """In their stored dtype. They may be views of the file."""
        for _, group in groupby(names, lambda name: name.split(".")[:3]):
            stored = self.checkpoint.pickle.open()
            for name in group:
                yield name, self._assemble(name, stored)

    def read_as(self, names: Iterable[str], dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Contiguous, and known to be finite."""
        for name, stored in self.read(names):
            tensor = stored.to(dtype).contiguous()
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                cause = (
                    "is damaged" if not stored.isfinite().all() else f"is too large for {dtype}. Use another --dtype"
                )
                source = self.pieces[name][0].stored
                raise StrataError(f"{self.checkpoint.name}: {source} has values that are not finite, so it {cause}.")
            yield name, tensor

    def build_model(self, dtype: torch.dtype | None = None) -> StrataForCausalLM:
        with torch.device("meta"):
            model = StrataForCausalLM(self.config)
        state = dict(self.read_as(self.names, dtype or self.dtype))
        model.load_state_dict({LM_HEAD: state[EMBEDDING]} | state, assign=True)
        model.tie_weights()
        return model.eval()
