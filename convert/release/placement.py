"""Giving every stored tensor its place, from names and shapes alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from strata.configuration_strata import GLOBAL, LOCAL, LOCAL_GRAPH, StrataConfig
from strata.convert.release import names
from strata.convert.release.names import Reading
from strata.convert.release.pickles import Stored
from strata.convert.release.settings import Candidates
from strata.convert.shapes import Shape, expected_shapes

Indices = Mapping[tuple[int | None, str], list[int]]  # (layer, group) -> the heads that its projections hold, in order

_GROUP_MODES = {"global": GLOBAL, "local": LOCAL, "graph": LOCAL_GRAPH}


@dataclass(frozen=True)
class Piece:
    """The part of a stored tensor that goes into one of the model's."""

    stored: Stored
    reading: Reading
    role: str
    heads: tuple[int, ...] | None  # the KV heads that it holds, in its order; None outside attention


@dataclass(frozen=True)
class Row:
    """Where one stored tensor goes, in words."""

    name: str
    shape: list[int]
    status: str  # placed, read, left out, unplaced, ambiguous or misfit
    to: str


@dataclass
class Placement:
    rows: list[Row] = field(default_factory=list)
    pieces: dict[str, list[Piece]] = field(default_factory=lambda: defaultdict(list))  # by the model's tensor
    problems: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)

    def add(self, stored: Stored, status: str, to: str) -> None:
        self.rows.append(Row(stored.name, list(stored.shape), status, to))
        if status not in ("placed", "read", "left out"):
            self.problems.append(f"{status}: {stored}{f' {to}' if to else ''}")


def head_width(config: StrataConfig, role: str) -> int:
    """The rows of a projection that belong to one KV head; of o_proj, the columns."""
    return config.head_size * (config.num_attention_heads // config.kv_heads if role in ("q_proj", "o_proj") else 1)


class _Placer:
    def __init__(self, candidates: Candidates, config: StrataConfig, indices: Indices) -> None:
        self.candidates, self.config, self.indices = candidates, config, indices
        self.shapes, self.modes = expected_shapes(config), config.resolve_modes(config.head_modes)
        self.result = Placement()
        every = [reading for readings in candidates.values() for reading in readings]
        self.graph_parts = {(r.layer, role) for r in every if "graph" in (r.heads or ()) for role in r.roles}

    def heads(self, reading: Reading) -> tuple[int, ...] | None:
        role = reading.roles[0]
        if role not in names.HEAD_ROLES or (role, reading.kind) == ("o_proj", "bias") or reading.layer is None:
            return None
        heads: list[int] = []
        for group in reading.heads or ("all",):
            wanted = set(_GROUP_MODES.values()) if group == "all" else {_GROUP_MODES[group]}
            if group == "local" and (reading.layer, role) not in self.graph_parts:
                wanted.add(LOCAL_GRAPH)
            planned = [head for head, mode in enumerate(self.modes[reading.layer]) if mode in wanted]
            stored = self.indices.get((reading.layer, group), [])
            if group == "local" and LOCAL_GRAPH in wanted and sorted(stored) != planned:
                stored = stored + self.indices.get((reading.layer, "graph"), [])
            heads += stored if sorted(stored) == planned else planned
        return tuple(heads)

    def wanted_shape(self, reading: Reading) -> Shape | None:
        """What the stored tensor must look like under this reading. None if the model has no such place."""
        targets = [reading.target(role) for role in reading.roles]
        if not all(target in self.shapes for target in targets):
            return None
        first, heads = self.shapes[targets[0]], self.heads(reading)
        if heads is None:
            shape = (sum(self.shapes[target][0] for target in targets), *first[1:])
        else:
            width = len(heads) * sum(head_width(self.config, role) for role in reading.roles)
            shape = (first[0], width) if reading.roles == ("o_proj",) else (width, *first[1:])
        return shape[::-1] if reading.transposed else shape

    def fits(self, stored: Stored, reading: Reading) -> bool:
        wanted = self.wanted_shape(reading)
        # A table of positions is often stored with a batch axis.
        return wanted is not None and stored.shape in (wanted, (1, *wanted))

    def describe(self, reading: Reading) -> str:
        text = " + ".join(reading.target(role) for role in reading.roles)
        if reading.heads not in (None, ("all",)) and (heads := self.heads(reading)) is not None:
            text += f", heads {list(heads)}"
        return text + ", interleaved" * reading.interleaved + ", transposed" * reading.transposed

    def place(self, stored: Stored, readings: list[Reading]) -> None:
        result = self.result
        fitting = [reading for reading in readings if self.fits(stored, reading)]
        if any(reading.roles == ("gate_proj",) for reading in fitting):  # w1 is the sole input only with no gate
            fitting = [reading for reading in fitting if reading.roles != ("up_proj",)]
        if len(fitting) > 1:
            return result.add(stored, "ambiguous", f"fits {' and '.join(map(self.describe, fitting))}")
        if not fitting:
            shaped = [(reading, shape) for reading in readings if (shape := self.wanted_shape(reading)) is not None]
            if not shaped:
                return result.add(stored, "unplaced", "")
            wanted = " or ".join(f"{list(shape)} as {self.describe(reading)}" for reading, shape in shaped)
            hint = " (is it transposed?)" if any(shape[::-1] == stored.shape for _, shape in shaped) else ""
            return result.add(stored, "misfit", f"should be {wanted}{hint}")
        if not stored.dtype.is_floating_point or stored.dtype.itemsize < 2:
            return result.add(stored, "misfit", f"is {stored.dtype}, and quantized weights cannot be imported")
        (reading,) = fitting
        if reading.note and reading.note not in result.assumptions:
            result.assumptions.append(reading.note)
        for role in reading.roles:
            result.pieces[reading.target(role)].append(Piece(stored, reading, role, self.heads(reading)))
        return result.add(stored, "placed", self.describe(reading))

    def check_whole(self) -> None:
        """Each of the model's tensors, and each head of it, comes from exactly one place."""
        for target, shape in self.shapes.items():
            pieces = self.result.pieces.get(target, [])
            heads = [head for piece in pieces for head in piece.heads or ()]
            by_heads = bool(pieces) and pieces[0].heads is not None
            if len(heads) > len(set(heads)) or (len(pieces) > 1 and not by_heads):
                claims = " and ".join(str(piece.stored) for piece in pieces)
                self.result.problems.append(f"ambiguous: {claims} each claim {target}")
            elif not pieces:
                self.result.problems.append(f"missing: {target} {list(shape)}")
            elif by_heads and (absent := sorted(set(range(self.config.kv_heads)) - set(heads))):
                self.result.problems.append(f"missing: heads {absent} of {target} {list(shape)}")


def place(candidates: Candidates, config: StrataConfig, indices: Indices) -> Placement:
    """`config` has the plan that the checkpoint was exported under."""
    placer = _Placer(candidates, config, indices)
    for stored, readings in candidates.items():
        if readings and not readings[0].roles:
            placer.result.add(stored, "left out", readings[0].note or "")
        elif readings and readings[0].roles[0] in (names.INDEX, names.MODES):
            placer.result.add(stored, "read", "as part of the plan")
        else:
            placer.place(stored, readings)
    placer.check_whole()
    return placer.result
