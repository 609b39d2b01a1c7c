"""A candidate, its reference, and the conditions under which comparing them proves something."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from strata.corpus import Window
from strata.errors_strata import StrataError
from strata.eval.scoring import Scorer, StrataScorer, scorer_for
from strata.eval.statistics import MIN_DOCUMENTS


def check_reads_packed(exact_tokens: int, context: int) -> None:
    """`exact_tokens` is 0 without a low-bit cache."""
    if exact_tokens and context - 1 <= exact_tokens:
        raise StrataError(
            f"No scored position of a {context}-token document reads a packed token, since the exact window and the "
            f"sinks hold {exact_tokens}. Raise --context, or lower --exact-window."
        )


@dataclass(frozen=True)
class Pair:
    reference: Scorer
    candidate: Scorer
    selection_hashes: frozenset[str] = frozenset()  # of the documents that chose the candidate's plan
    is_control: bool = False  # a sweep's baseline, which may be its own reference

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        reference: PreTrainedModel | None = None,
        *,
        weights: str | None = None,
        reference_weights: str | None = None,
        selection_hashes: Collection[str] = (),
    ) -> "Pair":
        """Without a `reference`, the Strata `model` is held against its own weights with every head global
        and no compression.

        `weights` and `reference_weights` are the models' hashes, where they are known already.
        """
        candidate = StrataScorer(model, weights)
        if reference is None:
            other: Scorer = StrataScorer(model, candidate.weights, dense=True)
        else:
            other = scorer_for(reference, reference_weights)
            other.check_causal()
        return cls(other, candidate, frozenset(selection_hashes))

    def check_can_fail(self, windows: Sequence[Window]) -> None:
        """Refuse a confirmation that would pass whatever the plan is worth."""
        layout = self.candidate.layout
        if self.reference.key == self.candidate.key and not self.is_control:
            cause = "The reference has the same weights and plan" if layout else "Every head is global"
            raise StrataError(f"{cause}, so the model is its own reference and there is nothing to confirm.")
        if len(windows) < MIN_DOCUMENTS:
            raise StrataError(f"A verdict needs at least {MIN_DOCUMENTS} documents; got {len(windows)}.")
        for window in windows:
            # The last token is only a label, and the first `local_slots` queries see everything.
            if layout and len(window.tokens) - 1 <= layout.local_slots:
                raise StrataError(
                    f"No scored position of a {len(window.tokens)}-token document lies beyond the window of "
                    f"{layout.window} and {layout.sinks} sinks. Raise --context, or use a shorter window."
                )
            check_reads_packed(self.candidate.exact_tokens, len(window.tokens))
            if not self.selection_hashes.isdisjoint(window.hashes):
                raise StrataError(
                    f"{window.origin} was used to select this plan, so it cannot confirm it. Confirm on other text, "
                    "or pass over such documents with --skip-selection-documents."
                )
