"""The model that `audit` and `localize` work on."""

from dataclasses import dataclass

import numpy as np
import torch

from strata.convert.hashes import backbone_sha256, tensors_of, weights_sha256
from strata.convert.plan import Plan
from strata.convert.source import Converted, Source, load_converted
from strata.eval.device import place
from strata.eval.recall import ProbeGrid, ordinary_tokens
from strata.eval.scoring import Pair, StrataScorer
from strata.selection.audit import Shape
from strata.workflows.options import set_default_window


def set_shape(source: Source, context: int | None = None, window: int | None = None, sinks: int | None = None) -> Shape:
    """Put this window and these sinks in the source's config. None stands for the default."""
    set_default_window(source, context)
    Plan.of(source.config).with_window(window, sinks).apply(source.config)
    shape = Shape.of(source.config, source.choose_context(context))
    ProbeGrid(shape.context, shape.local_window, shape.sink_tokens)  # refuses now what a recall probe would later
    return shape


@dataclass(frozen=True, eq=False)
class Subject:
    source: Source
    shape: Shape
    converted: Converted  # on its device, in the dtype that it is measured in
    stored_dtype: torch.dtype
    weights: str
    backbone: list[str]
    vocabulary: np.ndarray  # the ids for recall probes

    @classmethod
    def load(cls, source: Source, shape: Shape, device: torch.device, dtype: torch.dtype | None) -> "Subject":
        vocabulary, converted = ordinary_tokens(source.tokenizer, source.config), load_converted(source, dtype)
        model = converted.model
        subject = cls(
            source, shape, converted, model.dtype, weights_sha256(model), backbone_sha256(tensors_of(model)), vocabulary
        )
        place(model, device, dtype)
        return subject

    @property
    def dense(self) -> StrataScorer:
        return StrataScorer(self.converted.model, self.weights, dense=True)

    def pair_under(self, plan: Plan) -> Pair:
        """Give the model this plan, and hold it against its dense self."""
        used = plan.selection.document_hashes if plan.selection else ()
        return Pair.of(
            self.converted.model.set_head_modes(plan.head_modes), weights=self.weights, selection_hashes=used
        )
