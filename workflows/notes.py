"""What a report says about its documents, and about how far its figures reach."""

from collections.abc import Sequence
from typing import Any

from strata.configuration_strata import StrataConfig
from strata.convert.plan import Plan
from strata.convert.release import layout
from strata.convert.release.importer import ImportResult
from strata.convert.verify import count_modes
from strata.corpus import Data, Window, WindowMaker
from strata.eval.recall import MIN_REFERENCE, RetrievalResult
from strata.eval.report import FrontierResult, ReplicationResult
from strata.eval.semantic.confirmation import MIN_TYPED, SemanticResult

NO_ADAPTER = (
    "The release's graph adapter is not imported, since its inner design is not published. `strata graph train` makes "
    "one."
)
_REASONS = {"selection": "used to select the plan"}


def describe_documents(data: Data, windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "name": data.name,
        "hub_id": data.hub_id,
        "documents": len(windows),
        "text_sha256": [window.text_sha256 for window in windows],
        "tokens_sha256": [window.tokens_sha256 for window in windows],
    }


def text_notes(data: Data, maker: WindowMaker, counts: dict[str, tuple[int, int]]) -> list[str]:
    """`counts` has, for each purpose, the documents found and those asked for."""
    notes = []
    if data.source is None:
        notes.append(f"The verdict speaks only for {data.name}. Confirm on your own text with --data.")
    notes += [
        f"The text gave {found} of the {asked} documents asked for to {purpose}."
        for purpose, (found, asked) in counts.items()
        if found < asked
    ]
    if skipped := [f"{count} {_REASONS.get(reason, reason)}" for reason, count in maker.passed_over.items() if count]:
        notes.append(f"Documents passed over: {', '.join(skipped)}.")
    return notes


def recall_notes(retrieval: RetrievalResult | None) -> list[str]:
    if retrieval is None or retrieval.passed is not None:
        return []
    return [
        f"The reference itself recalls less than {MIN_REFERENCE} of the repeated tokens, so recall gets no verdict."
    ]


def campaign_notes(frontier: FrontierResult | None, replication: ReplicationResult | None) -> list[str]:
    notes = []
    if frontier and not any(point.passed for point in frontier.points):
        notes.append(f"No plan kept {frontier.max_ratio} and recall in the search, so this is the smallest one.")
    if replication and (failed := sum(not campaign.passed for campaign in replication.campaigns[1:])):
        notes.append(
            f"{failed} of {len(replication.campaigns) - 1} replications failed. The verdict speaks for this folder's "
            "plan alone."
        )
    return notes


def adapter_notes(config: StrataConfig) -> list[str]:
    """For a job that has changed the plan, and run no semantic case."""
    if config.programs:
        return ["The graph adapter was trained under another plan. `strata eval semantic` checks it under this one."]
    return []


def semantic_notes(result: SemanticResult, config: StrataConfig) -> list[str]:
    notes = []
    if result.cases < result.requested:
        notes.append(f"The graphs gave {result.cases} of the {result.requested} semantic cases asked for.")
    if result.passed and result.intervals["typed"][0] < MIN_TYPED:
        notes.append(f"The typed share passes, but on {result.cases} cases its interval reaches below {MIN_TYPED}.")
    if not result.passed and not config.tie_word_embeddings:
        notes.append(
            "This model's input and output embeddings are not tied. A read can name a token only as far as a linear "
            "map links the two, and more training does not mend that."
        )
    return notes


def import_notes(result: ImportResult, plan: Plan, unused_rows: list[str]) -> list[str]:
    notes, counts = [NO_ADAPTER], tuple(count_modes(plan.head_modes).values())
    if result.checkpoint == layout.EXPORT and counts != layout.COUNTS:
        notes.append(
            "The plan has {} GLOBAL, {} LOCAL and {} LOCAL_GRAPH heads, where the release's description has {}, {} and "
            "{}.".format(*counts, *layout.COUNTS)
        )
    if result.comparison is None and result.checkpoint != layout.DENSE:
        notes.append("The export was not compared with the dense checkpoint. --compare does that.")
    if unused_rows:
        notes.append(f"These rows of the key map fit no tensor: {', '.join(unused_rows)}.")
    return [*notes, "Names and shapes cannot show that an import is right. `strata confirm --release` checks it."]
