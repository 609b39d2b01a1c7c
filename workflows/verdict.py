"""The verdict on a plan, and what to try when it fails."""

from strata.eval.kv_size import KVResult
from strata.eval.perplexity import PerplexityResult
from strata.eval.recall import RetrievalResult
from strata.eval.release import ReleaseResult
from strata.eval.report import Verdict
from strata.eval.semantic.confirmation import SemanticResult


def judge(kv: KVResult, perplexity: PerplexityResult | None, retrieval: RetrievalResult | None) -> Verdict | None:
    """Pass when no check fails. None when no check gave a verdict."""
    if perplexity is None and (retrieval is None or retrieval.passed is None):
        return None
    reasons, advice = [], []
    if perplexity is not None and not perplexity.passed:
        reasons.append(
            f"The perplexity interval ends at {perplexity.interval[1]:.5f}, not below the margin {perplexity.margin}."
        )
        if perplexity.ratio < perplexity.margin:
            advice.append(f"A narrower interval: --documents {4 * perplexity.documents}.")
    if retrieval is not None and retrieval.passed is False:
        reasons.append(f"Only {retrieval.retained:.3f} of recall is retained, below {retrieval.threshold}.")
    if not reasons:
        return Verdict(True, [], [])
    if kv.key_bits:
        wider = "--key-bits 8" if kv.key_bits < 8 else "--value-bits 8" if kv.value_bits != 8 else None
        advice += [f"More bits: localize with {wider}."] if wider else []
        advice += [] if kv.keys_centered else ["Centered keys: localize with the same --plan and bits."]
    if kv.sparse_v_threshold:
        advice.append("A lower --sparse-v-threshold: `strata eval sparse-v` measures each.")
    if not (local := kv.local_heads + kv.graph_heads):
        return Verdict(False, reasons, advice)
    if local > 1:
        advice.append(f"Fewer local heads: localize with --fraction {local // 2 / (local + kv.global_heads):.3g}.")
    if retrieval is not None and retrieval.passed is False and kv.global_heads:
        advice.append("Guarding recall more: localize with --min-recall 0.99, and more --recall-probes.")
    if perplexity is not None and not perplexity.passed and local > kv.global_heads > 0:
        advice.append("A better choice of so many heads: localize with --refine-documents 64.")
    if 4 * kv.local_window <= kv.context:
        advice.append(f"A longer window: localize with --window {2 * kv.local_window}.")
    if not kv.sink_tokens:
        advice.append("Keeping the first tokens: localize with --sinks 4.")
    advice.append("More calibration text, of the kind you confirm on: localize with --calibration-documents.")
    return Verdict(False, reasons, advice)


def judge_import(verdict: Verdict, perplexity: PerplexityResult, release: ReleaseResult) -> Verdict:
    """The release's plan is known to be good, so here a failure points at the import."""
    reasons = list(verdict.reasons)
    if perplexity.reference >= release.ceiling:
        reasons.append(
            f"The dense checkpoint's perplexity is {perplexity.reference:.4g}, not below {release.ceiling:.4g}, so "
            "its tensors or settings are probably misread, and the export's in the same way."
        )
    elif not release.plausible:
        reasons.append("The dense checkpoint is clearly worse than the export, so it is probably misread.")
    if release.matches_frozen is False:
        reasons.append(f"The ratio {perplexity.ratio:.6f} lies outside the frozen interval.")
    if release.passed and perplexity.ratio < perplexity.margin:
        return verdict
    advice = "Check each place and assumption that `strata convert --dry-run` prints, and correct it with --key-map."
    return Verdict(False, reasons, [advice])


def judge_semantic(verdict: Verdict | None, semantic: SemanticResult) -> Verdict:
    """`verdict`, if other checks gave one, together with that of the semantic cases."""
    verdict = verdict or Verdict(True, [], [])
    if semantic.passed:
        return verdict
    advice = "An adapter for this plan and this kind of text: `strata graph train`, with more --training-examples."
    return Verdict(False, verdict.reasons + semantic.failures, [*verdict.advice, advice])
