"""The options of `strata graph train`."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.corpus import DocumentSource
from strata.defaults import TRAINING_CASES
from strata.workflows.confirmation_options import SharedOptions
from strata.workflows.loading import check_at_least


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphOptions(SharedOptions):
    """The keywords of `train_graph`. They are the command's flags, and `data` is what it trains on."""

    confirmation_data: DocumentSource = None
    confirmation_split: str | None = None
    documents: int = 32
    graph_heads: int | None = None
    programs: str | Sequence[Sequence[str]] | None = None
    training_examples: int = TRAINING_CASES
    attribution: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("--graph-heads", self.graph_heads, 1)
        check_at_least("--training-examples", self.training_examples, 1)
