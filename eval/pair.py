"""A model under its plan beside its reference, and the refusal of a comparison that could not fail."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel

from strata.corpus import Window
from strata.defaults import MIN_DOCUMENTS
from strata.errors_strata import StrataError
from strata.plan_strata import Plan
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
    candidate: StrataScorer
    selection_hashes: frozenset[str] = frozenset()  # of the documents that chose the candidate's plan
    is_control: bool = False  # a sweep's baseline, which may be its own reference

    @classmethod
    def of(
        cls,
        model: PreTrainedModel,
        reference: PreTrainedModel | None = None,
        *,
        plan: Plan | None = None,
        weights: str | None = None,
        reference_weights: str | None = None,
        selection_hashes: Collection[str] = (),
    ) -> "Pair":
        """Without a `reference`, the Strata `model` is held against its own weights with every head global
        and no compression.

        `plan` is by default the config's. `weights` and `reference_weights` are the models' hashes, where they are
        known already.
        """
        candidate = StrataScorer(model, plan or model.config.plan, weights)
        if reference is None:
            other: Scorer = candidate.under(candidate.plan.dense())
        else:
            other = scorer_for(reference, reference_weights)
            other.check_causal()
        return cls(other, candidate, frozenset(selection_hashes))

    def check_differs(self) -> None:
        if self.reference.key == self.candidate.key and not self.is_control:
            is_local = self.candidate.plan.has_local_heads
            cause = "The reference has the same weights and plan" if is_local else "Every head is global"
            raise StrataError(f"{cause}, so the model is its own reference and there is nothing to confirm.")

    def check_can_fail(self, windows: Sequence[Window]) -> None:
        """Refuse a confirmation that would pass whatever the plan is worth."""
        self.check_differs()
        plan = self.candidate.plan
        is_local = plan.has_local_heads
        has_idle_bits = plan.fields.head_bits and not plan.packed_bits
        if has_idle_bits and not (is_local or plan.sparse_v or self.is_control):
            raise StrataError(
                "No head is local, and those with bits slide within the exact window, so no token is packed. "
                "Lower --exact-window, or give bits to other heads."
            )
        if len(windows) < MIN_DOCUMENTS:
            raise StrataError(f"A verdict needs at least {MIN_DOCUMENTS} documents; got {len(windows)}.")
        for window in windows:
            # The last token is only a label, and the first `local_slots` queries see everything.
            if is_local and len(window.tokens) - 1 <= plan.local_slots:
                raise StrataError(
                    f"No scored position of a {len(window.tokens)}-token document lies beyond the window of "
                    f"{plan.local_windows[0]} and {plan.sinks} sinks. Raise --context, or use a shorter window."
                )
            check_reads_quantized(plan.lag, len(window.tokens))
            if not self.selection_hashes.isdisjoint(window.hashes):
                raise StrataError(
                    f"{window.origin} was used to select this plan, so it cannot confirm it. Confirm on other text, "
                    "or skip such documents with --skip-selection-documents."
                )
        if is_local and sum(window.reach - 1 > plan.local_slots for window in windows) < MIN_DOCUMENTS:
            raise StrataError(f"Fewer than {MIN_DOCUMENTS} chats have an answer beyond the window. Give longer ones.")
