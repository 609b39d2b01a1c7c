"""What a confirmation may hold a model against, other than its dense self: another model, or the published release."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from strata.configuration_strata import StrataConfig
from strata.convert.formats import read_json
from strata.convert.hub import Files
from strata.convert.release import layout, plans
from strata.convert.release.checkpoint import Weights
from strata.convert.release.importer import open_dense
from strata.convert.release.names import KeyMap, parse_key_map, read_key_map
from strata.convert.release.plans import Grid, entries, words
from strata.convert.source import Pretrained, Source, choose_context
from strata.corpus import Data
from strata.errors_strata import StrataError
from strata.eval.checks.release import Record
from strata.plan_strata import GLOBAL, Plan
from strata.workflows.loading import inherited_sections

_RECORDED = re.compile("(?:.*_)?(?:dense_(?:ppl|perplexity)|(?:ppl|perplexity)_dense)")
_PARTIAL = re.compile(r".*(?:language|lang|bucket|band|position|replication|\d+k|\d{4}).*")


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


def _recorded_key_map(source: Source) -> KeyMap:
    """The dense checkpoint most likely needs the key map that the export did."""
    imported = inherited_sections(source).get("imported")
    return parse_key_map(imported.key_map, "report.json") if imported and imported.key_map else KeyMap()


@dataclass(frozen=True)
class ReleaseReference:
    files: Files
    key_map: KeyMap

    @classmethod
    def open(
        cls, location: str | Path, revision: str | None, key_map: str | Path | None, source: Source
    ) -> "ReleaseReference":
        rows = _recorded_key_map(source) if key_map is None else read_key_map(key_map)
        return cls(layout.open_release(location, revision), rows)

    @property
    def bundle(self) -> Path:
        return self.files.fetch(layout.BUNDLE)

    @property
    def width(self) -> int:
        """Tokens in the bundle's first window."""
        return next((len(document.content) for document in Data(self.bundle).documents()), layout.CONTEXT)

    def open_dense(self, config: StrataConfig, context: int) -> Weights:
        dense = open_dense(self.files, self.key_map)
        if dense.config.vocab_size != config.vocab_size or dense.config.max_context < context:
            raise StrataError(
                f"The model has {config.vocab_size} embeddings and is scored on {context} tokens, but {layout.DENSE} "
                f"has {dense.config.vocab_size} and {dense.config.max_context} positions. Was the model "
                "imported from this release?"
            )
        return dense

    def record(self, plan: Plan, documents: int, context: int) -> Record:
        return Record(self._is_comparable(plan, documents, context), self._recorded_perplexity())

    def _is_comparable(self, plan: Plan, documents: int, context: int) -> bool:
        """Whether this is the run that the frozen figures come from: every window, whole, under the Q25 plan."""
        grid = Grid(len(plan.heads), max(map(len, plan.heads)))
        run = (documents, context, grid.layers, grid.heads, plan.local_window)
        if run != (layout.DOCUMENTS, layout.CONTEXT, layout.LAYERS, layout.HEADS, layout.WINDOW):
            return False
        try:
            theirs = plans.agree(plans.statements(read_json(self.files.fetch(layout.PLAN)), layout.PLAN, grid), grid)
        except StrataError:
            return False
        is_global = [[head.window is None for head in row] for row in plan.heads]
        return [[mode == GLOBAL for mode in row] for row in theirs] == is_global

    def _recorded_perplexity(self) -> float | None:
        """The dense checkpoint's, if the release's record holds exactly one such figure for the whole bundle."""
        record = read_json(self.files.fetch(layout.RECORD)) if self.files.has(layout.RECORD) else {}
        named = ((words("_".join(path)), value) for path, value in entries(record) if type(value) is float)
        found = {value for name, value in named if _RECORDED.fullmatch(name) and not _PARTIAL.fullmatch(name)}
        return found.pop() if len(found) == 1 and 1 < min(found) < float("inf") else None
