"""Functional modules in words."""

from collections.abc import Iterator

from strata.display.parts import first_few, interval_text
from strata.functional_modules.ablate import ModuleEffect
from strata.functional_modules.atoms import LOCAL_GATE
from strata.functional_modules.invariance import Invariance
from strata.functional_modules.report import RECALL_SHARE, Modules, RecallOverlap

_SHOWN_NAMES = 16


def describe_atoms(result: Modules) -> str:
    place = "" if result.layer is None else f" of layer {result.layer}"
    part = ", beyond the window" if result.gate == LOCAL_GATE else ""
    return f"{result.atom_count:,} {result.atoms}{place} under {result.metric}{part}"


def _effect(effect: ModuleEffect) -> str:
    low, high = effect.excess_interval
    finding = "more than" if low > 0 else "less than" if high < 0 else "not distinguishable from"
    moved = f"{effect.loss:+.2g} ({interval_text(effect.interval, '+.2g')})"
    random = f"{effect.random_loss:+.2g} ({interval_text(effect.random_interval, '+.2g')})"
    return f"Ablated, the loss moves by {moved}: {finding} random sets' {random}."


def _recall_overlap(recall: RecallOverlap) -> str:
    heads = f"{RECALL_SHARE:.0%} of it rests on {first_few(recall.heads, _SHOWN_NAMES)}."
    if recall.best_module is None:
        return f"{heads} None of them is in a module."
    inside = f"{recall.modules.count(recall.best_module)} of these {len(recall.heads)}"
    return f"{heads} Module {recall.best_module} holds {inside}, with a Jaccard index of {recall.jaccard:.2f}."


def _invariance(row: Invariance) -> str:
    if row.both_empty:
        parts = ["no module before or after, so no ARI"]
    else:
        parts = [f"ARI {row.adjusted_rand:.2f}", "recovered exactly" if row.exact_recovery else "not recovered exactly"]
        parts.append(f"coverage {row.coverage_before:.1%} to {row.coverage:.1%}")
    if row.split_pairs_together is not None:
        parts.append(f"{row.split_pairs_together:.0%} of split pairs together")
    if row.max_logit_difference is not None:
        parts.append(f"logits within {row.max_logit_difference:.1g}")
    return f"{row.transformation}: {', '.join(parts)}"


def module_rows(result: Modules) -> Iterator[tuple[str, str]]:
    yield "Atoms", f"{describe_atoms(result)}; {len(result.dead)} dead, {sum(map(len, result.merged))} merged"
    source = result.provenance["data"]["modules"]["name"]
    yield "Text", f"{result.documents} documents of {source}, {result.context} tokens each"
    yield (
        "Modules",
        f"{len(result.modules)} from {result.clusters} clusters, with {result.coverage:.1%} of the atoms. The rest has "
        f"{result.rest:,}, of which the test against noise put {len(result.noise):,} there.",
    )
    for number, (module, cohesion) in enumerate(zip(result.modules, result.cohesion, strict=True)):
        coupling = f"Coupling {cohesion.within:.2g} within and {cohesion.outside:.2g} outside."
        effect = f" {_effect(result.causal.effects[number])}" if result.causal else ""
        yield f"Module {number}", f"{first_few(module, _SHOWN_NAMES)}. {coupling}{effect}"
    if causal := result.causal:
        yield "Ablation", f"in nats a token, from {causal.reference_loss:.3f}, on {causal.documents} other documents"
    if result.recall:
        yield "Recall", _recall_overlap(result.recall)
    yield from (("Invariance", _invariance(row)) for row in result.invariance or [])
    yield from (("Note", note) for note in result.notes)
