"""The options of a confirmation."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from strata.corpus import Data, DocumentSource
from strata.defaults import DEFAULT_CASES, DEFAULT_MARGIN, KL_DOCUMENTS, MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.eval.statistics import check_margin
from strata.workflows.compression_options import CompressionFlags
from strata.workflows.loading import check_at_least, check_seed

DEFAULT_DOCUMENTS = 470


@dataclass(frozen=True, kw_only=True, eq=False)
class RunOptions:
    """What every job that runs a model on a user's text takes."""

    data: DocumentSource = None
    context: int | None = None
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
        check_at_least("--context", self.context, 2)
        check_seed(self.seed)

    @property
    def text(self) -> Data:
        reading = self.text_column, self.language_column, self.sample_by
        return Data(self.data, *reading, self.split, self.data_config, self.data_revision, self.streaming)


@dataclass(frozen=True, kw_only=True, eq=False)
class SharedOptions(RunOptions):
    """What `confirm` and `graph train` take."""

    documents: int = DEFAULT_DOCUMENTS
    semantic_examples: int | None = None
    margin: float = DEFAULT_MARGIN

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("--documents", self.documents, MIN_DOCUMENTS)
        check_at_least("--semantic-examples", self.semantic_examples, 1)
        check_margin(self.margin)

    @property
    def cases(self) -> int:
        return self.semantic_examples or DEFAULT_CASES


@dataclass(frozen=True, kw_only=True, eq=False)
class Options(SharedOptions, CompressionFlags):
    """The keywords of `confirm` and the `evaluate_*` functions. They are the commands' flags."""

    out: str | Path | None = None
    plan: str | Path | None = None
    reference: str | Path | None = None
    retrieval_documents: int | None = None
    kl_documents: int = KL_DOCUMENTS
    skip_selection_documents: bool = False
    release: str | Path | None = None
    key_map: str | Path | None = None
    max_perplexity: float | None = None
    reference_revision: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("--retrieval-documents", self.retrieval_documents, MIN_DOCUMENTS)
        check_at_least("--kl-documents", self.kl_documents, 0)
        if self.max_perplexity is not None and not 1 < self.max_perplexity < math.inf:
            raise StrataError(f"--max-perplexity must be a finite number above 1; got {self.max_perplexity!r}.")
        if self.release is None and (self.key_map, self.max_perplexity) != (None, None):
            raise StrataError("--key-map and --max-perplexity apply only with --release.")
        if self.release is not None and (self.data is not None or self.reference is not None):
            raise StrataError("--release brings its own windows and reference, so leave out --data and --reference.")
