"""The verdict on a plan, and what to try when it fails."""

from strata.eval.kv import KVResult
from strata.eval.perplexity import PerplexityResult
from strata.eval.report import Verdict
from strata.eval.retrieval import RetrievalResult


def judge(kv: KVResult, perplexity: PerplexityResult, retrieval: RetrievalResult) -> Verdict:
    """Pass when perplexity passes and recall does not fail."""
    reasons, advice = [], []
    if not perplexity.passed:
        reasons.append(
            f"The perplexity interval ends at {perplexity.interval[1]:.5f}, not below the margin {perplexity.margin}."
        )
        if perplexity.ratio < perplexity.margin:
            advice.append(f"A narrower interval: --documents {4 * perplexity.documents}.")
    if retrieval.passed is False:
        reasons.append(f"Only {retrieval.retained:.3f} of recall is retained, below {retrieval.threshold}.")
    if not reasons:
        return Verdict(True, [], [])
    local = kv.local_heads + kv.graph_heads
    if local > 1:
        advice.append(f"Fewer local heads: --fraction {local // 2 / (local + kv.global_heads):.3g}.")
    if 4 * kv.local_window <= kv.context:
        advice.append(f"A longer window: --window {2 * kv.local_window}.")
    if not kv.sink_tokens:
        advice.append("Keeping the first tokens: --sinks 4.")
    advice.append("More calibration text, of the kind you confirm on: --calibration-documents, --calibration-data.")
    return Verdict(False, reasons, advice)
