"""The options of `strata graph train`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from strata.corpus import DocumentSource
from strata.eval.semantic.confirmation import DEFAULT_CASES
from strata.eval.statistics import DEFAULT_MARGIN, MIN_DOCUMENTS, check_margin
from strata.quotient.training import TRAINING_CASES
from strata.workflows.options import check_at_least, check_seed


@dataclass(frozen=True, kw_only=True, eq=False)
class GraphOptions:
    """The keywords of `train_graph`. They are the command's flags."""

    data: DocumentSource = None
    confirmation_data: DocumentSource = None
    confirmation_split: str | None = None
    graph_heads: int | None = None
    programs: str | Sequence[Sequence[str]] | None = None
    training_examples: int = TRAINING_CASES
    semantic_examples: int = DEFAULT_CASES
    attribution: bool = False
    documents: int = 32
    context: int | None = None
    margin: float = DEFAULT_MARGIN
    text_column: str | None = None
    language_column: str | None = None
    sample_by: str | None = None
    split: str | None = None
    data_config: str | None = None
    data_revision: str | None = None
    streaming: bool = False
    store: str | os.PathLike[str] | bool = True
    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    seed: int = 0
    revision: str | None = None
    overwrite: bool = False
    progress: bool = False

    def __post_init__(self) -> None:
        check_at_least("--graph-heads", self.graph_heads, 1)
        check_at_least("--training-examples", self.training_examples, 1)
        check_at_least("--semantic-examples", self.semantic_examples, 1)
        check_at_least("--documents", self.documents, MIN_DOCUMENTS)
        check_at_least("--context", self.context, 2)
        check_margin(self.margin)
        check_seed(self.seed)
