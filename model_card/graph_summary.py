"""The graph sections of a report, in words."""

from strata.eval.report import AdapterRecord
from strata.eval.semantic.confirmation import MAX_WRONG, MIN_TYPED, Attribution, Counts, Effect, SemanticResult
from strata.eval.semantic.scoring import CONTROLS

COUNT_NAMES = {name: name.replace("_", " ") for name in CONTROLS} | {"top1": "typed, whole vocabulary"}


def count_text(counts: Counts, name: str) -> str:
    low, high = counts.intervals[name]
    return f"{getattr(counts, name)}/{counts.cases} ({low:.2%} to {high:.2%})"


def _brief(counts: Counts) -> str:
    others = ", ".join(
        f"{words} {getattr(counts, name)}" for name, words in COUNT_NAMES.items() if name in CONTROLS[1:]
    )
    return f"typed {count_text(counts, 'typed')}; {others}; whole vocabulary {counts.top1}"


def adapter_rows(record: AdapterRecord) -> list[tuple[str, str]]:
    programs = ", ".join("/".join(program) for program in record.programs)
    coverage = "" if record.coverage is None else f", of whose edges the programs cover {record.coverage:.1%}"
    return [
        ("Programs", programs),
        (
            "Adapter",
            f"{record.parameters:,} parameters, trained on {record.cases:,} cases from {record.data}{coverage}",
        ),
    ]


def semantic_rows(result: SemanticResult, data: str) -> list[tuple[str, str]]:
    if result.not_run is not None:
        return [("Semantic", f"not run: {result.not_run}")]
    kind = "generated events" if result.coverage is None else f"real graphs, {result.coverage:.1%} of whose edges fit"
    rows = [
        (
            "Semantic",
            f"{result.cases:,} cases on {data} ({kind}), asked {result.distance} or more tokens after the filler; "
            "right answers, with 95% intervals:",
        ),
        ("Typed", f"{count_text(result, 'typed')}, needs {MIN_TYPED:.0%}"),
        ("Untyped", f"{count_text(result, 'untyped')}; a guess among the event's roles gets {result.chance:.1%}"),
        ("Wrong role", f"{count_text(result, 'wrong_role')}, at most {MAX_WRONG:.0%}"),
        ("Wrong event", f"{count_text(result, 'wrong_event')}, at most {MAX_WRONG:.0%}"),
        ("Graph off", count_text(result, "graph_off")),
        ("Top 1", f"{count_text(result, 'top1')} typed, over the whole vocabulary"),
    ]
    sides = (("Two steps", result.two_step), ("New wording", result.new_wording))
    return rows + [(label, _brief(counts)) for label, counts in sides if counts]


def attribution_rows(result: Attribution) -> list[tuple[str, str]]:
    def text(effect: Effect, what: str) -> str:
        low, high = effect.interval
        return (
            f"the graph gains {effect.candidate:.4f} {what} here and {effect.dense:.4f} on H0; difference "
            f"{effect.difference:+.4f}, 95% interval {low:+.4f} to {high:+.4f}"
        )

    return [
        ("Dense H0", _brief(result.dense)),
        ("Attribution", f"{text(result.accuracy, 'in accuracy')}; {text(result.loss, 'nats an answer')}"),
    ]
