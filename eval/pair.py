"""A model under its plan beside its reference, and the refusal of a comparison that could not fail."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from strata.corpus import Window
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.runtime.scoring import Scorer, StrataScorer, scorer_for


def check_reads_quantized(exact_tokens: int, context: int) -> None:
    """`exact_tokens` is 0 without a quantized cache."""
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

    def check_differs(self) -> None:
        if self.reference.key == self.candidate.key and not self.is_control:
            cause = "The reference has the same weights and plan" if self.candidate.layout else "Every head is global"
            raise StrataError(f"{cause}, so the model is its own reference and there is nothing to confirm.")

    def check_can_fail(self, windows: Sequence[Window]) -> None:
        """Refuse a confirmation that would pass whatever the plan is worth."""
        self.check_differs()
        layout = self.candidate.layout
        if self.candidate.has_idle_bits and not layout and not self.is_control:
            raise StrataError(
                "No head is local, and those with bits slide within the exact window, so no token is packed. "
                "Lower --exact-window, or give bits to other heads."
            )
        if len(windows) < MIN_DOCUMENTS:
            raise StrataError(f"A verdict needs at least {MIN_DOCUMENTS} documents; got {len(windows)}.")
        for window in windows:
            # The last token is only a label, and the first `local_slots` queries see everything.
            if layout and len(window.tokens) - 1 <= layout.local_slots:
                raise StrataError(
                    f"No scored position of a {len(window.tokens)}-token document lies beyond the window of "
                    f"{layout.local_windows[0]} and {layout.sinks} sinks. Raise --context, or use a shorter window."
                )
            check_reads_quantized(self.candidate.exact_tokens, len(window.tokens))
            if not self.selection_hashes.isdisjoint(window.hashes):
                raise StrataError(
                    f"{window.origin} was used to select this plan, so it cannot confirm it. Confirm on other text, "
                    "or skip such documents with --skip-selection-documents."
                )
        if layout and sum(window.reach - 1 > layout.local_slots for window in windows) < MIN_DOCUMENTS:
            raise StrataError(f"Fewer than {MIN_DOCUMENTS} chats have an answer beyond the window. Give longer ones.")
